"""A mask, a few channels or a few values set the scale, and the rest get a handful of levels."""

from collections.abc import Iterator

import numpy as np

from tracer.analysis import thresholds
from tracer.analysis.causes.cause import Cause, Symptom
from tracer.analysis.causes.values import PointValues, percent


class Outliers(Cause):
    name = "outliers"
    title = "A few outliers set the scale"
    remedies = {
        "": "Leave this tensor in float or give it 16 bits. If the large values do not matter, "
        "calibrate with a percentile instead of min-max.",
        "mask": "Leave this tensor in float, also where it is the next node's input. "
        "Or export with a small mask value, such as -30, and calibrate again.",
        "channels": "Leave this tensor in float or give it 16 bits, or move the large channels' factor into the next "
        "weights (SmoothQuant).",
        "calibration": "Find the odd samples in the calibration data, or calibrate with a percentile.",
        "weight": "Quantize this weight in groups, or keep it in float.",
    }
    has_cheaper_remedies = True

    def in_values(self, values: PointValues) -> Iterator[Symptom]:
        if values.has_broken_scale:
            yield _infinite_scale(values)
        if (channels := values.large_channels) and channels.share < thresholds.OUTLIER_CHANNELS:
            yield Symptom(channels.evidence, "channels", channels.figures)
        if not (small := values.small) or not small.are_crushed:
            return
        if small.mask_share:
            evidence = f"{percent(small.mask_share)} of {values.subject} is {small.extreme:.3g}, like a mask"
            yield Symptom(f"{evidence}, and sets the scale; {small.fate}", "mask", small.figures)
        elif small.underfills:
            evidence = (
                f"{values.subject} stays within ±{abs(small.extreme):.3g}, but something in the calibration data set "
                f"its range to {values.range[0]:.3g} to {values.range[1]:.3g}; {small.fate}"
            )
            yield Symptom(evidence, "calibration", small.figures, is_fallback=True)
        else:
            evidence = f"a few values of {values.subject} reach {small.extreme:.3g} and set the scale; {small.fate}"
            kind = "weight" if values.point.role == "weight" else "tail"
            yield Symptom(evidence, kind, small.figures, is_fallback=True)


def _infinite_scale(values: PointValues) -> Symptom:
    infinite, fate = np.isinf(values.exact), f"the scale is not finite ({values.point.label}), so no value survives"
    if not infinite.any():
        return Symptom(f"the calibration data had an infinity or a NaN in {values.subject}; {fate}", "calibration")
    evidence = f"{percent(infinite.mean())} of {values.subject} is {values.exact[infinite][0]}, like a mask; {fate}"
    return Symptom(evidence, "mask", {"share_out_of_range": float(infinite.mean())})
