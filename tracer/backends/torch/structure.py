"""Tensors inside nested arguments and results: tuples, dicts, dataclasses, and objects such as caches."""

import copy
import dataclasses
import enum
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from tracer.backends.torch.deferred import Deferred
from tracer.core.long_logits import LongLogits

MAX_DEPTH = 12
_PLAIN = (type(None), bool, int, float, str, slice, torch.dtype, torch.device, torch.Size, type, enum.Enum)


def _children(value: Any, objects: bool) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, _PLAIN):
        return ()
    if isinstance(value, tuple | list):
        return enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(value):
        return ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))
    if objects and hasattr(value, "__dict__") and not callable(value) and not isinstance(value, types.ModuleType):
        return vars(value).items()
    return ()


def _joined(slot: str, key: Any) -> str:
    return f"{slot}.{key}" if slot else str(key)


def tensors_in(value: Any, objects: bool = True) -> dict[str, torch.Tensor]:
    """By slot: "" for a bare tensor, else a path such as "0" or "past.1.keys"."""
    found: dict[str, torch.Tensor] = {}
    _gather(value, objects, "", (), found)
    return found


def _gather(item: Any, objects: bool, slot: str, above: tuple[int, ...], found: dict[str, torch.Tensor]) -> None:
    """As a closure it would refer to itself, and so keep the tensors until the next garbage collection."""
    if isinstance(item, torch.Tensor):
        found[slot] = item
    elif len(above) < MAX_DEPTH and id(item) not in above:
        for key, child in _children(item, objects):
            _gather(child, objects, _joined(slot, key), (*above, id(item)), found)


def map_tensors(
    value: Any, change: Callable[[str, torch.Tensor], Any], slot: str = "", above: tuple[int, ...] = ()
) -> Any:
    """The value with each tensor changed. Every container on the way is a copy, so a cache can be written to."""
    if isinstance(value, torch.Tensor):
        return change(slot, value)
    if isinstance(value, _PLAIN) or len(above) >= MAX_DEPTH or id(value) in above:
        return value
    children = {
        key: map_tensors(child, change, _joined(slot, key), (*above, id(value)))
        for key, child in _children(value, True)
    }
    if isinstance(value, tuple):
        make: Any = getattr(value, "_make", type(value))
        return make(list(children.values()))
    if not children and not isinstance(value, list | dict):
        return value
    twin: Any = copy.copy(value)
    for key, child in children.items():
        if isinstance(value, list | Mapping):
            twin[key] = child
        else:
            object.__setattr__(twin, key, child)
    return twin


@dataclasses.dataclass(frozen=True)
class Arguments:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def by_slot(self) -> dict[str, Any]:
        return {**{str(position): value for position, value in enumerate(self.args)}, **self.kwargs}

    def tensors(self) -> dict[str, torch.Tensor]:
        return tensors_in(self.by_slot())

    def map(self, change: Callable[[str, torch.Tensor], Any]) -> "Arguments":
        return Arguments(
            tuple(map_tensors(value, change, str(position)) for position, value in enumerate(self.args)),
            {name: map_tensors(value, change, name) for name, value in self.kwargs.items()},
        )

    def map_values(self, change: Callable[[str, Any], Any]) -> "Arguments":
        """Changes whole arguments, whatever they are."""
        return Arguments(
            tuple(change(str(position), value) for position, value in enumerate(self.args)),
            {name: change(name, value) for name, value in self.kwargs.items()},
        )

    def hold_objects(self) -> bool:
        """Whether there is a cache or a list among them, which a call might add to."""
        return any(
            isinstance(value, list | Mapping)
            or (not isinstance(value, torch.Tensor | tuple) and any(_children(value, True)))
            for value in self.by_slot().values()
        )

    def give_to(self, function: Callable[..., Any]) -> Any:
        return function(*self.args, **self.kwargs)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is a dense tensor of real numbers, and not one of vmap's stand-ins."""
    is_odd = tensor.is_complex() or tensor.is_quantized or tensor.is_nested
    return tensor.layout == torch.strided and not is_odd and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_ordinary(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.nn.Parameter, torch.Tensor) and is_plain(tensor)


@contextmanager
def unwatched() -> Iterator[None]:
    """For work that is no part of the model, and that a trace must not take for units."""
    with torch._C.DisableTorchFunction():
        yield


def version_of(tensor: torch.Tensor) -> int | None:
    """How often it was written to. Under `torch.inference_mode` nothing counts that."""
    return None if tensor.is_inference() else tensor._version


def is_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and is_plain(tensor)


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """Narrow floats become float32. The array may share the tensor's memory."""
    tensor = tensor.detach()
    if isinstance(tensor, Deferred):
        at = tensor.at
        if not tensor.steps or not tensor.is_floating_point():
            return to_array(tensor.whole())
        return LongLogits(tuple(tensor.shape), lambda positions: to_array(at(positions)), tensor).as_array()
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()
    return tensor.cpu().contiguous().numpy()


def to_tensor(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Always a copy: a model may write to it."""
    if isinstance(array, LongLogits) and isinstance(array.origin, Deferred):
        return array.origin.to(device, torch.float32, copy=True)
    return torch.from_numpy(np.array(array, order="C")).to(device)


def laid_out_like(original: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A later `view` may count on the original's strides."""
    if values.shape != original.shape or (values.dtype == original.dtype and values.stride() == original.stride()):
        return values
    return torch.empty_like(original).copy_(values)
