"""How sure a value is, and how far inside a goal to aim so that it holds on samples yet unseen."""

import math
from collections.abc import Mapping
from statistics import NormalDist

import numpy as np

from tracer.metrics.goals import Goal, judged_outputs, standing
from tracer.metrics.scores import Scores

# Flips are rare, so counting them is noisy. With each error reversed and doubled as well there are six times as
# many, and that near their rate grows about in step with the error.
STRESSES = (-1.0, 2.0, -2.0)
DECISIONS = ("agreement", "top5_agreement", "accuracy", "accuracy_drop")

# These grow with the square of the error.
_QUADRATIC = ("pcc", "cosine", "kl", "worst_kl", "perplexity_ratio", "pooled_cosine", "worst_pooled_cosine")
_RESAMPLES, _ROUGH_RESAMPLES = 1000, 24
_MOST_RESAMPLED = 4096
_CHANCE_TO_HOLD = 0.9
_LEAST_AIM = 0.4  # of what a goal allows, however few samples there are
_THIN_AIM = 0.85
_DEVIATIONS = 2
_UNSEEN_PEAK = 1.25  # other samples have other extremes, which no resample shows


def ideal(goal: Goal, scores: Scores, output: str | None, picks: np.ndarray | None = None) -> float:
    """The FP32 model's own value."""
    if goal.measure not in ("accuracy", "metric"):
        return float(goal.sign == ">=" or goal.measure == "perplexity_ratio")
    value = scores.metric(f"golden_{goal.measure}", output, picks)
    if goal.measure == "accuracy" or math.isfinite(value):
        return value
    # A metric such as PSNR has no value for FP32 against itself, so one well inside the goal stands in.
    return goal.limit + (abs(goal.limit) or 1) * (1 if goal.sign == ">=" else -1)


def allowance(goal: Goal, scores: Scores) -> float:
    """How much worse than FP32 a model may be. If FP32 itself misses the goal, by about one sample."""
    gap = goal.limit - ideal(goal, scores, judged_outputs(goal, scores)[0])
    gap = gap if goal.sign == "<=" else -gap
    return gap if gap >= 0 else min(-gap, abs(goal.limit) / len(scores.samples))


def budget_used(
    goal: Goal, allowed: float, scores: Scores, stressed: Mapping[float, Scores], unseen: int
) -> tuple[float, float]:
    """The loss to expect on `unseen` other samples, as a multiple of what is aimed at. It grows with the error.

    The second value has the thinnest margin: a rate of flips just inside the goal, however few samples confirm it.
    """
    if standing(goal, scores).value is None:
        return math.inf, math.inf
    found = []
    for output in judged_outputs(goal, scores):
        if goal.measure in DECISIONS:
            floor, expected = 0.05 / len(scores.samples), _expected_flips(goal, scores, stressed, output)
            aim, seen = max(_aim(allowed, unseen), floor), _loss(goal, scores, output) / max(allowed, floor)
            found.append((max(expected / aim, seen), max(expected / max(aim, _THIN_AIM * allowed), seen)))
        else:
            loss = _loss(goal, scores, output) + _spread(goal, scores, output, unseen)
            ratio = 0.0 if loss <= 0 else loss / allowed if allowed > 0 else math.inf
            found.append((math.sqrt(ratio),) * 2 if goal.measure in _QUADRATIC else (ratio, ratio))
    return max(full for full, _ in found), max(thin for _, thin in found)


def _loss(goal: Goal, scores: Scores, output: str | None, picks: np.ndarray | None = None) -> float:
    value = scores.metric(goal.measure, output, picks) - ideal(goal, scores, output, picks)
    return value if goal.sign == "<=" else -value


