"""What the values at one rounding point say about why it hurts. Names play no part."""

from dataclasses import dataclass, field

import numpy as np

from emulators.rounder import Grid
from reports.records.trace import Cause
from tracer.analysis.trials import Region, in_region
from tracer.core.protocols import Point

_STILL_MASKS = 30  # a softmax makes 1e-13 of a score that is so far below the rest


@dataclass(frozen=True)
class Symptom:
    cause: Cause
    kind: str  # tells apart faults that share a cause, and picks the remedy
    evidence: str
    figures: dict[str, float] = field(default_factory=dict)
    region: Region | None = None  # the cause only if rounding these values alone does most of the harm


def percent(share: float) -> str:
    if 0.0095 <= share <= 0.995 or share in (0, 1):
        return f"{share:.0%}"
    return f"{100 * share:.2g}%" if share < 0.5 else f"{100 * min(share, 0.9999):.4g}%"


def symptoms_of(
    point: Point, exact: np.ndarray, rounded: np.ndarray, channel_axis: int, is_joined: bool, is_magnified: bool
) -> list[Symptom]:
    """The likeliest first. `is_magnified` says that the outputs suffer much more than this tensor's norm does."""
    if not exact.size:
        return []
    with np.errstate(all="ignore"):
        grid = point.rounder.grid(exact)
        if grid.smallest_normal is None and not np.isfinite(grid.step).all():
            return [_infinite_scale(point, exact)]
        found = [
            _out_of_range(point, exact, rounded, grid),
            _subnormal(point, exact, rounded, grid),
            _lost_infinity(point, exact, rounded),
        ]
        if grid.smallest_normal is None:
            values = np.where(np.isfinite(exact), exact, 0)
            if point.role in ("weight", "bias"):
                found.append(_uneven_weight(point, values, grid))
            found.append(_crushed(point, values, rounded, grid, channel_axis, is_joined, is_magnified))
    return [symptom for symptom in found if symptom is not None]


def subject(point: Point) -> str:
    return "its output" if point.role == "output" else f"its {point.role} {point.tensor!r}"


def _out_of_range(point: Point, exact: np.ndarray, rounded: np.ndarray, grid: Grid) -> Symptom | None:
    outside = in_region("out_of_range", exact, grid)
    # A format that takes its scale from the values may cut a block's largest one. That is its way of rounding.
    follows_values = not hasattr(point.rounder, "scale") and np.any(point.rounder.grid(exact / 1024).high != grid.high)
    if not outside.any() or follows_values:
        return None
    share, label = float(outside.mean()), point.rounder.label
    furthest = float(exact[outside][np.abs(exact[outside]).argmax()])
    low, high = float(grid.low.min()), float(grid.high.max())
    figures = {"share_out_of_range": share, "furthest_value": furthest, "range_low": low, "range_high": high}
    if point.role == "bias" and point.rounder.significant_bits == 32:
        limit = float(np.broadcast_to(grid.high, exact.shape)[outside].max())
        evidence = (
            f"{subject(point)} reaches {furthest:.3g}, but int32 at its scale holds only {limit:.3g}, so it saturates"
        )
        return Symptom("overflow", "bias", evidence, figures, "out_of_range")
    if grid.smallest_normal is not None and not hasattr(point.rounder, "scale"):
        fate = "saturate" if np.isfinite(rounded[outside]).all() else "become infinite"
        evidence = (
            f"{subject(point)} reaches {furthest:,.6g}, past the {high:,.6g} that {label} holds, "
            f"so {percent(share)} of the values {fate}"
        )
        return Symptom("overflow", "float", evidence, figures, "out_of_range")
    evidence = (
        f"{subject(point)} reaches {furthest:.3g}, but was calibrated for {low:.3g} to {high:.3g} ({label}), "
        f"so {percent(share)} of the values are clipped"
    )
    return Symptom("clipping", "weight" if point.role == "weight" else "activation", evidence, figures, "out_of_range")


def _infinite_scale(point: Point, exact: np.ndarray) -> Symptom:
    infinite, fate = np.isinf(exact), f"the scale is not finite ({point.rounder.label}), so no value survives"
    if not infinite.any():
        evidence = f"the calibration data had an infinity or a NaN in {subject(point)}; {fate}"
        return Symptom("outliers", "calibration", evidence)
    evidence = f"{percent(infinite.mean())} of {subject(point)} is {exact[infinite][0]}, like a mask; {fate}"
    return Symptom("outliers", "mask", evidence, {"share_out_of_range": float(infinite.mean())})


