"""Keeps a language model's head from computing the logits of a long window at once."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from tracer.backends.torch.deferred import IS_COMPUTING, Deferred
from tracer.backends.torch.libraries import read_layer
from tracer.backends.torch.loading import is_compiled
from tracer.backends.torch.pretrained import is_language_model, is_plain_text, pretrained_in
from tracer.backends.torch.state import autocast_dtype, keep_products_in_fp32
from tracer.backends.torch.structure import Arguments, is_ordinary
from tracer.core.long_logits import is_long
from tracer.core.protocols import Batch

_FEW_TOKENS = 8


def deferrable_width(module: nn.Module) -> int:
    """That of the head, or 0 where its results at one position may depend on the others."""
    model = pretrained_in(module)
    if model is None or not is_language_model(model) or is_compiled(module):
        return 0
    if not (width := getattr(head := model.get_output_embeddings(), "out_features", 0)):
        return 0
    if (weight := head._parameters.get("weight")) is None or is_ordinary(weight):
        return width  # Any rounding of its input comes before the product.
    form = read_layer(head)
    return 0 if form is None or (form.activations and form.activations.encoding.depends_on_batch) else width


def has_long_logits(width: int, arguments: Arguments) -> bool:
    return any(is_long((*one.shape, width)) for one in arguments.tensors().values() if not one.is_floating_point())


def deferring(width: int, arguments: Arguments) -> AbstractContextManager[Any]:
    return _DeferringHead(width) if has_long_logits(width, arguments) else nullcontext()


def first_tokens(module: nn.Module, batch: Batch) -> Batch:
    """Enough of a batch of plain text to see what a language model returns."""
    if not is_plain_text(batch.feed) or not is_language_model(module) or is_compiled(module):
        return batch
    return Batch(batch.samples, {name: one[..., :_FEW_TOKENS] for name, one in batch.feed.items()}, batch.origins)


class _DeferringHead(TorchFunctionMode):
    def __init__(self, width: int) -> None:
        super().__init__()
        self._width = width

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        is_head = func is nn.functional.linear and not kwargs and args[1].shape[0] == self._width
        if not is_head or IS_COMPUTING.get() or not is_long((*args[0].shape[:-1], self._width)):
            return func(*args, **(kwargs or {}))
        x, weights = args[0], [one.detach() if one is not None and is_ordinary(one) else one for one in args[1:]]
        return Deferred.of(
            x.clone(), partial(_product, _get_current_function_mode_stack(), autocast_dtype(x.device), weights)
        )


def _product(modes: Sequence[Any], autocast: torch.dtype | None, weights: Sequence[Any], x: torch.Tensor) -> Any:
    """It may run long after the model has, and so brings back the settings of that run."""
    with ExitStack() as stack:
        keep_products_in_fp32(stack)
        stack.enter_context(torch.autocast(x.device.type, autocast, autocast is not None, cache_enabled=False))
        for mode in modes:
            if mode not in _get_current_function_mode_stack():
                stack.enter_context(mode)
        return nn.functional.linear(x, *weights)
