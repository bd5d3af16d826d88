"""For providers that compile a graph: they leave every node with a free dimension to the CPU."""

import threading
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tracer.backends.onnx.runtimes.protocols import Runnable

Run = Callable[[Mapping[str, Any]], dict[str, Any]]
_Shapes = tuple[tuple[str, tuple[int, ...]], ...]

_MOST_KEPT = 3  # each compiled program holds the weights
_COMPILING = threading.Lock()  # providers do not promise that two threads may compile at once


def compiled_by_shape(model: Runnable, compile_model: Callable[[onnx.ModelProto], Run]) -> Run:
    """Compiles the model when it first meets inputs of some shapes, with its dimensions fixed to those."""
    source = model.read_bytes() if isinstance(model, Path) else model
    content = source if isinstance(source, bytes) else source.SerializeToString()

    @lru_cache(_MOST_KEPT)
    def compiled(shapes: _Shapes) -> Run:
        return compile_model(_with_shapes(onnx.ModelProto.FromString(content), dict(shapes)))

    def run(feed: Mapping[str, Any]) -> dict[str, Any]:
        shapes = tuple(sorted((name, value.shape) for name, value in feed.items() if isinstance(value, np.ndarray)))
        with _COMPILING:
            program = compiled(shapes)
        return program(feed)

    return run


def _with_shapes(model: onnx.ModelProto, shapes: Mapping[str, tuple[int, ...]]) -> onnx.ModelProto:
    """A dimension that the model fixes stays, so that the runtime still refuses data that does not fit it."""
    for value in model.graph.input:
        if value.name in shapes and value.type.HasField("tensor_type"):
            tensor = value.type.tensor_type
            if not tensor.HasField("shape"):
                tensor.shape.SetInParent()
                tensor.shape.dim.extend(onnx.TensorShapeProto.Dimension() for _ in shapes[value.name])
            for dim, size in zip(tensor.shape.dim, shapes[value.name], strict=False):
                if dim.dim_value <= 0:
                    dim.dim_value = size
    return model
