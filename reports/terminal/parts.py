"""The pieces that every screen is made of. All text goes through `plain`, so none of it is read as markup."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.measure import Measurement
from rich.padding import Padding
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from reports.text import printable
from reports.wording.verdict import Level

LEVEL_STYLES: dict[Level, str] = {"good": "bold green", "warn": "bold yellow", "bad": "bold red"}
_UP_TO_A_BREAK = re.compile(r".+[:,/ -]")


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style, overflow="fold")


def headline(level: Level, title: str, summary: str) -> Text:
    return Text.assemble(plain(title.upper(), LEVEL_STYLES[level]), "  ", plain(summary))


def sections(*parts: RenderableType | None) -> Group:
    """The parts that exist, with an empty line between them."""
    spaced = [item for part in parts if part is not None for item in (Text(), part)]
    return Group(*spaced[1:])


def indented(part: RenderableType, by: int = 2) -> Padding:
    return Padding(part, (0, 0, 0, by), expand=False)


def labelled(entries: Iterable[tuple[str | Text, RenderableType]], gap: int = 2) -> Table:
    """Labels on the left, and text that wraps beside them."""
    grid = Table.grid(padding=(0, gap, 0, 0))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for label, content in entries:
        grid.add_row(
            plain(label, "dim") if isinstance(label, str) else label,
            plain(content) if isinstance(content, str) else content,
        )
    return grid


def bullets(title: str, lines: Sequence[str], limit: int | None = None, style: str = "bold") -> Group | None:
    if not lines:
        return None
    shown = list(lines[:limit])
    if len(shown) < len(lines):
        shown.append(f"and {len(lines) - len(shown):,} more; --all lists them")
    return Group(plain(title, style), labelled((("•", line) for line in shown), gap=1))


def table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]], words: int = 1) -> Table:
    """The first `words` columns hold text, which may wrap, and the others figures."""
    grid = Table(box=None, padding=(0, 1), pad_edge=False, header_style="dim")
    for index, heading in enumerate(headings):
        grid.add_column(plain(heading), justify="left" if index < words else "right", overflow="fold")
    for row in rows:
        grid.add_row(*(plain(cell) if isinstance(cell, str) else cell for cell in row))
    return grid


@dataclass(frozen=True)
class _Name:
    """Wraps after a recipe's colon and commas, and within a word only where it must."""

    text: Text

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement.get(console, options, self.text)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        rest = self.text
        while rest.cell_len > options.max_width and (found := _UP_TO_A_BREAK.match(rest.plain[: options.max_width])):
            line, rest = rest.divide([found.end()])
            yield line
        yield rest


def wide_table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]], names: int = 0) -> Table:
    """Where the terminal is too narrow, the column at `names` wraps and the figures stay whole."""
    grid = table(headings, (), words=names + 1)
    for row in rows:
        cells = [plain(cell) if isinstance(cell, str) else cell for cell in row]
        grid.add_row(*cells[:names], _Name(cells[names]), *cells[names + 1 :])
    for index, column in enumerate(grid.columns):
        column.no_wrap = index != names
    return grid


def command(line: str) -> Segments:
    """On one line however long, so that it can be pasted."""
    return Segments([Segment(f"  {printable(line)}"), Segment.line()])


def commands(titled: Sequence[tuple[str, str]]) -> Group | None:
    return (
        Group(*(part for title, line in titled for part in (plain(title, "bold"), command(line)))) if titled else None
    )
