"""A plan: whether it meets its goals, what it changes, and what that costs."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from reports.document import (
    Block,
    Chart,
    Code,
    Column,
    Document,
    Headline,
    Level,
    Mark,
    Name,
    Paragraph,
    Series,
    Span,
    Table,
    Value,
)
from reports.layouts.criteria import against_limit, deciding, ground, is_borderline, of_goal, standing
from reports.layouts.parts import (
    TOO_NOISY,
    bullets,
    cell,
    columns,
    command_blocks,
    document,
    made_from,
    not_checked,
    quiet,
    section,
    subject_of,
)
from reports.records.measures import Criterion
from reports.records.plan import (
    Change,
    CurvePoint,
    Figure,
    Footprint,
    GoalProgress,
    PartResult,
    PlanReport,
    Remedy,
    ToolSettings,
)
from reports.text import MEASURE_NAMES, count, number, percent
from reports.view import View

_REMEDIES: dict[Remedy, str] = {
    "float": "float",
    "per_channel": "per channel",
    "range": "new range",
    "16bit": "16 bits",
    "unsigned": "unsigned",
    "int8": "8 bits",
    "dynamic": "dynamic scale",
    "bits": "more bits",
}
_JUDGED = {
    "default_session": "Measured on the changed model, loaded from its file in a default session.",
    "forced_rounding": "Measured on the changed model, loaded from its file, with strict rounding.",
    "target": "Measured on the target with the plan applied.",
    "emulated": "Emulated, not run on a real target.",
}
_REASONS = 3


def layout(report: PlanReport, view: View) -> Document:
    made = report.provenance
    return document(
        Headline(
            *_verdict(report),
            subject=subject_of(made),
            lines=[Paragraph(_ground(report)), *not_checked(report.not_checked, view)],
            blocks=[_goals(report, view)],
        ),
        bullets("Why not", report.obstacles, view, tone="bad"),
        bullets("Why not shown", report.doubts, view, tone="warn"),
        section("Before and after", _footprint(report, view), terse=True),
        _alternatives(report) if report.alternatives else None,
        _changes(report, view) if report.changes else None,
        _curve(report, view) if len(report.curve) > 1 and not (view.is_brief and report.met) else None,
        section("Recipe", Code(report.recipe.splitlines())) if report.recipe and view.is_page else None,
        _settings(report.settings, view) if report.settings else None,
        *(_settings(one, view) for one in report.other_settings if not view.is_brief),
        bullets("Warnings", report.warnings, view, tone="warn"),
        bullets("Notes", report.notes, view),
        made_from(made, view),
        steps=command_blocks(report.next_commands),
        view=view,
    )


def _verdict(report: PlanReport) -> tuple[Level, str, str]:
    in_float = len({change.unit for change in report.changes if change.remedy == "float"})
    ways = {"kept in float": in_float, "fixed without float": len(report.kept) - in_float}
    done = " and ".join(f"{count(units, 'unit')} {way}" for way, units in ways.items() if units)
    if _is_allocation(report):
        widths = Counter(change.format for change in report.changes for _ in change.nodes)
        done = " and ".join(f"{count(units, 'unit')} raised to {width}" for width, units in widths.items())
    if report.allocated_from not in (None, "uniform"):
        done = f"{count(len(report.changes), 'tensor')} of the preset {report.allocated_from} got another type"
    if report.start:
        summary = f"Quantized with {report.start}{f', with {done}' if done else ''}."
    else:
        summary = (
            f"{done}." if done else "Nothing had to change." if report.met or report.doubts else "Nothing changed."
        )
    summary = " ".join([summary, *_costs(report)])
    if report.output:
        summary += f" {'Wrote' if report.met or report.doubts else 'The best that was reached is in'} {report.output}."
    subject = "Goal" if report.search.goals or report.budget_bytes is None else "Budget"
    if report.doubts:
        return "warn", f"{subject} not shown", summary
    if not report.met:
        return "bad", f"{subject} not met", summary
    slower = ", but slower than FP32" if _is_slower(report) else ""
    if near := next(filter(_is_past, _judged_part(report).goals), None):
        # The default verdict is ok, since the floor is cleared, but that does not show the goal.
        one = _criterion(near)
        return "warn", f"Near the goal{slower}", f"The result {standing(one)}, {against_limit(one)}. {summary}"
    if slower:
        return "warn", f"{subject} met{slower}", summary
    return ("warn" if _doubts(report) or report.warnings else "good"), f"{subject} met", summary


def _judged_part(report: PlanReport) -> PartResult:
    """Returns the held-out samples, unless there are none or only the search's show a miss."""
    shows_less = report.holdout.met and not report.search.met
    return report.holdout if report.holdout.samples and not shows_less else report.search


