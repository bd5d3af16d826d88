"""PyTorch modules behind the Model protocol. Only the other files here import torch."""

import inspect
import sys
from typing import Any

from tracer.backends.hf.sources import is_checkpoint
from tracer.core.files import is_function_reference, load_function
from tracer.core.options import JUDGING, RUNTIME, Option
from tracer.core.request import Side, SourceKind


def _claims(source: Any, side: Side) -> bool:
    """As a target, a function that takes nothing builds a module. One that takes a unit is a callback."""
    if not is_function_reference(source):
        torch = sys.modules.get("torch")  # No module can exist before torch is imported.
        return is_checkpoint(source) or (torch is not None and isinstance(source, torch.nn.Module))
    if side == "model" or _claims(function := load_function(source), side):
        return True
    try:
        (signature := inspect.signature(function)).bind()
    except (TypeError, ValueError):
        return False
    return not any(one.kind is one.VAR_POSITIONAL for one in signature.parameters.values())


_DEVICE = Option(
    *("DEVICE", "Where a PyTorch model runs: cpu, cuda or cuda:N.", str, RUNTIME),
    commands=(*JUDGING, "capture"),
    misuse="is for PyTorch models; an ONNX target takes a --provider",
)
_BITS = Option(
    *("LIST", "The widths that a PyTorch layer may get (4,8,16)."),
    commands=["plan"],
    misuse="is for a PyTorch model with --recipe int4-weights or int8-weights",
)
KIND = SourceKind(
    "module",
    _claims,
    "tracer.backends.torch.backend:TorchBackend",
    {"device": _DEVICE, "bits": _BITS},
    packages="torch onnxscript",
)
