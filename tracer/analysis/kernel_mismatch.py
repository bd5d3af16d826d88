"""Decides whether a result differs from the emulation by more than rounding ties explain."""

import math
from collections.abc import Sequence

import numpy as np

from tracer.core.protocols import Arrays, Point
from tracer.metrics.stats import Sums

_FLOAT_NOISE = 2e-5  # rel-L2 between two correct FP32 kernels that add in different orders


def output_step(points: Sequence[Point], emulated: Arrays) -> float | None:
    """The step of the unit's output, where that is rounded to evenly spaced values under one scale."""
    for point in reversed(points):
        if point.role == "output" and point.rounder.significant_bits <= 8 and point.tensor in emulated:
            grid = (
                point.rounder.grid(np.asarray(emulated[point.tensor]).reshape(-1)[:1])
                if _is_per_tensor(point)
                else None
            )
            return float(grid.step.max()) if grid is not None and grid.smallest_normal is None else None
    return None


def _is_per_tensor(point: Point) -> bool:
    return np.size(getattr(point.rounder, "scale", ())) == 1


def departs(
    against_emulated: Sums, against_golden: Sums, emulated: Sums, step: float | None, spare_roundings: int = 0
) -> bool:
    """`emulated` is the emulation against golden. A result that is better than the emulation is no fault."""
    if against_emulated.is_broken and against_golden.is_broken and not emulated.is_broken:
        return True
    if not against_emulated.error or against_emulated.is_broken:
        return False
    if against_emulated.flips is not None:
        return against_golden.error > emulated.error
    if step:
        # A tie moves a value by one step, and so does QLinearSoftmax. Truncation moves half of all values.
        # Half may also be ties, as in a sum at twice its inputs' scale, but those end no further from golden.
        all_steps = against_emulated.count * step**2
        is_biased = against_emulated.error > 0.3 * all_steps and against_golden.error > emulated.error + 0.1 * all_steps
        return against_emulated.max_abs > 1.5 * step or (is_biased and against_emulated.count > 100)
    difference, expected = math.sqrt(against_emulated.error), math.sqrt(emulated.error)
    noise = _FLOAT_NOISE * math.sqrt(emulated.power)
    # A further rounding adds about a third to the squared error of three. Few values give a rough estimate of that.
    allowed = 1.21 + spare_roundings * (0.4 + 8 / math.sqrt(max(emulated.count, 1)))
    return difference > 0.4 * expected + noise and against_golden.error > allowed * emulated.error
