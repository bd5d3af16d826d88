"""The default verdict on a run's outputs, and the default goals. Every command asks this."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import numpy as np

from reports.layouts.criteria import doubt_about, shortfall
from reports.measures import MEASURES
from reports.records.closeness import TASK_FIGURES
from reports.records.measures import Comparison, Criterion, OutputReport, RivalReading
from reports.records.verdict import Verdict
from tracer.metrics import doubt, limits
from tracer.metrics.goals import Goal
from tracer.metrics.limits import Limit
from tracer.metrics.output_scores import OutputScores
from tracer.metrics.scores import Scores
from tracer.metrics.stats import finite_or_none
from tracer.metrics.tasks import READINGS

_ONE_ROUNDING = 0.1  # of the tolerance; a single rounded constant does act as a gain or an offset
# An error is negligible under this share of the smallest margin between two classes, or else of the values' spread.
# An FP32 export is at 1e-7 to 1e-5 of the spread, fp16 at 1e-3, and int8 at 1e-2.
_OF_MARGIN, _OF_SPREAD = 5e-5, 2e-5
_SPARE = ("pcc", "worst_class")  # guards that a plan takes only once they are missed, since few samples may lack them
_CLEARLY = 0.5  # of a rival's limit, which it must keep to for a loss in the likeliest reading to be in doubt


@dataclass(frozen=True)
class Assessment:
    verdict: Verdict
    goals: tuple[Goal, ...]  # the default goals that were applied, without the guards
    reasons: tuple[str, ...]  # empty if the verdict is ok
    outputs: tuple[OutputReport, ...] = ()  # with each criterion's value and interval


def assess(scores: Scores, tolerance: float) -> Assessment:
    """Returns the default verdict on a run's outputs."""
    outputs = output_reports(scores, tolerance)
    reasons = [scores.failure] if scores.failure else []
    for report in (report for report in outputs if report.verdict == "lost"):
        broken = scores.outputs[report.name].broken
        reasons.append(f"{report.name} {f'has {broken}' if broken else shortfall(report)}")
    doubts = [doubt_about(report).rstrip(".") for report in outputs if report.verdict == "incomplete"]
    verdict: Verdict = "lost" if reasons else "incomplete" if doubts else "ok"
    return Assessment(verdict, default_goals(scores, tolerance), tuple(reasons or doubts), outputs)


def is_lost(scores: Scores, tolerance: float) -> bool:
    """Whether the likeliest reading of any output is lost, so that there is a fault to look for."""
    return bool(scores.failure) or any(
        output.broken or not all(one.met for one in _criteria(output, _limits(output, tolerance), True))
        for output in scores.outputs.values()
    )


def _limits(output: OutputScores, tolerance: float) -> list[Limit]:
    """Returns those of the output's task that these values can be held to, the main ones first."""
    sums, least = output.sums, _ONE_ROUNDING * tolerance

    def applies(limit: Limit) -> bool:
        if limit.measure == "channel_rel_l2":
            return output.small_channel is not None
        if limit.measure in ("pcc", "linear_share") and (sums.flips is not None or output.broken):
            return False
        if limit.measure == "linear_share":
            return sums.size > least or abs(sums.mean_got - sums.mean) > least * abs(sums.mean)
        return output.has_own(limit.measure) or (not limit.is_guard and bool(sums.count or output.broken))

    found = READINGS[output.task.kind].limits(output.task, tolerance) if output.task.is_judged else []
    return sorted(filter(applies, found), key=lambda limit: limit.is_guard)


def _criteria(output: OutputScores, asked: list[Limit], is_negligible: bool) -> tuple[Criterion, ...]:
    return tuple(_criterion(output, limit, is_negligible) for limit in asked)


def _goal(limit: Limit, level: float | None = None, output: str | None = None) -> Goal:
    return Goal(limit.measure, MEASURES[limit.measure].sign, limit.limit if level is None else level, output)


def _criterion(output: OutputScores, limit: Limit, is_negligible: bool) -> Criterion:
    """Applies the one rule for doubt, from docs/verdicts.md. A guard counts only if it is shown to be missed."""
    measure, goal, floor = limit.measure, _goal(limit), _goal(limit, limit.floor)
    value = output.metric(measure) if output.has_own(measure) and not output.broken else math.nan
    is_flips = measure == "rel_l2" and output.sums.flips is not None
    value = output.sums.size if is_flips else value
    is_met = math.isfinite(value) and goal.admits(value)
    found = Criterion(measure=measure, value=finite_or_none(value), limit=goal.limit, met=is_met)
    if is_flips or output.broken or math.isinf(value):
        return found
    losses = output.losses(measure)
    if losses is None or (ends := losses.interval(limits.CONFIDENCE)) is None:
        is_open = not is_negligible and (limit.counts_answers or output.sums.error > 0)  # no sample holds an answer
        return found if limit.is_guard else replace(found, met=True, is_open=is_open)
    if measure == "best_kept" and (rankings := round(float(losses.weights.sum()))) < len(output.rows):
        found = replace(found, rankings=rankings)
    if limit.is_guard:
        return replace(found, low=ends[0], high=ends[1], met=goal.admits(doubt.optimistic(goal, ends)))

    def outcome(growth: float) -> Verdict:
        bounds = losses.interval(limits.CONFIDENCE, growth)
        if not floor.admits(value) or not goal.admits(doubt.optimistic(goal, bounds)):
            return "lost"
        return "ok" if floor.admits(doubt.pessimistic(floor, bounds)) else "incomplete"

    found = replace(found, floor=floor.limit, low=ends[0], high=ends[1], met=(verdict := outcome(1)) != "lost")
    if verdict != "incomplete":
        return found
    if is_negligible:
        return replace(found, is_negligible=True)
    needed = doubt.least_samples(len(output.rows), lambda growth: outcome(growth) != "incomplete")
    return replace(found, is_open=True, samples_needed=needed)


