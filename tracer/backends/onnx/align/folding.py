"""What an optimizer makes of a Conv and the constants after it, where that leaves the range of their type."""

from collections.abc import Collection

import numpy as np

from tracer.backends.onnx.graph.graph import Graph, Node


def folding_overflow(graph: Graph, nodes: Collection[Node]) -> str | None:
    """A sentence, if folding one of these nodes into the Conv before it overflows."""
    for node in nodes:
        conv = next((graph.producers[name] for name in node.reads if name in graph.producers), None)
        if conv is None or conv.op != "Conv" or not all(name in graph.constants for name in conv.reads[1:]):
            continue
        weight = graph.constants[conv.inputs[1]]
        if weight.dtype != np.float16 or (folded := _factor_and_shift(graph, node, len(weight))) is None:
            continue
        factor, shift = folded
        bias = graph.constants[conv.inputs[2]].astype(np.float64) if conv.input(2) else 0
        peaks = {"bias": bias * factor + shift, "weight": np.abs(weight).reshape(len(weight), -1).max(1) * factor}
        for what, values in peaks.items():
            if (peak := np.abs(values).max()) > (largest := float(np.finfo(np.float16).max)):
                return (
                    f"Folding {node.name} into {conv.name} makes a {what} of {peak:,.0f}, "
                    f"which overflows the {largest:,.0f} that fp16 holds."
                )
    return None


def _factor_and_shift(graph: Graph, node: Node, channels: int) -> tuple[np.ndarray, np.ndarray] | None:
    constants = [graph.constants[name].astype(np.float64).ravel() for name in node.inputs if name in graph.constants]
    if len(constants) != len(node.inputs) - 1 or any(values.size not in (1, channels) for values in constants):
        return None
    if node.op == "BatchNormalization":
        scale, offset, mean, variance = constants
        factor = scale / np.sqrt(variance + node.attribute("epsilon", 1e-5))
        return factor, offset - mean * factor
    if node.op == "Add":
        return np.ones(1), constants[0]
    return (constants[0], np.zeros(1)) if node.op == "Mul" else None
