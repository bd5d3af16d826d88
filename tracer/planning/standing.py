"""How much of a goal's allowance a plan uses. That depends on the plan's own run, and on no other."""

import math

from reports.measures import MEASURES
from tracer.metrics import doubt, limits
from tracer.metrics.goals import Goal, judged_outputs, standing
from tracer.metrics.scores import Scores
from tracer.metrics.tasks import READINGS

# These grow with the square of the error.
_QUADRATIC = ("pcc", "cosine", "r2", "kl", "worst_kl", "perplexity_ratio", "pooled_cosine", "worst_pooled_cosine")


def ideal(goal: Goal, scores: Scores, output: str | None) -> float:
    """Returns the FP32 model's own value."""
    if goal.measure not in ("accuracy", "metric"):
        return float(goal.sign == ">=" or goal.measure == "perplexity_ratio")
    value = scores.metric(f"golden_{goal.measure}", output)
    if goal.measure == "accuracy" or math.isfinite(value):
        return value
    # A metric such as PSNR has no value for FP32 against itself, so one well inside the goal stands in.
    return goal.limit + (abs(goal.limit) or 1) * (1 if goal.sign == ">=" else -1)


def allowance(goal: Goal, scores: Scores) -> float:
    """Returns how much worse than FP32 a model may be. If FP32 itself misses the goal, that is about one sample."""
    gap = goal.limit - ideal(goal, scores, judged_outputs(goal, scores)[0])
    gap = gap if goal.sign == "<=" else -gap
    return gap if gap >= 0 else min(-gap, abs(goal.limit) / len(scores.samples))


def budget_used(goal: Goal, allowed: float, scores: Scores, has_holdout: bool, is_default: bool = False) -> float:
    """Returns 1 or less if the goal can be expected to hold on other samples too. It grows in step with the error.

    An error is held to its bound. A few hundred answers are too few for that, so where the bound does not show a goal
    on answers, both their count and the task's smooth loss must keep to it. A default limit has a floor under it, so
    there a count that is worse than its smooth loss, as it often is by chance, counts half.
    """
    if standing(goal, scores).value is None:
        return math.inf
    outputs = judged_outputs(goal, scores)
    return max(_used_at(goal, allowed, scores, output, has_holdout, is_default) for output in outputs)


def _used_at(
    goal: Goal, allowed: float, scores: Scores, output: str | None, has_holdout: bool, is_default: bool
) -> float:
    def share(value: float) -> float:
        loss = (value - ideal(goal, scores, output)) * (1 if goal.sign == "<=" else -1)
        ratio = 0.0 if loss <= 0 else loss / allowed if allowed > 0 else math.inf
        return math.sqrt(ratio) if goal.measure in _QUADRATIC else ratio

    measured = share(scores.metric(goal.measure, output))
    if not has_holdout or output is None:
        return measured
    bound = doubt.pessimistic(goal, doubt.interval(goal.measure, scores, output))
    shown = measured if bound is None else share(bound)
    if MEASURES[goal.measure].range not in ("share", "rate"):
        return shown
    smooth = _smooth_share(goal, allowed, scores, output)
    return min(shown, max(smooth, (measured + smooth) / 2 if is_default and smooth else measured))


def _smooth_share(goal: Goal, allowed: float, scores: Scores, name: str) -> float:
    """Changed answers grow about in step with the smooth loss, and both reach their limits together."""
    output, is_accuracy = scores.outputs[name], "accuracy" in goal.measure
    usual = READINGS[output.task.kind].limits(output.task, limits.TOLERANCE)
    main = next((one for one in usual if one.counts_answers and not one.is_guard), None)
    if main is None or allowed <= 0 or not (is_accuracy or main.measure == goal.measure):
        return 0.0
    # About half of the changed answers cost no accuracy: they were wrong before, or are right now.
    return output.error.size / limits.TOLERANCE * main.allowed / (2 * allowed if is_accuracy else allowed)
