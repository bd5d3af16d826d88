"""What got better or worse between two traces."""

import os

from reports.compare import DEFAULT_THRESHOLD, compare
from reports.kinds import kind_of
from reports.records.diff import DiffReport
from reports.records.record import Report
from reports.records.trace import TraceReport
from tracer.commands.saving import Saving
from tracer.commands.show import load_report
from tracer.core.errors import InputError, as_input_errors
from tracer.core.files import StrPath


def diff(
    before: StrPath | Report, after: StrPath | Report, *, threshold: float = DEFAULT_THRESHOLD, **forms: StrPath | None
) -> DiffReport:
    """Compares two traces of one model, as records or JSON files. The result's `regressions` is empty if none.

    `threshold` is the share by which an output's error may grow. `forms`, such as `html`, are files to save.
    """
    saving = Saving({**forms, "data": [before, after]})
    (old, old_name), (new, new_name) = _trace(before, "the earlier report"), _trace(after, "the later report")
    with as_input_errors():
        return saving.finish(compare(old, new, (old_name, new_name), threshold))


def _trace(source: StrPath | Report, description: str) -> tuple[TraceReport, str]:
    report = load_report(source)
    name = description if isinstance(source, Report) else os.fspath(source)
    if not isinstance(report, TraceReport):
        raise InputError(f"Only traces can be compared, and {name} is a {kind_of(report).name}. Run `tracer trace`.")
    return report, name
