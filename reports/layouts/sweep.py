"""A sweep: what each row costs and loses, and which one to take."""

import math
import re
from collections.abc import Callable, Iterator, Sequence

from reports.document import (
    Block,
    Bullets,
    Card,
    Chart,
    Code,
    Column,
    Document,
    Headline,
    Inline,
    Level,
    Mark,
    Name,
    Paragraph,
    Series,
    Table,
    Value,
)
from reports.layouts.audio import SPECTRUM, audio
from reports.layouts.closeness import faults, goal_line, grounds, metric_columns
from reports.layouts.criteria import of_goal
from reports.layouts.parts import (
    TOO_NOISY,
    and_more,
    bullets,
    cell,
    document,
    legend,
    made_from,
    not_checked,
    quiet,
    section,
    sentences,
    task_metrics,
    with_lists,
)
from reports.measures import LATENCY, MEASURES
from reports.names import join_numbered
from reports.records.sweep import TIMING_NOISE, SlowKernel, SweepReport, SweepRow
from reports.text import count, number, percent
from reports.view import View

_NOTABLE_ERROR = 0.1
_NODES_NAMED = 2
_LONG_LIST = re.compile(r"\{[0-9.,]{20}")  # as in "Conv_{497,500,503,...}", a name that stands for many
_KINDS = {
    "float": "fell back to float",
    "conversion": "converts formats",
    "slow": "is a slow kernel that FP32 does not use",
}


def layout(report: SweepReport, view: View) -> Document:
    unit, scale = _size_unit(report)
    about = [Card(Name(row.name), [Bullets(lines)]) for row in report.rows if (lines := _remarks(row, view))]
    rough = [str(place) for place, row in enumerate(report.rows, 1) if _is_noisy(report, row)]
    doubt = f"The timings vary too much to trust the place of {', '.join(rough)}." if rough else ""
    charts = [
        _chart(report, "latency", "latency, as a share of FP32's", lambda row: row.relative_latency, doubt),
        _chart(report, "size", unit, lambda row: row.size_bytes and row.size_bytes / scale),
    ]
    return document(
        Headline(
            *_verdict(report),
            subject=report.provenance.model,
            lines=_ground(report, view),
            blocks=[_costs(report, view)],
        ),
        *(charts if view.is_page else []),
        section("Error", _errors(report, view), terse=True),
        audio(report, view),
        section("About the rows", *about, terse=True),
        bullets("Notes", report.notes, view),
        made_from(report.provenance, view),
        steps=[Code([line], title) for title, line in next_steps(report)],
        view=view,
    )


def _verdict(report: SweepReport) -> tuple[Level, str, str]:
    goals, others = " and ".join(report.goals), report.rows[1:]
    best = next((row for row in others if row.name == report.recommended), None)
    if best is not None:
        summary = (
            f"{best.name} meets {goals}{_gains(best, None if _is_noisy(report, best) else best.relative_latency)}."
        )
        if _is_noisy(report, best):
            doubt = "The timings vary too much to tell its speed. Sweep again on a quiet machine."
            return "warn", "Recommended", f"{summary} {doubt}"
        if not _is_fast(best):
            return (
                "warn",
                "Recommended",
                f"{summary} Nothing that meets the goal is clearly faster than FP32 on this CPU.",
            )
        return "good", "Recommended", summary
    if report.goals:
        but = "".join(
            f" {row.name} would, {'but not all of it was checked' if row.not_checked else 'in emulation only'}."
            for row in others
            if row.meets_goal
        )
        return "bad", "Goal not met", f"No low-precision model meets {goals}.{but}"
    tallies = {
        "failed": sum(bool(row.error) for row in others),
        "with NaN or infinity": sum(bool(row.nan_count or row.inf_count) for row in others),
        "with outputs of another shape": sum(bool(row.reshaped) for row in others),
    }
    parts = [f"{count(len(others), 'row')} against FP32", *(f"{n} {what}" for what, n in tallies.items() if n)]
    summary = f"{', '.join(parts)}."
    is_sound = all(not row.is_broken and (row.rel_l2 or 0) <= _NOTABLE_ERROR for row in others)
    return "good" if is_sound else "warn", "Sweep", f"{summary} Give --goal to have one recommended."


