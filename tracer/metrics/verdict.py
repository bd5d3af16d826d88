"""What each task asks of its output. A trace's verdict, a check without goals and a plan without one all ask this."""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal

import numpy as np

from reports.measures import MEASURES
from reports.records.closeness import TASK_FIGURES
from reports.records.measures import Criterion, OutputReport
from reports.records.verdict import Verdict
from reports.text import figure
from tracer.metrics import limits
from tracer.metrics.goals import Goal
from tracer.metrics.output_scores import OutputScores
from tracer.metrics.scores import Scores
from tracer.metrics.stats import finite_or_none

# Rounding leaves noise. An error that one gain and one offset explain this well is no rounding.
_EXPLAINED = 0.99
_ONE_ROUNDING = 0.1  # of the tolerance; a single rounded constant does act as a gain or an offset
_LEAST_PCC = 0.99


@dataclass(frozen=True)
class Demand:
    goal: Goal
    is_guard: bool = False  # against what the main measure hides


def demands(name: str, output: OutputScores, tolerance: float, samples_count: bool = True) -> list[Demand]:
    """With `samples_count`, few samples may have as many flips as chance gives them."""
    task, scale = output.task, (tolerance / limits.TOLERANCE) ** 2
    found: list[Demand] = []

    def ask(measure: str, limit: float, is_guard: bool = False) -> None:
        if output.has(measure) or output.broken:
            found.append(Demand(Goal(measure, MEASURES[measure].sign, float(f"{limit:.4g}"), name), is_guard))

    if not task.is_judged:
        return []
    if task.kind == "detections":
        ask("matched", 1 - limits.UNMATCHED * max(1, math.sqrt(scale)))
    if task.kind == "classes" and task.is_trained:
        flips = (1 - limits.AGREEMENT) * max(1, math.sqrt(scale))
        ask("agreement", 1 - (_flips_by_chance(flips, int(output.total("decisions"))) if samples_count else flips))
    if task.kind in ("classes", "tokens") and task.limit:
        is_second = task.kind == "classes" and task.is_trained
        limit = task.limit * scale * (limits.CLASS_KL_FACTOR if is_second else 1)
        ask("kl", limit, is_guard=is_second or task.measure != "kl")
        if task.kind == "tokens":
            ask("worst_kl", limits.WORST_SAMPLE**2 * limit, is_guard=True)
    if task.kind == "embedding":
        ask("pooled_cosine", 1 - task.limit * scale, is_guard=task.is_guess)
        ask("worst_pooled_cosine", 1 - 2 * limits.WORST_SAMPLE * task.limit * scale, is_guard=True)
    if task.kind == "tensor" or task.is_guess:
        ask("rel_l2", tolerance, is_guard=task.measure != "rel_l2")
        ask("sample_rel_l2", limits.TYPICAL_SAMPLE * tolerance, is_guard=True)
        ask("worst_rel_l2", limits.WORST_SAMPLE * tolerance, is_guard=True)
    if task.measure == "rel_l2" and output.sums.flips is None and samples_count:
        ask("pcc", 1 - (1 - _LEAST_PCC) * max(1, scale), is_guard=True)  # an offset hides any error from rel-L2
        sums, least = output.sums, _ONE_ROUNDING * tolerance
        if sums.size > least or abs(sums.mean_got - sums.mean) > least * abs(sums.mean):
            ask("linear_share", _EXPLAINED, is_guard=True)
    if output.small_channel:
        ask("channel_rel_l2", max(limits.SMALL_CHANNEL, tolerance), is_guard=True)
    return sorted(found, key=lambda demand: demand.is_guard)


def _flips_by_chance(rate: float, decisions: int) -> float:
    """The share of flips that a model with this rate seldom passes. Never half of them."""
    mean = rate * decisions
    if mean > 100:  # as good as normal
        return rate + 1.2816 * math.sqrt(rate / decisions)
    flips, term = 0, math.exp(-mean)
    below = term
    while below < 1 - limits.CHANCE:
        flips += 1
        term *= mean / flips
        below += term
    return max(rate, min((flips + 0.5) / max(decisions, 1), 0.49))


def criteria(name: str, output: OutputScores, tolerance: float) -> tuple[Criterion, ...]:
    found = []
    for goal in (demand.goal for demand in demands(name, output, tolerance)):
        value = math.nan if output.broken else output.metric(goal.measure)
        if goal.measure == "rel_l2" and output.sums.flips is not None:
            value = output.sums.size
        met = not math.isnan(value) and goal.admits(value)
        found.append(Criterion(measure=goal.measure, value=finite_or_none(value), limit=goal.limit, met=met))
    return tuple(found)


@dataclass(frozen=True)
class Assessment:
    verdict: Verdict
    goals: tuple[Goal, ...]  # the default goals that were applied, without the guards
    reasons: tuple[str, ...]  # empty if the verdict is ok


def assess(scores: Scores, tolerance: float) -> Assessment:
    """The default verdict on a run's outputs, in every command."""
    reasons = [scores.failure] if scores.failure else []
    for name, output in scores.outputs.items():
        if output.broken:
            reasons.append(f"{name} has {output.broken}")
        elif missed := next((one for one in criteria(name, output, tolerance) if not one.met), None):
            value = "none" if missed.value is None else figure(missed.value, missed.measure)
            standing = MEASURES[missed.measure].standing.format(value)
            reasons.append(f"{name} {standing}, where the limit is {figure(missed.limit, missed.measure)}")
    return Assessment("lost" if reasons else "ok", default_goals(scores, tolerance), tuple(reasons))


def is_lost(scores: Scores, tolerance: float) -> bool:
    return assess(scores, tolerance).verdict == "lost"


def default_goals(
    scores: Scores, tolerance: float = limits.TOLERANCE, guards: Literal["missed guards", "all guards"] | None = None
) -> tuple[Goal, ...]:
    """The main ones, by which final scores are judged. A plan still has to get there, and asks for guards too."""
    goals, is_final = [], guards is None
    for name, output in scores.outputs.items():
        for demand in demands(name, output, tolerance, samples_count=is_final):
            is_missed = guards is not None and not demand.goal.admits(output.metric(demand.goal.measure))
            if not demand.is_guard or is_missed or guards == "all guards":
                goals.append(demand.goal)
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
    having = {measure: scores.shown(measure) for measure in ("agreement", *TASK_FIGURES)}
    reports = []
    for name, output in scores.outputs.items():
        comparison, (size, where) = output.sums.figures(), output.small_channel or (None, None)
        metrics: dict[str, Any] = {
            one: finite_or_none(scores.metric(one, name)) for one in having if name in having[one]
        }
        if output.tokens.parts and output.tokens.array.size and not output.broken:
            metrics["kl_p99"] = finite_or_none(float(np.quantile(output.tokens.array["kl"], 0.99, method="higher")))
        if metrics.get("perplexity_ratio") is not None:
            metrics["perplexity"] = finite_or_none(math.exp(min(output.total("nll") / output.total("predicted"), 700)))
        reports.append(
            OutputReport(
                name=name,
                task=output.task.kind,
                task_reason=output.task.reason,
                criteria=criteria(name, output, tolerance),
                task_error=finite_or_none(output.error.size),
                small_channel=where,
                small_channel_rel_l2=size,
                **metrics,
                **{item.name: getattr(comparison, item.name) for item in fields(comparison)},
            )
        )
    return tuple(reports)
