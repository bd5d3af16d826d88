"""Tells rounding from real differences between a unit and its counterpart, and puts the latter in words.

Whether a difference matters is for the measurements to say: a fused operator differs, and is no fault.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from emulators.affine import Affine
from emulators.rounder import Rounder
from tracer.backends.onnx.golden.weights import Scaled
from tracer.backends.onnx.graph import ops
from tracer.backends.onnx.graph.graph import Node

# ONNX Runtime's fp16 converters move constants from outside this range to its ends.
_MOVED_BELOW, _MOVED_ABOVE = 1e-7, 1e4
# Codes that were chosen to suit the data are off by a step in both directions, and never so many in the same one.
_SHIFTED_SHARE, _SHIFTED_VALUES = 0.9, 16


def distance(got: Any, expected: Any) -> float:
    """rel-L2 on a probe; infinite for values that cannot be the same tensor."""
    if not isinstance(got, np.ndarray) or not isinstance(expected, np.ndarray) or got.shape != expected.shape:
        return np.inf
    if got.dtype.kind != "f" or expected.dtype.kind != "f":
        return 0.0 if np.array_equal(got, expected) else np.inf
    with np.errstate(all="ignore"):
        error, power = sum_of_squares(got - expected), sum_of_squares(expected)
        if not np.isfinite(error + power):
            finite = np.isfinite(expected)
            error = sum_of_squares(np.where(got == expected, 0, got.astype(np.float64) - expected))
            power = sum_of_squares(expected[finite])
        ratio = np.sqrt(error / power) if error else 0.0
    return np.inf if np.isnan(ratio) else float(ratio)


def sum_of_squares(values: np.ndarray) -> np.float64:
    return np.einsum("i,i", values.reshape(-1), values.reshape(-1), dtype=np.float64)


def is_rounding_of(stored: np.ndarray, rounder: Rounder | None, exact: np.ndarray) -> bool:
    """Allows for quantizers that break ties another way, or choose codes to suit the data, as GPTQ does."""
    if rounder is None:
        return np.array_equal(stored, exact, equal_nan=True)
    with np.errstate(all="ignore"):
        grid = rounder.grid(exact)
        if grid.step.size == 1 and _largest_gap(stored, exact) <= 0.51 * grid.step:
            return True
        nearest = rounder.round(exact)
        if np.array_equal(stored, nearest):
            return True
        if shifted_codes(stored, rounder, exact):
            return False
        off = np.where(stored == nearest, 0, np.abs(stored - nearest))
        if grid.smallest_normal is not None:
            tiny = np.maximum(np.abs(exact), np.abs(stored)) <= 2 * _MOVED_BELOW
            huge = np.minimum(exact * np.sign(exact), stored * np.sign(exact)) >= _MOVED_ABOVE
            off = np.where(tiny | huge, 0, off)
        steps = off / (grid.step + 1e-6 * np.abs(exact))
        return bool(steps.max(initial=0) <= 1.01 or (steps.max() <= 8 and np.mean(steps**2) <= 0.6))


def shifted_codes(stored: np.ndarray, rounder: Rounder | None, exact: np.ndarray) -> str | None:
    """In words, if a whole weight or some of its channels are off by whole steps, as under a wrong zero point."""
    if not isinstance(rounder, Affine) or rounder.format.bits > 16:
        return None
    with np.errstate(all="ignore"):
        steps = (stored - exact) / rounder.grid(exact).step.astype(np.float32)
    shifts = np.where(np.abs(steps) > 0.501, np.rint(steps), 0)
    channels = [] if rounder.axis is None else range(exact.ndim) if rounder.block_size else [rounder.axis]
    for axis in (None, *channels):
        rows = shifts.reshape(1, -1) if axis is None else np.moveaxis(shifts, axis, 0).reshape(exact.shape[axis], -1)
        if rows.shape[1] < _SHIFTED_VALUES:
            continue
        usual = np.rint(rows.mean(1, keepdims=True))
        (found,) = np.nonzero((usual[:, 0] != 0) & ((rows == usual).mean(1) >= _SHIFTED_SHARE))
        if found.size:
            shift, zero_points = int(usual[found[0], 0]), rounder.zero_point.ravel()
            where = "" if axis is None else f" in {found.size} of its {len(rows)} channels, first in {found[0]}"
            if rounder.block_size and np.unique(zero_points).size > 1:
                return f"is off by {-shift}{where}"
            given = int(zero_points[found[0] if zero_points.size == len(rows) else 0])
            return f"is {given}, not {given + shift}{where}"
    return None


def _largest_gap(first: np.ndarray, second: np.ndarray, piece: int = 2**16) -> float:
    first, second = first.ravel(), second.ravel()
    gaps = [np.abs(first[at : at + piece] - second[at : at + piece]).max() for at in range(0, first.size, piece)]
    return float(np.max(gaps, initial=0))


def describe_weight(name: str, stored: np.ndarray, exact: np.ndarray) -> str:
    if exact.size == 1:
        return f"the constant {name!r} is {exact.item():.6g} in the model and {stored.item():.6g} in the target"
    if not exact.any():
        return f"{name!r} is all zeros in the model, and reaches {np.abs(stored).max():.3g} in the target"
    error = distance(stored, exact)
    gain = float(np.vdot(stored, exact) / np.vdot(exact, exact))
    if gain and distance(stored, exact * gain) < error / 5:
        return f"the target's weight is {gain:.3g} times {name!r}"
    return f"the target's weight differs from {name!r} by rel-L2 {error:.2g}, more than rounding explains"


def describe_nodes(ours: Sequence[Node], theirs: Sequence[Node], output_rounders: Sequence[Rounder]) -> list[str]:
    sentences = []
    missing = Counter(node.op for node in ours) - Counter(node.op for node in theirs)
    extra = Counter(node.op for node in theirs) - Counter(node.op for node in ours)
    has_range = bool(output_rounders) and isinstance(output_rounders[-1], Scaled)
    for node in ours:
        if node.op in missing and node.op in ops.CLAMPS and has_range:
            grid = output_rounders[-1].grid(np.zeros((1,) * 6, np.float32))
            if node.op == "Clip" or grid.low.min() < 0:
                sentences.append(
                    f"the target has no {node.op} for {node.name!r}, and the range that stands in for it "
                    f"is {grid.low.min():.3g} to {grid.high.max():.3g}"
                )
        elif node.op in missing:
            sentences.append(f"the target has no {node.op} for {node.name!r}")
        elif len(twins := [other for other in theirs if other.op == node.op]) == 1:
            for name in sorted({attribute.name for attribute in node.attributes + twins[0].attributes}):
                values = node.attribute(name, "the default"), twins[0].attribute(name, "the default")
                if values[0] != values[1] and all(
                    isinstance(value, int | float | list | str | bytes) for value in values
                ):
                    sentences.append(
                        f"{name} of {node.name!r} is {values[0]} in the model and {values[1]} in the target"
                    )
    return sentences + [f"the target has an extra {node.op}, {node.name!r}" for node in theirs if node.op in extra]
