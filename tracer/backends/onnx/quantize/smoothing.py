"""SmoothQuant: divides each input channel of a MatMul by a factor, and multiplies the weight's row by it.

The function stays the same, and a few large channels no longer set the scale for all the others.
"""

from collections import defaultdict
from functools import partial

import numpy as np
import onnx_ir as ir

from tracer.backends.onnx.graph.writing import GraphWriter, float_weight, shape_of, tidy
from tracer.backends.onnx.quantize.ranges import Ranges
from tracer.backends.onnx.quantize.selecting import Selection

# The division takes time too. It is left out where no channel is so many times the median one.
_LEAST_OUTLIER = 4


def smooth(model: ir.Model, selection: Selection, strength: float, calibration: Ranges) -> None:
    """`strength` is the share of the imbalance that the weights take over."""
    readers: dict[ir.Value, list[ir.Node]] = defaultdict(list)
    for node in model.graph:
        if node.op_type == "MatMul" and _is_quantized(node, selection):
            assert node.inputs[0] is not None
            readers[node.inputs[0]].append(node)
    peaks = calibration.channel_peaks(model, {f"{value.name}" for value in readers})
    writer = GraphWriter(model)
    for value, nodes in readers.items():
        found = peaks.get(f"{value.name}")
        if found is None or not np.isfinite(found).all() or not found.max() > _LEAST_OUTLIER * np.median(found) > 0:
            continue
        factors = _factors(found, nodes, strength)
        inverse = writer.constant(f"{value.name}_smoothing", 1 / factors)
        # Ranges are kept by name, and this one's depends on the strength.
        smoothed = writer.add(model.graph, "Mul", [value, inverse], f"{value.name}_smoothed{100 * strength:g}")
        for node in nodes:
            weight = node.inputs[1]
            assert weight is not None
            scaled = writer.derived(f"{weight.name}_smoothed", weight, partial(np.multiply, factors[:, None]))
            node.replace_input_with(0, smoothed)
            node.replace_input_with(1, scaled)
    tidy(model)


def _is_quantized(node: ir.Node, selection: Selection) -> bool:
    has_matrix = float_weight(node.inputs[1]) is not None and len(shape_of(node.inputs[1])) == 2
    return has_matrix and selection.weight_format(node) is not None and selection.format(node, "input") is not None


def _factors(peaks: np.ndarray, nodes: list[ir.Node], strength: float) -> np.ndarray:
    weights = [tensor.numpy() for node in nodes if (tensor := float_weight(node.inputs[1])) is not None]
    rows = np.max([np.abs(weight).max(1) for weight in weights], 0)
    # A channel that was quiet in these samples may be loud in others, so none is raised past the median one's factor.
    peaks, rows = np.maximum(peaks, np.median(peaks)), np.maximum(rows, np.median(rows) or 1)
    factors = peaks**strength / rows ** (1 - strength)
    return (factors / np.median(factors)).astype(np.float32)
