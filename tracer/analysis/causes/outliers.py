"""A mask, a few channels or a few values set the scale, and the rest get a handful of levels."""

from collections.abc import Iterator

import numpy as np

from emulators.affine import Affine
from reports.text import number
from tracer.analysis import thresholds
from tracer.analysis.causes.cause import Cause, Symptom
from tracer.analysis.causes.values import PointValues, SmallValues, channel_peaks, percent
from tracer.analysis.trials import in_region

_FEWEST_TOKENS = 4  # to tell a channel's size from chance


class Outliers(Cause):
    name = "outliers"
    title = "A few outliers set the scale"
    remedies = {
        "": "Leave this tensor in float or give it 16 bits.",
        ": 16 bits": "Leave this tensor in float.",
        "dynamic": "Leave this tensor in float, or quantize it per token or per group.",
        "dynamic: per token": "Leave this tensor in float, or quantize it per group.",
        "dynamic: groups": "Leave this tensor in float, or quantize it in smaller groups.",
        "dynamic mask": "Leave this tensor in float, or export with a small mask value, such as -30.",
        "state": "Keep the state in float, with the nodes that update it.",
        "samples": "Leave this tensor in float, give it 16 bits, or quantize it dynamically.",
        "samples: 16 bits": "Leave this tensor in float, or quantize it dynamically.",
        "samples: dynamic": "Leave this tensor in float or give it 16 bits.",
        "samples: dynamic 16 bits": "Leave this tensor in float.",
        "groups": "Use a smaller group size or more bits for this tensor, or keep it in float.",
        "mask": "Leave this tensor in float, also where it is the next node's input. "
        "Or export with a small mask value, such as -30, and calibrate again.",
        "channels": "Leave this tensor in float or give it 16 bits, or move the large channels' factor into the next "
        "weights (SmoothQuant).",
        "channels: 16 bits": "Leave this tensor in float, or move the large channels' factor into the next weights "
        "(SmoothQuant).",
        "calibration": "Find the outlier samples in the calibration data, or calibrate again on data like this.",
        "weight": "Quantize this weight in groups, or keep it in float.",
        "offset": "Keep this layer's keys in 16 bits, or quantize them per channel and with an offset.",
    }
    titles = {
        "mask": "A mask value sets the scale",
        "channels": "A few outlier channels set the scale",
        "offset": "A large bias drowns the keys",
        "state": "The state outgrows one scale",
        "samples": "One scale cannot fit both large and small samples",
    }
    scattered_kinds = ("state",)
    recalibrated_kinds = ("calibration",)

    def in_values(self, values: PointValues) -> Iterator[Symptom]:
        if values.has_broken_scale:
            yield _infinite_scale(values)
        yield from _in_keys(values)
        yield from _in_groups(values)
        if values.is_state and (small := values.small) and small.are_crushed:
            yield _outgrown(values, small)
        if (channels := values.large_channels) and channels.share < thresholds.OUTLIER_CHANNELS:
            narrower = _percentile_range(values) if channels.are_spiky else None
            yield Symptom(channels.evidence, "channels", channels.figures, narrower=narrower)
        if not (small := values.small) or not small.are_crushed:
            return
        if small.mask_share:
            evidence = f"{percent(small.mask_share)} of {values.subject} is {number(small.extreme)}, like a mask"
            advice = "dynamic mask" if values.is_dynamic else None
            yield Symptom(f"{evidence}, and sets the scale; {small.fate}", "mask", small.figures, advice=advice)
        elif small.underfills:
            yield _underfilled(values, small)
        else:
            evidence = f"a few values of {values.subject} reach {number(small.extreme)} and set the scale; {small.fate}"
            if values.point.role == "weight":
                advice = "groups" if values.point.rounder.encoding.block_size else None
                yield Symptom(evidence, "weight", small.figures, is_fallback=True, advice=advice)
            else:
                advice = "dynamic" if values.is_dynamic else None
                yield Symptom(evidence, "tail", small.figures, None, True, advice, narrower=_percentile_range(values))


def _percentile_range(values: PointValues) -> tuple[float, float] | None:
    rounder = values.point.rounder
    if not isinstance(rounder, Affine) or rounder.axis is not None:
        return None
    low, high = np.percentile(values.finite, [100 - thresholds.NARROWED, thresholds.NARROWED])
    return float(low), float(high)


def _outgrown(values: PointValues, small: SmallValues) -> Symptom:
    peak = values.peak if values.peak is not None else max(values.range, key=abs)
    reach = "reaches" if values.peak is not None else "was calibrated up to"
    evidence = (
        f"{values.subject} is the model's state, and {reach} {number(peak)}; in the steps looked at, {small.fate}"
    )
    return Symptom(evidence, "state", small.figures | {"largest_value": peak})