def _ground(report: SweepReport, view: View) -> list[Block]:
    """That of the row which is recommended, or else of the one that misses the goals least."""
    rows = [row for row in report.rows[1:] if not row.is_broken] or report.rows[1:]
    if not report.goals or not rows:
        return []
    row = min(rows, key=lambda row: (row.name != report.recommended, _distance(row)))
    subject = row.name if report.recommended or row.is_broken else f"{row.name}, which comes closest"
    lines = [Paragraph(f"Ground for {subject}: {line}.") for line in grounds(row, report.samples)[:1]]
    return [*lines, *not_checked(row.not_checked, view)]


def _distance(row: SweepRow) -> tuple[float, float]:
    """Orders rows by their largest miss, as a share of its goal's limit, and then by their error."""
    missed = (of_goal(one.goal, one.value, None, None, False) for one in row.goals if not one.met)
    gaps = (math.inf if one.value is None else abs(one.value - one.limit) / (abs(one.limit) or 1) for one in missed)
    return math.inf if row.is_broken else max(gaps, default=0), row.task_error or row.rel_l2 or 0


def _is_noisy(report: SweepReport, row: SweepRow) -> bool:
    """Whether its ratio to FP32's time is too unsure to give, at any batch size."""

    def spread(one: SweepRow, size: int) -> float:
        low, high = one.latency_quartiles_ms.get(size, (0, 0))
        return (high - low) / 2 / (one.latency_ms.get(size) or 1)

    doubts = (1 + math.hypot(spread(row, size), spread(report.rows[0], size)) for size in row.latency_ms)
    return row is not report.rows[0] and max(doubts, default=1) ** 2 > TOO_NOISY


def _gains(row: SweepRow, time: float | None) -> str:
    gains = [f"{percent(1 / row.compression)} of FP32's size"] if row.compression else []
    gains += [f"{time:.2f} times its latency"] if time else []
    return f", at {' and '.join(gains)}" if gains else ""


def _names(report: SweepReport, rows: Sequence[SweepRow], view: View) -> Iterator[Column]:
    if view.is_page:  # the charts refer to these numbers
        places = [report.rows.index(row) + 1 for row in rows]
        yield Column("#", [Value(str(place), place) for place in places], rising=True)
    yield Column(
        "model", [Name(row.name, "good" if row.name == report.recommended else "") for row in rows], words=True
    )


def _size_unit(report: SweepReport) -> tuple[str, float]:
    return ("MB", 1e6) if (report.rows[0].size_bytes or 0) >= 1e6 else ("kB", 1e3)


def _quality_metrics(report: SweepReport) -> dict[str, str]:
    """The metrics that stand for a row's accuracy, most telling first, with their headings."""
    headings = {"accuracy": "accuracy", "metric": "metric", "spectrum_db": SPECTRUM}
    found = {name: heading for name, heading in headings.items() if getattr(report.rows[0], name) is not None}
    # A goal's own measure comes first, since it decides which rows are met.
    asked = [match[1] for goal in report.goals if (match := re.search(r"(\w+)[<>]=", goal))]
    shown = [name for name in asked if any(getattr(row, name, None) is not None for row in report.rows[1:])]
    found = {name: MEASURES[name].label for name in shown if name in MEASURES and name != LATENCY} | found
    return found or {name: MEASURES[name].label for name in task_metrics(report.rows[1:])[:1] or ["rel_l2"]}


def _quality_of(row: SweepRow, metric: str) -> float | None:
    """None where it would cover only some of the samples."""
    return None if row.reshaped and metric not in ("metric", "spectrum_db") else getattr(row, metric)