def _lost_infinity(point: Point, exact: np.ndarray, rounded: np.ndarray) -> Symptom | None:
    """A mask that is cut to the end of a narrow range no longer masks."""
    lost = np.isinf(exact) & (np.abs(rounded) < _STILL_MASKS)
    if not lost.any():
        return None
    share, infinity, becomes = float(lost.mean()), float(exact[lost][0]), float(rounded[lost][0])
    evidence = (
        f"{percent(share)} of {subject(point)} is {infinity}, like a mask, which {point.rounder.label} "
        f"turns into {becomes:.3g}"
    )
    return Symptom("clipping", "mask", evidence, {"share_out_of_range": share, "clipped_to": becomes})


def _subnormal(point: Point, exact: np.ndarray, rounded: np.ndarray, grid: Grid) -> Symptom | None:
    tiny = in_region("subnormal", exact, grid)
    if not tiny.any() or grid.smallest_normal is None:
        return None
    share, flushed = float(tiny.mean()), float(np.mean(tiny & (rounded == 0)))
    smallest, typical = float(np.max(grid.smallest_normal)), float(np.median(np.abs(exact[tiny])))
    if exact.size == 1:
        evidence = f"{subject(point)} is {exact.item():.3g}, too small for {point.rounder.label}, "
        evidence += f"and becomes {rounded.item():.3g}"
    else:
        evidence = (
            f"{percent(share)} of the values of {subject(point)} (typically {typical:.2g}) lie under {smallest:.2g}, "
            f"where {point.rounder.label} runs out of exponent; {percent(flushed)} become zero"
        )
    figures = {
        "share_subnormal": share,
        "share_flushed": flushed,
        "typical_value": typical,
        "smallest_normal": smallest,
    }
    return Symptom("underflow", "float", evidence, figures, "subnormal")


def _peaks(magnitudes: np.ndarray, axis: int) -> np.ndarray:
    return magnitudes.max(tuple(other for other in range(magnitudes.ndim) if other != axis % magnitudes.ndim))


def _uneven_weight(point: Point, weight: np.ndarray, grid: Grid) -> Symptom | None:
    """Channels whose largest weight is only a few steps of the scale that they share."""
    if weight.ndim < 2:
        return None
    in_steps = np.abs(weight) / grid.step
    own_axis = (point.channel_axis or 0) % weight.ndim
    for axis in dict.fromkeys((own_axis, *range(min(weight.ndim, 2)))):
        peaks = _peaks(in_steps, axis)
        if len(peaks) < 2 or (weight.size < 2 * len(peaks) and weight.ndim == 2) or not peaks.any():
            continue
        # Channels that were pruned to zero are exact. Those that a target's own weight has at zero are lost.
        few, quarter = np.quantile(
            peaks[peaks > 0] if np.mean(peaks > 0) > 0.5 else peaks, [0.05, 0.25], method="lower"
        )
        largest = float(peaks.max())
        if quarter * 4 > largest and few * 16 > largest:
            continue
        typical, part = (float(quarter), "a quarter") if quarter * 4 <= largest else (float(few), "some")
        levels, ratio = 2 * round(typical) + 1, largest / max(typical, 1e-3)
        side = "output" if axis == own_axis else "input"
        evidence = (
            f"the {side} channels of {subject(point)} share a scale ({point.rounder.label}), but {part} of them are "
            f"at least {min(ratio, 1e5):,.0f} times smaller than the largest and get at most {levels} of "
            f"{2**point.rounder.significant_bits} levels"
        )
        return Symptom("weight_range", side, evidence, {"channel_ratio": ratio, "levels": levels})
    return None


