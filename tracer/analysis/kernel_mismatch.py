"""Decides whether a result differs from the emulation by more than rounding ties explain."""

import math
from collections.abc import Sequence

import numpy as np

from tracer.analysis import thresholds
from tracer.core.protocols import Arrays, Point
from tracer.metrics.stats import Sums


def output_step(points: Sequence[Point], emulated: Arrays) -> float | None:
    """The step of the unit's output, where that is rounded to evenly spaced values under one scale."""
    for point in reversed(points):
        if point.role == "output" and point.rounder.significant_bits <= 8 and point.tensor in emulated:
            if point.rounder.encoding.static_scales != 1:
                return None
            grid = point.rounder.grid(np.asarray(emulated[point.tensor]).reshape(-1)[:1])
            return float(grid.step.max()) if grid.smallest_normal is None else None
    return None


def is_mismatch(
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
        # Truncation moves half of all values. Half may also be ties, as in a sum at twice its inputs' scale, but
        # those end no further from golden.
        all_steps = against_emulated.count * step**2
        is_biased = (
            against_emulated.count > thresholds.BIASED_VALUES
            and against_emulated.error > thresholds.BIASED_SHARE * all_steps
            and against_golden.error > emulated.error + thresholds.BIASED_EXCESS * all_steps
        )
        return is_biased or against_emulated.max_abs > thresholds.TIE_STEPS * step
    noise = thresholds.FLOAT_NOISE * math.sqrt(emulated.power)
    is_far = math.sqrt(against_emulated.error) > thresholds.FLOAT_MISMATCH * math.sqrt(emulated.error) + noise
    spare = thresholds.SPARE_EXCESS + thresholds.SPARE_SCATTER / math.sqrt(max(emulated.count, 1))
    return is_far and against_golden.error > (thresholds.FLOAT_EXCESS + spare_roundings * spare) * emulated.error
