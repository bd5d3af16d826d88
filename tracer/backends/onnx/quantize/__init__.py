"""Recipes that become real ONNX models, through ONNX Runtime's quantizers."""

from tracer.backends.onnx.quantize.builder import Builder
from tracer.backends.onnx.quantize.recipes import is_buildable, needs_calibration

__all__ = ["Builder", "is_buildable", "needs_calibration"]
