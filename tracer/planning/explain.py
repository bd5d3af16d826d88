"""The parts of a plan's record that explain it: each change, the curve, and what stands in the way."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from emulators.options import RecipeError
from emulators.recipe_files import recipe_to_toml
from emulators.recipes import Recipe
from reports.records.plan import Change, CurvePoint, PartResult, PlanReport, Remedy
from reports.text import abridged
from tracer.analysis.causes import Cause
from tracer.core.tasks import Task
from tracer.execution.judge import unbeaten
from tracer.metrics.goals import Goal, judged_outputs, standing
from tracer.metrics.output_scores import value_at
from tracer.planning.costs import Costs
from tracer.planning.groups import Fix, Layout, Plan, QuantizerGroup
from tracer.planning.standing import ideal
from tracer.planning.trials import DataSplit, Outcome, Samples

_NAMED = 3


def changes(
    culprits: Mapping[Fix, QuantizerGroup],
    pinned: Plan,
    layout: Layout,
    costs: Costs,
    impacts: Mapping[QuantizerGroup, float],
    reasons: Mapping[QuantizerGroup, tuple[Cause, str]],
) -> tuple[Change, ...]:
    def change(fix: Fix) -> Change:
        spot, unit, impact = fix.group, layout.units[fix.group.unit], impacts.get(culprits[fix])
        cause, evidence = reasons.get(culprits[fix], (None, None))
        plain = "its rounding adds to the error" if impact else "it does no harm alone, but does with the others"
        return Change(
            unit=unit.name,
            op=unit.op,
            nodes=unit.nodes,
            part=spot.part,
            tensor=spot.tensor,
            remedy=fix.remedy,
            format=_format(fix),
            pinned=fix in pinned,
            cause=cause.name if cause else None,
            title=cause.title if cause else "",
            reason="pinned" if fix in pinned else evidence or plain,
            impact=impact,
            mac_share=costs.mac_share(costs.price(fix).in_float),
            added_bytes=costs.price(fix).added_bytes,
        )

    return tuple(map(change, culprits))


def _format(fix: Fix) -> str:
    for point in fix.replacements.values():
        if fix.remedy != "range":
            return point.rounder.label
        grid = point.rounder.grid(np.zeros(1, np.float32))
        return f"{point.rounder.label} from {grid.low.item():.4g} to {grid.high.item():.4g}"
    return "fp32"


def curve(
    tried: Mapping[Plan, Outcome],
    chosen: Plan,
    costs: Costs,
    goals: Sequence[Goal],
    in_order: Callable[[Plan], Sequence[Fix]],
) -> tuple[CurvePoint, ...]:
    points, base = [], tried[frozenset()].size_bytes
    front = {*unbeaten(list(tried), {plan: (costs.of(plan), one.error) for plan, one in tried.items()}.__getitem__)}
    for plan in sorted(tried, key=lambda plan: (costs.of(plan), tried[plan].error)):
        outcome = tried[plan]
        if plan and plan != chosen and plan not in front:
            continue
        points.append(
            CurvePoint(
                cost=costs.of(plan),
                float_mac_share=costs.float_mac_share(plan),
                added_bytes=outcome.size_bytes - base if base and outcome.size_bytes else costs.added_bytes(plan),
                error=outcome.error,
                figures={str(goal): standing(goal, outcome.scores).value for goal in goals},
                samples=len(outcome.scores.samples),
                kept=tuple(dict.fromkeys(fix.group.unit for fix in in_order(plan))),
                chosen=plan == chosen,
            )
        )
    return tuple(points)


def in_measure(report: PlanReport, task: Task | None) -> PlanReport:
    """The search keeps errors on the scale of rel-L2. A report gives them in their task's measure."""
    if task is None:
        return report
    return replace(
        report,
        impact_measure=task.measure,
        changes=tuple(replace(one, impact=one.impact and value_at(one.impact, task)) for one in report.changes),
        alternatives=tuple(replace(one, error=value_at(one.error, task)) for one in report.alternatives),
        curve=tuple(replace(point, error=value_at(point.error, task)) for point in report.curve),
    )


