"""ONNX models and targets, behind `tracer.core.protocols`.

Imports run one way: internals.py, graph, runtimes, golden, opening, align, quantize, edit, then the other files here.
"""
