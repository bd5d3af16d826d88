"""Recipes that become real ONNX models, through ONNX Runtime's quantizers."""

from tracer.backends.onnx.quantize.builder import Builder
from tracer.backends.onnx.quantize.recipes import BUILDERS, is_buildable, needs_calibration, read_recipe

__all__ = ["BUILDERS", "Builder", "is_buildable", "needs_calibration", "read_recipe"]
