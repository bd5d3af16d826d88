"""Which ONNX operators hold values of their own inside an fp16 kernel, and those values for one run of a node."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from emulators import inner_values as inner
from emulators import kernel_facts as facts
from emulators.arithmetic import Linear
from emulators.inner_values import AxisSums, InnerValues, SumKind
from emulators.kernel_facts import KernelFact
from tracer.backends.onnx.graph.graph import Node
from tracer.backends.onnx.graph.ops import MATMULS_AND_CONVS, reduction_of
from tracer.backends.onnx.runtimes.interpreter import Interpreter

_REDUCTIONS: Mapping[str, tuple[KernelFact, SumKind]] = {
    "ReduceMean": (facts.MEAN, inner.PLAIN_MEAN),
    "ReduceSum": (facts.SUM, inner.PLAIN_SUM),
    "ReduceL1": (facts.SUM, inner.L1_NORM),
    "ReduceLogSum": (facts.SUM, inner.LOG_SUM),
    "ReduceL2": (facts.SQUARES, inner.L2_NORM),
    "ReduceSumSquare": (facts.SQUARES, inner.SUM_OF_SQUARES),
    "ReduceLogSumExp": (facts.EXPONENTIALS, inner.LOG_SUM_EXP),
}
_SOFTMAXES = {"Softmax": inner.SOFTMAXES, "LogSoftmax": inner.LOG_SOFTMAXES}
_STASHING = {"LayerNormalization": inner.OVER_DEVIATION, "RMSNormalization": inner.OVER_L2_NORM}
_FACTS: Mapping[str, KernelFact] = {
    **{op: fact for op, (fact, _) in _REDUCTIONS.items()},
    **dict.fromkeys(_SOFTMAXES, facts.SOFTMAX),
    **dict.fromkeys((*MATMULS_AND_CONVS, "Einsum"), facts.PRODUCT),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool"), facts.POOL),
    **dict.fromkeys(("Softplus", "Mish"), facts.SOFTPLUS),
    "CumSum": facts.SUM,
}
_ONE_AXIS_SOFTMAX = 13  # before this opset, a Softmax takes all axes from its own on


def fact_of(node: Node) -> KernelFact | None:
    """What is known of the inside of this node, where it computes in fp16."""
    if node.domain not in ("", "ai.onnx"):
        return None
    if node.op in _STASHING:
        return facts.VARIANCE if node.attribute("stash_type") == onnx.TensorProto.FLOAT16 else None
    return _FACTS.get(node.op)


def inner_values(node: Node, values: Mapping[str, Any], interpreter: Interpreter) -> InnerValues | None:
    """`values` has the node's inputs. None where nothing is summed."""
    x = values[node.inputs[0]]
    if x.dtype != np.float32 or not x.size:
        return None
    if node.op in _REDUCTIONS:
        axes = np.ravel(values[node.input(1)] if node.input(1) else node.attribute("axes", ())).tolist()
        if not axes and node.attribute("noop_with_empty_axes"):
            return None
        return AxisSums(_REDUCTIONS[node.op][1], x, tuple(axes or range(x.ndim)))
    if node.op in _SOFTMAXES and interpreter.opset >= _ONE_AXIS_SOFTMAX:
        return AxisSums(_SOFTMAXES[node.op], x, (node.attribute("axis", -1),))
    if kind := _SOFTMAXES.get(node.op) or _STASHING.get(node.op):
        first = node.attribute("axis", 1 if node.op in _SOFTMAXES else -1)
        return AxisSums(kind, x, tuple(range(first % x.ndim, x.ndim)))
    if node.op in ("AveragePool", "GlobalAveragePool"):
        means = interpreter.run_node(node, values)[node.outputs[0]]
        return inner.pool_sums(x, means, tuple(node.attribute("kernel_shape", x.shape[2:])))
    if node.op == "CumSum":
        return inner.RunningSums(x, int(values[node.inputs[1]].item()), bool(node.attribute("reverse")))
    if node.op == "Softplus":
        return inner.Exponentials(x)
    if node.op == "Mish":
        return inner.Exponentials(x, lambda softplus: x * np.tanh(softplus))
    return _product_sums(node, values, interpreter)


def _product_sums(node: Node, values: Mapping[str, Any], interpreter: Interpreter) -> InnerValues | None:
    if node.op == "Einsum":
        reduction = inner.einsum_reduction(node.attribute("equation").decode())
    else:
        reduction = reduction_of(node, values[node.inputs[1]].ndim)
    if reduction is None:
        return None
    unscaled = replace(node, attributes=tuple(one for one in node.attributes if one.name != "alpha"))
    x, w = (values[name] for name in node.inputs[:2])
    return inner.ProductSums(without_bias(unscaled, interpreter), x, w, reduction, node.attribute("alpha", 1.0))


def without_bias(node: Node, interpreter: Interpreter) -> Linear:
    """A MatMul, Gemm or Conv as a function of its two operands."""
    # Before opset 11 a Gemm must have a bias.
    bare = replace(node, inputs=("x", "w", "zero")[: 3 if node.op == "Gemm" else 2])

    def linear(x: np.ndarray, w: np.ndarray) -> np.ndarray:
        return interpreter.run_node(bare, {"x": x, "w": w, "zero": np.zeros(1, np.float32)})[node.outputs[0]]

    return linear