def _expected_flips(goal: Goal, scores: Scores, stressed: Mapping[float, Scores], output: str | None) -> float:
    runs = {1.0: scores} | {size: run for size, run in stressed.items() if output in run.outputs}
    measure = "top5_agreement" if goal.measure == "top5_agreement" else "agreement"
    flips = sum(1 - run.metric(measure, output) for run in runs.values()) / sum(map(abs, runs))
    # Some flips fix a wrong answer, and some go from one wrong answer to another.
    return math.inf if math.isnan(flips) else flips / 2 if goal.measure.startswith("accuracy") else flips


def _aim(allowed: float, unseen: int) -> float:
    """The rate of flips at which that many samples are likely to stay within the goal."""
    if allowed <= 0 or not unseen:
        return _LEAST_AIM * max(allowed, 0)
    # Wilson and Hilferty's form of the Poisson quantile.
    flips = math.floor(allowed * unseen + 1e-9) + 1
    mean = flips * (1 - 1 / (9 * flips) - NormalDist().inv_cdf(_CHANCE_TO_HOLD) / (3 * math.sqrt(flips))) ** 3
    return min(max(mean / unseen, _LEAST_AIM * allowed), allowed)


def _spread(goal: Goal, scores: Scores, output: str | None, unseen: int) -> float:
    if goal.measure in ("max_abs", "channel_rel_l2") or goal.measure.startswith("worst"):
        return (_UNSEEN_PEAK - 1) * _loss(goal, scores, output) if unseen else 0.0
    losses = np.array([_loss(goal, scores, output, picks) for picks in _resamples(scores, output, _ROUGH_RESAMPLES)])
    losses = losses[np.isfinite(losses)]
    if not unseen or not losses.size:
        return 0.0
    return _DEVIATIONS * float(losses.std()) * math.sqrt(1 + len(scores.samples) / unseen)


def _resamples(scores: Scores, output: str | None, count: int, taken: int | None = None) -> np.ndarray:
    rows = scores.count(output)
    return np.random.default_rng(0).integers(rows, size=(count, taken or rows), dtype=np.int32)


def interval(goal: Goal, scores: Scores, output: str | None, looks: int = 1) -> tuple[float | None, float | None]:
    """95%, shared out among the `looks` that were taken at these samples."""
    tail, value, count = 0.025 / looks, scores.metric(goal.measure, output), scores.count(output)
    if goal.measure == "channel_rel_l2":  # it is not kept by sample
        return None, None
    if goal.measure == "max_abs" or goal.measure.startswith("worst"):
        return (value, None) if goal.sign == "<=" else (None, value)
    if goal.measure in DECISIONS and output is not None:
        rows = scores.outputs[output].rows
        # A resample of samples that all agree shows no doubt at all, so counts get Wilson's interval.
        if rows["decisions"].max() == 1 or value in (0, 1):
            if goal.measure != "accuracy_drop":
                return _wilson(value, count, tail)
            lost, won = (float(np.mean(sign * (rows["right_golden"] - rows["right"]) > 0)) for sign in (1, -1))
            (lost_low, lost_high), (won_low, won_high) = _wilson(lost, count, tail), _wilson(won, count, tail)
            below, above = math.hypot(lost - lost_low, won_high - won), math.hypot(lost_high - lost, won - won_low)
            return value - below, value + above
    if count < 4:
        return None, None
    # Of very many rows a resample takes some, and its deviation is scaled to that of all: the m-out-of-n bootstrap.
    taken = min(count, _MOST_RESAMPLED)
    resampled = (scores.metric(goal.measure, output, picks) for picks in _resamples(scores, output, _RESAMPLES, taken))
    values = [value + (one - value) * math.sqrt(taken / count) if taken < count else one for one in resampled]
    low, high = np.nanquantile([value, *values], [tail, 1 - tail])
    return min(float(low), value), max(float(high), value)


def _wilson(share: float, count: int, tail: float) -> tuple[float, float]:
    weight = NormalDist().inv_cdf(tail) ** 2 / count
    centre, half = share + weight / 2, math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return max(0.0, (centre - half) / (1 + weight)), min(1.0, (centre + half) / (1 + weight))
