"""A tensor of logits that holds only how to compute them: the head's input, and the steps from there on."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tracer.core.long_logits import pieces_of

Transform = Callable[[torch.Tensor], torch.Tensor]  # it treats each position by itself
IS_COMPUTING = ContextVar("is_computing", default=False)  # a piece, which may be asked for in the middle of a run
_aten = torch.ops.aten
_COPIES = (_aten._to_copy.default, _aten.clone.default, _aten.detach.default, _aten.alias.default)


def _through(steps: Sequence[Transform], values: torch.Tensor) -> torch.Tensor:
    token = IS_COMPUTING.set(True)
    try:
        return reduce(lambda result, step: step(result), steps, values)
    finally:
        IS_COMPUTING.reset(token)


class Deferred(torch.Tensor):
    """An operation on each value, such as a soft cap, becomes one more step. Any other makes it whole."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    source: torch.Tensor  # [rows, positions, width]
    steps: tuple[Transform, ...]
    first: torch.Tensor  # the values at the first position, which show the type and the width

    @staticmethod
    def of(source: torch.Tensor, *steps: Transform, first: torch.Tensor | None = None) -> "Deferred":
        with torch.no_grad():
            first = _through(steps, source.detach()[:, :1]) if first is None else first
        shape = (*source.shape[:2], first.shape[2])
        tensor: Deferred = torch.Tensor._make_wrapper_subclass(Deferred, shape, dtype=first.dtype, device=first.device)
        tensor.source, tensor.steps, tensor.first = source, steps, first
        return tensor

    def then(self, step: Transform) -> "Deferred":
        return Deferred.of(self.source, *self.steps, step, first=step(self.first))

    @torch.no_grad()
    def at(self, positions: np.ndarray, steps: int | None = None) -> torch.Tensor:
        """The values after so many steps, or after all."""
        return _through(self.steps[:steps], self.source[:, torch.from_numpy(positions)])

    def gradient(self, steps: int, positions: np.ndarray, at_end: torch.Tensor) -> torch.Tensor:
        """From the gradient after all steps to that after so many."""
        with torch.enable_grad():
            start = self.at(positions, steps).requires_grad_()
            return torch.autograd.grad(_through(self.steps[steps:], start), start, at_end)[0]

    def whole(self) -> torch.Tensor:
        """From then on it holds these values, so that a write to a view of them counts."""
        if self.steps:
            values = self.first.new_empty(self.shape)
            for positions in pieces_of(self.shape):
                values[:, positions[0] : positions[-1] + 1] = self.at(positions)
            self.source, self.steps = values, ()
        return self.source

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        tensor, *others = (one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor))
        is_pointwise = func in _COPIES or (torch.Tag.pointwise in func.tags and not func._schema.is_mutable)
        if is_pointwise and isinstance(tensor, Deferred) and tensor.steps and all(one.ndim < 2 for one in others):
            if func is _aten.detach.default:  # The steps have no graph until `gradient` runs them.
                return Deferred.of(tensor.source, *tensor.steps, first=tensor.first)
            # Holding the tensor itself would let a later write to it change this one.
            outline = tree_map_only(Deferred, lambda _: _Slot(), (args, kwargs or {}))
            return tensor.then(partial(_call, func, tree_map_only(torch.Tensor, torch.clone, outline)))
        result = func(
            *tree_map_only(Deferred, Deferred.whole, args), **tree_map_only(Deferred, Deferred.whole, kwargs or {})
        )
        if func._schema.is_mutable and isinstance(tensor, Deferred) and result is tensor.source:
            return tensor
        return result


class _Slot:
    """Marks where the values go among an operation's arguments."""


def _call(func: Any, outline: Any, values: torch.Tensor) -> torch.Tensor:
    args, kwargs = tree_map_only(_Slot, lambda _: values, outline)
    return func(*args, **kwargs)
