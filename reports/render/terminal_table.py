"""A table within a terminal's width. Rich's own tables cut names and numbers short, and are slow when long.

As room runs out, optional columns go, then gaps narrow, units' names are shortened, and text and headings wrap.
Numbers stay whole.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise, zip_longest

from rich.text import Text

from reports.document import Column, Table
from reports.names import shorten
from reports.render.terminal_text import indented, styled, wrapped

_COMFORTABLE = 30  # for a name; gaps narrow before a column of words gets less
_NARROWEST = 10  # for text that wraps
_GROUPED = 6  # for a column under a shared heading, so that such columns look alike
_UP_TO_A_BREAK = re.compile(r".+[:,/ -]")


@dataclass(eq=False)
class _Drawn:
    column: Column
    cells: list[Text]
    width: int = 0
    gap: int = 0  # before it

    def __post_init__(self) -> None:
        self.width = max(self.content, len(self.column.heading), _GROUPED if self.column.group else 0)

    @property
    def content(self) -> int:
        return max((cell.cell_len for cell in self.cells), default=0)

    @property
    def least(self) -> int:
        if self.column.group or self.column.units:
            return self.width
        word = max(map(len, self.column.heading.split()), default=0)
        return max(word, min(self.content, _NARROWEST) if self.column.words else self.content)


def table_lines(table: Table, width: int) -> Iterator[Text]:
    columns = _fit(table, width)
    if any(one.column.group for one in columns):
        yield styled(_group_headings(columns), "quiet")
    if any(one.column.heading for one in columns):
        yield from _row(columns, [styled(one.column.heading, "quiet") for one in columns], width)
    for index in range(table.length):
        yield from _row(columns, [one.cells[index] for one in columns], width)
        if table.remarks:
            yield from indented(wrapped(styled(table.remarks[index]), width - 4), 4)


def _fit(table: Table, width: int) -> list[_Drawn]:
    every = [_Drawn(column, [styled(cell) for cell in column.cells]) for column in table.columns]
    for group, found in groupby(every, key=lambda one: one.column.group):
        *others, last = found
        last.width = max(last.width, len(group) - sum(one.width + 1 for one in others))
    columns = [one for one in every if not one.column.optional]
    for extra in (one for one in every if one.column.optional):
        wider = [one for one in every if one is extra or one in columns]
        if _has_room(wider, width):
            columns = wider
    spare = sum(max(one.width - _COMFORTABLE, 0) for one in columns if one.column.words)
    gap = 2 if _space(columns, gap=2) - spare <= width else 1
    for one in columns:
        if one.column.units:
            _shorten(one, max(one.width + width - _space(columns, gap), len(one.column.heading)))
    least = [one.least for one in columns]
    for _ in range(_space(columns, gap) - width):
        slack, index = max((one.width - least[index], index) for index, one in enumerate(columns))
        if slack > 0:
            columns[index].width -= 1
    return columns


def _has_room(columns: Sequence[_Drawn], width: int) -> bool:
    """No unit's name is shortened for an optional column, but text may wrap for one."""
    if any(one.column.units for one in columns):
        return _space(columns, gap=2) <= width
    return sum(one.least + 1 for one in columns) - 1 <= width


def _space(columns: Sequence[_Drawn], gap: int) -> int:
    """Sets the gaps, which are narrower between columns that belong together, and gives the table's width."""
    for before, one in pairwise(columns):
        in_group = one.column.group and one.column.group == before.column.group
        after_rank = one.column.units and before is columns[0]
        one.gap = 1 if in_group or after_rank else gap
    return sum(one.gap + one.width for one in columns)


def _shorten(one: _Drawn, room: int) -> None:
    column = one.column
    nameless = dict.fromkeys(column.units, "")
    beside = max((styled(cell, labels=nameless).cell_len for cell in column.cells), default=0)
    labels = shorten(column.units, room - beside)
    one.cells = [styled(cell, labels=labels) for cell in column.cells]
    if one.content > room and column.brief:
        one.cells = [styled(cell) for cell in column.brief]
        room = max(room, one.content)
    one.width = min(room, max(one.content, len(column.heading)))


def _row(columns: Sequence[_Drawn], cells: Sequence[Text], width: int) -> Iterator[Text]:
    parts = [[cell] if one.column.units else _fold(cell, one.width) for one, cell in zip(columns, cells, strict=True)]
    for pieces in zip_longest(*parts, fillvalue=Text()):
        line, end = Text(), 0
        for one, piece in zip(columns, pieces, strict=True):
            start, end = end + one.gap, end + one.gap + one.width
            line.pad_right((start if one.column.words else end - piece.cell_len) - line.cell_len)
            line.append_text(piece)
            if piece.cell_len > one.width:  # a name that cannot be shortened gets a line of its own
                yield from _fold(line, width)
                line = Text()
        line.rstrip()
        if line:
            yield line


def _fold(text: Text, width: int) -> list[Text]:
    """Wraps after a space or a recipe's colon and commas, and within a word only where it must."""
    lines = []
    while text.cell_len > width and (found := _UP_TO_A_BREAK.match(text.plain[:width])):
        line, text = text.divide([found.end()])
        line.rstrip()
        lines += wrapped(line, width)
    return [*lines, *wrapped(text, width)] if text.cell_len > width else [*lines, text]


def _group_headings(columns: Sequence[_Drawn]) -> str:
    text = ""
    for group, found in groupby(columns, key=lambda one: one.column.group):
        members = list(found)
        span = sum(one.gap + one.width for one in members) - members[0].gap
        text += " " * members[0].gap + group.center(span, "─" if group and len(members) > 1 else " ")
    return text
