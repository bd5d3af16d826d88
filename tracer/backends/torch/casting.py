"""Really casts a module to bf16 or fp16, with the units that a recipe keeps left in FP32."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from emulators.matching import op_family
from emulators.recipes import ROLES, Recipe
from tracer.backends.torch import operations
from tracer.backends.torch.intercept import Call, CallLayout, intercepting, leaf_name
from tracer.backends.torch.loading import copy_of, own_tensors
from tracer.backends.torch.pretrained import fp32_tensors
from tracer.backends.torch.rounding import DTYPE_OF_ROUNDER, is_mask_value, narrowed
from tracer.backends.torch.spooling import Placing
from tracer.backends.torch.structure import Arguments, is_float, tensors_in
from tracer.core.errors import InputError

# Their kernels refuse operands of different types.
_ONE_TYPE = frozenset(
    {"matmul", "conv", "convtranspose", "attention", "multiheadattentionforward", "einsum", "layernorm", "groupnorm"}
)


def cast_dtype(recipe: Recipe) -> torch.dtype | None:
    """The type that a recipe is a plain cast to, apart from whole units kept in FP32. None if it is anything else."""
    if not recipe.rules or any(rule.arithmetic and not rule.arithmetic.is_exact for rule in recipe.rules):
        return None
    *kept, last = recipe.rules
    formats = {last.rounders.get(role) for role in ROLES}
    if len(formats) > 1 or last.name != "*" or last.ops or last.units:
        return None
    if any(rule.rounders != dict.fromkeys(ROLES) for rule in kept):
        return None
    rounder = formats.pop()
    return None if rounder is None else DTYPE_OF_ROUNDER.get(rounder)


def apply_recipe(module: nn.Module, recipe: Recipe, place: Placing = torch.detach) -> nn.Module:
    """A copy of an FP32 module that computes in the recipe's type. It takes FP32 inputs too.

    Kept units, leaf modules and functional ones alike, compute in FP32. A tensor is cast only where it passes from
    a kept unit to one that is not, or back. Outputs have the type of the unit that wrote them.
    """
    dtype = cast_dtype(recipe)
    if dtype is None:
        raise InputError(
            f"The recipe {recipe.name} can only be emulated. A module can be cast to bf16 or fp16, with rules "
            'that keep whole units in FP32 (all = "fp32"), or have only its weights quantized.'
        )
    source = CallLayout(module)
    kept = {path for path in source.leaves if _keeps_leaf(recipe, source.modules[path], path)}
    if "" in kept:
        return copy_of(module)
    types = dict.fromkeys(fp32_tensors(module, dtype), torch.float32)
    cast = copy_of(
        module, lambda one: place(one.to(types.get(one.data_ptr(), dtype) if is_float(one) else one.dtype, copy=True))
    )
    if len(recipe.rules) == 1 or "" in source.leaves:
        cast.register_forward_pre_hook(partial(_cast_inputs, dtype), with_kwargs=True)
        return cast
    twins = dict(cast.named_modules())
    masters = []
    for path, original in source.modules.items():
        for inner, part in original.named_modules(prefix=path) if path in kept else ():
            _copy_tensors(part, twins[inner])
        if path not in source.leaves:  # functional units read these, and some may be kept
            parts = [path, f"{path}.out_proj".lstrip(".")] if isinstance(original, nn.MultiheadAttention) else [path]
            for name in parts:
                exact: dict[str, torch.Tensor] = dict(source.modules[name].named_parameters(recurse=False))
                exact |= source.modules[name].named_buffers(recurse=False)
                masters += [(getattr(twins[name], key), tensor.detach()) for key, tensor in exact.items()]
    vars(cast)["forward"] = _MixedForward(cast, recipe, dtype, masters)
    return cast


def _keeps(recipe: Recipe, name: str, op: str) -> bool:
    return recipe.rounder(name, op, "output") is None


def _keeps_leaf(recipe: Recipe, leaf: nn.Module, path: str) -> bool:
    """Its calls share their weights, so to keep one is to keep them all."""
    name = leaf_name(leaf, path)
    calls = {unit for rule in recipe.rules for unit in rule.units if unit.startswith(f"{name}#")}
    return any(_keeps(recipe, call, type(leaf).__name__.removeprefix("Parametrized")) for call in (name, *calls))


def _copy_tensors(original: nn.Module, twin: nn.Module) -> None:
    for name, parameter in original.named_parameters(recurse=False):
        setattr(twin, name, nn.Parameter(parameter.detach().clone(), parameter.requires_grad))
    for name, buffer in original.named_buffers(recurse=False):
        setattr(twin, name, buffer.clone())


def _cast_inputs(dtype: torch.dtype, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    cast = Arguments(args, kwargs).map_values(
        lambda _, value: value.to(dtype) if isinstance(value, torch.Tensor) and is_float(value) else value
    )
    return cast.args, cast.kwargs


class _MixedForward:
    """Stands in for the `forward` of a cast module that keeps some units."""

    def __init__(
        self, module: nn.Module, recipe: Recipe, dtype: torch.dtype, masters: list[tuple[torch.Tensor, torch.Tensor]]
    ) -> None:
        self.__wrapped__ = module.forward
        self._module, self._recipe, self._dtype, self._masters = module, recipe, dtype, masters

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = _MixedRun(self._recipe, self._dtype, self._masters)
        run.mark(Arguments(args, kwargs).by_slot())
        with intercepting(CallLayout(self._module), run.unit, run.pass_on):
            return self.__wrapped__(*args, **kwargs)


class _MixedRun:
    def __init__(self, recipe: Recipe, dtype: torch.dtype, masters: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        self._recipe, self._dtype = recipe, dtype
        self._masters = WeakIdKeyDictionary()  # the FP32 values of cast weights
        self._masters.update(masters)
        # Tensors that are FP32 only because a kept unit wrote them. What the model itself widens stays wide.
        self._kept = WeakIdKeyDictionary()

    def mark(self, value: Any) -> Any:
        self._kept.update((tensor, True) for tensor in tensors_in(value).values() if tensor.dtype == torch.float32)
        return value

    def unit(self, call: Call) -> Any:
        weights = {t.dtype for t in own_tensors(call.module) if is_float(t)} if call.module is not None else set()
        if weights == {torch.float32} or (not weights and _keeps(self._recipe, call.name, call.op)):
            return self.mark(_run_with(call, self._widened))
        tensors = [tensor for tensor in call.arguments.tensors().values() if is_float(tensor)]
        is_mixed = len(weights | {tensor.dtype for tensor in tensors}) > 1
        narrows_all = is_mixed and op_family(call.op) in _ONE_TYPE
        if not narrows_all and not any(tensor in self._kept for tensor in tensors):
            return call.run()

        def narrow(_: str, tensor: torch.Tensor) -> torch.Tensor:
            is_due = tensor in self._kept or (narrows_all and tensor.dtype == torch.float32)
            return narrowed(tensor, self._dtype, True) if is_due else tensor

        return _run_with(call, narrow, torch.finfo(self._dtype).min)

    def _widened(self, _: str, tensor: torch.Tensor) -> torch.Tensor:
        return self._masters.get(tensor, tensor).float() if tensor.dtype == self._dtype else tensor

    def pass_on(self, op: str, function: Callable[..., Any], arguments: Arguments) -> Any:
        result = arguments.give_to(function)
        source = arguments.args[0] if arguments.args else None
        if op not in operations.PASS_ON or not isinstance(source, torch.Tensor) or not tensors_in(result):
            return result
        if source in self._masters and op not in operations.CASTS:
            exact = tensors_in(function(self._masters[source], *arguments.args[1:], **arguments.kwargs))
            self._masters.update((tensor, exact[slot]) for slot, tensor in tensors_in(result).items())
        if source not in self._kept:
            return result
        if op in operations.CASTS and result.dtype == self._dtype:
            return source  # its reader casts it, unless that is kept too
        if op == "float" or any(value is torch.float32 for value in arguments.by_slot().values()):
            return result.view_as(result)
        return self.mark(result)


def _run_with(call: Call, cast: Callable[[str, torch.Tensor], torch.Tensor], mask: float | None = None) -> Any:
    """Caches are handed on as they are, since the call may add to them."""

    def change(slot: str, value: Any) -> Any:
        if isinstance(value, tuple | list) and any(isinstance(item, torch.Tensor) for item in value):
            return getattr(value, "_make", type(value))([change(slot, item) for item in value])
        if mask is not None and is_mask_value(value):
            return mask
        return cast(slot, value) if isinstance(value, torch.Tensor) else value

    arguments = call.arguments.map_values(change)
    slot = operations.overwritten_slot(call.function, arguments)
    if getattr(call.module, "inplace", False) and arguments.args:
        slot = "0"
    result = arguments.give_to(call.function)
    if slot is not None and (written := arguments.by_slot()[slot]) is not call.arguments.by_slot()[slot]:
        call.arguments.by_slot()[slot].data.copy_(written)
    return result