def _quality_cell(row: SweepRow, metric: str) -> Value:
    value = _quality_of(row, metric)
    if value is None and row.error:
        return Value("failed", tone="bad")
    if value is not None and metric == "spectrum_db":
        return Value(f"{value:.1f}", value)
    return cell(value, "shape_mismatch" if row.reshaped else row.why_missing(metric), metric)


def _costs(report: SweepReport, view: View) -> Table:
    rows, (unit, scale), batches = report.rows, _size_unit(report), report.rows[0].latency_ms
    marks = Column("", [">" if row.name == report.recommended else "*" if row.unbeaten else "" for row in rows])
    details = [
        Column(unit, [Value(number(r.size_bytes / scale) if r.size_bytes else "-", r.size_bytes) for r in rows]),
        Column("smaller", [_times(row.compression, digits=1) for row in rows]),
        *(Column(f"ms, batch {size}", [_latency(row, size) for row in rows]) for size in batches),
    ]
    columns, caption = [], "* Pareto-optimal: no other row is as small, as fast and as accurate."
    if batches:
        times = [Value("unclear") if _is_noisy(report, row) else _times(row.relative_latency, 2) for row in rows]
        columns.append(Column("time", times))
        caption += " Latency is the median ± half the interquartile range; time is against FP32, over all batch sizes."
    for metric, heading in _quality_metrics(report).items():
        is_rising = MEASURES[metric].sign == ">="
        columns.append(Column(heading, [_quality_cell(row, metric) for row in rows], rising=is_rising))
    if report.goals:
        results = [Value("met", 0, "good") if row.meets_goal else Value("no", 1, "bad") for row in rows]
        columns.insert(0 if view.is_page else len(columns), Column("goal", results))
    # On a phone only the first columns are in view.
    columns = [marks, *_names(report, rows, view), *([*columns, *details] if view.is_page else [*details, *columns])]
    return Table(columns, sentences("> recommended." if report.recommended else "", caption))


def _times(ratio: float | None, digits: int) -> Value:
    return Value(f"{ratio:.{digits}f}x" if ratio else "-", ratio)


def _latency(row: SweepRow, size: int) -> Value:
    if size not in row.latency_ms:
        return Value("-")
    median, (low, high) = row.latency_ms[size], row.latency_quartiles_ms.get(size, (0, 0))
    return Value(f"{number(median)} ±{50 * (high - low) / (median or 1):.0f}%", median)


def _errors(report: SweepReport, view: View) -> Block:
    rows = [row for row in report.rows[1:] if not row.error]
    if not rows:
        return None
    metrics = [*task_metrics(rows), "rel_l2", "pcc", "cosine", "mean_abs", "max_abs"]
    caption = f"Against FP32 on {count(report.samples, 'sample')}, {report.batch_size} at a time"
    caption += ", at the worst output." if len(report.rows[0].outputs) > 1 else "."
    if report.rows[0].has_classes and not report.sample_rate:
        metrics += ["agreement", "top5_agreement"]
        caption += " Top-1 and top-5: FP32's class is the row's first, or among its first five."
    strays = [Value(f"{row.nan_count:,}/{row.inf_count:,}", row.nan_count + row.inf_count) for row in rows]
    measured = metric_columns(rows, metrics, optional=("cosine", "mean_abs"))
    columns = [*_names(report, rows, view), *measured, Column("NaN/∞", strays)]
    if any(row.reshaped for row in rows):
        columns.append(Column("samples", [Value(f"{report.samples - row.reshaped:,}", -row.reshaped) for row in rows]))
        caption += " Samples with an output of another shape are left out."
    return Table(columns, sentences(caption, legend(columns)))


