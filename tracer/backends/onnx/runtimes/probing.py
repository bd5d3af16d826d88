"""Asks a provider what it does, with tiny models: that it is listed does not mean that it runs."""

import math

import numpy as np
from onnx import parser

from emulators import kernel_facts as facts
from emulators.kernel_facts import KernelFact
from tracer.backends.onnx.runtimes.protocols import Runtime
from tracer.core.errors import CannotRun
from tracer.core.native_output import silenced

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

# For each kind of kernel: a node whose result fits in fp16, an input on which its inner value does not, and the result.
_INNER_OVERFLOWS = {
    facts.POOL: ("GlobalAveragePool(x)", np.full((1, 1, 16, 16), 1024), 1024),
    facts.MEAN: ("ReduceMean<axes = [1]>(x)", np.full((1, 256), 1024), 1024),
    facts.SUM: ("ReduceLogSum<axes = [1]>(x)", np.full((1, 256), 1024), math.log(2**18)),
    facts.SQUARES: ("ReduceL2<axes = [1]>(x)", np.full((1, 256), 64), 1024),
    facts.EXPONENTIALS: ("ReduceLogSumExp<axes = [1]>(x)", np.full((1, 256), 16), 16 + math.log(256)),
    facts.SOFTMAX: ("LogSoftmax(x)", np.zeros((1, 2**17)), -math.log(2**17)),
    facts.PRODUCT: ("Gemm<transB = 1, alpha = 0.0625>(x, x)", np.full((16, 64), 64), 2**14),
    facts.SOFTPLUS: ("Softplus(x)", np.full((1, 8), 16), 16),
    facts.VARIANCE: ("LayerNormalization<stash_type = 10>(x, x)", np.array([1024, -1024] * 4), 1024),
}
_inner_overflows: dict[tuple[str, KernelFact], bool] = {}  # by the runtime's label


def require_a_node(runtime: Runtime) -> None:
    """Raises CannotRun unless the provider runs some part of an ordinary model."""
    with silenced():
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


def overflows_inside(runtime: Runtime, fact: KernelFact) -> bool:
    """Whether this runtime's fp16 kernels of one kind hold their inner value in fp16. Each kind is tried once."""
    if (key := (runtime.label, fact)) not in _inner_overflows:
        node, x, expected = _INNER_OVERFLOWS[fact]
        model = parser.parse_model(f"{_HEADER} probe (float16{list(x.shape)} x) => (y) {{ y = {node} }}")
        try:
            result = runtime.load(model).run({"x": x.astype(np.float16)})["y"]
            _inner_overflows[key] = not np.allclose(result, expected, rtol=0.1)
        except CannotRun:
            _inner_overflows[key] = False
    return _inner_overflows[key]
