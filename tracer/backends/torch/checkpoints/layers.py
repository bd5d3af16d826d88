"""The layers of a checkpoint, computing what a server's kernels do. A weight is unpacked only while its layer runs."""

import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from emulators.axes import for_activation
from emulators.rounder import Rounder
from tracer.backends.hf.sources import library
from tracer.backends.torch.checkpoints.method import AttentionScheme
from tracer.backends.torch.libraries.layer import STORED, StoredWeight
from tracer.backends.torch.operations import name_of
from tracer.backends.torch.rounding import round_tensor
from tracer.backends.torch.structure import unwatched

ATTENTION = "attention_scheme"  # an attribute of the attention layers that have one
_IMPLEMENTATION = "as_served"
_CACHED_VALUES = 2**18  # that the CPU rounds at a time


class Unpacker:
    """Keeps the latest weight of a checkpoint, which a trace asks for several times in a row."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device, self._latest = dtype, device, lru_cache(1)(self._unpack)

    def _unpack(self, form: StoredWeight) -> torch.Tensor:
        with unwatched():
            values = form.values().to(self._device)
            # A kernel for weights alone multiplies them in the type of the activations.
            if not form.activations and self._dtype != torch.float32:
                for rows in values.split(max(1, _CACHED_VALUES // values[0].numel()) if values.is_cpu else len(values)):
                    rows.copy_(rows.to(self._dtype))
            return values

    def served(self, form: StoredWeight) -> StoredWeight:
        return replace(form, values=partial(self._latest, form))


def _rounded(tensor: torch.Tensor, rounder: Rounder | None) -> torch.Tensor:
    return tensor if rounder is None else round_tensor(tensor, for_activation(rounder, -1), False)


class ServedLinear(nn.Module):
    """Sums in FP32, as tensor cores do."""

    def __init__(self, layer: nn.Linear, form: StoredWeight) -> None:
        super().__init__()
        self.in_features, self.out_features, self._dtype = layer.in_features, layer.out_features, layer.weight.dtype
        vars(self)[STORED] = {"weight": form}
        bias = layer.bias
        self.bias = None if bias is None else nn.Parameter(form.output_basis.back(bias).to(bias.dtype), False)

    @property
    def weight(self) -> torch.Tensor:
        """Some models ask for its type, and a few multiply by it themselves."""
        return vars(self)[STORED]["weight"].values().to(self._dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        form: StoredWeight = vars(self)[STORED]["weight"]
        rotated = form.input_basis.into(x).to(x.dtype).float()
        result = form.output_basis.back(nn.functional.linear(_rounded(rotated, form.activations), form.values()))
        return _rounded(result if self.bias is None else result + self.bias, form.results).to(x.dtype)


def unpack_while_running(module: nn.Module, forms: Mapping[str, StoredWeight]) -> None:
    """For a layer that is no Linear: an embedding, a Conv1D, a router, or a stack of experts."""
    vars(module)[STORED], vars(module)["forward"] = forms, partial(_run_unpacked, module)


def _run_unpacked(module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    forms: Mapping[str, StoredWeight] = vars(module)[STORED]
    stand_ins = {name: module._parameters[name] for name in forms}
    with unwatched():
        weights = {name: forms[name].values().to(one.dtype) for name, one in stand_ins.items() if one is not None}
        rounders = {weights[name].data_ptr(): form.activations for name, form in forms.items() if form.activations}
    module._parameters.update(weights)  # type: ignore[arg-type]
    try:
        with _RoundingOperands(rounders):
            return type(module).forward(module, *arguments, **keywords)
    finally:
        module._parameters.update(stand_ins)


class _RoundingOperands(TorchFunctionMode):
    """Rounds the activations that a product multiplies by one of these weights, which it knows by their addresses."""

    def __init__(self, rounders: Mapping[int, Rounder]) -> None:
        super().__init__()
        self._rounders = rounders

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        at = {"grouped_mm": 0, "linear": 0, "matmul": 0, "bmm": 0, "addmm": 1}.get(name_of(func))
        if at is not None and self._rounders and len(args) > at + 1:
            with unwatched():
                rounder, x = self._rounders.get(args[at + 1].untyped_storage().data_ptr()), args[at]
                args = (*args[:at], _rounded(x.float(), rounder).to(x.dtype), *args[at + 1 :])
        return func(*args, **(kwargs or {}))


def serve_attention(module: Any, scheme: AttentionScheme) -> None:
    """Only this layer's configuration names our implementation, so the model still makes masks for its own."""
    library().AttentionInterface.register(_IMPLEMENTATION, _attend)
    module.config, own = copy.copy(module.config), module.config._attn_implementation
    module.config._attn_implementation_internal = _IMPLEMENTATION
    eager = vars(sys.modules[type(module).__module__]).get("eager_attention_forward")
    vars(module)["own_attention"] = library().modeling_utils.ALL_ATTENTION_FUNCTIONS.get_interface(own, eager)
    bases = {0: scheme.query_basis, 1: scheme.key_basis}
    roundings = {at: replace(one, basis=bases.get(at, one.basis)) for at, one in scheme.roundings.items()}
    vars(module)[ATTENTION] = replace(scheme, roundings=roundings)


def _attend(module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    scheme: AttentionScheme = vars(module)[ATTENTION]
    with unwatched():
        query, keys, values = (
            scheme.roundings[at](one) if at in scheme.roundings else one for at, one in enumerate(arguments[:3])
        )
        # The queries' rotation is moved to the keys. Where both have the same, the keys are the model's again.
        keys = scheme.query_basis.transposed.into(scheme.key_basis.into(keys)).to(keys.dtype)
    return vars(module)["own_attention"](module, query, keys, values, *arguments[3:], **keywords)
