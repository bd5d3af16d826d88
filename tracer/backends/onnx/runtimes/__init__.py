"""What runs an ONNX model: ONNX Runtime with its providers, and OpenVINO."""
