"""The list of backends. A new one is a folder and a line here. Importing this package loads no framework."""

from tracer.backends import device, gguf, litert, onnx, torch
from tracer.core.request import SourceKind

# The first kind that claims a source gets it, and ONNX takes all that is left.
KINDS: list[SourceKind] = [
    gguf.KIND,
    litert.KIND,
    device.CAPTURE,
    torch.KIND,
    device.CALLBACK,
    device.DUMP,
    onnx.KIND,
]
CAPTURE = device.CAPTURE


def register_backend(kind: SourceKind) -> None:
    """Adds a backend from outside. It is asked before the others."""
    KINDS.insert(0, kind)
