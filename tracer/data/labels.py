"""Labels, one a sample: from an array, an array file or a column of text."""

import csv
import io
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tracer.core.errors import InputError
from tracer.core.files import require_file
from tracer.data.arrays import to_array
from tracer.data.datasets import Dataset
from tracer.data.readers import READERS, read_file
from tracer.data.text import MAX_TEXT_BYTES

_LABEL_NAMES = {"label", "labels", "y", "target", "targets", "class", "classes", "class_id", "label_id", "y_true"}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
_DECIMAL_COMMA, _POINT_FOR_THOUSANDS = re.compile(r"[-+]?\d+,\d+"), re.compile(r"[1-9]\d{0,2}\.\d{3}")
_NO_VALUE = re.compile(r"[-+]?(nan|inf|infinity)|n/?a|null|none|-|\?|#\S+", re.IGNORECASE)
_Row = tuple[int, list[str]]  # a line's number and its cells


def load_labels(source: Any, count: int | None) -> np.ndarray:
    """Exactly `count` labels (any number for None), on the first axis. Whole numbers come as int64."""
    where = os.fspath(source) if isinstance(source, str | os.PathLike) else "the labels"
    if isinstance(source, str | os.PathLike):
        file = require_file(source, "labels file")
        source = read_file(file, "labels file") if file.suffix.lower() in READERS else _read_column(file)
    if isinstance(source, Mapping):
        source = list(source.values())[_find_labels([str(name) for name in source], where, "arrays")]
    labels = np.atleast_1d(to_array(source, where)[...])
    if labels.ndim == 2 and (labels.shape[1] == 1 or (labels.shape == (1, count))):
        labels = labels.reshape(-1)
    if count not in (None, len(labels)):
        raise InputError(f"There are {len(labels)} labels in {where} for {count} samples. Give one label a sample.")
    if labels.dtype.kind == "f":
        if not np.isfinite(labels).all():
            raise InputError(f"There is NaN or infinity in {where}. Give every sample a label.")
        if (labels != np.rint(labels)).any() or (np.abs(labels) > 2.0**53).any():
            return labels
    return labels.astype(np.int64) if labels.dtype.kind in "biuf" else labels


def labels_for(data: Dataset, source: Any) -> np.ndarray:
    """The labels of the samples that `data` uses, where `source` labels all that its own source holds."""
    labels = load_labels(source, None)
    # Labels for just the first samples do too, where only those are used.
    if data.positions != tuple(range(len(labels))):
        labels = load_labels(source, data.total or max(len(labels), max(data.positions) + 1))
    return labels[list(data.positions)]


def is_label_name(name: str) -> bool:
    return re.sub(r"[\s-]+", "_", name.strip("# ").casefold()) in _LABEL_NAMES


def _find_labels(names: list[str], where: str, kind: str) -> int:
    found = [index for index, name in enumerate(names) if len(names) == 1 or is_label_name(name)]
    if len(found) != 1:
        raise InputError(
            f"Cannot tell which of the {kind} {names[:8]} in {where} holds the labels. Name just one 'label'."
        )
    return found[0]


