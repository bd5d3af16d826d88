"""The table of units or blocks. It is laid out here, since rich's tables cut names short and are slow when long."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions
from rich.text import Text

from reports.records.trace import Measured, TraceReport, UnitReport
from reports.terminal.parts import plain
from reports.text import MISSING_MARKS, error_or_mark, figure
from reports.wording.names import shorten
from reports.wording.trace import (
    IMPACT,
    LOCAL_MEASURES,
    finding_numbers,
    gain_remark,
    impact_basis,
    legend,
    pooling_remark,
)

_FIGURE_WIDTH = 6
_ALARMS = (MISSING_MARKS["not_finite"], MISSING_MARKS["shape_mismatch"])


@dataclass(frozen=True)
class _Column:
    group: str  # the upper heading, shared by neighbours
    heading: str
    cells: Sequence[str]
    left: bool = False  # for the last column only, since it is not padded

    @cached_property
    def width(self) -> int:
        return max(_FIGURE_WIDTH if self.group else 0, len(self.heading), *map(len, self.cells))


@dataclass(frozen=True)
class Ranking:
    report: TraceReport
    rows: Sequence[Measured]
    blocks: bool

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        rank_width = len(str(max(row.rank for row in self.rows)))
        columns = self._columns()
        longest = max(cell_len(row.name) for row in self.rows)
        for extra in self._extra_columns():
            if rank_width + 1 + longest + _span([*columns, extra], gap=2) <= options.max_width:
                columns.append(extra)
        gap = 2 if rank_width + 1 + min(longest, 30) + _span(columns, gap=2) <= options.max_width else 1
        room = max(options.max_width - rank_width - 1 - _span(columns, gap), 4)
        everyone = self.report.blocks if self.blocks else self.report.units
        labels = shorten((row.name for row in everyone), room)
        name_width = min(room, max(5, *(cell_len(labels[row.name]) for row in self.rows)))

        noun = "block" if self.blocks else "unit"
        yield _line(" " * (rank_width + 1 + name_width) + _group_headings(columns, gap), "dim")
        headings = _cells(columns, [column.heading for column in columns], gap).plain
        yield _line(f"{'#':>{rank_width}} {noun:<{name_width}}{headings}", "dim")
        found = {} if self.blocks else finding_numbers(self.report)
        for index, row in enumerate(self.rows):
            line = _line(f"{row.rank:>{rank_width}} ")
            line.append(labels[row.name], "bold" if row.name in found else "")
            if cell_len(labels[row.name]) > name_width:
                yield line
                line = _line("")
            line.pad_right(rank_width + 1 + name_width - line.cell_len)
            yield line + _cells(columns, [column.cells[index] for column in columns], gap)
            if remark := gain_remark(row):
                yield _line(" " * (rank_width + 3) + remark, "yellow")
        marks = legend(cell for column in columns for cell in column.cells)
        pooling = pooling_remark(self.rows, self.report.tolerance)
        footer = (IMPACT.format(noun=noun), impact_basis(self.rows, self.report.samples), pooling, marks)
        yield plain(" ".join(filter(None, footer)), "dim")

    def _columns(self) -> list[_Column]:
        columns = [_Column("", "impact", [error_or_mark(row.impact, row.impact_missing) for row in self.rows])]
        if len({row.impact_samples for row in self.rows} - {0}) > 1:
            columns.append(_Column("", "n", [str(row.impact_samples or "") for row in self.rows]))
        for measure, group in LOCAL_MEASURES.items():
            if any(getattr(row, measure) for row in self.rows):
                for name, heading in (("rel_l2", "rel-L2"), ("pcc", "PCC")):
                    columns.append(_Column(group, heading, [figure(getattr(row, measure), name) for row in self.rows]))
        return columns

    def _extra_columns(self) -> Iterator[_Column]:
        """Those that are shown where whole names leave room."""
        if any(row.cumulative for row in self.rows):
            yield _Column("cumul.", "rel-L2", [figure(row.cumulative, "rel_l2") for row in self.rows])
        if not self.blocks:
            found = finding_numbers(self.report)
            if any(row.name in found for row in self.rows):
                yield _Column("", "finding", [str(found.get(row.name, "")) for row in self.rows])
            yield _Column(
                "", "op", [plain(row.op).plain for row in self.rows if isinstance(row, UnitReport)], left=True
            )


def _line(text: str, style: str = "") -> Text:
    return Text(text, style=style, no_wrap=True, overflow="ignore")


def _gaps(columns: Sequence[_Column], gap: int) -> list[int]:
    """The space before each column: less within a group than between groups."""
    before = ["", *(column.group for column in columns)]
    return [
        1 if column.group and column.group == group else gap for column, group in zip(columns, before, strict=False)
    ]


def _span(columns: Sequence[_Column], gap: int) -> int:
    return sum(_gaps(columns, gap)) + sum(column.width for column in columns)


def _group_headings(columns: Sequence[_Column], gap: int) -> str:
    text, start, end = "", 0, 0
    for index, (column, space) in enumerate(zip(columns, _gaps(columns, gap), strict=True)):
        if index == 0 or column.group != columns[index - 1].group:
            start = end + space
        end += space + column.width
        if column.group:
            text = text[:start].ljust(start) + column.group.center(end - start, "─" if end - start > 8 else " ")
    return text


def _cells(columns: Sequence[_Column], cells: Sequence[str], gap: int) -> Text:
    line = _line("")
    for column, cell, space in zip(columns, cells, _gaps(columns, gap), strict=True):
        style = "bold red" if cell in _ALARMS else "bold" if column.heading == "impact" else ""
        line.append(" " * space + cell if column.left else cell.rjust(space + column.width), style)
    return line
