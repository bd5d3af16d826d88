"""An ONNX export, float or quantized, as the target of its PyTorch source."""

from tracer.backends.torch.exports.aligning import export_boundary, fitted_to, with_export

__all__ = ["export_boundary", "fitted_to", "with_export"]
