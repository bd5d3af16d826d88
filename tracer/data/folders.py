"""The images or audio clips in a folder, and in the folders inside it."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reports.text import abridged
from tracer.data.readers import READERS
from tracer.data.tables import is_label_name


@dataclass(frozen=True)
class FolderFiles:
    samples: list[Path]  # in natural order
    left_out: list[Path]

    def notes(self, label: str, kind: str) -> tuple[str, ...]:
        count, verb = len(self.left_out), "is" if len(self.left_out) == 1 else "are"
        note = f"{count} of the files in {label} {verb} left out as no {kind}: {kinds_of(self.left_out)}."
        return (note,) if count else ()


def kinds_of(entries: Sequence[Path]) -> str:
    """Names their suffixes alone. A report may be shared, and a file's name is the user's data."""
    kinds = {
        "folders" if entry.is_dir() else f"*{entry.suffix.lower()}" if entry.suffix else "no suffix"
        for entry in entries
    }
    return abridged(sorted(kinds), 4)


def files_in(source: Any, suffixes: Sequence[str]) -> FolderFiles | None:
    """Returns None if there are none. Beside arrays, such files only illustrate them."""
    if not isinstance(source, str | os.PathLike) or not os.path.isdir(folder := Path(os.path.expanduser(source))):
        return None
    files, visited = [], {os.path.realpath(folder)}
    for parent, folders, names in os.walk(folder, followlinks=True):
        files += [Path(parent, name) for name in names if not name.startswith(".")]
        wanted = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
        folders.clear()
        for name in sorted(wanted, key=lambda name: os.path.islink(Path(parent, name))):
            # A link may lead back, or to a folder that is listed already.
            if (real := os.path.realpath(Path(parent, name))) not in visited:
                visited.add(real)
                folders.append(name)
    files.sort(key=lambda file: [natural_order(Path(part)) for part in file.relative_to(folder).parts])
    others = [file for file in files if file.suffix.lower() not in suffixes and not is_label_name(file.stem)]
    found = [file for file in files if file.suffix.lower() in suffixes]
    if not found or any(file.suffix.lower() in READERS.keys() - {".json"} for file in others):
        return None
    return FolderFiles(found, others)


def natural_order(path: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", path.name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name
