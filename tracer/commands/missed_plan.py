"""The command to run after a plan that is not met."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from reports.records.plan import PlanReport
from tracer.commands.suggestions import against_doubt, command_line, has_more_data, offered, other_recipes
from tracer.core.request import Request, listed
from tracer.execution.opener import Opener
from tracer.metrics.goals import parse_goal, parse_goals, split_latency
from tracer.planning.arguments import read_remedies

_MORE_SAMPLES = 4  # times as many, which halves an interval


def with_next_command(opener: Opener, report: PlanReport, request: Request, given: Mapping[str, Any]) -> PlanReport:
    """`given` has the keywords of `plan` that are no part of the request, as the user gave them."""
    if report.met:
        return report
    flags = {name.replace("_", "-"): value for name, value in given.items() if value not in ("", None)}
    title, changes = _lifting(opener, report, request, flags)
    if changes:
        found = offered(title, command_line(opener, "plan", request, **flags | changes))
    elif request.target is None and request.recipe is None:
        found = other_recipes(opener, request, listed(flags.get("goal")))
    else:
        is_own = request.target is not None and not request.target.kind.is_device  # its recipe is a saved plan
        traced = replace(request, recipe=None, recipe_source=None) if is_own else request
        found = offered("To see what no plan could fix", command_line(opener, "trace", traced))
    return replace(report, next_commands=found)


def _lifting(
    opener: Opener, report: PlanReport, request: Request, flags: Mapping[str, Any]
) -> tuple[str, dict[str, Any]]:
    """Returns a title, and the flags that remove the first thing that stood in the plan's way."""
    parts, size = (report.holdout, report.search), report.after.size_bytes or 0
    goals, latency_goal = split_latency(parse_goals(flags.get("goal") or ()))
    if report.stopped:
        return "To let the search finish", {"time-budget": None}
    if report.budget_bytes is not None and size > report.budget_bytes:
        return "To allow the smallest model that can be made", {"budget": f"{math.ceil(size / 1000)}kB"}
    if report.doubts or (report.search.met and report.holdout.met is False and has_more_data(opener, request)):
        own = [*(one.goal for one in report.search.goals), *([str(latency_goal)] if latency_goal else [])]
        return against_doubt(opener, request, own, _MORE_SAMPLES * (request.samples or 0))
    if not report.search.met:
        if flags.get("keep-low"):
            return "To let the plan change every unit", {"keep-low": None}
        if flags.get("remedies") and "float" not in read_remedies(flags["remedies"]):
            return "To allow float too", {"remedies": ",".join([*listed(flags["remedies"]), "float"])}
    if all(part.met is not False for part in parts) and latency_goal is not None:
        return "To get the fastest model that keeps its accuracy", {"goal": list(map(str, goals)), "cost": "latency"}
    if report.budget_bytes is not None:
        return "To get the smallest model that meets the goal", {"budget": None, "cost": "bytes"}
    return "To accept what was reached", _reached(report, [str(latency_goal)] if latency_goal else [])


def _reached(report: PlanReport, others: list[str]) -> dict[str, Any]:
    """Returns the goals with each missed one moved to its worst value, or nothing if an output is broken."""
    found = []
    for results in zip(*(part.goals for part in (report.search, report.holdout) if part.goals), strict=True):
        goal, values = parse_goal(results[0].goal), [one.after.value for one in results if not one.met]
        if None in values:
            return {}
        worst = (max if goal.sign == "<=" else min)(one for one in (goal.limit, *values) if one is not None)
        found.append(goal if worst == goal.limit else replace(goal, limit=_rounded_out(worst, goal.sign == "<=")))
    is_same = [str(goal) for goal in found] == [one.goal for one in report.search.goals]
    return {} if is_same else {"goal": [*map(str, found), *others]}


def _rounded_out(value: float, is_upper: bool) -> float:
    """Returns the value to three digits, on the side where it still meets the limit."""
    step = 10.0 ** (math.floor(math.log10(abs(value) or 1)) - 2)
    return (math.ceil if is_upper else math.floor)(value / step) * step
