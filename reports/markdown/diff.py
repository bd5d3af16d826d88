"""A diff as Markdown."""

from collections.abc import Sequence

from reports.markdown.parts import bullets, code, document, prose, table
from reports.records.diff import Change, DiffReport
from reports.text import count
from reports.wording.diff import change_cells, diff_verdict, fate_and_cause
from reports.wording.trace import places

_LIMIT = 20


def diff_markdown(report: DiffReport) -> str:
    _, title, summary = diff_verdict(report)
    findings = []
    for finding in report.findings[:_LIMIT]:
        names, left_out = places(finding, 3)
        findings.append(
            [*fate_and_cause(finding), ", ".join(map(code, names)) + (f" and {left_out} more" if left_out else "")]
        )
    return document(
        f"## {title}",
        f"{code(report.before)} → {code(report.after)}",
        prose(summary),
        bullets("Regressions", report.regressions) if len(report.regressions) > 1 else "",
        _changes("output, rel-L2", report.outputs),
        table(["finding", "cause", "units"], findings, words=[0, 1, 2]) if findings else "",
        _changes("unit, impact", report.units),
        bullets("Notes", report.notes),
    )


def _changes(heading: str, changes: Sequence[Change]) -> str:
    if not changes:
        return ""
    rows = ([code(name), *cells] for name, *cells in change_cells(changes[:_LIMIT]))
    more = f"\n\nAnd {count(len(changes) - _LIMIT, 'more row')}." if len(changes) > _LIMIT else ""
    return table([heading, "before", "after", ""], rows, words=[0, 3]) + more