def _underfilled(values: PointValues, small: SmallValues) -> Symptom:
    """These samples are small beside the range. Others in the data may fill it."""
    (low, high), peak = values.range, values.peak
    if peak is not None and abs(peak) >= thresholds.MODEST * (high - low):
        evidence = (
            f"{values.subject} reaches {number(peak)} in some samples, and stays within "
            f"±{number(abs(small.extreme))} in others; there {small.fate}"
        )
        return Symptom(evidence, "samples", small.figures | {"largest_value": peak}, is_fallback=True)
    within = f"±{number(abs(small.extreme))} in the samples looked at" if peak is None else f"±{number(abs(peak))}"
    evidence = (
        f"{values.subject} stays within {within}, but something in the calibration data set its range to "
        f"{number(low)} to {number(high)}; {small.fate}"
    )
    return Symptom(evidence, "calibration", small.figures, is_fallback=True)


def _in_keys(values: PointValues) -> Iterator[Symptom]:
    """Softmax ignores what all keys have in common, so a large bias is all rounding error and no signal.

    The rotary embedding turns the bias of a fast channel, which then shows only as a large channel.
    """
    point, x = values.point, values.finite
    if not point.is_keys or x.ndim != 4 or x.shape[-2] < _FEWEST_TOKENS or values.excess:
        return
    offsets, sizes = x.mean((0, 2), keepdims=True), np.sqrt(np.square(x, dtype=np.float64).mean((0, 2), keepdims=True))
    typical, error = float(np.median(sizes)), values.rounded - x
    is_large, spread = sizes > thresholds.COARSE_GROUP * typical, float(np.median((x - offsets).std((0, 2))))
    largest = float(offsets.flat[np.abs(offsets).argmax()])

    def explains(rest: np.ndarray) -> bool:
        return bool(np.linalg.norm(point.rounder.round(rest) - rest) < thresholds.HELPS * np.linalg.norm(error))

    channels = np.flatnonzero(is_large.any((0, 1, 2)))
    listed = ", ".join(map(str, channels)) if len(channels) <= 4 else f"{len(channels)} of the {x.shape[-1]}"
    fate = f"the typical error of {point.label} is then {number(float(np.sqrt(np.square(error).mean())))}"
    figures = {"largest_value": float(values.magnitudes.max()), "bulk_size": spread, "offset": largest}
    if abs(largest) > thresholds.COARSE_GROUP * spread > 0 and explains(x - offsets):
        where = f" in outlier channels ({listed})" if len(channels) else ""
        evidence = (
            f"{values.subject} has an offset of up to {number(largest)}{where}, as from a large bias, while tokens "
            f"differ by about {number(spread)}; {fate}"
        )
        yield Symptom(evidence, "offset", figures)
    elif typical and len(channels) and explains(np.where(is_large, 0, x)):
        evidence = (
            f"{values.subject} has outlier channels ({listed}) that reach {number(figures['largest_value'])}, as a "
            f"large bias or gain makes them, while the others are about {number(typical)}; {fate}"
        )
        yield Symptom(evidence, "channels", figures)


def _in_groups(values: PointValues) -> Iterator[Symptom]:
    """With a scale for each group, an outlier spoils only its own, which the statistics of the whole do not show."""
    if not values.point.rounder.encoding.block_size or not values.has_even_steps:
        return
    coarse, magnitudes = in_region("coarse_groups", values.exact, values.grid), values.magnitudes
    if not coarse.any():
        return
    step = float(np.median(np.broadcast_to(values.grid.step, coarse.shape)[coarse]))
    typical = float(np.median(magnitudes[coarse]))
    if typical > thresholds.COARSE_GROUP / 2 * np.median(magnitudes):  # these groups are large throughout
        return
    peaks = channel_peaks(magnitudes, values.channel_axis if values.channel_axis < magnitudes.ndim else -1)
    large = np.flatnonzero(
        peaks > max(thresholds.LARGE_CHANNEL * peaks.max(), thresholds.COARSE_GROUP * np.median(peaks))
    )
    which = f"a few values of {values.subject} reach"
    if not values.point.is_constant and 0 < len(large) <= 4:
        noun, verb = ("channels", "reach") if len(large) > 1 else ("channel", "reaches")
        which = f"{noun} {', '.join(map(str, large))} of {values.subject} {verb}"
    evidence = (
        f"{which} {number(peaks.max())}, so the quantization step of the same group is {number(step)} "
        f"({values.point.label}), while the other values there are typically {typical:.2g}"
    )
    figures = {"largest_value": float(peaks.max()), "step": step, "bulk_size": typical}
    yield Symptom(evidence, "groups", figures, "coarse_groups")


def _infinite_scale(values: PointValues) -> Symptom:
    infinite, fate = np.isinf(values.exact), f"the scale is not finite ({values.point.label}), so no value survives"
    if not infinite.any():
        source = "there is" if values.is_dynamic else "the calibration data had"
        advice = "" if values.is_dynamic else None
        return Symptom(f"{source} an infinity or a NaN in {values.subject}; {fate}", "calibration", advice=advice)
    evidence = f"{percent(infinite.mean())} of {values.subject} is {values.exact[infinite][0]}, like a mask; {fate}"
    advice = "dynamic mask" if values.is_dynamic else None
    return Symptom(evidence, "mask", {"share_out_of_range": float(infinite.mean())}, advice=advice)
