"""Writes a module as an ONNX file."""

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from tracer.backends.torch.binding import Binding, bind, outputs_of
from tracer.backends.torch.loading import own_tensors
from tracer.backends.torch.state import inference, setting, undone
from tracer.core.errors import InputError
from tracer.core.protocols import Arrays

_OPSET = 18


class _Flat(nn.Module):
    """Takes tensors by position and returns a tuple of them, as the exporters want."""

    def __init__(self, model: nn.Module, binding: Binding) -> None:
        super().__init__()
        self.model, self.binding = model, binding

    def outputs(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        count = len(self.binding.positional)
        return outputs_of(
            self.model(*tensors[:count], **dict(zip(self.binding.keywords, tensors[count:], strict=True)))
        )

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.outputs(*tensors).values())


@contextlib.contextmanager
def _exporting() -> Iterator[None]:
    """Without torch's fused attention, which has no ONNX form, and without the exporters' chatter."""
    log = logging.getLogger("torch.onnx")
    with contextlib.ExitStack() as stack:
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.ERROR)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        if hasattr(torch._C, "_jit_onnx_log"):  # on a failure it prints the whole graph, past sys.stdout
            stack.enter_context(setting(torch._C, "_jit_onnx_log", lambda *_: None))
        yield


def export_onnx(
    module: nn.Module, example_feed: Arrays, path: str | os.PathLike[str], free_axes: Collection[tuple[str, int]] = ()
) -> None:
    """Inputs are named as in the feed and outputs as in a trace. Raises InputError.

    Each input's first axis is free, and so are `free_axes`, given by input name and axis.
    """
    binding = bind(module, example_feed)
    device = next((tensor.device for tensor in own_tensors(module)), torch.device("cpu"))
    example = tuple(binding.arguments(example_feed, device).by_slot().values())
    flat = _Flat(module, binding)
    flat.training = False
    free = [
        {axis: f"axis_{axis}" if axis else "batch" for axis in range(x.ndim) if not axis or (name, axis) in free_axes}
        for name, x in zip(binding.names, example, strict=True)
    ]
    # The tracing exporter is many times quicker. The other takes what that one refuses.
    attempts: list[dict[str, Any]] = [
        {"dynamo": False, "dynamic_axes": dict(zip(binding.names, free, strict=True))},
        {"dynamo": True, "external_data": False, "dynamic_shapes": (tuple(axes or None for axes in free),)},
    ]
    reasons = []
    for settings in attempts:
        try:
            with undone(module, device), inference(list(module.modules()), device), _exporting():
                with undone(module, device):
                    outputs = list(flat.outputs(*(tensor.clone() for tensor in example)))
                names: dict[str, Any] = {"input_names": list(binding.names), "output_names": outputs}
                torch.onnx.export(flat, example, os.fspath(path), opset_version=_OPSET, **names, **settings)
            return
        except Exception as error:
            reasons.append(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}")
    raise InputError(f"The module cannot be exported to ONNX ({reasons[0]}). Export it yourself, and give that file.")