def recipe_text(recipe: Recipe | None) -> str | None:
    try:
        return None if recipe is None else recipe_to_toml(recipe)
    except RecipeError:  # one made in Python may hold a rounder that no file can
        return None


@dataclass(frozen=True)
class Ending:
    stopped: str | None
    low: Sequence[str]
    blocked: Mapping[str, str]
    remedies: Sequence[Remedy]
    impacts: Mapping[QuantizerGroup, float]


def obstacles(
    ending: Ending, split: DataSplit, search: PartResult, holdout: PartResult, layout: Layout, plan: Plan
) -> list[str]:
    found = beyond_fp32(split, holdout, split.holdout, "held-out")
    found = found or beyond_fp32(split, search, split.search, "search's")
    if found:
        return found
    if ending.stopped:
        again = "without --time-budget, or with a longer one" if ending.stopped == "time_budget" else "to its end"
        return [f"The search was cut short. Run it again {again}."]
    if search.met and holdout.met is False:
        return [
            "The goal holds on the search's samples, but not on the held-out ones. Give more data, so that the search "
            "sees every kind of sample, or a goal with more room."
        ]
    changed = {fix.group for fix in plan}
    left = {spot: size for spot, size in ending.impacts.items() if size and spot not in changed}
    worst = sorted(left, key=lambda spot: -left[spot])
    pinned = [spot for spot in worst if spot.unit in ending.low or _feeds(spot, ending.low, layout)]
    if pinned:
        found.append(f"--keep-low holds these in low precision: {_with_impacts(pinned, left)}.")
    if "float" not in ending.remedies:
        others = [spot for spot in worst if spot not in pinned]
        rest = f" They leave {_with_impacts(others, left)}." if others else ""
        found.append(f"The remedies allowed are not enough.{rest} Add float to --remedies.")
    rounding = [unit for unit in ending.blocked if layout.points.get(unit, True)]
    for reason in dict.fromkeys(ending.blocked[unit] for unit in rounding):
        units = [unit for unit in rounding if ending.blocked[unit] == reason]
        found.append(f"{abridged(units, 1, 'unit')} cannot be changed, as {reason}.")
    failures = [result.after.missing for result in search.goals if result.after.missing]
    return found or [
        "With every rounding gone that can go, the target still differs from the model"
        + (f" ({failures[0]})" if failures else "")
        + ". Its inputs or outputs may be in low precision, or the goal lies within the noise of FP32 itself."
    ]


def beyond_fp32(split: DataSplit, part: PartResult, batches: Sequence[Samples], name: str) -> list[str]:
    """The goals that the FP32 model itself misses on this part of the data."""
    found = []
    for goal, result in zip(split.goals, part.goals, strict=False):
        if goal.measure in ("accuracy", "metric") and not result.met:
            scores = split.flawless(batches)
            if not goal.admits(best := ideal(goal, scores, judged_outputs(goal, scores)[0])):
                relative = "metric_rise" if goal.sign == "<=" else f"{goal.measure}_drop"
                found.append(
                    f"The FP32 model itself misses {goal}: it has {best:.4g} on the {name} samples. "
                    f"Use {relative} to ask for no more than it gives."
                )
    return found


def _feeds(spot: QuantizerGroup, units: Sequence[str], layout: Layout) -> bool:
    return spot.part == "output" and any(spot.tensor in layout.units[unit].inputs for unit in units)


def _with_impacts(spots: Sequence[QuantizerGroup], impacts: Mapping[QuantizerGroup, float]) -> str:
    worst = {spot.unit: impacts[spot] for spot in reversed(spots)}
    units = list(dict.fromkeys(spot.unit for spot in spots))
    return abridged([f"{unit} (impact {worst[unit]:.2g})" for unit in units], _NAMED)
