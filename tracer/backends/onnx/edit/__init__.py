"""Carries a plan out on a user's ONNX target, and checks what the runtime makes of the result."""