def _criterion(result: GoalProgress) -> Criterion:
    after = result.after
    return of_goal(result.goal, after.value, after.low, after.high, result.met, result.floor)


def _ground(report: PlanReport) -> str:
    part = _judged_part(report)
    criteria = [_criterion(one) for one in sorted(part.goals, key=lambda one: not _is_past(one))]
    criteria += [of_goal(f"{m.name}<=inf", m.after.value, m.after.low, m.after.high, True) for m in part.metrics]
    if (one := deciding(criteria)) is None:
        return ""
    noun = "held-out sample" if part is report.holdout else "searched sample"
    return f"Ground: {ground(one, part.samples, noun, report.confidence)}."


def _is_allocation(report: PlanReport) -> bool:
    return bool(report.allocated_from) or any(change.remedy == "bits" for change in report.changes)


def _is_slower(report: PlanReport) -> bool:
    least, _ = report.latency_ratio_range or (report.latency_ratio or 0, None)
    return least > 1 and not _is_noisy(report)


def _is_noisy(report: PlanReport) -> bool:
    low, high = report.latency_ratio_range or (1, 1)
    return high > TOO_NOISY * low


def _costs(report: PlanReport) -> list[str]:
    after, ratio = report.after, report.latency_ratio
    facts = [f"takes {ratio:.2f} times FP32's time here"] if ratio and not _is_noisy(report) else []
    has_size = ratio or report.budget_bytes or _is_allocation(report)
    facts += [f"is {_size(after.size_bytes)}"] if has_size and after.size_bytes else []
    if after.integer_kernels is not None and after.float_kernels is not None:
        total = after.integer_kernels + after.float_kernels
        facts.append(f"runs {after.integer_kernels} of {total} MatMuls and Convs on integer kernels")
    elif report.changes and not _is_allocation(report):
        facts.append(f"does {percent(report.float_mac_share)} of its multiply-accumulates in float")
    found = [f"It {', '.join(facts[:-1])}{' and ' * (len(facts) > 1)}{facts[-1]}."] if facts else []
    if _is_noisy(report):
        found.append("The timings vary too much to tell its speed. Plan again on a quiet machine.")
    if _is_slower(report):
        if report.cost == "latency" and report.alternatives:
            found.append("No model that meets the goal was faster on this machine: for speed, keep FP32.")
        elif after.integer_kernels is None:
            found.append("FP32 is faster on this machine; a device with 16-bit kernels may differ.")
        else:
            found.append("With --cost latency and no --recipe, a plan tries other recipes, which may be faster.")
    return found


def _value(value: float | None) -> str:
    if value is None:
        return "broken"
    return f"{value:.6f}".rstrip("0") if 0.999 < value < 1 else number(value, 4 if 0.1 <= value < 1 else 3)


def _interval(value: Figure) -> str:
    if value.low is None:
        return "-"
    return f"{_value(value.low)} or more" if value.high is None else f"{_value(value.low)} to {_value(value.high)}"


def _is_past(result: GoalProgress) -> bool:
    """Whether the value is past the limit. That of a default goal may be, as far as chance explains it."""
    one = _criterion(result)
    # A goal on the user's metric may have either sign, and is never a default one.
    return one.measure != "metric" and is_borderline(one)


