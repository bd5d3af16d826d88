"""A check on a terminal."""

from pathlib import PurePath

from rich.console import Group, RenderableType
from rich.text import Text

from reports.records.check import CheckReport, CheckResult
from reports.terminal.parts import (
    LEVEL_STYLES,
    bullets,
    command,
    headline,
    indented,
    labelled,
    plain,
    sections,
    wide_table,
)
from reports.view import View
from reports.wording.check import COMMANDS, LEVELS, check_notes, check_verdict, details, explained, result_grid
from reports.wording.closeness import made_from
from reports.wording.trace import legend


def check_screen(report: CheckReport, view: View) -> RenderableType:
    headings, cells = result_grid(report)
    rows: list[list[str | Text]] = [
        [_status(result), result.title if report.suite else PurePath(result.name).name, *row]
        for result, row in zip(report.results, cells, strict=True)
    ]
    marks = legend(cell for row in cells for cell in row)
    verdict = headline(*check_verdict(report))
    return sections(
        verdict if report.suite is None else None,
        Group(wide_table(["", "", *headings], rows, names=1), *([plain(marks, "dim")] if marks else [])),
        *(_details(result, titled=report.suite is not None) for result in explained(report, view.top is None)),
        bullets("Notes", check_notes(report), view.top),
        labelled((label, plain(text, "dim")) for label, text in made_from(report.provenance)),
        verdict if report.suite is not None else None,  # a CI log is read from its end
    )


def _status(result: CheckResult) -> Text:
    return plain(result.status, LEVEL_STYLES[LEVELS[result.status]])


def _details(result: CheckResult, titled: bool) -> RenderableType:
    lines = labelled(line for line in details(result) if line[0] not in COMMANDS)
    return Group(
        *([Text.assemble(_status(result), "  ", plain(result.title, "bold")), indented(lines)] if titled else [lines]),
        *(command(text) for label, text in details(result) if label in COMMANDS),
    )
