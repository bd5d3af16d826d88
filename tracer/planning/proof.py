"""How a written model stands against its goals on one part of the data, with the intervals."""

from collections.abc import Sequence

from reports.measures import MEASURES
from reports.records.closeness import TASK_FIGURES
from reports.records.measures import OutputReport
from reports.records.plan import Figure, GoalProgress, MetricResult, PartResult
from reports.text import number
from tracer.execution.timing import Latency
from tracer.metrics import doubt, limits
from tracer.metrics.goals import Goal, standing, unbounded
from tracer.metrics.scores import Scores
from tracer.planning.backend import WrittenModel
from tracer.planning.trials import DataSplit, Samples

_RUINED = 0.3


def part_result(
    split: DataSplit,
    batches: Sequence[Samples],
    scores: Scores,
    confidence: float | None,
    is_lost: bool = True,
    outputs: Sequence[OutputReport] = (),
) -> PartResult:
    """`met` says whether the measured values meet the goals, and the judge weighs the doubt.

    As in a check, a default limit on answers is missed only if the default verdict `is_lost`. `outputs` are those
    of that verdict.
    """
    if not batches:
        return PartResult(samples=0, met=None)
    results, level, before = [], confidence or limits.CONFIDENCE, split.before(batches)
    floors = {(output.name, one.measure): one.floor for output in outputs for one in output.criteria}
    for goal in split.goals:
        after = _figure(goal, scores, level)
        met = goal.admits(after.value)
        end = after.high if met == (goal.sign == "<=") else after.low  # It lies towards the other verdict.
        certain = after.value is None or (end is not None and goal.admits(end) == met)
        certain |= split.has_default_goals and doubt.is_extreme(goal.measure)  # Such a guard promises nothing.
        if split.has_default_goals and not is_lost and not met and MEASURES[goal.measure].range in ("share", "rate"):
            met, certain = after.value is not None, False
        was, floor = _figure(goal, before, level), floors.get((after.output or "", goal.measure))
        results.append(GoalProgress(goal=str(goal), before=was, after=after, met=met, certain=certain, floor=floor))
    metrics = tuple(
        MetricResult(name=goal.measure, before=_figure(goal, before, level), after=_figure(goal, scores, level))
        for goal in map(unbounded, () if split.goals else _main_measures(scores))
    )
    is_broken = bool(scores.failure) or any(one.after.missing for one in metrics)
    met, indices = all(one.met for one in results) and not is_broken, tuple(sorted(split.positions(scores.samples)))
    return PartResult(samples=len(indices), met=met, goals=tuple(results), metrics=metrics, indices=indices)


def _main_measures(scores: Scores) -> list[str]:
    measures = dict.fromkeys(("kl", "agreement", *TASK_FIGURES, "accuracy"))
    return [measure for measure in measures if scores.shown(measure)] or ["rel_l2"]


def _figure(goal: Goal, scores: Scores, confidence: float) -> Figure:
    found, ends = standing(goal, scores), None
    if found.value is not None:
        ends = doubt.interval(goal.measure, scores, found.output, confidence)
    low, high = ends or (None, None)
    if doubt.is_extreme(goal.measure):  # Other samples can only make it worse.
        low, high = (found.value, None) if goal.sign == "<=" else (None, found.value)
    return Figure(value=found.value, missing=found.missing, output=found.output, low=low, high=high)


def misses_in_cost(goal: Goal | None, latency: Latency | None, most_bytes: int | None, size: int | None) -> list[str]:
    found = []
    if goal is not None and not goal.admits(latency.ratio if latency else None):
        took = "cannot be timed" if latency is None else f"takes {latency.ratio:.2f} of FP32's time"
        found.append(f"{goal} is missed: the fastest model found {took}. Allow it more time, or more error.")
    if most_bytes is not None and size is not None and size > most_bytes:
        found.append(f"The smallest model that can be made has {number(size / 1e6, 4)} MB. Give a larger --budget.")
    return found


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


def hidden_channels(scores: Scores, goals: Sequence[Goal]) -> list[str]:
    """A goal on a whole output can hold while its small channels are dead, as scores are beside box coordinates."""
    if any(goal.measure == "channel_rel_l2" for goal in goals):
        return []
    return [
        f"Output {name} is still off by rel-L2 {small[0]:.2g} at {small[1]}, whose values are too small for the goal "
        "to notice. If they matter, add --goal 'channel_rel_l2<=0.1'."
        for name, output in scores.outputs.items()
        if (small := output.small_channel) and small[0] >= _RUINED > output.sums.size
    ]