def _read_column(file: Path) -> np.ndarray:
    header, body = _split_header(_read_rows(file))
    if not any(_NUMBER.fullmatch(cell) for _, cells in body for cell in cells):
        raise InputError(f"{file} holds no numbers. Write each sample's class as its index in the model's output.")
    if not header and len(body) == 1:  # all the labels on one line
        return np.array([_read_number(cell, body[0][0], file) for cell in body[0][1]])
    for line, cells in body:
        if header and len(cells) > len(header):
            raise InputError(
                f"Line {line} of {file} has more cells than the header. Quote cells that hold a separator."
            )
    line, cells = body[-1]
    if cells[0].strip(":").casefold() in ("total", "grand total", "sum", "mean", "average"):
        raise InputError(f"Line {line} of {file} is a total, not a sample. Remove it.")
    column = _choose_column(header, body, file)
    if any(_DECIMAL_COMMA.fullmatch(cell) for _, cells in body for cell in cells):
        for line, cells in body:
            if _POINT_FOR_THOUSANDS.fullmatch(cell := _cell(cells, column)):
                raise InputError(
                    f"Line {line} of {file} has {cell!r} for a label, beside numbers with decimal commas. "
                    "Write it without a mark for thousands."
                )
    return np.array([_read_number(_cell(cells, column), line, file) for line, cells in body])


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _split_header(rows: list[_Row]) -> tuple[list[str], list[_Row]]:
    """The header, if there is one, and the rows of samples. Titles above the header are dropped."""
    last = rows[-1][1] if rows else []
    numeric = [column for column, cell in enumerate(last) if _NUMBER.fullmatch(cell)]
    start = next(
        (
            index
            for index, (_, cells) in enumerate(rows)
            if any(_NUMBER.fullmatch(_cell(cells, column)) for column in numeric or range(len(cells)))
        ),
        len(rows),
    )
    # What follows a header that names the labels is a sample, even if it is no number: that must be an error.
    named = [index for index in range(start) if any(map(is_label_name, rows[index][1]))]
    if named:
        return rows[named[-1]][1], rows[named[-1] + 1 :]
    while start and _NO_VALUE.fullmatch(rows[start - 1][1][-1]):
        start -= 1
    is_header = 0 < start < len(rows) and len(rows[start - 1][1]) == len(rows[start][1])
    return rows[start - 1][1] if is_header else [], rows[start:]


def _choose_column(header: list[str], body: list[_Row], file: Path) -> int:
    filled = sorted({column for _, cells in body for column, cell in enumerate(cells) if cell})
    if header and (len(filled) > 1 or any(map(is_label_name, header))):
        return _find_labels(header, str(file), "columns")
    numeric = sorted({column for _, cells in body for column, cell in enumerate(cells) if _NUMBER.fullmatch(cell)})
    values = [_cell(cells, numeric[0]) for _, cells in body]
    is_row_number = any(values == [str(first + row) for row in range(len(body))] for first in (0, 1))
    is_titled_otherwise = bool(header) and len(body) > 2  # as a column of ids is
    if len(numeric) > 1 or (is_row_number and (numeric[0] < filled[-1] or is_titled_otherwise)):
        raise InputError(f"Cannot tell which column of {file} holds the labels. Add a header that names it 'label'.")
    return numeric[0]


def _read_rows(file: Path) -> list[_Row]:
    if file.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{file} passes the limit of {MAX_TEXT_BYTES >> 20} MiB for text labels. Save them as .npy.")
    try:
        text = file.read_text(encoding="utf-8-sig")
        reader = csv.reader(io.StringIO(text), delimiter=_find_separator(text), skipinitialspace=True)
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{file} is not a table in UTF-8 text ({error}). Save it as CSV UTF-8, or as .npy.") from None
    for _, cells in rows:
        while cells and not cells[-1]:
            cells.pop()
    return [(line, cells) for line, cells in rows if cells and not (len(cells) == 1 and cells[0].startswith("# "))]


def _find_separator(text: str) -> str:
    """The first separator that most of the last lines hold. csv.Sniffer is misled by titles and by one column."""
    lines = [re.sub(r'"[^"]*"', "x", line).strip(" ") for line in text.splitlines() if line.strip()][-200:]
    holding = Counter(separator for line in lines for separator in "\t;|, " if separator in line)
    return next((separator for separator in "\t;|, " if 2 * holding[separator] > len(lines)), ",")


def _read_number(cell: str, line: int, file: Path) -> float:
    if not _NUMBER.fullmatch(cell):
        raise InputError(f"Line {line} of {file} has {cell[:40]!r} for a label. Write a plain number, such as 3.")
    return float(cell)
