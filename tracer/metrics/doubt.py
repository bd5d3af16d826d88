"""How far a measure on these samples may be from its value on all data like them, and how many more would settle it."""

import math
from collections.abc import Callable

import numpy as np

from tracer.metrics import limits
from tracer.metrics.goals import Goal, judged_outputs, standing
from tracer.metrics.losses import Losses
from tracer.metrics.scores import Scores

Interval = tuple[float, float]
_Bounds = Callable[[float, float], Interval | None]  # from a confidence and a multiple of the samples

_JACKKNIFE_GROUPS, _FEWEST_TO_LEAVE_OUT = 20, 4
_MOST_GROWTH = 1000  # a value that needs more than so many times the samples is as good as on the limit


def is_extreme(measure: str) -> bool:
    """Whether it is a maximum or the like, which no number of samples bounds for fresh data."""
    return measure in ("max_abs", "channel_rel_l2") or measure.startswith("worst_")


def interval(
    measure: str, scores: Scores, output: str | None, confidence: float = limits.CONFIDENCE
) -> Interval | None:
    """Returns the lower and the upper one-sided bound, or None where the samples give none."""
    return _bounds_of(measure, scores, output)(confidence, 1)


def bound(goal: Goal, scores: Scores, confidence: float = limits.CONFIDENCE) -> float | None:
    """Returns the worst that the goal's measure can be at this confidence, at any output that the goal is about.

    `goal.admits(bound(...))` says whether the goal is shown to hold.
    """
    if standing(goal, scores).value is None:
        return None
    ends = [
        pessimistic(goal, interval(goal.measure, scores, name, confidence)) for name in judged_outputs(goal, scores)
    ]
    return None if None in ends else (max if goal.sign == "<=" else min)(end for end in ends if end is not None)


def samples_needed(goal: Goal, scores: Scores, confidence: float = limits.CONFIDENCE) -> int | None:
    """Returns how many samples like these would show the goal to hold, in all, or None if no number would."""
    if not standing(goal, scores).met:
        return None
    bounds = [_bounds_of(goal.measure, scores, name) for name in judged_outputs(goal, scores)]
    return least_samples(
        len(scores.samples),
        lambda growth: all(goal.admits(pessimistic(goal, one(confidence, growth))) for one in bounds),
    )


def why_not_shown(goal: Goal, scores: Scores, confidence: float) -> str | None:
    """Returns None if the goal is shown to hold at this confidence."""
    if goal.admits(end := bound(goal, scores, confidence)):
        return None
    needed, has = samples_needed(goal, scores, confidence), len(scores.samples)
    found = "they give no bound" if end is None else f"it may be {end:.4g}"
    remedy = f"About {needed:,} samples would show it" if needed else "It takes a model that is further inside the goal"
    return f"{goal} is not shown by {has:,} samples at {100 * confidence:g}% confidence: {found}. {remedy}"


def pessimistic(goal: Goal, ends: Interval | None) -> float | None:
    return None if ends is None else ends[goal.sign == "<="]


def optimistic(goal: Goal, ends: Interval | None) -> float | None:
    return None if ends is None else ends[goal.sign != "<="]


def least_samples(count: int, suffices: Callable[[float], bool]) -> int | None:
    """`suffices` is asked about a multiple of the `count` samples that there are."""
    low, high = count - 1, count
    while not suffices(high / count):
        low, high = high, 2 * high
        if high > _MOST_GROWTH * max(count, 32):
            return None
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if suffices(middle / count) else (middle, high)
    return high


def _bounds_of(measure: str, scores: Scores, output: str | None) -> _Bounds:
    if is_extreme(measure) or not math.isfinite(scores.metric(measure, output)):
        return lambda confidence, growth: None
    if "metric" in measure:
        losses = None if scores.recorded else _metric_losses(measure, scores.table.array)
    else:
        losses = scores.outputs[output or ""].reading_for(measure).losses(measure)
    return _jackknife(measure, scores, output) if losses is None else losses.interval


def _metric_losses(measure: str, rows: np.ndarray) -> Losses:
    """A metric that stays from 0 to 1 is taken to be a share, so that samples which all agree still leave doubt."""
    golden, got = rows["golden_metric"], rows["metric"]
    is_share = all(((side >= 0) & (side <= 1)).all() for side in (golden, got))
    if measure in ("metric", "golden_metric"):
        return Losses(rows[measure], np.ones(len(rows)), range="unit" if is_share else "number")
    drops = golden - got if measure == "metric_drop" else got - golden
    return Losses(drops, np.ones(len(rows)), range="difference" if is_share else "number")


def _jackknife(measure: str, scores: Scores, output: str | None) -> _Bounds:
    """For a measure that is no mean over samples, as a PCC or a mAP: it is taken again without each of some groups."""
    count, value = scores.count(None if "metric" in measure else output), scores.metric(measure, output)
    groups = np.random.default_rng(0).permutation(count) % (parts := min(count, _JACKKNIFE_GROUPS))
    without = (
        [scores.metric(measure, output, groups != group) for group in range(parts)]
        if count >= _FEWEST_TO_LEAVE_OUT
        else [math.nan]
    )
    error = math.sqrt(parts - 1) * float(np.std(without))

    def bounds(confidence: float, growth: float) -> Interval | None:
        from scipy.special import stdtrit

        half = float(stdtrit(max(parts - 1, 1), confidence)) * error / math.sqrt(growth)
        most = 1 if measure in ("pcc", "cosine") else math.inf
        return (value - half, min(value + half, most)) if math.isfinite(half) else None

    return bounds
