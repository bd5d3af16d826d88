"""Asks a provider what it does, with tiny models: that it is listed does not mean that it runs."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from onnx import parser

from tracer.backends.onnx.runtimes.protocols import Runtime
from tracer.core.errors import CannotRun

_HEADER = '<ir_version: 8, opset_import: ["": 17]>'
# An NPU may take only the quantized Conv, and a GPU only the float nodes.
_ORDINARY = """
probe (float[1, 1, 2, 2] x) => (float[1, 1, 2, 2] y)
<float scale = {0.5}, uint8 zero = {128}, uint8[1, 1, 1, 1] codes = {130}> {
    positive = Sigmoid(x)
    x_codes = QuantizeLinear(positive, scale, zero)
    x_rounded = DequantizeLinear(x_codes, scale, zero)
    weight = DequantizeLinear(codes, scale, zero)
    sums = Conv(x_rounded, weight)
    y_codes = QuantizeLinear(sums, scale, zero)
    y = DequantizeLinear(y_codes, scale, zero)
}"""
_OVERFLOWING = """
probe (float16[1, 8] x, float16[1, 8] small) => (float16[1, 8] y) {
    square = Mul(x, x)
    y = Mul(square, small)
}"""


def require_a_node(runtime: Runtime) -> None:
    """Raises CannotRun unless the provider runs some part of an ordinary model."""
    with _without_stdout():  # Qualcomm's library prints a line as it starts
        session = runtime.load(parser.parse_model(_HEADER + _ORDINARY))
        session.run({"x": np.zeros((1, 1, 2, 2), np.float32)})
    if not session.placement.on_provider:
        raise CannotRun("it leaves every node of a test model to the CPU")


def hides_fp16_overflow(runtime: Runtime) -> bool:
    """300 squared is past fp16's range, so a 256th of it comes out right only in wider arithmetic."""
    feed = {"x": np.full((1, 8), 300, np.float16), "small": np.full((1, 8), 1 / 256, np.float16)}
    try:
        result = runtime.load(parser.parse_model(_HEADER + _OVERFLOWING)).run(feed)["y"]
    except CannotRun:
        return False
    return bool(np.allclose(result, 300**2 / 256, rtol=0.01))


@contextmanager
def _without_stdout() -> Iterator[None]:
    if sys.stdout is None:
        yield
        return
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
