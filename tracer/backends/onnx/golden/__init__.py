"""The FP32 graph, cut into units and run between rounding points."""
