"""A diff as a page."""

from reports.pages.markup import Child, tag
from reports.pages.shell import (
    Cell,
    Column,
    banner,
    bullet_section,
    definitions,
    figure_cell,
    long_table,
    page,
    remark,
    section,
    table,
)
from reports.records.diff import DiffReport, FindingChange
from reports.wording.diff import NO_CHANGE, change_cells, diff_verdict, fate_and_cause
from reports.wording.trace import IMPACT, legend, places

_COLUMNS = (Column("unit", words=True), Column("before"), Column("after"), Column("change", words=True))


def diff_page(report: DiffReport) -> str:
    level, title, summary = diff_verdict(report)
    subject = f"{report.before} → {report.after}"
    outputs = table(["output, rel-L2", "before", "after", ""], change_cells(report.outputs))
    findings = definitions(map(_finding, report.findings))
    return page(
        f"{title}: {subject}",
        banner(level, title, subject, tag("p", summary), outputs if report.outputs else None),
        bullet_section("Regressions", report.regressions) if len(report.regressions) > 1 else None,
        section("Findings", findings) if report.findings else None,
        section("Units whose impact changed", _units(report) if report.units else tag("p", NO_CHANGE)),
        bullet_section("Notes", report.notes),
    )


def _finding(finding: FindingChange) -> tuple[str, Child]:
    fate, cause = fate_and_cause(finding)
    return fate, (tag("b", cause), (tag("div", tag("code", name)) for name in places(finding, None)[0]))


def _units(report: DiffReport) -> Child:
    rows = change_cells(report.units)
    cells = (
        [Cell(tag("code", name)), figure_cell(before), figure_cell(after), Cell(direction)]
        for name, before, after, direction in rows
    )
    marks = legend(cell for row in rows for cell in row[1:])
    return long_table(_COLUMNS, cells), remark(f"{IMPACT.format(noun='unit')} {marks}")