def _goals(report: PlanReport, view: View) -> Block:
    parts = [("held out", report.holdout), ("search", report.search)]
    if view.is_brief and report.holdout.samples and report.search.met:
        parts.pop()
    rows: list[list[str | Span]] = [
        [
            result.goal,
            f"{name} ({part.samples:,})",
            _value(result.before.value),
            _value(result.after.value),
            _interval(result.after),
            Span("missed", "bad") if not result.met else "within doubt" if _is_past(result) else "met",
        ]
        for name, part in parts
        for result in part.goals
    ]
    rows += [
        [
            one.name,
            f"{name} ({part.samples:,})",
            _value(one.before.value),
            _value(one.after.value),
            _interval(one.after),
            "",
        ]
        for name, part in parts
        for one in part.metrics
    ]
    if report.latency_goal is not None and report.latency_ratio and report.latency_ratio_range:
        ratios = [f"{value:.2f}" for value in (report.latency_ratio, *report.latency_ratio_range)]
        verdict = "met" if report.latency_ratio <= report.latency_goal else "missed"
        goal, batch = f"latency_ratio<={report.latency_goal:g}", f"batch {report.latency_batch}"
        rows.append([goal, batch, "", ratios[0], f"about {ratios[1]} to {ratios[2]}", verdict])
    bounds = f"{100 * report.confidence:g}% bounds" if report.confidence else "95% interval"
    *values, interval, result = columns(
        ["goal" if report.search.goals else "metric", "samples", "before", "after", bounds, ""], rows, words=2
    )
    shown = [*values, replace(interval, words=True)]
    shown.insert(1 if view.is_page else len(shown), result)  # On a phone only the first columns are in view.
    table = Table(shown)
    return section("", table, *map(quiet, _remarks(report)))


def _doubts(report: PlanReport) -> list[str]:
    """What the values cannot tell."""
    if not report.holdout.samples:
        return ["There were too few samples to hold any out, so nothing shows that the plan holds on other data."]
    found = [
        f"{count(report.holdout.samples, 'held-out sample')} are too few to tell for sure whether {result.goal} holds: "
        + (
            "other samples may have larger errors."
            if None in (result.after.low, result.after.high)
            else "the interval spans the limit."
        )
        for result in report.holdout.goals
        if not result.certain and not report.doubts
    ][:1]
    if report.holdout_looks > 1:
        found.append(
            f"{count(report.holdout_looks - 1, 'cheaper plan')} missed on the held-out samples before this one was "
            "made. That flatters their result a little. --confidence 0.95 avoids that."
        )
    return found


def _remarks(report: PlanReport) -> list[str]:
    found = [
        report.judged_on or _JUDGED.get(report.judged, ""),
        *_doubts(report),
        *_broken(report.holdout if report.holdout.samples else report.search),
    ]
    if report.stopped:
        why = "The time budget ran out" if report.stopped == "time_budget" else "The search was interrupted"
        after = f"after {count(report.plans_tried, 'plan')}; this is the best of them"
        found.append(f"{why} {after if report.plans_tried else 'before any fix was tried'}.")
    return found


def _broken(part: PartResult) -> list[str]:
    sides = [(name, value) for one in part.goals for name, value in (("Before", one.before), ("After", one.after))]
    return list(
        dict.fromkeys(
            f"{name}, {f'output {value.output}: ' if value.output else ''}{value.missing}."
            for name, value in sides
            if value.missing
        )
    )


