"""Whole models side by side with FP32: how close, how large and how fast. A check runs on these parts too."""
