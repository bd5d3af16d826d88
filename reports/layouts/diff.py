"""What changed between two traces."""

from collections.abc import Sequence

from reports.document import (
    Block,
    Column,
    Document,
    Facts,
    Headline,
    Inline,
    Level,
    Name,
    Paragraph,
    Span,
    Table,
)
from reports.layouts.criteria import ground
from reports.layouts.findings import places
from reports.layouts.parts import (
    bullets,
    cell,
    command_blocks,
    document,
    impact_caption,
    legend,
    more,
    not_checked,
    section,
    sentences,
    subject_of,
)
from reports.layouts.verdict import ground_of
from reports.measures import MEASURES
from reports.records.diff import NOISE, DiffReport, Direction, Fate, FindingChange, MetricChange
from reports.records.measures import Criterion
from reports.records.provenance import Provenance
from reports.text import count, error, number
from reports.view import View

_WORDS: dict[Direction | Fate, Span] = {
    "worse": Span("worse", "bad"),
    "new": Span("new", "warn"),
    "better": Span("better", "good"),
    "mended": Span("fixed", "good"),
    "partly_mended": Span("partly fixed", "good"),
    "unreported": Span("no longer reported"),
}


def layout(report: DiffReport, view: View) -> Document:
    outputs = report.outputs[: view.most(None, markdown=20)]
    findings = report.findings[: view.most(None, markdown=20)]
    units = report.units[: view.most(view.top, markdown=20)]
    title = f"Impact changed in {count(len(report.units), 'unit')}"
    if len(units) < len(report.units):
        title += f"; the {len(units)} largest changes{' (--all lists them)' if view.is_brief else ''}"
    measures = dict.fromkeys(MEASURES[output.measure].label for output in outputs)
    by_output = _columns(f"output, {' or '.join(measures)}", outputs)
    by_unit = _columns("unit", units, are_units=True)
    sides = [
        ("Before", _side(report.before, report.before_provenance)),
        ("After", _side(report.after, report.after_provenance)),
    ]
    return document(
        Headline(
            *_verdict(report),
            subject=f"{report.before} → {report.after}",
            lines=[*_ground(report), *not_checked(report.not_checked, view)],
            blocks=[Table(by_output, legend(by_output)), more(len(report.outputs) - len(outputs), "output", view)]
            if outputs
            else [],
        ),
        bullets("Regressions", report.regressions, view, view.top) if len(report.regressions) > 1 else None,
        section(
            "Findings",
            Facts([line for finding in findings for line in _finding(finding, view)]) if findings else None,
            more(len(report.findings) - len(findings), "finding", view),
        ),
        section(
            title, Table(by_unit, sentences(impact_caption("unit", report.impact_measure), legend(by_unit)), long=True)
        )
        if units
        else Paragraph("No unit's impact changed notably."),
        bullets("Notes", report.notes, view),
        section("Made from", Facts(sides), terse=True),
        steps=command_blocks(report.next_commands),
        view=view,
    )


def _verdict(report: DiffReport) -> tuple[Level, str, str]:
    limit = f"{number(100 * report.threshold)}%"
    if report.regressions:
        rest = f" The list below has {len(report.regressions) - 1} more." if len(report.regressions) > 1 else ""
        return "bad", "Worse", f"{report.regressions[0]}{rest}"
    if not report.is_compared:
        return "warn", "No verdict", "No output was measured in both reports."
    if better := next((output for output in report.outputs if output.direction == "better"), None):
        was, now = cell(better.before, better.before_missing).text, cell(better.after, better.after_missing).text
        summary = f"Output {better.name} went from {MEASURES[better.measure].label} {was} to {now}, "
        summary += f"and none got worse by more than {limit}."
        if any(finding.fate == "new" for finding in report.findings):
            summary += " New findings do not count against it: fixing a large fault uncovers smaller ones."
        return "good", "Better", summary
    return "good", "No regression", f"No output's error changed by more than {limit}."


def _ground(report: DiffReport) -> list[Block]:
    """That of the output whose error grew most, and of the later trace's own verdict, which has the bounds."""
    pairs = [
        (one.name, Criterion(measure=one.measure, value=one.after, limit=limit, met=one.direction != "worse"))
        for one in report.outputs
        if one.before is not None and (limit := one.before * (1 + report.threshold) + NOISE)
    ]
    lines: list[Block] = []
    if pairs and report.samples:
        name, worst = max(pairs, key=lambda pair: (not pair[1].met, (pair[1].value or 0) / pair[1].limit))
        basis = f"The limit is {number(100 * report.threshold)}% over the earlier error."
        lines.append(Paragraph(f"Ground: {name}: {ground(worst, report.samples)}. {basis}"))
    if report.after_output and (own := ground_of(report.after_output)):
        lines.append(Paragraph(f"The later trace by itself: {own}."))
    return lines


def _columns(heading: str, changes: Sequence[MetricChange], are_units: bool = False) -> list[Column]:
    names = [change.name for change in changes]
    return [
        Column(heading, [Name(name, unit=are_units) for name in names], words=True, units=names if are_units else ()),
        Column("before", [cell(change.before, change.before_missing) for change in changes]),
        Column("after", [cell(change.after, change.after_missing) for change in changes]),
        Column("change", [_WORDS.get(change.direction, change.direction) for change in changes], words=True),
    ]


def _finding(finding: FindingChange, view: View) -> list[tuple[Inline, Inline]]:
    verb = "" if finding.fate == "new" else " was"
    impact = "" if finding.impact is None else f", impact{verb} {error(finding.impact)}"
    what = Span(f"{finding.title} ({finding.cause}{impact})", "strong")
    return [(_WORDS.get(finding.fate, finding.fate), what), ("Where", places(finding, view))]


def _side(report: str, made: Provenance | None) -> Span:
    return Span(f"{report}: {subject_of(made)}, on {made.data}" if made else report, "quiet")
