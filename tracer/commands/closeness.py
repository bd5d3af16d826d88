"""An evaluation as the fields that a row of a sweep and a check share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from reports.measures import MEASURES
from reports.records.closeness import FIGURES, TASK_FIGURES, GoalResult, OutputFigures
from tracer.core.errors import BrokenModel
from tracer.execution.judge import Evaluation
from tracer.metrics import doubt, limits
from tracer.metrics.goals import Goal, standing
from tracer.metrics.own_scores import own_scores
from tracer.metrics.scores import Scores
from tracer.metrics.stats import finite_or_none

_NORMS = ("rel_l2", "pcc", "cosine", "mean_abs", "max_abs")


def latency_result(goal: Goal, ratio: float | None) -> GoalResult:
    return GoalResult(goal=str(goal), met=goal.admits(ratio), value=ratio, missing=None if ratio else "it is not timed")


def closeness_fields(evaluation: Evaluation, goals: Sequence[Goal], confidence: float | None = None) -> dict[str, Any]:
    scores, strict = evaluation.scores, evaluation.strict
    criteria = {output.name: output.criteria for output in evaluation.assessment.outputs}
    fields = _fields(scores, goals, confidence)
    # A default goal counts as met unless the samples show that it is missed.
    missed = {one.measure for own in criteria.values() for one in own if not one.met}
    applied = evaluation.assessment.goals if criteria else ()
    return fields | {
        "goals": tuple(
            replace(one, met=True) if goal in applied and goal.measure not in missed and one.value is not None else one
            for goal, one in zip(goals, fields["goals"], strict=True)
        ),
        "outputs": tuple(replace(one, criteria=criteria.get(one.name, ())) for one in fields["outputs"]),
        "own_scores": own_scores(scores),
        "verdict": evaluation.assessment.verdict,
        "strict_outputs": () if strict is None else _fields(strict, ())["outputs"],
        "is_strict": scores is strict,
    }


def _fields(scores: Scores, goals: Sequence[Goal], confidence: float | None = None) -> dict[str, Any]:
    having = {measure: scores.having(measure) for measure in FIGURES if measure != "metric"}
    having |= {measure: scores.shown(measure) for measure in TASK_FIGURES}
    for measure in _NORMS:
        having[measure] = [name for name in having[measure] if scores.outputs[name].task.has_norms]
    outputs = [
        OutputFigures(
            name=name,
            task=output.task.kind,
            criteria=(),
            nan_count=output.sums.nan_count,
            inf_count=output.sums.inf_count,
            **{measure: finite_or_none(output.metric(measure)) for measure in having if name in having[measure]},
        )
        for name, output in scores.outputs.items()
    ]
    worst = {}
    for measure, names in having.items():
        values = [getattr(output, measure) for output in outputs if output.name in names]
        pick = max if MEASURES[measure].sign == "<=" else min
        worst[measure] = pick(values) if values and None not in values else None
    return worst | {
        "task_error": finite_or_none(scores.size),
        "metric": finite_or_none(scores.metric("metric", None)),
        "nan_count": sum(output.nan_count for output in outputs),
        "inf_count": sum(output.inf_count for output in outputs),
        "reshaped": max(int(output.total("reshaped")) for output in scores.outputs.values()),
        "reshaped_example": next((f"{name}: {o.mismatch}" for name, o in scores.outputs.items() if o.mismatch), None),
        "outputs": tuple(outputs),
        "goals": tuple(_goal_result(goal, scores, confidence or limits.CONFIDENCE) for goal in goals),
    }


def _goal_result(goal: Goal, scores: Scores, confidence: float) -> GoalResult:
    one = standing(goal, scores)
    low, high = (one.value is not None and doubt.interval(goal.measure, scores, one.output, confidence)) or (None, None)
    ends = {"low": low and finite_or_none(low), "high": high and finite_or_none(high), "confidence": confidence}
    return GoalResult(goal=str(goal), met=one.met, value=one.value, output=one.output, missing=one.missing, **ends)


def failure_fields(failure: BrokenModel) -> dict[str, Any]:
    return {"verdict": "lost", "error": failure.reason, "error_stage": failure.stage, "error_node": failure.node}
