"""The goals' values for the written model, with their intervals."""

from collections.abc import Sequence

from reports.records.plan import Figure, GoalResult, MetricResult, PartResult
from reports.text import number
from tracer.execution.timing import Latency
from tracer.metrics.goals import Goal, standing, unbounded
from tracer.metrics.scores import Scores
from tracer.planning.backend import WrittenModel
from tracer.planning.margins import interval
from tracer.planning.trials import DataSplit, Samples

_RUINED = 0.3


def judge(split: DataSplit, batches: Sequence[Samples], scores: Scores, looks: int) -> PartResult:
    if not batches:
        return PartResult(samples=0, met=None)
    results = []
    for goal in split.goals:
        after = _with_interval(goal, scores, looks)
        met = goal.admits(after.value)
        # The end of the interval that lies towards the other verdict.
        end = after.high if met == (goal.sign == "<=") else after.low
        certain = after.value is None or (end is not None and goal.admits(end) == met)
        before = _with_interval(goal, split.before(batches), 1)
        results.append(GoalResult(goal=str(goal), before=before, after=after, met=met, certain=certain))
    indices = tuple(sorted(scores.samples))
    metrics = tuple(
        MetricResult(
            name=goal.measure,
            before=_with_interval(goal, split.before(batches), 1),
            after=_with_interval(goal, scores, looks),
        )
        for goal in map(unbounded, () if split.goals else _main_measures(scores))
    )
    is_broken = bool(scores.failure) or any(one.after.missing for one in metrics)
    met = all(one.met for one in results) and not is_broken
    return PartResult(samples=len(indices), met=met, goals=tuple(results), metrics=metrics, indices=indices)


def _main_measures(scores: Scores) -> list[str]:
    measures = ("kl", "agreement", "perplexity_ratio", "pooled_cosine", "matched", "accuracy")
    return [measure for measure in measures if scores.shown(measure)] or ["rel_l2"]


def misses_in_cost(goal: Goal | None, latency: Latency | None, most_bytes: int | None, size: int | None) -> list[str]:
    found = []
    if goal is not None and not goal.admits(latency.ratio if latency else None):
        took = "cannot be timed" if latency is None else f"takes {latency.ratio:.2f} of FP32's time"
        found.append(f"{goal} is missed: the fastest model found {took}. Allow it more time, or more error.")
    if most_bytes is not None and size is not None and size > most_bytes:
        found.append(f"The smallest model that can be made has {number(size / 1e6, 4)} MB. Give a larger --budget.")
    return found


def _with_interval(goal: Goal, scores: Scores, looks: int) -> Figure:
    found = standing(goal, scores)
    low, high = (None, None) if found.value is None else interval(goal, scores, found.output, looks)
    return Figure(value=found.value, missing=found.missing, output=found.output, low=low, high=high)


def misses_as_users_run_it(split: DataSplit, written: WrittenModel) -> list[str]:
    """A plan that was judged in strict fp16 must hold in a default session as well."""
    if written.as_users_run_it is None:
        return []
    scores = split.score("Proof in a default session", written.as_users_run_it, split.holdout or split.search)
    found = [standing(goal, scores) for goal in split.goals]
    return [
        f"In a default session {one.goal} is missed: {one.missing or f'it gives {one.value:.4g}'}."
        for one in found
        if not one.met
    ]


def hidden_channels(scores: Scores) -> list[str]:
    """A goal on a whole output can hold while its small channels are dead, as scores are beside box coordinates."""
    return [
        f"Output {name} is still off by rel-L2 {small[0]:.2g} at {small[1]}, whose values are too small for the goal "
        "to notice. If they matter, add --goal 'channel_rel_l2<=0.1'."
        for name, output in scores.outputs.items()
        if (small := output.small_channel) and small[0] >= _RUINED > output.sums.size
    ]
