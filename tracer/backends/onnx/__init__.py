"""ONNX models and targets, behind `tracer.core.protocols`."""
