"""Targets that pair with an FP32 module by the paths of its parts."""
