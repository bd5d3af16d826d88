"""Labels for samples that are files: by the folder that each lies in, or by its name in a table."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tracer.core.errors import InputError
from tracer.data.tables import Row, column_name, is_label_name, read_named, read_rows

_FILE_COLUMNS = (
    *("file", "filename", "file_name", "path", "filepath", "file_path", "image", "image_id", "imageid", "image_name"),
    *("image_path", "img", "audio", "audio_path", "clip", "name", "id"),
)
_WORD_COLUMNS = ("text", "transcript", "transcription", "sentence", "category")
_Key = tuple[str, ...]  # the last parts of a path


def labels_by_folder(files: Sequence[Path], folder: Path) -> list[str]:
    """Returns the name of the folder, inside `folder`, that each file lies in."""
    if not files:
        raise InputError(
            f"The labels {folder} are a folder, and the samples are no files in it. Give a file of labels."
        )
    found = []
    for file in files:
        inside = next((one for one in (file, *file.parents) if one != one.parent and one.parent.samefile(folder)), file)
        if inside == file:
            raise InputError(f"{file} lies in no class's folder inside {folder}. Move it into one, or give a table.")
        found.append(inside.name)
    return found


def labels_by_name(used: Sequence[Path], every: Sequence[Path], table: Path) -> list[str] | None:
    """Returns the label of each file that is used, or None if the table names no files."""
    named = read_named(table, lambda names: len(names) > 1 and any(name in _FILE_COLUMNS for name in names))
    header, rows = (named.header, named.rows) if named else ([], read_rows(table))
    suffixes, owners = {file.suffix.lower() for file in every}, Counter(key for file in every for key in _keys(file))

    def matches(column: int) -> int:
        # A bare number is a file's name only under a header that says so.
        is_titled = column < len(header) and header[column] in _FILE_COLUMNS
        cells = (cells[column] for _, cells in rows if column < len(cells))
        return sum(_key(cell, owners) is not None and (is_titled or not cell.isdecimal()) for cell in cells)

    column = max(range(max((len(cells) for _, cells in rows), default=1)), key=matches)
    if not matches(column):
        for line, cells in rows:
            if stray := [cell for cell in cells if os.path.splitext(cell)[1].lower() in suffixes]:
                raise InputError(
                    f"Line {line} of {table} names {stray[0]}, and the data has none of its files. Check both."
                )
        return None
    first = next(at for at, (_, cells) in enumerate(rows) if column < len(cells) and _key(cells[column], owners))
    header = header or (list(map(column_name, rows[first - 1][1])) if first else [])
    labels: dict[_Key, str] = {}
    for row in rows:
        if column < len(row[1]) and (key := _key(row[1][column], owners)):
            if owners[key] > 1:
                raise InputError(f"Line {row[0]} of {table} fits {owners[key]} files. Give its path inside the folder.")
            if labels.setdefault(key, label := _label(row, column, header, table)) != label:
                raise InputError(f"{table} gives {row[1][column]} two labels, as on line {row[0]}. Keep one.")
    found = {file: next((labels[key] for key in _keys(file) if labels.get(key)), None) for file in used}
    if missing := [file for file, label in found.items() if label is None]:
        raise InputError(f"{table} has no label for {len(missing)} of the files, such as {missing[0]}. Add them.")
    return [found[file] or "" for file in used]


def _keys(file: Path) -> set[_Key]:
    *folders, name = (part.casefold() for part in file.parts)
    return {(*folders[start:], last) for start in range(len(folders) + 1) for last in (name, os.path.splitext(name)[0])}


def _key(cell: str, owners: Counter[_Key]) -> _Key | None:
    """Returns the longest end of this path that a file has, since a table often comes from another machine."""
    parts = tuple(cell.strip().casefold().replace("\\", "/").split("/"))
    return next((parts[start:] for start in range(len(parts)) if parts[start:] in owners), None)


def _label(row: Row, column: int, header: Sequence[str], table: Path) -> str:
    line, cells = row
    titled = [at for at, name in enumerate(header) if is_label_name(name)]
    titled = titled or [at for at, name in enumerate(header) if name in _WORD_COLUMNS]
    if len(titled) == 1:
        return cells[titled[0]] if titled[0] < len(cells) else ""
    others = [cell for at, cell in enumerate(cells) if at != column and cell]
    # Transcripts are often a name and then words, with spaces between all of them.
    if len(others) > 1 and (titled or column or any(char.isdigit() or char == " " for char in "".join(others))):
        raise InputError(f"Cannot tell the label on line {line} of {table}. Add a header that names it 'label'.")
    return " ".join(others)
