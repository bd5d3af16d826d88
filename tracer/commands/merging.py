"""A report as one entry of a JSON file that holds other things."""

import json
import os
from typing import Any

from reports.records.record import Report
from reports.stored import is_report
from tracer.core.errors import InputError
from tracer.core.files import StrPath

_MOST_BYTES = 512 << 20


def holds_other_things(path: StrPath) -> bool:
    """Whether the file is a JSON object, and no report."""
    try:
        entries = _read(path)
    except InputError:
        return False
    return bool(entries) and not is_report(entries)


def check_merge(path: StrPath, key: str) -> dict[str, Any]:
    """What the file holds now. Only an earlier sweep may be replaced."""
    entries = _read(path)
    if not key.strip():
        raise InputError("The key is empty. Give a name, such as --key resnet50.")
    if key in entries and not (is_report(entries[key]) and entries[key]["kind"] == "sweep"):
        raise InputError(f"{path} has something other than a sweep under {key!r}. Choose another --key.")
    return entries


def merged(report: Report, path: StrPath, key: str) -> str:
    return json.dumps(check_merge(path, key) | {key: json.loads(report.to_json())}, indent=1) + "\n"


def _read(path: StrPath) -> dict[str, Any]:
    advice = "Fix it, or give --json another file."
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise InputError(f"Cannot merge into {path}: it is over {_MOST_BYTES >> 20} MiB. {advice}")
        entries = json.loads(content) if content.strip() else {}
    except FileNotFoundError:
        return {}
    except InputError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot merge into {path}, which does not read as JSON: {error}. {advice}") from None
    if not isinstance(entries, dict):
        raise InputError(f"Cannot merge into {path}: it holds a {type(entries).__name__}, not keys. {advice}")
    return entries