def _chart(
    report: SweepReport, subject: str, title: str, cost: Callable[[SweepRow], float | None], remark: str = ""
) -> Block:
    """Marks carry the rows' numbers, since whole names would cover each other."""
    metric, heading = next(iter(_quality_metrics(report).items()))
    scale, suffix = (100, ", %") if MEASURES[metric].range in ("share", "rate") else (1, "")
    marks = [
        (row, Mark(across, scale * up, f"{row.name}: {heading} {_quality_cell(row, metric).text}", str(place)))
        for place, row in enumerate(report.rows, 1)
        if (across := cost(row)) and (up := _quality_of(row, metric)) is not None
    ]
    if len(marks) < 2:
        return None
    noun = "Agreement" if MEASURES[metric].range == "share" else "Error"
    noun = metric.capitalize() if metric in ("accuracy", "metric") else noun
    series = [
        Series("Pareto-optimal", "dot", [one for row, one in marks if row.unbeaten]),
        Series("others", "cross", [one for row, one in marks if not row.unbeaten]),
        Series("recommended", "ring", [Mark(one.x, one.y) for row, one in marks if row.name == report.recommended]),
    ]
    return section(
        f"{noun} against {subject}",
        Chart([one for one in series if one.marks], title, heading + suffix, log=metric in ("rel_l2", "kl")),
        quiet(sentences("The numbers are those of the rows above.", remark)),
    )


def _remarks(row: SweepRow, view: View) -> list[Inline]:
    """What a reader must know about one row."""
    lines = [f"{fault}." for fault in faults(row)]
    if row.emulated:
        lines.append("Only emulated, as no runtime here has this format, so it has no size or latency.")
    if not row.is_broken:
        lines += [f"{goal_line(goal)}." for goal in row.goals if not goal.met]
    if row.slower_at:
        batches = " and ".join(f"{row.latency_ratio[size]:.2f}x at batch {size}" for size in row.slower_at)
        lines += [
            f"Slower than FP32: {batches}.",
            *(_kernel_line(one, view) for one in row.slow_kernels[: view.most(1)]),
        ]
    return [with_lists(line, view) for line in (*lines, *row.notes)]


def _kernel_line(entry: SlowKernel, view: View) -> str:
    most = view.most(_NODES_NAMED, markdown=_NODES_NAMED)
    named = join_numbered(entry.nodes)[:most]
    if any(_LONG_LIST.search(text) for text, _ in named):
        named = [(name, 1) for name in entry.nodes[:most]]
    left = len(entry.nodes) - sum(size for _, size in named)
    nodes = ", ".join(text for text, _ in named) + (f" {and_more(f'{left:,} more', view)}" if left else "")
    return f"{entry.kernel} {_KINDS[entry.kind]}, with {percent(round(entry.share, 2))} of the time: {nodes}"


def next_steps(report: SweepReport) -> list[tuple[str, str]]:
    return [*_tracing(report), *((one.title, one.line) for one in report.next_commands), *_fixing(report)]


def _fixing(report: SweepReport) -> list[tuple[str, str]]:
    """Unless a fast row meets the goals, the command that fixes the closest one that has speed to spare."""
    if any(row.name == report.recommended and _is_fast(row) for row in report.rows):
        return []
    missed = [row for row in report.rows if row.plan_command and (_is_fast(row) or not report.recommended)]
    best = min(missed, key=lambda row: (not _is_fast(row), _distance(row)), default=None)
    return [(f"To make {best.name} meet the goal", best.plan_command)] if best and best.plan_command else []


def _is_fast(row: SweepRow) -> bool:
    return (row.relative_latency or 0) <= 1 - TIMING_NOISE


def _tracing(report: SweepReport) -> list[tuple[str, str]]:
    """The command that explains the row that lost most, if any lost much."""
    ran = [row for row in report.rows if row.trace_command and not row.error]
    bad = [row for row in ran if (not row.meets_goal if report.goals else (row.rel_l2 or 0) > _NOTABLE_ERROR)]
    bad += [row for row in ran if row.is_broken]
    if not bad and not report.met:  # Rows that are only emulated, or not checked in full, do not count as met.
        return [("To see what was not run as asked", row.trace_command) for row in ran if row.trace_command][:1]
    worst = max(bad, key=lambda row: (row.source == "target", row.is_broken, row.rel_l2 or 0), default=None)
    return [("To see where accuracy is lost", worst.trace_command)] if worst and worst.trace_command else []
