"""Values leave a calibrated range, or an infinite mask is cut to a value that no longer masks."""

import math
from collections.abc import Iterator

import numpy as np

from reports.text import number
from tracer.analysis import thresholds
from tracer.analysis.causes.cause import Cause, Symptom
from tracer.analysis.causes.values import PointValues, percent


class Clipping(Cause):
    name = "clipping"
    title = "Values are clipped by the calibrated range"
    remedies = {
        "": "Calibrate again on data like this, or with min-max, which clips less. "
        "Dynamic quantization needs no calibration.",
        "mask": "Leave the mask and the Add that applies it in float. "
        "Or export with a finite mask value, such as -30, and calibrate again.",
        "weight": "Quantize this weight with a range that holds all of it (min-max).",
    }
    scattered_kinds = ("activation", "mask", "weight")
    recalibrated_kinds = ("activation", "weight")
    carries_on = math.inf

    def in_values(self, values: PointValues) -> Iterator[Symptom]:
        point, (low, high) = values.point, values.range
        if (excess := values.excess) and values.is_calibrated:
            evidence = (
                f"{values.subject} reaches {number(excess.furthest)}, but was calibrated for {number(low)} to "
                f"{number(high)} ({point.label}), so {percent(excess.share)} of the values are clipped"
            )
            yield Symptom(
                evidence, "weight" if point.role == "weight" else "activation", excess.figures, "out_of_range"
            )
        lost = np.isinf(values.exact) & (np.abs(values.rounded) < thresholds.STILL_MASKS)
        if lost.any() and not values.has_broken_scale:
            share, infinity, becomes = float(lost.mean()), float(values.exact[lost][0]), float(values.rounded[lost][0])
            evidence = (
                f"{percent(share)} of {values.subject} is {infinity}, like a mask, which {point.label} "
                f"turns into {number(becomes)}"
            )
            yield Symptom(evidence, "mask", {"share_out_of_range": share, "clipped_to": becomes})
