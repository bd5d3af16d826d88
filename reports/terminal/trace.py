"""A trace on a terminal: the verdict, the findings and the ranking within one screen, then the rest."""

from rich.console import Group, RenderableType

from reports.records.trace import TraceReport
from reports.terminal.findings import Overview, finding_block
from reports.terminal.parts import bullets, commands, headline, labelled, plain, sections, table
from reports.terminal.ranking import Ranking
from reports.terminal.unit import unit_screen
from reports.text import count
from reports.view import View, find_unit, leading, matching
from reports.wording.trace import (
    STEPS_TITLE,
    mending_commands,
    no_findings,
    origin,
    output_table,
    ranked_by,
    step_table,
    unaligned_line,
)
from reports.wording.verdict import verdict_of

# What a report holds; --all lifts these.
_OUTPUTS = 4
_FINDINGS = 3
_CAVEATS = 8
_NODES = 3


def trace_screen(report: TraceReport, view: View) -> RenderableType:
    if view.unit is not None:
        return unit_screen(report, find_unit(report, view.unit))
    in_full = view.top is None
    caveats = None if in_full else _CAVEATS
    unaligned = [unaligned_line(entry, None if in_full else _NODES) for entry in report.unaligned]
    return sections(
        _verdict(report),
        _outputs(report, None if in_full else _OUTPUTS),
        *_findings_and_ranking(report, view),
        commands(mending_commands(report.findings, None if in_full else _FINDINGS)),
        Group(plain(STEPS_TITLE, "bold"), table(*step_table(report, caveats), words=0)) if report.steps else None,
        bullets("Warnings", report.warnings, style="bold yellow"),
        bullets("Notes", report.notes),
        bullets("Not aligned", unaligned, caveats),
        labelled((label, plain(text, "dim")) for label, text in origin(report) if in_full or label != "Versions"),
    )


def _verdict(report: TraceReport) -> RenderableType:
    verdict = verdict_of(report)
    lines = [headline(verdict.level, verdict.title, verdict.summary)]
    if verdict.source:
        lines.append(plain(verdict.source))
    if verdict.hidden:
        lines.append(plain(verdict.hidden, "yellow"))
    return Group(*lines)


def _outputs(report: TraceReport, limit: int | None) -> RenderableType | None:
    if not report.outputs:
        return None
    headings, rows, remarks = output_table(report, limit)
    return Group(table(headings, rows), *(plain(remark, "dim") for remark in remarks))


def _findings_and_ranking(report: TraceReport, view: View) -> list[RenderableType]:
    """Several findings in full would push the ranking off the screen, so they get a line each before it."""
    in_full, ranking = view.top is None, _ranking(report, view)
    shown = report.findings[: None if in_full else _FINDINGS]
    blocks = [finding_block(place, finding, in_full) for place, finding in enumerate(shown, 1)]
    if len(blocks) < 2:
        return [*(blocks or [plain(no_findings(report))]), ranking]
    if left_out := len(report.findings) - len(shown):
        blocks.append(plain(f"--all gives the evidence and the fix of {count(left_out, 'more finding')}.", "dim"))
    return [Overview(report, None if in_full else _CAVEATS), ranking, *blocks]


def _ranking(report: TraceReport, view: View) -> RenderableType:
    noun = "block" if view.blocks else "unit"
    candidates = matching(report, view)
    rows = leading(candidates, view)
    filtered = "" if view.pattern is None else f" matching '{view.pattern}'"
    if not rows:
        advice = " `tracer trace --block PATTERN` measures some." if view.blocks and not report.blocks else ""
        return plain(f"This report has no {noun}s{filtered}.{advice}")
    title = count(len(candidates), noun) + filtered
    if len(rows) < len(candidates):
        title = f"Top {len(rows):,} of {title} {ranked_by(report)}"
        title += ", in execution order" * (view.order != "impact")
    else:
        title += f" {ranked_by(report)}" if view.order == "impact" else " in execution order"
    return Group(plain(title, "bold"), Ranking(report, rows, view.blocks))
