"""A diff on a terminal."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, Group, RenderableType

from reports.records.diff import Change, DiffReport
from reports.terminal.findings import place_lines
from reports.terminal.parts import bullets, headline, labelled, plain, sections, table
from reports.text import count
from reports.view import View
from reports.wording.diff import NO_CHANGE, change_cells, diff_verdict, fate_and_cause
from reports.wording.names import shorten
from reports.wording.trace import legend

_STYLES = {"worse": "bold red", "new": "yellow", "better": "green", "mended": "bold green", "partly mended": "green"}
_FIGURES_WIDTH = 24


@dataclass(frozen=True)
class _Changes:
    heading: str
    changes: Sequence[Change]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        labels = shorten((change.name for change in self.changes), options.max_width - _FIGURES_WIDTH)
        rows = change_cells(self.changes)
        yield table(
            [self.heading, "before", "after", ""],
            (
                [labels[change.name], before, after, plain(direction, _STYLES.get(direction, ""))]
                for change, (_, before, after, direction) in zip(self.changes, rows, strict=True)
            ),
        )
        if marks := legend(cell for row in rows for cell in row[1:]):
            yield plain(marks, "dim")


def diff_screen(report: DiffReport, view: View) -> RenderableType:
    findings = []
    for finding in report.findings:
        fate, cause = fate_and_cause(finding)
        findings.append(
            (plain(fate, _STYLES.get(fate, "")), Group(plain(cause), place_lines(finding, view.top is None)))
        )
    shown = report.units[: view.top]
    title = f"Impact changed in {count(len(report.units), 'unit')}"
    if len(shown) < len(report.units):
        title += f"; the {len(shown)} largest changes"
    return sections(
        headline(*diff_verdict(report)),
        bullets("Regressions", report.regressions, view.top) if len(report.regressions) > 1 else None,
        _Changes("output, rel-L2", report.outputs) if report.outputs else None,
        Group(plain("Findings", "bold"), labelled(findings)) if findings else None,
        Group(plain(title, "bold"), _Changes("unit", shown)) if shown else plain(NO_CHANGE),
        bullets("Notes", report.notes),
        labelled([("Before", plain(report.before, "dim")), ("After", plain(report.after, "dim"))]),
    )
