"""Channels whose largest weight is only a few steps of the scale that they share."""

from collections.abc import Iterator

import numpy as np

from reports.text import number
from tracer.analysis import thresholds
from tracer.analysis.causes.cause import Cause, Symptom
from tracer.analysis.causes.values import PointValues, channel_peaks


class WeightRange(Cause):
    name = "weight_range"
    title = "One scale is too coarse for the weight's small channels"
    remedies = {
        "": "Quantize these weights per channel, or keep them in float.",
        "input": "A scale for each output channel does not help, since the input channels differ. Quantize this "
        "weight per group, equalize it with the layer before, or keep it in float.",
        "weight": "Keep this constant in float; it is small.",
    }
    scattered_kinds = ("output", "input", "weight")

    def in_values(self, values: PointValues) -> Iterator[Symptom]:
        point, rank = values.point, values.exact.ndim
        if point.is_constant and rank > 1 and values.has_even_steps:
            own_axis = (point.channel_axis or 0) % rank
            for axis in dict.fromkeys((own_axis, 0, 1)):
                yield from _uneven(values, axis, "output" if axis == own_axis else "input")
        # In a vector, each value is a channel.
        if (
            point.role == "weight"
            and rank == 1
            and (small := values.small)
            and small.are_crushed
            and not small.underfills
        ):
            evidence = f"a few values of {values.subject} reach {number(small.extreme)} and set the scale; {small.fate}"
            yield Symptom(evidence, "weight", small.figures, is_fallback=True)


def _uneven(values: PointValues, axis: int, side: str) -> Iterator[Symptom]:
    weight, peaks = values.exact, channel_peaks(values.magnitudes / values.grid.step, axis)
    if len(peaks) < 2 or (weight.size < 2 * len(peaks) and weight.ndim == 2) or not peaks.any():
        return
    # Channels that were pruned to zero are exact. Those that a target's own weight has at zero are lost.
    few, quarter = np.quantile(peaks[peaks > 0] if np.mean(peaks > 0) > 0.5 else peaks, [0.05, 0.25], method="lower")
    largest = float(peaks.max())
    are_many = quarter * thresholds.UNEVEN_QUARTER <= largest
    if are_many or few * thresholds.UNEVEN_FEW <= largest:
        typical, part = (float(quarter), "a quarter") if are_many else (float(few), "some")
        levels, ratio = 2 * round(typical) + 1, largest / max(typical, 1e-3)
        evidence = (
            f"{part} of the {side} channels of {values.subject} are at least {min(ratio, 1e5):,.0f} times smaller "
            f"than the range that they are quantized in ({values.point.label}), and get at most {levels} of "
            f"{2**values.point.rounder.significant_bits} levels"
        )
        yield Symptom(evidence, side, {"channel_ratio": ratio, "levels": levels})
