"""What the calls of a PyTorch module say of its outputs' tasks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from tracer.backends.torch.binding import outputs_of
from tracer.backends.torch.runner import Runner
from tracer.core.errors import CannotRun
from tracer.core.protocols import Batch
from tracer.core.tasks import Head, Structure

_HEADS: Mapping[str, Head] = {
    **dict.fromkeys(("linear", "matmul", "addmm", "mm", "einsum"), "linear"),
    **dict.fromkeys(("softmax", "log_softmax"), "softmax"),
    "sigmoid": "sigmoid",
    **dict.fromkeys(("layer_norm", "rms_norm", "normalize"), "normalization"),
    **dict.fromkeys(("nms", "batched_nms"), "selection"),
}
# They leave scores as what they were, as long as any other operand is a constant.
_PASSING = {
    *("add", "sub", "mul", "div", "truediv", "dropout", "float", "to", "clone", "detach", "contiguous", "getitem"),
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute", "split", "chunk", "unbind"),
}


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.heads = WeakIdKeyDictionary()
        self.vocabularies: set[int] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "").strip("_")
        known = [self.heads[one] for one in args if isinstance(one, torch.Tensor) and one in self.heads]
        if name == "embedding" and len(args) > 1:
            self.vocabularies.add(len(args[1]))
        head = _HEADS.get(name, "other")
        if name in _PASSING and known:
            head = "selection" if "selection" in known else known[0] if len(known) == 1 else "other"
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor):
                self.heads[tensor] = head
        return result


def structure_of(runner: Runner, batch: Batch) -> Structure:
    arguments = runner.arguments(batch)
    try:
        with _Watcher() as watcher:
            result = runner.run(arguments)
    except CannotRun:
        return Structure()
    heads = {name: watcher.heads.get(tensor, "other") for name, tensor in outputs_of(result).items()}
    return Structure(heads, frozenset(watcher.vocabularies))
