"""A plan in words and cells, for every renderer."""

import math
from collections.abc import Sequence

from reports.records.plan import Change, CurvePoint, Figure, Judged, PartResult, PlanReport, Remedy
from reports.text import count, error, number, percent
from reports.wording.verdict import Level

Table = tuple[list[str], list[list[str]]]

_REMEDIES: dict[Remedy, str] = {
    "float": "float",
    "per_channel": "per channel",
    "range": "new range",
    "16bit": "16 bits",
    "unsigned": "unsigned",
}
_JUDGED: dict[Judged, str] = {
    "default_session": "Measured on the changed model, loaded from its file in a default session.",
    "forced_rounding": "Measured on the changed model, loaded from its file, with every rounding forced.",
    "target": "Measured on the target with the plan applied.",
    "emulated": "Emulated, not run on a real target.",
}
_MUCH_SLOWER = 1.5
CHANGES = "Impact and MACs are those of each change alone. Changes at one product share its cost."
CURVE = (
    "Error is the outputs' rel-L2 on the search's samples. For another point, plan again with its figure as the goal."
)


def verdict(report: PlanReport) -> tuple[Level, str, str]:
    in_float = len({change.unit for change in report.changes if change.remedy == "float"})
    others = len(report.kept) - in_float
    done = [f"{count(in_float, 'unit')} kept in float"] * bool(in_float)
    done += [f"{count(others, 'unit')} mended without float"] * bool(others)
    share = f"{percent(report.float_mac_share)} of the multiply-accumulates are in float."
    summary = (
        f"{' and '.join(done)}; {share}" if done else "Nothing had to change." if report.met else "Nothing changed."
    )
    if report.output:
        summary += f" {'Wrote' if report.met else 'The best that was reached is in'} {report.output}."
    if not report.met:
        return "bad", "Goal not met", summary
    return ("warn" if doubts(report) or report.warnings else "good"), "Goal met", summary


def source(report: PlanReport) -> str:
    return _JUDGED[report.judged]


def _value(value: float | None) -> str:
    if value is None:
        return "broken"
    return f"{value:.6f}".rstrip("0") if 0.999 < value < 1 else number(value, 4 if 0.1 <= value < 1 else 3)


def _interval(figure: Figure) -> str:
    if figure.low is None:
        return "-"
    return f"{_value(figure.low)} or more" if figure.high is None else f"{_value(figure.low)} to {_value(figure.high)}"


def goal_table(report: PlanReport) -> Table:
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
    return ["goal", "samples", "before", "after", "95% interval", ""], rows


def doubts(report: PlanReport) -> list[str]:
    """What the figures cannot tell."""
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
            "made. That flatters their figure a little; the interval is widened for it."
        )
    return found


def remarks(report: PlanReport) -> list[str]:
    found = [source(report), *doubts(report), *_broken(report.holdout if report.holdout.samples else report.search)]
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
    sides = [(name, figure) for one in part.goals for name, figure in (("Before", one.before), ("After", one.after))]
    return list(
        dict.fromkeys(
            f"{name}, {f'output {figure.output}: ' if figure.output else ''}{figure.missing}."
            for name, figure in sides
            if figure.missing
        )
    )


def size(amount: float) -> str:
    step = min(max(int(math.log10(max(abs(amount), 1)) // 3), 0), 3)
    return f"{number(amount / 1000**step)} {('B', 'kB', 'MB', 'GB')[step]}"


def footprint_table(report: PlanReport) -> Table:
    before, after = report.before, report.after
    rows = [["multiply-accumulates in float", percent(before.float_mac_share), percent(after.float_mac_share), ""]]
    if before.size_bytes and after.size_bytes:
        ratio = f"{after.size_bytes / before.size_bytes:.2f}x"
        rows.append(["size", size(before.size_bytes), size(after.size_bytes), ratio])
    if before.latency_ms and after.latency_ms:
        times = [f"{number(side)} ms" for side in (before.latency_ms, after.latency_ms)]
        rows.append(
            [f"latency at batch {report.latency_batch}", *times, f"{after.latency_ms / before.latency_ms:.2f}x"]
        )
    if before.integer_kernels is not None:
        rows.append(["integer products at run time", str(before.integer_kernels), str(after.integer_kernels), ""])
    return ["", "before", "after", ""], rows


def by_impact(changes: Sequence[Change]) -> list[Change]:
    return sorted(changes, key=lambda change: -(change.impact or 0))


def action(change: Change) -> str:
    part = {"unit": "all", "operation": "operation" if change.remedy == "float" else "weights"}
    return f"{part.get(change.part, change.part)}: {_REMEDIES[change.remedy]}"


CHANGE_HEADINGS = ["unit", "change", "cause", "impact", "MACs", "bytes"]


def change_cells(change: Change) -> list[str]:
    """All but the unit's name."""
    return [
        action(change),
        "pinned" if change.pinned else change.cause or "-",
        "-" if change.impact is None else _error(change.impact),
        percent(change.mac_share),
        size(change.added_bytes) if change.added_bytes else "0",
    ]


def reason(change: Change) -> str:
    now = "" if change.remedy == "float" else f" Now {change.format}."
    return f"{change.reason[:1].upper()}{change.reason[1:]}.{now}"


def _error(value: float) -> str:
    return error(value) if math.isfinite(value) else "NaN/∞"


def curve_table(report: PlanReport, limit: int | None = None) -> Table:
    points: Sequence[CurvePoint] = report.curve
    if limit is not None and len(points) > limit:
        spread = {round(at * (len(points) - 1) / (limit - 1)) for at in range(limit)}
        points = [point for at, point in enumerate(points) if at in spread or point.chosen]
    goals = [result.goal for result in report.search.goals]
    rows = [
        [
            str(len(point.kept)),
            percent(point.float_mac_share),
            size(point.added_bytes) if point.added_bytes else "0",
            _error(point.error),
            *(_value(point.figures.get(goal)) for goal in goals),
            "chosen" if point.chosen else f"on {point.samples}" if point.samples < report.search.samples else "",
        ]
        for point in points
    ]
    return ["units", "MACs in float", "bytes added", "error", *goals, ""], rows
