"""A plan: whether it meets its goals, what it changes, and what that costs."""

import math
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
    Series,
    Span,
    Table,
    Value,
)
from reports.layouts.parts import bullets, cell, columns, document, made_from, not_checked, quiet, section, subject_of
from reports.records.plan import Change, CurvePoint, Figure, Judged, PartResult, PlanReport, Remedy, Settings
from reports.text import MEASURE_NAMES, count, number, percent
from reports.view import View

_REMEDIES: dict[Remedy, str] = {
    "float": "float",
    "per_channel": "per channel",
    "range": "new range",
    "16bit": "16 bits",
    "unsigned": "unsigned",
}
_JUDGED: dict[Judged, str] = {
    "default_session": "Measured on the changed model, loaded from its file in a default session.",
    "forced_rounding": "Measured on the changed model, loaded from its file, with strict rounding.",
    "target": "Measured on the target with the plan applied.",
    "emulated": "Emulated, not run on a real target.",
}
_MUCH_SLOWER = 1.5
_REASONS = 3


def layout(report: PlanReport, view: View) -> Document:
    made = report.provenance
    return document(
        Headline(
            *_verdict(report), subject=subject_of(made), lines=not_checked(report.not_checked), blocks=[_goals(report)]
        ),
        bullets("In the way", report.obstacles, view, tone="bad"),
        section("Before and after", _footprint(report), terse=True),
        _changes(report, view) if report.changes else None,
        _curve(report, view) if len(report.curve) > 1 else None,
        section("Recipe", Code(report.recipe.splitlines())) if report.recipe and view.is_page else None,
        _settings(report.settings, view) if report.settings else None,
        bullets("Warnings", report.warnings, view, tone="warn"),
        bullets("Notes", report.notes, view),
        made_from(made, view),
    )


def _verdict(report: PlanReport) -> tuple[Level, str, str]:
    in_float = len({change.unit for change in report.changes if change.remedy == "float"})
    ways = {"kept in float": in_float, "fixed without float": len(report.kept) - in_float}
    done = [f"{count(units, 'unit')} {way}" for way, units in ways.items() if units]
    share = f"{percent(report.float_mac_share)} of the multiply-accumulates are in float."
    summary = (
        f"{' and '.join(done)}; {share}" if done else "Nothing had to change." if report.met else "Nothing changed."
    )
    if report.output:
        summary += f" {'Wrote' if report.met else 'The best that was reached is in'} {report.output}."
    if not report.met:
        return "bad", "Goal not met", summary
    return ("warn" if _doubts(report) or report.warnings else "good"), "Goal met", summary


def _value(value: float | None) -> str:
    if value is None:
        return "broken"
    return f"{value:.6f}".rstrip("0") if 0.999 < value < 1 else number(value, 4 if 0.1 <= value < 1 else 3)


def _interval(value: Figure) -> str:
    if value.low is None:
        return "-"
    return f"{_value(value.low)} or more" if value.high is None else f"{_value(value.low)} to {_value(value.high)}"


def _goals(report: PlanReport) -> Block:
    parts = [("held out", report.holdout), ("search", report.search)]
    rows = [
        [
            result.goal,
            f"{name} ({part.samples:,})",
            _value(result.before.value),
            _value(result.after.value),
            _interval(result.after),
            "met" if result.met else "missed",
        ]
        for name, part in parts
        for result in part.goals
    ]
    *values, interval, result = columns(["goal", "samples", "before", "after", "95% interval", ""], rows, words=2)
    table = Table([*values, replace(interval, words=True), result])
    return section("", table, *map(quiet, _remarks(report)))


def _doubts(report: PlanReport) -> list[str]:
    """What the values cannot tell."""
    if not report.holdout.samples:
        return ["There were too few samples to hold any out, so nothing shows that the plan holds on other data."]
    found = [
        f"{count(report.holdout.samples, 'held-out sample')} are too few to tell for sure whether {result.goal} holds: "
        + ("other samples may have larger errors." if result.after.high is None else "the interval spans the limit.")
        for result in report.holdout.goals
        if not result.certain
    ]
    if report.holdout_looks > 1:
        found.append(
            f"{count(report.holdout_looks - 1, 'cheaper plan')} missed on the held-out samples before this one was "
            "made. That flatters their result a little; the interval is widened for it."
        )
    return found


