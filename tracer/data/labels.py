"""Labels, one a sample: from an array, a column of text, a table of file names, or a folder for each class."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tracer.core.errors import InputError
from tracer.core.files import read_text, require_file
from tracer.data.arrays import to_array
from tracer.data.datasets import Dataset
from tracer.data.file_labels import labels_by_folder, labels_by_name
from tracer.data.readers import READERS, read_file
from tracer.data.tables import Row, is_label_name, read_header, read_named, read_rows
from tracer.data.text import TextFile, is_known_text, is_text_header

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
_DECIMAL_COMMA, _POINT_FOR_THOUSANDS = re.compile(r"[-+]?\d+,\d+"), re.compile(r"[1-9]\d{0,2}\.\d{3}")
_NO_VALUE = re.compile(r"[-+]?(nan|inf|infinity)|n/?a|null|none|-|\?|#\S+", re.IGNORECASE)


def load_labels(source: Any, count: int | None) -> np.ndarray:
    """Exactly `count` labels (any number for None), on the first axis. Whole numbers come as int64."""
    return _counted(_read(source), count, _name_of(source))


def _name_of(source: Any) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the labels"


def _read(source: Any) -> np.ndarray:
    where = _name_of(source)
    if isinstance(source, str | os.PathLike):
        file = require_file(source, "labels file")
        source = read_file(file, "labels file") if file.suffix.lower() in READERS else _read_column(file)
    if isinstance(source, Mapping):
        source = list(source.values())[_find_labels([str(name) for name in source], where, "arrays")]
    is_words = isinstance(source, np.ndarray | list | tuple) and _starts_with_word(source)
    return np.array(source, str) if is_words else np.atleast_1d(to_array(source, where)[...])


def _counted(labels: np.ndarray, count: int | None, where: str) -> np.ndarray:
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


def _starts_with_word(values: Any) -> bool:
    return values.dtype.kind == "U" if isinstance(values, np.ndarray) else bool(values) and isinstance(values[0], str)


def labels_for(data: Dataset, source: Any) -> np.ndarray:
    """Returns the labels of the samples that `data` uses, as numbers or as words. `source` labels all of its source."""
    positions = list(map(data.position, range(len(data))))
    if isinstance(source, str | os.PathLike):
        path, used = Path(os.path.expanduser(source)), [data.files[at] for at in positions if data.files]
        if path.is_dir():
            return _numbers_or_words(labels_by_folder(used, path), os.fspath(source))
        if data.files and path.suffix.lower() not in READERS and (named := labels_by_name(used, data.files, path)):
            return _numbers_or_words(named, os.fspath(source))
    given, where = _read(source), _name_of(source)
    labels = _counted(given, None, where)
    # Labels for just the first samples do too, where only those are used.
    if positions != list(range(len(labels))):
        labels = _counted(given, data.total or max(len(labels), max(positions) + 1), where)
    return labels[positions]


def as_classes(words: np.ndarray, names: Sequence[str], count: int, source: Any) -> np.ndarray:
    """Turns names into indices: by the model's `names`, or by the order of folders if there is one for each class."""
    if os.path.isdir(folder := os.path.expanduser(source) if isinstance(source, str | os.PathLike) else ""):
        folders = sorted(one.name for one in Path(folder).iterdir() if one.is_dir() and not one.name.startswith("."))
    else:
        folders = []
    known: dict[str, set[int]] = {}
    for index, name in enumerate(names):
        for spelling in (name, *name.split(",")):  # ImageNet's names list synonyms.
            known.setdefault(_plain(spelling), set()).add(index)
    unknown = [word for word in words.tolist() if len(known.get(_plain(word), ())) != 1]
    if not unknown:
        return np.array([min(known[_plain(word)]) for word in words.tolist()])
    if len(folders) == count:  # This is how torchvision, Keras and Hugging Face number the classes of a folder.
        return np.searchsorted(folders, words)
    # One word in a column of indices makes words of them all, and then that word is the fault.
    stray = next((word for word in unknown if not _NUMBER.fullmatch(word)), unknown[0])
    hint = (
        f"The model's are {', '.join(names[:6])}{', ...' if len(names) > 6 else ''}" if names else "The model has none"
    )
    raise InputError(
        f"The label {stray[:40]!r} is no class name. {hint}. Write each class as its index in the model's output"
        + (f", or give a folder for each of its {count} classes." if folders else ".")
    )


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def _numbers_or_words(cells: Sequence[str], where: str) -> np.ndarray:
    if not cells:
        raise InputError(f"{where} holds no labels. Write one for each sample.")
    if not all(cells):
        raise InputError(f"Sample {list(cells).index('')} has no label in {where}. Give every sample one.")
    words = [cell for cell in cells if not _NUMBER.fullmatch(cell)]
    if not words:
        return load_labels(np.array(list(map(float, cells))), None)
    if len(words) < len(cells) and all(map(_NO_VALUE.fullmatch, words)):
        raise InputError(f"{where} has {words[0][:40]!r} among its numeric labels. Give every sample a number.")
    return np.array(cells)


def _find_labels(names: list[str], where: str, kind: str) -> int:
    found = [index for index, name in enumerate(names) if len(names) == 1 or is_label_name(name)]
    if len(found) != 1:
        raise InputError(
            f"Cannot tell which of the {kind} {names[:8]} in {where} holds the labels. Name just one 'label'."
        )
    return found[0]


def _read_column(file: Path) -> np.ndarray:
    if file.suffix.lower() == ".jsonl" or (file.suffix.lower() != ".txt" and _has_text_and_labels(file)):
        return _numbers_or_words([one.label or "" for one in TextFile(file).passages], str(file))
    header, body = _split_header(read_rows(file))
    if not any(_NUMBER.fullmatch(cell) for _, cells in body for cell in cells):
        table = read_named(file, lambda names: any(map(is_label_name, names)))
        if table is None:
            return _numbers_or_words(
                [line.strip() for line in read_text(file, "labels file").split("\n") if line.strip()], str(file)
            )
        return _numbers_or_words(
            table.column(table.header[_find_labels(table.header, str(file), "columns")]), str(file)
        )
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


def _has_text_and_labels(file: Path) -> bool:
    """Text holds separators and numbers, so such a table is cut by its header and not by its looks."""
    header = read_header(file, is_text_header)
    return any(map(is_label_name, header)) and is_known_text(header)


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _split_header(rows: list[Row]) -> tuple[list[str], list[Row]]:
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


def _choose_column(header: list[str], body: list[Row], file: Path) -> int:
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


def _read_number(cell: str, line: int, file: Path) -> float:
    if not _NUMBER.fullmatch(cell):
        raise InputError(f"Line {line} of {file} has {cell[:40]!r} for a label. Write a plain number, such as 3.")
    return float(cell)
