"""From the files of a quantized checkpoint to a transformers model whose layers compute as a server's do."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from emulators.affine import Affine
from emulators.rounder import Rounder
from emulators.scaled import ScaledFloat
from tracer.backends.hf.sources import Source, library, quietly
from tracer.backends.torch.checkpoints.compressed import CompressedTensors
from tracer.backends.torch.checkpoints.fp8 import Fp8
from tracer.backends.torch.checkpoints.gptq import Gptq
from tracer.backends.torch.checkpoints.layers import ServedLinear, Unpacker, serve_attention, unpack_while_running
from tracer.backends.torch.checkpoints.method import Method, SavedLayer
from tracer.backends.torch.libraries.layer import StoredWeight
from tracer.backends.torch.libraries.rounders import StaticNvfp4
from tracer.backends.torch.libraries.schemes import Unreadable
from tracer.backends.torch.pretrained import load_pretrained, model_class
from tracer.core.errors import BrokenModel, InputError

Tensors = Mapping[str, torch.Tensor]
METHOD = "served_method"  # an attribute of the model: the `quant_method` that it was read from

_METHODS: Mapping[str, Callable[[Mapping[str, Any], Tensors], Method]] = {
    "compressed-tensors": CompressedTensors,
    "fp8": lambda settings, _: Fp8(settings),
    "fbgemm_fp8": lambda settings, _: Fp8(settings),
    "gptq": lambda settings, _: Gptq(settings, "gptq"),
    "awq": lambda settings, _: Gptq(settings, "awq"),
    "auto-round": lambda settings, _: Gptq(settings, "auto-round"),
}
_CODES = ("qweight", "weight_packed")


def load_served(source: Source, device: torch.device) -> nn.Module | None:
    """None for a checkpoint that is not quantized, or whose library runs it with its own kernels."""
    config = source.load("configuration", library().AutoConfig.from_pretrained)
    settings = vars(config).get("quantization_config") or vars(config.get_text_config()).get("quantization_config")
    name = str((settings or {}).get("quant_method", "")).lower().removeprefix("intel/")
    if name not in _METHODS:
        return None
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    tensors = _mapped_tensors(source.folder(), source.label)
    with _reading(source, "its config"):
        method = _METHODS[name](settings, tensors)
    module = _CheckpointReader(source, config, method, tensors, device).load()
    vars(module)[METHOD] = name
    return module


@contextmanager
def _reading(source: Source, place: str) -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        raise BrokenModel(
            f"{source.label} cannot be read: {place} has {error}. If a server loads it, that is a limit of this "
            "tool: give a function that returns the loaded module as --target. Otherwise quantize it again."
        ) from None
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, RuntimeError, re.error) as error:
        raise BrokenModel(
            f"{source.label} cannot be read: {place} does not fit its quantization_config "
            f"({type(error).__name__}: {error}). Quantize it again."
        ) from None


def _mapped_tensors(folder: Path, label: str) -> dict[str, torch.Tensor]:
    """They stay in the files, which the system pages in and out."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    index = folder / "model.safetensors.index.json"
    try:
        if index.exists() and not (folder / "model.safetensors").exists():
            files = sorted({folder / Path(name).name for name in json.loads(index.read_bytes())["weight_map"].values()})
        else:
            files = sorted(folder.glob("model.safetensors")) or sorted(folder.glob("*.safetensors"))
        tensors = {name: tensor for file in files for name, tensor in load_file(file).items()}
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise BrokenModel(f"The weights of {label} do not load: {error}. Check that the folder is whole.") from None
    if not tensors:
        raise InputError(f"{label} holds no .safetensors file. Save the quantized model in that format.")
    return tensors