def _remarks(report: PlanReport) -> list[str]:
    found = [
        _JUDGED[report.judged],
        *_doubts(report),
        *_broken(report.holdout if report.holdout.samples else report.search),
    ]
    if report.stopped:
        why = "The time budget ran out" if report.stopped == "time_budget" else "The search was interrupted"
        found.append(f"{why} after {count(report.plans_tried, 'plan')}; this is the best of them.")
    before, after = report.before.latency_ms, report.after.latency_ms
    if before and after and after > _MUCH_SLOWER * before:
        found.append(
            f"The changed model takes {after / before:.1f} times as long as the target, so it may be no faster than "
            "FP32. `tracer sweep --target` times it beside FP32."
        )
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


def _footprint(report: PlanReport) -> Table:
    before, after = report.before, report.after
    rows = [["multiply-accumulates in float", percent(before.float_mac_share), percent(after.float_mac_share), ""]]
    if before.size_bytes and after.size_bytes:
        ratio = f"{after.size_bytes / before.size_bytes:.2f}x"
        rows.append(["size", _size(before.size_bytes), _size(after.size_bytes), ratio])
    if before.latency_ms and after.latency_ms:
        times = [f"{number(side)} ms" for side in (before.latency_ms, after.latency_ms)]
        rows.append(
            [f"latency at batch {report.latency_batch}", *times, f"{after.latency_ms / before.latency_ms:.2f}x"]
        )
    if before.integer_kernels is not None:
        rows.append(
            ["integer MatMuls and Convs at run time", str(before.integer_kernels), str(after.integer_kernels), ""]
        )
    return Table(columns(["", "before", "after", ""], rows))


def _changes(report: PlanReport, view: View) -> Block:
    ranked = sorted(report.changes, key=lambda change: -(change.impact or 0))
    shown = ranked[: view.most(view.top, markdown=40)]
    title = count(len(ranked), "change")
    if len(shown) < len(ranked):
        title += f"; the {len(shown)} that matter most{' (--all lists them)' if view.is_brief else ''}"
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
        Column("bytes", [_bytes(one.added_bytes) for one in shown]),
    ]
    caption = "Impact and MACs are those of each change alone. Changes at one MatMul or Conv share its cost."
    reasons = [Span(_reason(one), "quiet") if one in explained else "" for one in shown]
    return section(title, Table(table, caption, reasons, [" ".join(one.nodes) for one in shown], long=True))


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
        columns(["units", "MACs in float", "bytes added", "error", *goals, ""], rows, words=0),
        f"Error is the outputs' {MEASURE_NAMES[report.impact_measure]} on the search's samples. "
        "For another point, plan again with its value as the goal.",
    )
    return section("Error against cost", _curve_chart(report), table)


def _curve_chart(report: PlanReport) -> Chart:
    def mark(point: CurvePoint) -> Mark:
        names = ", ".join(point.kept[:12]) + (", …" if len(point.kept) > 12 else "")
        return Mark(100 * point.cost, point.error, names or "the target as it is", count(len(point.kept), "unit"))

    marks = [mark(point) for point in report.curve]
    chosen = [Mark(100 * point.cost, point.error) for point in report.curve if point.chosen]
    # The chosen plan may cost more than its error needs, for a margin on other data.
    cheapest = [Mark(one.x, one.y) for one in marks if not any(o.x < one.x and o.y <= one.y for o in marks)]
    series = [
        Series("plans that were run", "dot", marks),
        Series("chosen", "ring", chosen),
        Series("the cheapest for its error", "line", cheapest),
    ]
    main = "multiply-accumulates in float" if report.cost == "macs" else "bytes added"
    return Chart(series, f"cost, in % of the FP32 model: mainly {main}", MEASURE_NAMES[report.impact_measure])


def _settings(settings: Settings, view: View) -> Block:
    if view.is_brief:
        return quiet("--all shows this plan as settings for the runtime's own tools.")
    code = Code(settings.code.splitlines(), f"For {settings.tool}")
    untried = None if settings.tried else quiet("Not tried: the metrics above are of the written model alone.")
    return section("Settings", code, untried, bullets("Where that differs", settings.gaps, view), terse=True)
