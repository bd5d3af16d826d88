"""Several traces of one model, set beside each other."""

from dataclasses import replace

from reports.document import (
    Block,
    Column,
    Document,
    Facts,
    Headline,
    Level,
    Name,
    Paragraph,
    Section,
    Span,
    Table,
    Value,
)
from reports.layouts import trace
from reports.layouts.criteria import own_score
from reports.layouts.examples import examples
from reports.layouts.findings import finding_cards
from reports.layouts.parts import (
    bullets,
    cell,
    columns,
    document,
    legend,
    made_from,
    metric_cell,
    metric_column,
    section,
    sentences,
    task_metrics,
    with_lists,
)
from reports.layouts.verdict import verdict_of
from reports.records.side_by_side import SideBySideReport
from reports.records.trace import Measured, TraceReport
from reports.text import count
from reports.view import View, matching, other_names

_WORST_FIRST: tuple[Level, ...] = ("bad", "warn", "good")
_CAPTION = (
    "Error is a unit's own rel-L2 on FP32 inputs: the target's, or with ~ the emulation's. Impact is the error at "
    "the outputs when only that unit is in low precision."
)


def layout(report: SideBySideReport, view: View) -> Document:
    traces = {_letter(at): one.trace for at, one in enumerate(report.configurations)}
    titles = {letter: f"{letter}: {one.name}" for letter, one in zip(traces, report.configurations, strict=True)}
    if view.unit is not None:
        return Document([Section(titles[letter], trace.layout(one, view).blocks) for letter, one in traces.items()])
    level = min((verdict_of(one).level for one in traces.values()), key=_WORST_FIRST.index)
    findings: list[Block] = [
        section(titles[letter], *finding_cards(one.findings, view)) for letter, one in traces.items() if one.findings
    ]
    shared = replace(report.configurations[0].trace.provenance, target=None, recipe="", runtime="", versions={})
    title = f"{count(len(traces), 'configuration')} side by side"
    return document(
        Headline(level, title, "", shared.model, blocks=[_summary(report), _grounds(traces, view)]),
        *(section(titles[letter], examples(one.examples, view)) for letter, one in traces.items()),
        *(findings or [Paragraph("No findings.")]),
        section("Blocks" if view.blocks else "Units", _units(traces, view), terse=True),
        bullets("Notes", _notes(traces), view),
        made_from(shared, view),
        steps=[section(titles[letter], *trace.next_steps(one, view)) for letter, one in traces.items()],
        view=view,
    )


def _letter(position: int) -> str:
    return chr(ord("A") + position) if position < 26 else str(position + 1)


def _summary(report: SideBySideReport) -> Table:
    """Each configuration at its worst output."""
    verdicts = [verdict_of(one.trace) for one in report.configurations]
    rows = [
        (_letter(at), Name(one.name), Span(verdict.title, verdict.level))
        for at, (one, verdict) in enumerate(zip(report.configurations, verdicts, strict=True))
    ]
    worst = [next(iter(one.trace.judged_outputs), None) for one in report.configurations]
    judged = list(filter(None, worst))
    answers = ["agreement"] if any(one.agreement is not None for one in judged) else []
    metrics = [
        *(metric_column(name, [cell(one.agreement if one else None, None, name) for one in worst]) for name in answers),
        *(
            metric_column(name, [metric_cell(one, name) for one in worst])
            for name in (*task_metrics(judged), "rel_l2", "pcc", "max_abs")
        ),
    ]
    return Table([*columns(["", "configuration", "verdict"], rows, words=3), *metrics])


def _grounds(traces: dict[str, TraceReport], view: View) -> Block:
    """Says what each verdict rests on."""
    lines = []
    for letter, one in traces.items():
        verdict = verdict_of(one)
        ground = f"{verdict.ground}." if verdict.ground else verdict.summary
        ground += f" But {'; '.join(one.faults)}." if verdict.ground and one.faults else ""
        gaps = (f"Not checked: {gap}" for gap in one.not_checked)
        text = sentences(ground, *verdict.doubts, *map(own_score, one.own_scores), *gaps)
        lines.append((f"Ground {letter}", with_lists(text, view)))
    return Facts(lines)


def _notes(traces: dict[str, TraceReport]) -> list[str]:
    """Each once, with the configurations that it is about."""
    holders: dict[str, list[str]] = {}
    for letter, one in traces.items():
        for note in (*one.warnings, *one.notes):
            holders.setdefault(note, []).append(letter)
    return [note if len(who) == len(traces) else f"{', '.join(who)}: {note}" for note, who in holders.items()]


def _units(traces: dict[str, TraceReport], view: View) -> Block:
    """The units or blocks that rank highest in any configuration."""
    sides = {letter: {row.name: row for row in matching(one, view)} for letter, one in traces.items()}
    known = {name: row for side in sides.values() for name, row in side.items()}
    ranked = sorted(known, key=lambda name: min(side[name].rank for side in sides.values() if name in side))[: view.top]
    shown = ranked if view.order == "impact" else list(filter(set(ranked).__contains__, known))
    names = [Name(name, unit=True) for name in shown]
    table = [Column("block" if view.blocks else "unit", names, words=True, units=list(known))]
    for letter, side in sides.items():
        rows = [side.get(name) for name in shown]
        impacts = [cell(row.impact, row.impact_missing) if row else cell(None, None) for row in rows]
        table += [Column(f"{letter} error", [_own_error(row) for row in rows]), Column(f"{letter} impact", impacts)]
    keywords = [" ".join(other_names(known[name])) for name in shown]
    return Table(table, sentences(_CAPTION, legend(table)), keywords=keywords, long=True)


def _own_error(row: Measured | None) -> Value:
    if row is None or row.target or not row.emulated:
        return metric_cell(row.target if row else None, "rel_l2")
    emulated = metric_cell(row.emulated, "rel_l2")
    return replace(emulated, text=f"~{emulated.text}")
