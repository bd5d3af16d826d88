"""Finds the parameters that a module's `forward` writes to, since a copy of all of them would double the memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from tracer.backends.torch.structure import is_ordinary, tensors_in

_WRITTEN = WeakIdKeyDictionary()


def is_written(parameter: nn.Parameter) -> bool:
    """Whether a run has been seen to write to it."""
    return parameter in _WRITTEN


class _WriteWatcher(TorchDispatchMode):
    """A write through `.data` does not count as a new version, so only the kernels show it."""

    supports_higher_order_operators = True

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._by_storage: dict[int, list[nn.Parameter]] = {}
        for parameter in filter(is_ordinary, module.parameters()):
            self._by_storage.setdefault(parameter.untyped_storage().data_ptr(), []).append(parameter)
        self.originals: list[tuple[torch.Tensor, torch.Tensor]] = []  # each written parameter's memory, and a copy

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and importing Dynamo takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            if isinstance(func, torch._ops.OpOverload) and func._schema.is_mutable:
                formals = func._schema.arguments
                given = dict(zip((formal.name for formal in formals), args, strict=False)) | (kwargs or {})
                written = [given.get(one.name) for one in formals if one.alias_info and one.alias_info.is_write]
                for tensor in filter(is_ordinary, tensors_in(written, objects=False).values()):
                    for parameter in self._by_storage.pop(tensor.untyped_storage().data_ptr(), ()):
                        self.originals.append((parameter.data, parameter.data.clone()))
                        _WRITTEN[parameter] = True
            return func(*args, **(kwargs or {}))


@contextmanager
def finding_writes(module: nn.Module) -> Iterator[None]:
    """Puts back what is written to the parameters inside, and marks them so that every later Snapshot holds them."""
    watcher = _WriteWatcher(module)
    try:
        with watcher:
            yield
    finally:
        for memory, values in watcher.originals:
            memory.copy_(values)
