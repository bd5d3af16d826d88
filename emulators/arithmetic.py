"""How a device multiplies and sums, built from calls to the framework's own exact kernel."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from emulators.floats import FloatFormat, FloatRounder
from emulators.pieces import as_float32

Fidelity = Literal["LoFi", "HiFi2", "HiFi3", "HiFi4"]
Linear = Callable[[np.ndarray, np.ndarray], np.ndarray]

# Mantissa bits that the first pass reads of an operand, and that all passes read together.
_WEIGHT_BITS, _INPUT_BITS = (4, 9), (6, 10)
_INT16 = np.iinfo(np.int16)

# Two products of 255 and a weight's code fit in an int16 while the code keeps within this, as 7-bit weights do.
_LARGEST_SAFE_CODE = 64


@dataclass(frozen=True)
class Arithmetic:
    """The default is exact: full products, summed in float32."""

    fidelity: Fidelity | None = None  # how many passes a narrow multiplier makes
    accumulator: FloatRounder | None = None
    chunk: int = 16  # products that are summed exactly between two roundings of the accumulator
    saturate_pairs: bool = False  # of integer codes: each two neighbouring products are summed in an int16

    def __post_init__(self) -> None:
        if self.chunk < 1:
            raise ValueError(f"chunk is {self.chunk}; it must be 1 or more")
        if self.saturate_pairs and (self.fidelity or self.accumulator):
            raise ValueError("saturate_pairs is for integer kernels; leave out fidelity and accumulator")

    @property
    def is_exact(self) -> bool:
        return not (self.fidelity or self.accumulator or self.saturate_pairs)

    @property
    def label(self) -> str:
        words = (
            f"{self.fidelity} multiplier" if self.fidelity else "",
            f"{self.accumulator.label} accumulator rounded every {self.chunk} products" if self.accumulator else "",
            "pairs of products saturating in int16" if self.saturate_pairs else "",
        )
        return ", ".join(filter(None, words)) or "exact"


EXACT = Arithmetic()


@dataclass(frozen=True)
class Reduction:
    """The axes that a MatMul or Conv sums over. The default is that of `x @ w`."""

    x_axis: int = -1
    w_axis: int = -2
    groups: int = 1  # of a grouped convolution
    window_axes: int = 0  # how many of the weight's last axes are a convolution's window


def product(arithmetic: Arithmetic, linear: Linear, x: np.ndarray, w: np.ndarray, reduction: Reduction) -> np.ndarray:
    """`linear(x, w)` as a device with this arithmetic computes it.

    `linear` is the FP32 MatMul or Conv without its bias, and must accept operands whose summed axis is shorter.
    The operands come already rounded to their formats. Under `saturate_pairs` they are the stored integer codes,
    zero points not taken off, and the result is in float64, which holds any int32.
    """
    x, w = as_float32(x), as_float32(w)
    if arithmetic.is_exact or not x.size or not w.size:
        return linear(x, w)
    with np.errstate(all="ignore"):
        if arithmetic.saturate_pairs:
            pairs = (np.clip(linear(*pair), _INT16.min, _INT16.max) for pair in chunks(x, w, reduction, 2))
            return np.asarray(sum(pairs, np.zeros((), np.float64)))
        passes = _passes(arithmetic.fidelity, x, w)
        total = np.zeros((), np.float32)
        if arithmetic.accumulator is None:
            return np.asarray(sum((linear(*operands) for operands in passes), total))
        for chunk in zip(*(chunks(*operands, reduction, arithmetic.chunk) for operands in passes), strict=True):
            for operands in chunk:
                total = arithmetic.accumulator.round(total + linear(*operands))
        return total


def _passes(fidelity: Fidelity | None, x: np.ndarray, w: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """The operands of each pass that adds something."""
    if fidelity is None:
        return [(x, w)]
    (x_high, x_low), (w_high, w_low) = _split(x, *_INPUT_BITS), _split(w, *_WEIGHT_BITS)
    later = [(x_high, w_low), (x_low, w_high), (x_low, w_low)][: get_args(Fidelity).index(fidelity)]
    return [(x_high, w_high), *((a, b) for a, b in later if a.any() and b.any())]


def _split(values: np.ndarray, high_bits: int, all_bits: int) -> tuple[np.ndarray, np.ndarray]:
    high = _cut(values, high_bits)
    return high, np.where(np.isfinite(high), _cut(values, all_bits) - high, 0)


def _cut(values: np.ndarray, mantissa_bits: int) -> np.ndarray:
    format = FloatFormat("multiplier port", mantissa_bits, -126, (2 - 2.0**-mantissa_bits) * 2.0**127)
    return FloatRounder(format, "truncate", flush_to_zero=True).round(values)


def chunks(x: np.ndarray, w: np.ndarray, reduction: Reduction, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Operands whose products add up to the whole, each with at most `size` terms in an output.

    Channels are sliced. A window cannot be without moving the output, so its other positions are set to zero.
    """
    x_axis, w_axis = (reduction.x_axis if x.ndim > 1 else 0), (reduction.w_axis if w.ndim > 1 else 0)
    depth = x.shape[x_axis] // reduction.groups
    window = w.shape[w.ndim - reduction.window_axes :]
    positions = np.arange(math.prod(window)).reshape(window)
    together = max(1, size // depth)
    for first in range(0, positions.size, together):
        masked = w if together >= positions.size else np.where(positions // together == first // together, w, 0)
        for start in range(0, depth, size):
            yield _channels(x, x_axis, depth, start, size), _channels(masked, w_axis, depth, start, size)


def _channels(values: np.ndarray, axis: int, depth: int, start: int, size: int) -> np.ndarray:
    """The same run of channels out of each group of `depth`."""
    if size >= depth:
        return values
    return values.take(np.arange(values.shape[axis]).reshape(-1, depth)[:, start : start + size].ravel(), axis)


def can_saturate(weight_codes: np.ndarray) -> bool:
    """Whether these signed codes can overflow a kernel that adds pairs of products with uint8 in an int16."""
    return bool(weight_codes.min(initial=0) < -_LARGEST_SAFE_CODE or weight_codes.max(initial=0) > _LARGEST_SAFE_CODE)
