"""CSV and TSV files as people save them: any usual separator, empty rows, and a title above the header."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tracer.core.errors import InputError
from tracer.core.files import read_text

TABLE_SUFFIXES = (".csv", ".tsv")
Row = tuple[int, list[str]]  # a line's number and its cells

_LABEL_NAMES = {"label", "labels", "y", "target", "targets", "class", "classes", "class_id", "label_id", "y_true"}
_MOST_TITLE_LINES = 50
csv.field_size_limit(2**30)  # A cell may hold a whole document.


@dataclass(frozen=True)
class NamedColumns:
    header: list[str]  # as `column_name` spells them
    rows: list[Row]  # each has a cell for each column

    def column(self, name: str) -> list[str]:
        return [cells[self.header.index(name)] for _, cells in self.rows]


def column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip("# \t\"'").casefold())


def is_label_name(name: str) -> bool:
    return column_name(name) in _LABEL_NAMES


def read_named(file: Path, is_header: Callable[[Sequence[str]], bool]) -> NamedColumns | None:
    """Reads a table whose header `is_header` recognizes. That line tells the separator, which text may hold too."""
    lines = read_text(file, "table").split("\n")
    if (found := _find_header(lines, is_header)) is None:
        return None
    line, separator, header = found
    rows = _parse("\n".join(lines[line:]), separator, file, line)
    return NamedColumns(header, [_filled(row, header, separator, file) for row in rows])


def read_header(file: Path, is_header: Callable[[Sequence[str]], bool]) -> list[str]:
    """Returns the names that `read_named` would find, or none, without parsing the rows."""
    found = _find_header(read_text(file, "table").split("\n", _MOST_TITLE_LINES), is_header)
    return found[2] if found else []


def _find_header(lines: Sequence[str], is_header: Callable[[Sequence[str]], bool]) -> tuple[int, str, list[str]] | None:
    """Returns the header's line number, its separator and its names."""
    for number, line in enumerate(lines[:_MOST_TITLE_LINES], 1):
        for separator in sorted("\t,;|", key=lambda separator: -line.count(separator)):
            if is_header(header := list(map(column_name, line.rstrip(separator).split(separator)))):
                return number, separator, header
    return None


def _filled(row: Row, header: Sequence[str], separator: str, file: Path) -> Row:
    line, cells = row
    if len(header) == 1:  # With one column, a separator can only be a part of the text.
        return line, [separator.join(cells).strip()]
    if len(cells) > len(header):
        raise InputError(f"Line {line} of {file} has more cells than the header. Quote cells that hold a separator.")
    return line, [cell.strip() for cell in cells] + [""] * (len(header) - len(cells))


def read_rows(file: Path) -> list[Row]:
    """Reads a table of numbers, which need not have a header."""
    text = read_text(file, "labels file")
    rows = ((line, [cell.strip() for cell in cells]) for line, cells in _parse(text, _find_separator(text), file))
    return [(line, cells) for line, cells in rows if not (len(cells) == 1 and cells[0].startswith("# "))]


def _parse(text: str, separator: str, file: Path, lines_before: int = 0) -> list[Row]:
    # A reader that is strict about quotation marks also refuses the spaces that people leave after them.
    text, has_gaps = re.sub(r'" +(?=[\t,;|]|$)', '"', text, flags=re.MULTILINE), separator == " " or ' "' in text

    def rows(quoting: Literal[0, 3]) -> list[Row]:
        lines = io.StringIO(text)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=has_gaps, quoting=quoting, strict=True)
        return [(lines_before + reader.line_num, cells) for cells in reader]

    try:
        found = rows(csv.QUOTE_MINIMAL)
    except csv.Error as error:
        if separator not in "\t ":
            raise InputError(f"{file} has a stray quotation mark ({error}). Save it as CSV again.") from None
        found = rows(csv.QUOTE_NONE)  # Many TSV files, such as GLUE's, quote nothing.
    for _, cells in found:
        while cells and not cells[-1].strip():
            cells.pop()
    return [(line, cells) for line, cells in found if cells]


def _find_separator(text: str) -> str:
    """Returns the first separator that most of the last lines hold. csv.Sniffer is misled by titles and one column."""
    lines = [re.sub(r'"[^"]*"', "x", line).strip(" ") for line in text.splitlines() if line.strip()][-200:]
    holding = Counter(separator for line in lines for separator in "\t;|, " if separator in line)
    return next((separator for separator in "\t;|, " if 2 * holding[separator] > len(lines)), ",")