class _CheckpointReader:
    def __init__(self, source: Source, config: Any, method: Method, tensors: Tensors, device: torch.device) -> None:
        self._source, self._config, self._method, self._tensors, self._device = source, config, method, tensors, device
        self._under: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)  # by a layer's name, and then its own
        for key, tensor in tensors.items():
            for layer, *own in (key.rsplit(".", 1), key.rsplit(".", 2)):
                self._under[layer][".".join(own)] = tensor
        floats = [one for one in tensors.values() if one.is_floating_point() and one.element_size() > 1]
        self._dtype = config.dtype or max(floats, key=torch.numel).dtype

    def load(self) -> nn.Module:
        from accelerate import init_empty_weights

        kind = model_class(self._source, self._config)
        with quietly(), init_empty_weights():
            build = vars(kind).get("from_config") is None and hasattr(kind, "_from_config")
            trust = {"trust_remote_code": self._source.trusts_code}
            outline = kind._from_config(self._config) if build else kind.from_config(self._config, **trust)
        forms, plain, unpacker = dict[str, StoredWeight](), dict(self._tensors), Unpacker(self._dtype, self._device)
        for name, parts in self._matrices(outline).items():
            if (form := self._form(outline.get_parameter(name).shape, parts)) is not None:
                forms[name] = unpacker.served(form)
                for layer, _ in parts:
                    for own in layer.tensors.keys() - {"bias"}:
                        plain.pop(f"{layer.name}.{own}", None)
                # It takes no memory, and is never multiplied by.
                plain[name] = torch.full((), torch.nan, dtype=self._dtype).expand(outline.get_parameter(name).shape)
        if left := [key for key in plain if key.endswith(_CODES) or _is_codes(key, plain[key])]:
            with _reading(self._source, left[0].rpartition(".")[0]):
                self._require_outside(outline, left)
        options = {"config": self._config, "state_dict": plain, "dtype": self._dtype, "device_map": str(self._device)}
        module = load_pretrained(self._source, type(outline), **options)
        self._install(module, forms)
        return module

    def _require_outside(self, outline: nn.Module, keys: Sequence[str]) -> None:
        """A draft layer may be quantized and not be a part of the model."""
        ignored = getattr(outline, "_keys_to_ignore_on_load_unexpected", None) or ()
        if not all(any(re.search(pattern, key) for pattern in ignored) for key in keys):
            raise Unreadable("codes that no layer of the model takes")

    def _saved(self, outline: Any, names: Sequence[str], path: str, kinds: frozenset[str], shape: Any) -> SavedLayer:
        """Files may have transformers' older names or today's, with or without the base model's prefix."""
        prefix = f"{outline.base_model_prefix}."
        spellings = (one for name in names for one in (name, name.removeprefix(prefix), prefix + name))
        name = next((one for one in spellings if one in self._under), names[0])
        return SavedLayer(name, path, kinds, tuple(shape), self._under.get(name, {}))

    def _matrices(self, outline: nn.Module) -> dict[str, list[tuple[SavedLayer, torch.Tensor]]]:
        """By parameter: the layers that it is saved as, each with the rows that it gives. Each expert has its own."""
        from transformers.core_model_loading import revert_weight_conversion

        found: dict[str, list[tuple[SavedLayer, torch.Tensor]]] = {}
        for name, weight in outline.named_parameters(remove_duplicate=False):
            if weight.ndim not in (2, 3):
                continue
            path, numbered = (
                name.rpartition(".")[0],
                torch.arange(weight.shape[:-1].numel()).view(*weight.shape[:-1], 1),
            )
            kinds = SavedLayer.kinds_of(outline.get_submodule(path)) if weight.ndim == 2 else frozenset({"Linear"})
            try:
                parts = revert_weight_conversion(outline, {name: numbered})
            except Exception:  # a conversion that needs the real width, or other tensors with it
                parts = {name: numbered}
            if all(key.endswith(".weight") and rows.shape[1:] == (1,) for key, rows in parts.items()):
                found[name] = []
                for key, rows in parts.items():
                    names = [key.removesuffix(".weight"), *([path] if len(parts) == 1 else [])]
                    layer = self._saved(outline, names, names[-1], kinds, (len(rows), weight.shape[-1]))
                    found[name].append((layer, rows[:, 0]))
        return found

    def _form(self, shape: torch.Size, parts: Sequence[tuple[SavedLayer, torch.Tensor]]) -> StoredWeight | None:
        if not all(layer.tensors.keys() - {"bias"} for layer, _ in parts):  # it is tied to another, or is missing
            return None
        forms = []
        for layer, _ in parts:
            with _reading(self._source, layer.name):
                forms.append(form := self._method.weight(layer))
                if form is not None and form.values().shape != layer.shape:
                    raise Unreadable(f"a weight of {list(form.values().shape)}, and the model {list(layer.shape)}")
        if len(forms) == 1 or not any(forms):
            return forms[0]
        whole = [
            one or StoredWeight.unchanged(part[0].tensors["weight"]) for one, part in zip(forms, parts, strict=True)
        ]
        # Servers run all experts in one kernel, under the largest of their static scales.
        widest = max(filter(None, forms), key=lambda form: _static_scale(form.activations))
        return replace(widest, values=partial(_joined, shape, whole, [rows for _, rows in parts]))

    def _install(self, module: nn.Module, forms: Mapping[str, StoredWeight]) -> None:
        by_weight = {id(module.get_parameter(name)): form for name, form in forms.items()}  # a head may be tied to one
        for path, part in list(module.named_modules(remove_duplicate=False)):
            weights = part.named_parameters(recurse=False)
            own = {name: forms.get(f"{path}.{name}") or by_weight.get(id(weight)) for name, weight in weights}
            if isinstance(part, nn.Linear) and (form := own.get("weight")):
                module.set_submodule(path, ServedLinear(part, form))
            elif any(own.values()):
                unpack_while_running(part, {name: form for name, form in own.items() if form})
            elif "Attention" in type(part).__name__ and hasattr(part, "config"):
                layer = self._saved(module, [path, *_older_paths(module, path)], path, SavedLayer.kinds_of(part), ())
                with _reading(self._source, layer.name):
                    if scheme := self._method.attention(layer):
                        serve_attention(part, scheme)


def _older_paths(model: nn.Module, path: str) -> list[str]:
    from transformers.core_model_loading import revert_weight_conversion

    return [key.removesuffix(".scale") for key in revert_weight_conversion(model, {f"{path}.scale": torch.ones(1)})]


def _is_codes(key: str, tensor: torch.Tensor) -> bool:
    return tensor.element_size() == 1 and tensor.ndim > 1 and (tensor.is_floating_point() or key.endswith(".weight"))


def _static_scale(rounder: Rounder | None) -> float:
    if isinstance(rounder, StaticNvfp4):
        return rounder.tensor_scale
    return float(np.max(rounder.scale)) if isinstance(rounder, ScaledFloat | Affine) else 0.0


def _joined(shape: torch.Size, forms: Sequence[StoredWeight], rows: Sequence[torch.Tensor]) -> torch.Tensor:
    values = torch.empty(shape)
    for form, places in zip(forms, rows, strict=True):
        values.view(-1, shape[-1])[places] = form.values()
    return values
