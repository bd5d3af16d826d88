"""A low-precision graph, read as roundings and paired with the FP32 graph."""
