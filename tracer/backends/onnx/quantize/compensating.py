"""Rounds a Conv's weights as GPTQ does: each one's error is made up for by those that are not rounded yet.

Neighbouring pixels and channels are correlated, so most of the error can be moved to where the inputs have little
energy. That includes their mean, so it does the work of bias correction too. The scales and the kernels stay the same.
"""

import math
from collections import defaultdict

import numpy as np
import onnx_ir as ir

from emulators.affine import INT8, UINT8
from emulators.compensation import compensated
from tracer.backends.onnx.graph.writing import GraphWriter, float_weight, shape_of, tidy
from tracer.backends.onnx.quantize.ranges import Ranges
from tracer.backends.onnx.quantize.selecting import Selection
from tracer.core.recipes import REDUCED

_PEAK_CODES = {REDUCED: 64, INT8: 127, UINT8: 127.5}  # where ONNX Runtime's quantizer puts the largest weight
_MOST_INPUTS = 1280  # of one output; time and memory grow with its square, and wide layers average their errors out
_PATCHES_A_BATCH = 1024
_DAMPING = 0.01  # of the mean energy, added to each input's, so that a few samples are not trusted too far


def compensate(model: ir.Model, selection: Selection, calibration: Ranges) -> None:
    readers: dict[str, list[ir.Node]] = defaultdict(list)
    for node in model.graph:
        format = selection.weight_format(node) if node.op_type == "Conv" else None
        if format and format.format in _PEAK_CODES and math.prod(shape_of(node.inputs[1])[1:]) <= _MOST_INPUTS:
            assert node.inputs[0] is not None
            readers[f"{node.inputs[0].name}"].append(node)
    moments: dict[ir.Node, np.ndarray] = {}

    def see(name: str, value: np.ndarray) -> None:
        for node in readers[name]:
            if (patches := _patches(node, value)) is not None:
                moments[node] = moments.get(node, 0) + patches.swapaxes(1, 2) @ patches

    calibration.stream(model, set(readers), see)
    writer = GraphWriter(model)
    for node in (node for nodes in readers.values() for node in nodes if node in moments):
        weight, format, moment = float_weight(node.inputs[1]), selection.weight_format(node), moments.pop(node)
        assert weight is not None and format is not None
        if np.isfinite(moment).all():
            rows = weight.numpy().reshape(len(moment), -1, moment.shape[1])
            peaks = np.abs(rows).max(None if format.axis is None else -1, keepdims=True)
            rounded = _rounded(rows, moment, peaks, _PEAK_CODES[format.format])
            node.replace_input_with(1, writer.constant(f"{weight.name}_gptq", rounded.reshape(weight.shape.numpy())))
    tidy(model)


def _patches(conv: ir.Node, value: np.ndarray) -> np.ndarray | None:
    """Some of what the kernel meets, as [groups, patches, inputs of one output]. Strides and padding hardly matter."""
    kernel = shape_of(conv.inputs[1])[2:]
    dilations = conv.attributes.get_ints("dilations") or [1] * len(kernel)
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilations, strict=True)]
    if not value.size or any(span > size for span, size in zip(spans, value.shape[2:], strict=True)):
        return None
    windows = np.lib.stride_tricks.sliding_window_view(value, spans, tuple(range(2, value.ndim)))
    taps = [slice(None, None, gap) for gap in (*[1] * value.ndim, *dilations)]
    windows = np.moveaxis(windows[tuple(taps)], 1, value.ndim - 1)
    places = windows.shape[: value.ndim - 1]
    picks = np.random.default_rng(0).permutation(math.prod(places))[:_PATCHES_A_BATCH]
    groups = conv.attributes.get_int("group", 1) or 1
    return windows[np.unravel_index(picks, places)].reshape(len(picks), groups, -1).swapaxes(0, 1)


def _rounded(rows: np.ndarray, moment: np.ndarray, peaks: np.ndarray, peak_code: float) -> np.ndarray:
    """`rows` is [groups, outputs, inputs]. The largest weights stay as they are, so the quantizer finds their scale."""
    size = moment.shape[1]
    energy = np.trace(moment, axis1=1, axis2=2).astype(np.float64)[:, None, None] / size
    damped = moment + np.eye(size) * np.where(energy > 0, _DAMPING * energy, 1)
    step, limit = np.where(peaks > 0, peaks, 1)[..., 0] / peak_code, math.floor(peak_code)
    is_peak = np.abs(rows) == peaks

    def round_column(at: int, wanted: np.ndarray) -> np.ndarray:
        return np.where(is_peak[..., at], rows[..., at], np.clip(np.rint(wanted / step), -limit, limit) * step)

    return np.ascontiguousarray(compensated(rows, damped, round_column))