def _is_negligible(output: OutputScores) -> bool:
    """Whether the errors are so small that no answer needs to be counted, as those of an FP32 export are."""
    sums, margins = output.sums, output.rows["margin"]
    if sums.flips is not None or not sums.count or output.broken:
        return False
    if margins.all() and sums.max_abs <= _OF_MARGIN * margins.min():
        return True
    return sums.error <= _OF_SPREAD**2 * (sums.spread or sums.power) and output.error.size <= 50 * _OF_SPREAD


def _excusing(rival: OutputScores, tolerance: float) -> Criterion | None:
    """Returns the main criterion of a plausible reading under which the output clearly holds."""
    asked = _limits(rival, tolerance)
    criteria = _criteria(rival, asked, False)
    if not rival.task.is_plausible or not criteria or any(one.is_open or not one.met for one in criteria):
        return None
    return criteria[0] if _goal(asked[0].loosened(_CLEARLY)).admits(criteria[0].value) else None


def _loose_limits(rival: OutputScores, tolerance: float) -> list[tuple[Limit, Limit]]:
    """Returns each limit that a rival reading is held to, as it is and loosened."""
    asked = (one for one in _limits(rival, tolerance) if one.counts_answers or not one.is_guard)
    return [(one, limits.guard(one).loosened(limits.LOOSENESS)) for one in asked if rival.has_own(one.measure)]


def _accusing(rival: OutputScores, tolerance: float) -> Criterion | None:
    """Returns a criterion that a reading is shown to miss by far."""
    for limit, loose in _loose_limits(rival, tolerance):
        if not (found := _criterion(rival, loose, False)).met:
            return replace(found, limit=limit.limit)
    return None


def default_goals(
    scores: Scores, tolerance: float = limits.TOLERANCE, guards: Literal["missed guards", "all guards"] | None = None
) -> tuple[Goal, ...]:
    """Returns the tasks' main limits as goals. A plan still has to get there, and asks for guards too."""
    goals = []
    for name, output in scores.outputs.items():
        asked = [one for one in _limits(output, tolerance) if one.measure != "linear_share"]
        wanted = [one for one in asked if not one.is_guard or (guards == "all guards" and one.measure not in _SPARE)]
        for rival in output.rivals:  # or the plan's model would be incomplete
            asked += [one for _, one in _loose_limits(rival, tolerance) if output.reading_for(one.measure) is rival]
        for limit in asked:
            goal, is_measured = _goal(limit, output=name), output.has(limit.measure) or output.broken
            if is_measured and (limit in wanted or (guards and not goal.admits(output.metric(goal.measure)))):
                goals.append(goal)
    return _shared(goals, scores)


def _shared(goals: list[Goal], scores: Scores) -> tuple[Goal, ...]:
    """A goal that every output with its measure has needs no output's name."""

    def general(goal: Goal) -> Goal:
        is_shared = all(
            Goal(goal.measure, goal.sign, goal.limit, name) in goals for name in scores.having(goal.measure)
        )
        return Goal(goal.measure, goal.sign, goal.limit) if is_shared else goal

    return tuple(dict.fromkeys(map(general, goals)))


def output_reports(scores: Scores, tolerance: float) -> tuple[OutputReport, ...]:
    having = {measure: scores.shown(measure) for measure in ("agreement", "accuracy", *TASK_FIGURES)}
    negligible = {name: _is_negligible(output) for name, output in scores.outputs.items() if output.sums.flips is None}
    reports = []
    for name, output in scores.outputs.items():
        comparison, (size, where) = output.sums.figures(), output.small_channel or (None, None)
        if not output.task.has_norms and not output.broken:
            comparison = Comparison()
        metrics: dict[str, Any] = {
            one: finite_or_none(scores.metric(one, name)) for one in having if name in having[one]
        }
        if output.tokens.parts and output.tokens.array.size and not output.broken:
            metrics["kl_p99"] = finite_or_none(float(np.quantile(output.tokens.array["kl"], 0.99, method="higher")))
        if metrics.get("perplexity_ratio") is not None:
            metrics["perplexity"] = finite_or_none(math.exp(min(output.total("nll") / output.total("predicted"), 700)))
        # Indices show no error of their own, so the values beside them must.
        is_negligible = negligible.get(name, bool(negligible) and all(negligible.values()))
        criteria = _criteria(output, _limits(output, tolerance), is_negligible)
        per_row = len(scores.samples) / len(output.rows)  # a batch that cannot be cut into samples is one row
        criteria = tuple(
            replace(one, samples_needed=math.ceil(per_row * one.samples_needed)) if one.samples_needed else one
            for one in criteria
        )
        is_missed = bool(output.broken) or not all(one.met for one in criteria)
        weigh = _excusing if is_missed else _accusing
        others = ((one.task.option, weigh(one, tolerance)) for one in output.rivals if not output.broken)
        rivals = [RivalReading(option=option, criterion=criterion) for option, criterion in others if criterion]
        is_open = bool(rivals) or (not is_missed and any(one.is_open for one in criteria))
        reports.append(
            OutputReport(
                name=name,
                task=output.task.kind,
                task_reason=output.task.reason,
                task_option=output.task.option,
                verdict="incomplete" if is_open else "lost" if is_missed else "ok",
                samples=len(scores.samples),
                criteria=criteria,
                rivals=tuple(rivals),
                task_error=finite_or_none(output.error.size),
                small_channel=where,
                small_channel_rel_l2=size,
                **metrics,
                **{item.name: getattr(comparison, item.name) for item in fields(comparison)},
            )
        )
    return tuple(reports)
