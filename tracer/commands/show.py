"""`tracer.show`."""

import os

from reports import stored
from reports.records.record import Report
from reports.records.trace import TraceReport
from tracer.commands.saving import Saving
from tracer.core.errors import InputError, as_input_errors
from tracer.core.files import StrPath, require_file


def show(report: StrPath | Report, *, model: StrPath | None = None, **forms: StrPath | None) -> Report:
    """The record in a file written by `--json`, or the record given, saved in each form that has a path.

    The forms are `json`, `html`, `markdown`, `csv` and `netron`.
    `"results.json:KEY"` is one of several sweeps that were merged into a file.
    `netron` is a copy of the FP32 `model` with each node's metrics; by default, of the one that the report names.
    """
    record, inputs = load_report(report), [None if isinstance(report, Report) else _file_and_key(report)[0]]
    made = record.provenance if isinstance(record, TraceReport) else None
    if made is None and forms.get("netron") is not None:
        raise InputError("Only a trace has metrics for each node. Give --netron the report of `tracer trace`.")
    inputs += [made.data] if made and os.path.isfile(made.data) else []
    named = (made.model, made.target) if made else (None, None)
    traced, target = (path if os.path.isfile(path or "") else None for path in named)
    return Saving({**forms, "model": model or traced, "target": target, "data": inputs}).finish(record)


def load_report(report: StrPath | Report) -> Report:
    if isinstance(report, Report):
        return report
    if not isinstance(report, str | os.PathLike):
        raise InputError(f"A {type(report).__name__} is not a report. Give a report's record, or its JSON file.")
    file, key = _file_and_key(report)
    with as_input_errors():
        return stored.read(require_file(file, "report"), key)


def _file_and_key(path: StrPath) -> tuple[StrPath, str | None]:
    """`results.json:resnet50` names one report in a file that `tracer sweep --key` has merged."""
    text = os.fspath(path)
    colons = [] if os.path.exists(os.path.expanduser(text)) else [at for at, char in enumerate(text) if char == ":"]
    splits = ((text[:at], text[at + 1 :]) for at in colons)
    return next(((file, key) for file, key in splits if os.path.isfile(os.path.expanduser(file))), (path, None))
