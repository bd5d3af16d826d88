"""Several traces as Markdown."""

from reports.markdown.parts import bullets, code, commands, document, prose, table
from reports.records.side_by_side import SideBySideReport
from reports.view import View
from reports.wording.side_by_side import (
    LEGEND,
    finding_lines,
    first_commands,
    note_lines,
    summary_table,
    unit_table,
)


def side_by_side_markdown(report: SideBySideReport) -> str:
    (headings, summary), (unit_headings, units) = summary_table(report), unit_table(report, View())
    return document(
        "## Side by side",
        table(headings, ([*map(prose, row)] for row in summary), words=(0, 1, 2)),
        bullets("Findings", finding_lines(report)),
        table(unit_headings, ([code(name), *map(prose, cells)] for name, *cells in units)),
        prose(LEGEND),
        commands(first_commands(report)),
        bullets("Notes", note_lines(report)),
    )
