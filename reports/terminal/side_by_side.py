"""Several traces on a terminal."""

from rich.console import Group, RenderableType

from reports.records.side_by_side import SideBySideReport
from reports.terminal.parts import bullets, commands, labelled, plain, sections, table
from reports.terminal.trace import trace_screen
from reports.view import View
from reports.wording.side_by_side import (
    LEGEND,
    finding_lines,
    first_commands,
    letter,
    note_lines,
    shared_origin,
    summary_table,
    unit_table,
)

_FINDINGS = 6


def side_by_side_screen(report: SideBySideReport, view: View) -> RenderableType:
    if view.unit is not None:
        return sections(
            *(
                Group(plain(f"{letter(at)}: {one.name}", "bold"), trace_screen(one.trace, view))
                for at, one in enumerate(report.configurations)
            )
        )
    return sections(
        table(*summary_table(report), words=3),
        bullets("Findings", finding_lines(report), view.top and _FINDINGS) or plain("No findings."),
        Group(table(*unit_table(report, view)), plain(LEGEND, "dim")),
        commands(first_commands(report)),
        bullets("Notes", note_lines(report)),
        labelled((label, plain(text, "dim")) for label, text in shared_origin(report)),
    )
