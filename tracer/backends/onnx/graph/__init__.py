"""ONNX files, and the flat graph that is read from them."""
