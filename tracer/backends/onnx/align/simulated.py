"""Weights that were quantized and then saved as floats, as tools that only simulate a format leave them."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from emulators.affine import Affine, DynamicAffine, IntFormat
from emulators.floats import BF16, FP16, FloatRounder
from emulators.rounder import Rounder
from tracer.backends.onnx.align.differences import is_rounding_of, sum_of_squares

_BITS, _GROUP_SIZES = (2, 3, 4, 5, 6, 8), (16, 32, 64, 128)
_FEWEST_VALUES = 64  # fewer may lie on some grid by chance
_ON_GRID = 0.01  # of a step: a scale may have been kept in fp16, and a tool may divide in another order
_MOVED_CODES = 3  # times the error of rounding to nearest, the most that codes chosen to suit the data have
_SAMPLED_CHANNELS, _SAMPLED_VALUES = 4, 4096  # most formats are ruled out on these alone


def simulated_rounder(stored: np.ndarray, exact: np.ndarray, channel_axis: int | None) -> Rounder | None:
    """The format whose grid the stored weight lies on, if that weight is the exact one rounded to it."""
    if exact.size < _FEWEST_VALUES or not np.isfinite(stored).all():
        return None
    floats = (FloatRounder(format) for format in (BF16, FP16))
    found = (rounder for rounder in floats if np.array_equal(rounder.round(exact), stored))
    rounder = next(found, None) or next(_integer_grids(stored, exact, channel_axis), None)
    if rounder is None or not is_rounding_of(stored, rounder, exact):
        return None
    # Any few values lie on some grid. If rounding to it would lose far less than the target does, they were changed.
    most = _MOVED_CODES**2 * sum_of_squares(rounder.round(exact) - exact)
    return rounder if sum_of_squares(stored - exact) <= most else None


def _integer_grids(stored: np.ndarray, exact: np.ndarray, channel_axis: int | None) -> Iterator[Affine]:
    """One scale of any size, or min-max scales for each channel or group."""
    if np.unique(stored.ravel()[:_SAMPLED_VALUES]).size <= 2 ** max(_BITS) and (levels := np.unique(stored)).size > 1:
        step = np.diff(levels).min()
        low, high = (round(float(end / step)) for end in (min(levels[0], 0), max(levels[-1], 0)))
        grid = Affine(IntFormat(max((high - low).bit_length(), 2), False), np.asarray(step), np.asarray(-low))
        if grid.format.bits <= max(_BITS) and _lies_on(stored, grid):
            yield grid
    if channel_axis is None or exact.ndim < 2:
        return
    axis = channel_axis % exact.ndim
    few = [weight.take(range(min(_SAMPLED_CHANNELS, weight.shape[axis])), axis) for weight in (stored, exact)]
    groups = [(1 - axis, size) for size in _GROUP_SIZES if exact.ndim == 2 and size < exact.shape[1 - axis]]
    ranges = [(True, False), (True, True), (False, False)]
    for bits, layout, (is_symmetric, is_full) in product(_BITS, [(axis, 0), *groups], ranges):
        fitting = DynamicAffine(IntFormat(bits, is_symmetric), is_symmetric, *layout, is_full)
        if _lies_on(few[0], fitting.fit(few[1])) and _lies_on(stored, grid := fitting.fit(exact)):
            yield grid


def _lies_on(stored: np.ndarray, grid: Affine) -> bool:
    return bool((np.abs(grid.round(stored) - stored) <= _ON_GRID * grid.grid(stored).step).all())
