"""A trace as Markdown."""

from reports.markdown.parts import bullets, code, commands, document, prose, table
from reports.records.trace import Finding, TraceReport
from reports.text import count, error_or_mark, figure
from reports.view import View, leading
from reports.wording.trace import (
    IMPACT,
    LOCAL_MEASURES,
    STEPS_TITLE,
    finding_tags,
    gain_remark,
    impact_basis,
    legend,
    mending_commands,
    no_findings,
    origin,
    output_table,
    places,
    pooling_remark,
    ranked_by,
    step_table,
    unaligned_line,
)
from reports.wording.verdict import verdict_of

# A comment on a pull request holds 65,536 characters.
_LIMIT = 10


def trace_markdown(report: TraceReport) -> str:
    verdict = verdict_of(report)
    headings, rows, remarks = output_table(report, _LIMIT)
    step_headings, steps = step_table(report, _LIMIT)
    left_out = len(report.findings) - _LIMIT
    return document(
        f"## {verdict.title}",
        prose(f"{verdict.summary} {verdict.source}"),
        f"> {prose(verdict.hidden)}" if verdict.hidden else "",
        table(headings, ([code(name), *cells] for name, *cells in rows)) if rows else "",
        *map(prose, remarks),
        *(_finding(place, finding) for place, finding in enumerate(report.findings[:_LIMIT], 1)),
        f"And {count(left_out, 'more finding')}." if left_out > 0 else "",
        "" if report.findings else no_findings(report),
        commands(mending_commands(report.findings, _LIMIT)),
        _ranking(report),
        f"### {STEPS_TITLE}\n\n{table(step_headings, (list(map(prose, row)) for row in steps), ())}" if steps else "",
        bullets("Warnings", report.warnings),
        bullets("Notes", report.notes),
        bullets("Not aligned", [unaligned_line(entry, 3) for entry in report.unaligned]),
        bullets("Made from", [f"{label}: {text}" for label, text in origin(report)]),
    )


def _finding(place: int, finding: Finding) -> str:
    names, left_out = places(finding, _LIMIT)
    return (
        f"### {place}. {finding.title}\n\n{' · '.join(finding_tags(finding))}\n\n"
        f"- **Where:** {', '.join(map(code, names))}{f' and {left_out} more' if left_out else ''}\n"
        f"- **Why:** {prose(finding.evidence)}\n"
        f"- **Fix:** {prose(finding.advice)}"
    )


def _ranking(report: TraceReport) -> str:
    units = leading(report.units, View(top=_LIMIT))
    if not units:
        return ""
    columns = {
        f"{heading} {label}": (measure, name)
        for measure, heading in LOCAL_MEASURES.items()
        if any(getattr(unit, measure) for unit in units)
        for name, label in (("rel_l2", "rel-L2"), ("pcc", "PCC"))
    }
    rows = [
        [
            str(unit.rank),
            code(unit.name) + (f" ({remark})" if (remark := gain_remark(unit)) else ""),
            error_or_mark(unit.impact, unit.impact_missing),
            str(unit.impact_samples),
            *(figure(getattr(unit, measure), name) for measure, name in columns.values()),
        ]
        for unit in units
    ]
    marks = legend(cell for row in rows for cell in row)
    return document(
        f"### Top {len(units)} of {count(len(report.units), 'unit')} {ranked_by(report)}",
        table(["#", "unit", "impact", "n", *columns], rows, words=[1]),
        f"{IMPACT.format(noun='unit')} {impact_basis(units, report.samples)} {marks}".rstrip(),
        pooling_remark(units, report.tolerance),
    ).rstrip()
