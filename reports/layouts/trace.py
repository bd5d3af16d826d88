"""A trace: the verdict, the findings and the ranking within one screen, then the rest."""

import math
from collections.abc import Sequence
from dataclasses import replace

from reports.document import Block, Column, Details, Document, Headline, Inline, Name, Paragraph, Span, Table
from reports.layouts.criteria import own_score
from reports.layouts.examples import examples
from reports.layouts.findings import finding_cards, fix_commands, overview
from reports.layouts.parts import (
    bullets,
    cell,
    command_blocks,
    document,
    made_from,
    metric_cell,
    metric_column,
    more,
    not_checked,
    section,
    sentences,
    subject_of,
    task_metrics,
)
from reports.layouts.ranking import ranking, telling_gain
from reports.layouts.tokens import generations, kl_by_position, massive_activations, sensitivity_map, worst_tokens
from reports.layouts.trace_charts import trace_charts
from reports.layouts.unit import unit_blocks
from reports.layouts.verdict import small_channel, verdict_of
from reports.records.measures import severity
from reports.records.trace import OutputReport, TraceReport, Unaligned
from reports.records.verdict import worst_first
from reports.text import abridged, count
from reports.view import View, find_unit

# Strict rounding moves an output's error by a few percent. That is worth a note, but no row of its own.
_ALIKE = 0.1
_FEW_STEPS = 64
_FOR_TOKENS = ("WER", "KL", "KL p99", "same top-1", "perplexity", "perplexity ratio")


def layout(report: TraceReport, view: View) -> Document:
    if view.unit is not None:
        return Document(list(unit_blocks(report, find_unit(report, view.unit), view)))
    verdict, units = verdict_of(report), ranking(report, view)
    headline = Headline(
        verdict.level,
        verdict.title,
        verdict.summary,
        subject_of(report.provenance),
        lines=[
            Paragraph(sentences(verdict.source, verdict.ground and f"Ground: {verdict.ground}.")),
            *(Paragraph(line, "warn") for line in (verdict.hidden or "", *verdict.doubts)),
            *(Paragraph(own_score(one)) for one in report.own_scores),
            *not_checked(report.not_checked, view),
        ],
        blocks=_outputs(report, view),
    )
    lacking = ": no unit was found to be the cause. See the ranking and the notes" if verdict.level == "bad" else ""
    cards = finding_cards(report.findings, view) if report.findings else [Paragraph(f"No findings{lacking}.")]
    findings = section("Findings", *cards, terse=True)
    warnings = bullets("Warnings", report.warnings, view, tone="warn")
    language = [
        part(report, view) for part in (generations, kl_by_position, sensitivity_map, worst_tokens, massive_activations)
    ]
    if view.is_page:
        body = [examples(report.examples, view), findings, warnings, *language, *trace_charts(report), units]
    elif view.form == "terminal" and len(report.findings) > 1:
        # Several findings in full would push the ranking off the screen, so they get a line each before it.
        body = [section("", *overview(report, view)), units, findings, warnings]
    else:
        body = [findings, units, warnings]
    whole = document(
        headline,
        *body,
        *([] if view.is_page else [examples(report.examples, view), *language]),
        _steps(report, view),
        bullets("Notes", report.notes, view),
        bullets("Not aligned", list(map(_unaligned, report.unaligned)), view, 8),
        made_from(report.provenance, view),
        steps=next_steps(report, view),
        view=view,
    )
    return replace(whole, panels={unit.name: unit_blocks(report, unit, view) for unit in report.units})


def next_steps(report: TraceReport, view: View) -> list[Block]:
    return [*fix_commands(report.findings, view), *command_blocks(report.next_commands)]


def _outputs(report: TraceReport, view: View) -> list[Block]:
    """Worst first."""
    limit, outputs = view.most(4, page=8), worst_first(report.outputs, report.tolerance)
    first, rest = outputs[:limit], outputs[len(outputs[:limit]) :]
    table = _output_table(report, first, limit is None) if first else None
    if rest and view.is_page:
        return [table, Details(Span(count(len(rest), "more output"), "quiet"), [_output_table(report, rest, False)])]
    return [table, more(len(rest), "output", view)]


def _output_table(report: TraceReport, outputs: Sequence[OutputReport], is_full: bool) -> Table:
    traced = {output.name: output for output in report.traced_outputs}
    names: list[Inline] = []
    rows: list[OutputReport] = []
    for output in outputs:
        names.append(Name(output.name))
        rows.append(output)
        if (strict := traced.get(output.name)) and (is_full or not _are_alike(output, strict)):
            names.append((Name(output.name), ", unit by unit"))
            rows.append(strict)
    metrics = [
        *task_metrics(rows),
        "rel_l2",
        "pcc",
        "cosine",
        "max_abs",
        *(["gain"] if any(map(telling_gain, rows)) else []),
    ]
    columns = [metric_column(metric, [metric_cell(row, metric) for row in rows]) for metric in metrics]
    if any(row.agreement is not None for row in rows):
        cells = ["" if row.agreement is None else cell(row.agreement, None, "agreement") for row in rows]
        columns.append(Column("same top-1", cells, rising=True))
    if any(row.kl_p99 is not None for row in rows):
        # A language model's own metrics come first, and the norms of its logits say little.
        by_heading = {column.heading: column for column in columns}
        by_heading["KL p99"] = Column("KL p99", [cell(row.kl_p99, None) for row in rows])
        if any(row.perplexity for row in rows):
            by_heading["perplexity"] = Column("perplexity", [cell(row.perplexity, None, "metric") for row in rows])
        first = [by_heading.pop(heading) for heading in _FOR_TOKENS if heading in by_heading]
        columns = [*first, *(replace(column, optional=True) for column in by_heading.values())]
    remarks = [
        f"{output.name} has a {small_channel(output)}."
        for output in outputs
        if (output.small_channel_rel_l2 or 0) > max(report.tolerance, 2 * (output.rel_l2 or 0))
    ]
    remarks += reversed(
        {(one.task, one.task_reason): _task_remark(one) for one in reversed(outputs) if one.task_reason}.values()
    )
    return Table([Column("output", names, words=True), *columns], sentences(*remarks))


def _task_remark(output: OutputReport) -> str:
    if output.verdict is not None and not output.criteria:
        return f"{output.name} only has to be finite, since {output.task_reason}."
    return f"{output.name} is judged as {output.task_option or f'--task {output.task}'}, since {output.task_reason}."


def _are_alike(first: OutputReport, second: OutputReport) -> bool:
    return math.isclose(severity(first) or 0, severity(second) or 0, rel_tol=_ALIKE)


def _steps(report: TraceReport, view: View) -> Block:
    """Where there is no room for all, evenly spaced steps and the last."""
    if not report.steps:
        return None
    limit = view.most(8)
    stride = math.ceil(len(report.steps) / limit) if limit else 1
    steps = dict.fromkeys(report.steps[::stride] + report.steps[-1:])
    columns = [
        Column("step", [str(step.step) for step in steps]),
        Column("output rel-L2", [cell(step.rel_l2, step.missing) for step in steps]),
        Column("state rel-L2", [cell(step.state_rel_l2, step.missing) for step in steps]),
    ]
    if any(step.failure for step in steps):
        columns.append(Column("failure", [step.failure or "" for step in steps], words=True))
    table = Table(columns, long=len(steps) > _FEW_STEPS)
    return section(
        "Error at each step, with the state fed back", table, more(len(report.steps) - len(steps), "step", view)
    )


def _unaligned(entry: Unaligned) -> str:
    return f"{abridged(entry.nodes, 3)} (in the {entry.side}): {entry.reason}"
