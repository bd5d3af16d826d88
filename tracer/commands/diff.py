"""What got better or worse between two traces."""

import os
from dataclasses import replace

from reports.compare import DEFAULT_THRESHOLD, compare
from reports.kinds import kind_of
from reports.records.diff import DiffReport
from reports.records.record import Report
from reports.records.trace import TraceReport
from reports.records.verdict import NextCommand
from tracer.commands.saving import Saving
from tracer.commands.show import load_report
from tracer.commands.suggestions import shell_line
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
        report = compare(old, new, (old_name, new_name), threshold)
        commands = _next_commands(report, new, None if isinstance(after, Report) else new_name)
        return saving.finish(replace(report, next_commands=commands))


def _next_commands(report: DiffReport, later: TraceReport, file: str | None) -> tuple[NextCommand, ...]:
    if not report.regressions and report.is_compared:
        return ()
    names = {unit.name for unit in later.units}
    worse = (one.name for one in report.units if one.direction in ("worse", "new") and one.name in names)
    found = []
    if file is not None:
        unit = next(worse, None)
        title = "To see the later trace" if unit is None else "To see the unit that changed most"
        found.append(NextCommand(title, shell_line(["tracer", "show", file, *(["--unit", unit] if unit else [])])))
    fixes = [NextCommand("To fix it", one.command) for one in later.findings if one.command]
    return (*found, *(fixes or later.next_commands)[:1])


def _trace(source: StrPath | Report, description: str) -> tuple[TraceReport, str]:
    report = load_report(source)
    name = description if isinstance(source, Report) else os.fspath(source)
    if not isinstance(report, TraceReport):
        raise InputError(f"Only traces can be compared, and {name} is a {kind_of(report).name}. Run `tracer trace`.")
    return report, name