def _size(amount: float) -> str:
    step = min(max(int(math.log10(max(abs(amount), 1)) // 3), 0), 3)
    return f"{number(amount / 1000**step)} {('B', 'kB', 'MB', 'GB')[step]}"


def _footprint(report: PlanReport, view: View) -> Table:
    sides = {"FP32": report.fp32, "before": report.before, "after": report.after}
    shown = {name: side for name, side in sides.items() if side and (name != "before" or side != report.fp32)}
    first, last = next(iter(shown.values())), report.after
    rows = [["multiply-accumulates in float", *(percent(side.float_mac_share) for side in shown.values()), ""]]
    if _is_allocation(report):  # only weights are quantized
        start = report.allocated_from or "uniform"
        sizes = [_size(one.size_bytes or 0) for one in (report.before, last)]
        return Table(columns(["", start, "after"], [["size", *sizes]]))
    if first.size_bytes and last.size_bytes:
        sizes = [_size(side.size_bytes) if side.size_bytes else "-" for side in shown.values()]
        rows.append(["size", *sizes, f"{last.size_bytes / first.size_bytes:.2f}x"])
    if first.latency_ms and last.latency_ms:
        ratio = "unclear" if _is_noisy(report) else f"{last.latency_ms / first.latency_ms:.2f}x"
        rows.append([f"latency at batch {report.latency_batch}", *map(_latency, shown.values()), ratio])
    if last.integer_kernels is not None:
        rows.append(["MatMuls and Convs on integer kernels", *map(_kernels, shown.values()), ""])
    timed = "Latency is the median ± half the interquartile range of interleaved runs." if last.latency_spread else ""
    headings = ["", *shown, f"after / {next(iter(shown))}"]
    # Words may wrap, which keeps the result in view on a phone.
    return Table(columns(headings, rows, words=len(headings) if view.is_page else 1), timed)


def _latency(side: Footprint) -> str:
    spread = "" if side.latency_spread is None else f" ±{side.latency_spread:.0%}"
    return f"{number(side.latency_ms)} ms{spread}" if side.latency_ms else "-"


def _kernels(side: Footprint) -> str:
    if side.integer_kernels is None or side.float_kernels is None:
        return "-" if side.integer_kernels is None else str(side.integer_kernels)
    return f"{side.integer_kernels} of {side.integer_kernels + side.float_kernels}"


def _alternatives(report: PlanReport) -> Block:
    options, goals = report.alternatives, [result.goal for result in report.search.goals][:2]
    table = [
        Column("recipe", [Name(one.name, "good" if one.chosen else "") for one in options], words=True),
        Column("size", [Value(_size(one.size_bytes) if one.size_bytes else "-", one.size_bytes) for one in options]),
    ]
    if any(one.latency_ratio for one in options):
        times = [Value(f"{one.latency_ratio:.2f}x" if one.latency_ratio else "-", one.latency_ratio) for one in options]
        table.append(Column("time", times))
    table += [
        Column("error", [_error(one.error) for one in options]),
        *(Column(goal, [Value(_value(o.figures.get(goal)), o.figures.get(goal)) for o in options]) for goal in goals),
        Column("", ["chosen" if one.chosen else "fix tried" if one.is_repaired else "" for one in options], words=True),
    ]
    caption = f"Before any fix, on the search's samples. Error is {MEASURE_NAMES[report.impact_measure]}."
    caption += " Times are rough, from a short run." if any(one.latency_ratio for one in options) else ""
    failures = [Span(f"It does not run: {one.failure}.", "quiet") if one.failure else "" for one in options]
    return section("Recipes that were tried", Table(table, caption, failures))


def _changes(report: PlanReport, view: View) -> Block:
    ranked = sorted(report.changes, key=lambda change: -(change.impact or 0))
    shown = ranked[: view.most(view.top, markdown=40)]
    title = count(len(ranked), "change")
    if len(shown) < len(ranked):
        title += f"; the {len(shown)} that matter most{' (--all lists them)' if view.is_brief else ''}"
    if _is_allocation(report):
        return section(title, _widths(shown, ranked))
    explained = set(shown)
    if view.is_brief:  # the reason of the first change for each of the first causes
        causes = list(dict.fromkeys(change.cause for change in shown if change.cause))[:_REASONS]
        explained = {next(change for change in shown if change.cause == cause) for cause in causes}
    table = [
        Column("unit", [Name(one.unit, unit=True) for one in shown], words=True, units=[one.unit for one in ranked]),
        Column("change", [_action(one) for one in shown], words=True),
        Column("cause", ["pinned" if one.pinned else one.cause or "-" for one in shown], words=True),
        Column("impact", [_error(one.impact) for one in shown]),
        Column("MACs", [Value(percent(one.mac_share), one.mac_share) for one in shown]),
        Column("weights grow by", [_bytes(one.added_bytes) for one in shown]),
    ]
    caption = (
        "Impact is the output error that the unit caused. Multiply-accumulates (MACs) moved to float and the "
        "weights' growth are estimates for each change alone. The file also gains and loses nodes."
    )
    reasons = [Span(_reason(one), "quiet") if one in explained else "" for one in shown]
    return section(title, Table(table, caption, reasons, [" ".join(one.nodes) for one in shown], long=True))


def _widths(shown: Sequence[Change], ranked: Sequence[Change]) -> Table:
    table = [
        Column("layer", [Name(one.unit, unit=True) for one in shown], words=True, units=[one.unit for one in ranked]),
        Column("now", [one.format for one in shown], words=True),
        Column("impact", [_error(one.impact) for one in shown]),
        Column("bytes", [_bytes(one.added_bytes) for one in shown]),
        Column("", [one.reason for one in shown], words=True),
    ]
    basis = ", estimated from gradients" if any(one.impact_estimated for one in shown) else ""
    return Table(table, f"Impact is that of the layer alone, as it was before{basis}.", long=True)


def _action(change: Change) -> str:
    part = {"unit": "all", "operation": "operation" if change.remedy == "float" else "weights"}
    return f"{part.get(change.part, change.part)}: {_REMEDIES[change.remedy]}"


def _reason(change: Change) -> str:
    now = "" if change.remedy == "float" else f" Now {change.format}."
    # For a kernel's fault, the reason is the title with the kernel's name in it.
    is_titled = change.title and not change.pinned and change.cause != "runtime"
    reason = f"{change.title}: {change.reason}" if is_titled else change.reason
    return f"{reason[:1].upper()}{reason[1:]}.{now}"


def _error(value: float | None) -> Value:
    return cell(value, None) if value is None or math.isfinite(value) else cell(None, "not_finite")


def _bytes(added: int) -> Value:
    return Value(_size(added) if added else "0", added)


def _curve(report: PlanReport, view: View) -> Block:
    points: Sequence[CurvePoint] = report.curve
    limit = view.most(6, markdown=len(points))
    if limit is not None and len(points) > limit:
        spread = {round(at * (len(points) - 1) / (limit - 1)) for at in range(limit)}
        points = [point for at, point in enumerate(points) if at in spread or point.chosen]
    goals = [result.goal for result in report.search.goals]
    rows: list[list[str | Value]] = [
        [
            Value(str(len(point.kept)), len(point.kept)),
            Value(percent(point.float_mac_share), point.float_mac_share),
            _bytes(point.added_bytes),
            _error(point.error),
            *(Value(_value(point.figures.get(goal)), point.figures.get(goal)) for goal in goals),
            "chosen" if point.chosen else f"on {point.samples}" if point.samples < report.search.samples else "",
        ]
        for point in points
    ]
    table = Table(
        columns(["units", "MACs in float", "file grows by", "error", *goals, ""], rows, words=0),
        f"Error is the outputs' {MEASURE_NAMES[report.impact_measure]} on the search's samples. "
        "For another point, plan again with its value as the goal.",
    )
    return section("Error against cost", _curve_chart(report), table)


def _curve_chart(report: PlanReport) -> Chart:
    is_free = report.cost != "bytes" and len({point.float_mac_share for point in report.curve}) == 1

    def cost(point: CurvePoint) -> float:
        if is_free:
            return len(point.kept)
        return point.added_bytes / 1e6 if report.cost == "bytes" else 100 * point.float_mac_share

    def mark(point: CurvePoint) -> Mark:
        names = ", ".join(point.kept)
        return Mark(cost(point), point.error, names or "the target as it is", count(len(point.kept), "unit"))

    marks = [mark(point) for point in report.curve]
    chosen = [Mark(cost(point), point.error) for point in report.curve if point.chosen]
    # The chosen plan may cost more than its error needs, for a margin on other data.
    cheapest = [Mark(one.x, one.y) for one in marks if not any(o.x < one.x and o.y <= one.y for o in marks)]
    series = [
        Series("plans that were run", "dot", marks),
        Series("chosen", "ring", chosen),
        Series("the cheapest for its error", "line", cheapest),
    ]
    if is_free:
        most = max(len(point.kept) for point in report.curve)
        return Chart(series, "units changed", MEASURE_NAMES[report.impact_measure], x_range=(0, most))
    axis = "MB added" if report.cost == "bytes" else "% of the multiply-accumulates in float"
    return Chart(series, axis, MEASURE_NAMES[report.impact_measure])


def _settings(settings: ToolSettings, view: View) -> Block:
    if view.is_brief:
        return quiet("--all shows the cheaper plans that were tried, and this one as settings for other tools.")
    code = Code(settings.code.splitlines(), f"For {settings.tool}")
    untried = None if settings.tried else quiet("Not tried: the metrics above are of the written model alone.")
    return section("Settings", code, untried, bullets("Where that differs", settings.gaps, view), terse=True)
