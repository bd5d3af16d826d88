"""The one analysis, written against `tracer.core.protocols`. Imports neither onnx nor torch."""