def _crushed(
    point: Point,
    values: np.ndarray,
    rounded: np.ndarray,
    grid: Grid,
    channel_axis: int,
    is_joined: bool,
    is_magnified: bool,
) -> Symptom | None:
    """Values that are small beside the range that they share. Shares of the range, not steps, so that a format
    with few bits is not taken for outliers: a bell curve has a tenth of its values under 1/64 of its range.
    """
    magnitudes = np.abs(values)
    relative = magnitudes / np.asarray(grid.high / 2 - grid.low / 2, np.float32) / 2
    nonzero = int(np.count_nonzero(values))
    if not nonzero or point.rounder.significant_bits == 32:
        return None
    tiny, small, modest = (np.count_nonzero((relative < 1 / part) & (values != 0)) / nonzero for part in (512, 64, 16))
    has_gap = tiny > 0.02 and tiny > 0.8 * modest
    is_crushed = small >= 0.4 or tiny >= 0.15 or has_gap
    is_small = (relative < 1 / 64) & (values != 0)
    if not is_small.any():
        return None
    step, label, peak = float(grid.step.max()), point.rounder.label, float(magnitudes.max())
    bulk = float(np.quantile(magnitudes[is_small][:: int(is_small.sum()) // 2**16 + 1], 0.9))
    levels = round(bulk / step) * (2 if values.min() < 0 < values.max() else 1) + 1
    flushed = np.count_nonzero((rounded == 0) & (values != 0)) / nonzero
    extreme = float(values.flat[magnitudes.argmax()])
    figures = {"largest_value": extreme, "step": step, "bulk_size": bulk, "levels": levels, "share_flushed": flushed}
    fate = "all become 0" if bulk < step / 2 else f"get about {levels} levels"
    rest = (
        f"the step is {step:.3g} ({label}), so the small values ({percent(small)} of all, to about ±{bulk:.3g}) {fate}"
    )

    large = values[magnitudes > peak / 2].astype(np.float64)
    is_mask = (
        has_gap
        and not is_joined
        and large.size > max(1, 0.005 * values.size)
        and large.std() < 0.02 * abs(large.mean())
    )
    axes = (
        range(1, values.ndim)
        if is_joined
        else [channel_axis % values.ndim]
        if values.ndim > max(1, channel_axis)
        else []
    )
    apart = None if is_mask or point.role == "weight" else _small_channels(magnitudes, is_small, list(axes))
    if apart is not None and (is_crushed or is_magnified):
        axis, is_large, small_peak = apart
        indices = np.flatnonzero(is_large)
        which = f"{len(indices)} of the {len(is_large)} channels on axis {axis} of {subject(point)}"
        which += f" ({', '.join(map(str, indices))})" if len(indices) <= 4 else ""
        evidence = f"{which} reach{'es' * (len(indices) == 1)} {peak:.3g} and no other passes {small_peak:.3g}; {rest}"
        # Stray spikes land in many channels too, but leave most of each one small.
        in_large = (is_small.compress(is_large, axis).sum(), np.count_nonzero(values.compress(is_large, axis)))
        if is_joined or (is_large.mean() >= 0.08 and in_large[0] < 0.7 * in_large[1]):
            return Symptom("mixed_ranges", "joined" if is_joined else "channels", evidence, figures)
        if is_large.mean() < 0.08:
            return Symptom("outliers", "channels", evidence, figures)
    if not is_crushed:
        return None
    low, high = float(grid.low.min()), float(grid.high.max())
    if is_mask:
        evidence = f"{percent(large.size / values.size)} of {subject(point)} is {extreme:.3g}, like a mask, "
        evidence += f"and sets the scale; {rest}"
        return Symptom("outliers", "mask", evidence, figures)
    if low == 0 and 0.99 < high < 1.01 and flushed >= 0.5:
        evidence = f"{subject(point)} is held from 0 to 1 in steps of {step:.2g} ({label}), "
        evidence += f"and {percent(flushed)} of its values become 0"
        return Symptom("underflow", "probabilities", evidence, figures)
    if peak < (high - low) / 16:
        evidence = (
            f"{subject(point)} stays within ±{peak:.3g}, but something in the calibration data set its range "
            f"to {low:.3g} to {high:.3g}; {rest}"
        )
        return Symptom("outliers", "calibration", evidence, figures)
    evidence = f"a few values of {subject(point)} reach {extreme:.3g} and set the scale; {rest}"
    if point.role == "weight":
        return Symptom("weight_range" if values.ndim == 1 else "outliers", "weight", evidence, figures)
    return Symptom("outliers", "tail", evidence, figures)


def _small_channels(
    magnitudes: np.ndarray, is_small: np.ndarray, axes: list[int]
) -> tuple[int, np.ndarray, float] | None:
    """An axis along which whole channels hold most of the small values: which are large, and the peak of the rest."""
    for axis in axes:
        peaks = _peaks(magnitudes, axis)
        is_large = peaks >= peaks.max() / 8
        others = tuple(other for other in range(magnitudes.ndim) if other != axis)
        counts = np.count_nonzero(is_small, others)
        is_little = ~is_large & (peaks > 0)
        holds_most = is_little.mean() >= 0.1 and counts[is_little].sum() >= 0.6 * counts.sum()
        if holds_most and np.median(peaks[is_large]) >= 5 * np.median(peaks[is_little]):
            return axis, is_large, float(peaks[~is_large].max())
    return None
