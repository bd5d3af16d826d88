"""Reports as strict JSON, and back."""

import json
import math
import os
from dataclasses import fields, is_dataclass
from typing import Any

import msgspec

from reports.errors import ReportError
from reports.kinds import KINDS, kind_of
from reports.records.record import Report
from reports.records.released import fill_in

SCHEMA = 1
MAX_BYTES = 512 * 2**20

# JSON has no NaN or infinity. Such a value is written as null, and spelled out under this key of the same object.
_NOT_FINITE = "not_finite"
_KEYS_SHOWN = 12
_MAKE_ONE = "Reports are written by --json, as in `tracer trace ... --json report.json`."


def to_json(report: Report) -> str:
    document = {"schema": SCHEMA, "kind": kind_of(report).name, **_plain(report.for_saving())}
    return msgspec.json.format(msgspec.json.encode(document), indent=1).decode() + "\n"


def from_json(text: str | bytes, source: str = "The text", key: str | None = None) -> Report:
    """The record that `text` holds, as a whole or under `key`. `source` is what the errors call it."""
    document = _choose(_parse(text, source), source, key)
    schema = document["schema"]
    if type(schema) is not int or schema < 1:
        raise ReportError(f'{source} is not a report: its "schema" is not a version number. {_MAKE_ONE}')
    if schema > SCHEMA:
        raise ReportError(
            f"{source} has schema {schema}, and this version reads up to {SCHEMA}. Upgrade precision-tracer to read it."
        )
    kind = next((kind for kind in KINDS if kind.name == document["kind"]), None)
    if kind is None:
        raise ReportError(
            f"{source} is of the kind {document['kind']!r:.60}, and this version reads "
            f"{', '.join(kind.name for kind in KINDS)}. If a newer precision-tracer wrote it, upgrade."
        )
    try:
        return msgspec.convert(document, kind.record, str_keys=True)
    except (msgspec.ValidationError, UnicodeError) as problem:
        raise ReportError(f"{source} is a damaged {kind.name} report: {problem}. Write it again with --json.") from None


def read(path: str | os.PathLike[str], key: str | None = None) -> Report:
    try:
        with open(path, "rb") as file:
            # A pipe has no size to ask for, so the read is bounded too.
            content = None if os.fstat(file.fileno()).st_size > MAX_BYTES else file.read(MAX_BYTES + 1)
    except OSError as problem:
        raise ReportError(f"Cannot read {path}: {problem.strerror}. Check the path.") from None
    if content is None or len(content) > MAX_BYTES:
        raise ReportError(f"{path} is larger than {MAX_BYTES // 2**20} MiB, the limit for a report. {_MAKE_ONE}")
    return from_json(content, os.fspath(path), key)


def is_report(value: Any) -> bool:
    """Whether parsed JSON means to be a report."""
    return isinstance(value, dict) and "schema" in value and "kind" in value


def _choose(document: Any, source: str, key: str | None) -> Any:
    """`tracer sweep --key` puts reports into a file that holds other things. A lone one needs no key."""
    if is_report(document):
        if key is not None:
            raise ReportError(f"{source} is one report, with no keys to choose from. Leave out {':' + key!r}.")
        return document
    keys = [name for name, value in document.items() if is_report(value)] if isinstance(document, dict) else []
    if not keys:
        raise ReportError(f'{source} is JSON but not a report: it has no "schema" and "kind". {_MAKE_ONE}')
    if key in keys or (key is None and len(keys) == 1):
        return document[keys[0] if key is None else key]
    problem = f"holds {len(keys)} reports" if key is None else f"has no report under {key!r}"
    listed = ", ".join(map(repr, keys[:_KEYS_SHOWN])) + (", ..." if len(keys) > _KEYS_SHOWN else "")
    raise ReportError(f"{source} {problem}. Give one of its keys ({listed}), as in {source}:{keys[0]}")


def _parse(text: str | bytes, source: str) -> Any:
    try:
        return json.loads(text, object_hook=_restore)
    except RecursionError:
        raise ReportError(f"{source} is nested far deeper than any report. {_MAKE_ONE}") from None
    except json.JSONDecodeError as problem:
        content = problem.doc.strip()
        if not content:
            raise ReportError(f"{source} is empty. {_MAKE_ONE}") from None
        if not content.startswith("{"):
            raise ReportError(f"{source} is not a JSON report. {_MAKE_ONE}") from None
        if content.count("{") > content.count("}"):
            raise ReportError(f"{source} is cut off at line {problem.lineno}. Copy or write it again.") from None
        raise ReportError(
            f"{source} is not valid JSON at line {problem.lineno}, column {problem.colno}: {problem.msg}. "
            "Write it again with --json."
        ) from None
    except ValueError:
        raise ReportError(f"{source} is not a JSON report in UTF-8. {_MAKE_ONE}") from None


def _restore(entries: dict[str, Any]) -> dict[str, Any]:
    fill_in(entries)
    if isinstance(entries.get(_NOT_FINITE), dict):
        spelled = entries.pop(_NOT_FINITE)
        entries.update({name: float(text) for name, text in spelled.items() if text in ("nan", "inf", "-inf")})
    return entries


def _plain(value: Any) -> Any:
    if value is None or type(value) in (float, int, bool):
        return value
    if isinstance(value, str):
        # A file name that is not UTF-8 holds lone surrogates.
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if is_dataclass(value):
        derived = value.derived_fields() if hasattr(value, "derived_fields") else {}
        return _plain({field.name: getattr(value, field.name) for field in fields(value)} | derived)
    if isinstance(value, dict):
        entries = {str(name): _plain(item) for name, item in value.items()}
        spelled = {name: str(item) for name, item in entries.items() if type(item) is float and not math.isfinite(item)}
        return entries | {_NOT_FINITE: spelled} if spelled else entries
    return value.item()  # a NumPy scalar
