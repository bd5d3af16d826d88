"""An ONNX export, float or quantized, as the target of its PyTorch source."""

from tracer.backends.torch.exports.aligning import fitted_to, with_export

__all__ = ["fitted_to", "with_export"]
