"""PyTorch modules behind the Model protocol. Importing this package needs torch."""

from tracer.core.errors import InputError

try:
    import torch  # noqa: F401
except ImportError as error:
    raise InputError(
        f"A PyTorch model needs torch, which cannot be imported ({error}). Run: pip install torch onnxscript"
    ) from None
