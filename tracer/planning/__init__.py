"""Chooses what to keep in float. Written against tracer.core.protocols: it knows neither ONNX nor PyTorch."""
