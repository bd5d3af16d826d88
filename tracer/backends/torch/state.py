"""Keeps a run from changing the module, and torch's global settings from changing the run."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from operator import attrgetter, is_
from typing import Any

import torch
from torch import nn

from tracer.backends.torch.structure import is_ordinary, is_plain
from tracer.backends.torch.written_weights import is_written

_PRECISIONS = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")
# Called in place of switching autocast on. With None, as in other threads and in a callback, autocast works.
_ON_AUTOCAST: ContextVar[Callable[[], None] | None] = ContextVar("on_autocast", default=None)
_set_autocast_enabled: Callable[..., None] = torch.set_autocast_enabled


class Snapshot:
    """A module's attributes, the lists and dicts among them, and its tensors. Of most parameters it keeps no values."""

    def __init__(self, module: nn.Module, with_weights: bool = True) -> None:
        """Without `with_weights`, a parameter may be given other data, as it is when its block is widened."""
        self._with_weights = with_weights
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._places: list[tuple[nn.Parameter, torch.Tensor]] = []  # `forward` may give a parameter other data
        self._seen: set[int] = set()
        self._take(module)

    def _take(self, value: Any) -> None:
        if not isinstance(value, nn.Module | dict | list | torch.Tensor) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, nn.Module):
            self._take(vars(value))
        elif not isinstance(value, torch.Tensor):
            self._containers.append((value, dict(value) if isinstance(value, dict) else list(value)))
            for item in value.values() if isinstance(value, dict) else value:
                self._take(item)
        elif is_plain(value) and (not isinstance(value, nn.Parameter) or is_written(value)):
            self._tensors.append((value, value.detach().clone()))
        elif self._with_weights and type(value) is nn.Parameter and is_ordinary(value):
            self._places.append((value, value.data))

    def _moved(self) -> list[tuple[nn.Parameter, torch.Tensor]]:
        return [(live, kept) for live, kept in self._places if live.data_ptr() != kept.data_ptr()]

    def _changes(self) -> tuple[list[tuple[Any, Any]], list[tuple[torch.Tensor, torch.Tensor]]]:
        return (
            [(live, kept) for live, kept in self._containers if (live or kept) and not _is_same(live, kept)],
            [(live, kept) for live, kept in self._tensors if live.dtype != kept.dtype or not torch.equal(live, kept)],
        )

    def differs(self) -> bool:
        return any(self._changes()) or bool(self._moved()) or any(is_written(live) for live, _ in self._places)

    def restore(self) -> None:
        containers, tensors = self._changes()
        for live, kept in containers:
            live.clear()
            (live.update if isinstance(live, dict) else live.extend)(kept)
        for tensor, values in tensors:
            tensor.data = values.clone()
        for parameter, data in self._moved():
            parameter.data = data


def _is_same(live: Any, kept: Any) -> bool:
    if isinstance(live, dict):
        return live.keys() == kept.keys() and all(map(is_, live.values(), map(kept.get, live)))
    return len(live) == len(kept) and all(map(is_, live, kept))


@contextmanager
def undone(module: nn.Module | None, device: torch.device) -> Iterator[None]:
    """What happens inside leaves no trace in the module or in the random generators."""
    snapshot = None if module is None else Snapshot(module)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        if snapshot is not None:
            snapshot.restore()


def random_state(device: torch.device) -> torch.Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


@contextmanager
def lent(module: nn.Module | None, device: torch.device) -> Iterator[None]:
    """A user's callback may cast the module, write to its weights, or use autocast."""
    tensors = [] if module is None else [(tensor, tensor.data) for tensor in module.parameters()]
    try:
        for tensor, data in tensors:
            tensor.data = data.clone()
        with undone(module, device), _on_autocast(None):
            yield
    finally:
        for tensor, data in tensors:
            tensor.data = data


@contextmanager
def setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def _on_autocast(call: Callable[[], None] | None) -> Iterator[None]:
    token = _ON_AUTOCAST.set(call)
    try:
        yield
    finally:
        _ON_AUTOCAST.reset(token)


def _switch_autocast(*arguments: Any) -> None:
    *device, is_on = arguments
    if is_on and (instead := _ON_AUTOCAST.get()) is not None:
        instead()
    else:
        _set_autocast_enabled(*device, is_on)


def keep_products_in_fp32(stack: ExitStack) -> None:
    """Turns off what lets an FP32 MatMul or Conv run in TF32 or bf16, until the stack closes.

    torch has older and newer switches, and refuses to read the older once they disagree. So those go first.
    """
    with suppress(RuntimeError):
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            torch.set_float32_matmul_precision("highest")
            stack.callback(torch.set_float32_matmul_precision, precision)
    with suppress(RuntimeError):
        if torch.backends.cudnn.allow_tf32:
            stack.enter_context(setting(torch.backends.cudnn, "allow_tf32", False))
    for name in _PRECISIONS if hasattr(torch.backends, "fp32_precision") else ():
        if (owner := attrgetter(name)(torch.backends)).fp32_precision not in ("ieee", "none"):
            stack.enter_context(setting(owner, "fp32_precision", "ieee"))


@contextmanager
def under_autocast(device: torch.device, dtype: torch.dtype | None) -> Iterator[None]:
    """For a unit of a target, inside a golden run. With None it is off until the unit asks for it."""
    with _on_autocast(None), torch.autocast(device.type, dtype, dtype is not None, cache_enabled=False):
        yield


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


@contextmanager
def inference(
    modules: list[nn.Module],
    device: torch.device,
    on_autocast: Callable[[], None] | None = lambda: None,
    compiles: bool = False,
) -> Iterator[None]:
    """Eval mode, no gradients, no compiler, true FP32, and the same random numbers in every run.

    With None for `on_autocast`, the module's own autocast works.
    """
    with ExitStack() as stack:
        keep_products_in_fp32(stack)
        for module in modules:
            if module.training:
                stack.enter_context(setting(module, "training", False))
            # Unwatched, it would drop padded tokens and give zeros for them, which no watched run does.
            if isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False):
                stack.enter_context(setting(module, "use_nested_tensor", False))
        stack.enter_context(torch.inference_mode(False))  # its tensors do not count their versions
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        # torch has no switch that overrules an autocast in the model's own code.
        if on_autocast is not None:
            stack.enter_context(setting(torch, "set_autocast_enabled", _switch_autocast))
        stack.enter_context(_on_autocast(on_autocast))
        if not compiles and "torch._dynamo" in sys.modules:  # or nothing has been compiled
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(undone(None, device))
        torch.default_generator.manual_seed(0)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(0)
        yield
