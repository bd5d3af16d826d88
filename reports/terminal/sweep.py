"""A sweep on a terminal."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from reports.records.sweep import SweepReport
from reports.terminal.parts import (
    bullets,
    commands,
    headline,
    indented,
    labelled,
    plain,
    sections,
    table,
    wide_table,
)
from reports.view import View
from reports.wording import sweep as words
from reports.wording.closeness import made_from

_STYLES = {"met": "green", "no": "red", "failed": "bold red"}


def sweep_screen(report: SweepReport, view: View) -> RenderableType:
    errors = words.error_grid(report)
    about = [
        Group(plain(row.name, "cyan"), indented(Group(*map(plain, lines))))
        for row in report.rows
        if (lines := words.remarks(row))
    ]
    return sections(
        headline(*words.sweep_verdict(report)),
        _table(report, words.cost_grid(report), marked=True),
        _table(report, errors, marked=False) if errors.rows else None,
        *_audio(report, view),
        Group(*about) if about else None,
        commands(words.next_steps(report)),
        bullets("Notes", report.notes),
        labelled((label, plain(text, "dim")) for label, text in made_from(report.provenance)),
    )


def _table(report: SweepReport, grid: words.Grid, marked: bool) -> RenderableType:
    rows: Iterator[list[str | Text]] = (
        [
            *([words.mark(report, row)] if marked else []),
            plain(row.name, "bold green" if row.name == report.recommended else ""),
            *(plain(cell, _STYLES.get(cell, "")) for cell in cells),
        ]
        for row, cells in grid.rows
    )
    return Group(wide_table([*[""] * (1 + marked), *grid.headings], rows, names=int(marked)), plain(grid.key, "dim"))


def _audio(report: SweepReport, view: View) -> Iterator[RenderableType]:
    heard = [row for row in report.rows[1:] if row.clips]
    for row in heard:
        cells = [words.clip_cells(clip, report.sample_rate or 1) for clip in row.clips[: view.top]]
        more = f", the first {len(cells)}; --all lists all" if len(cells) < len(row.clips) else ""
        title = Text.assemble(plain(row.name, "cyan"), plain(f"  {row.clips[0].path} and on{more}", "dim"))
        yield Group(title, indented(table(words.AUDIO_HEADINGS, cells, words=0)))
    if heard:
        yield plain(words.AUDIO_KEY, "dim")
