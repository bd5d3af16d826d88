"""Reading a saved report, and saving one in each of its forms."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from reports import stored
from reports.records.record import Report
from reports.records.trace import TraceReport
from tracer.core.errors import InputError, as_input_errors
from tracer.core.files import StrPath, check_output, function_file, is_function_reference, require_file, write_text


def show(
    report: StrPath | Report,
    *,
    json: StrPath | None = None,
    html: StrPath | None = None,
    markdown: StrPath | None = None,
    csv: StrPath | None = None,
    netron: StrPath | None = None,
    model: StrPath | None = None,
) -> Report:
    """The record in a file written by `--json`, or the record given, saved in each form that has a path.

    `"results.json:KEY"` is one of several sweeps that were merged into a file.
    `netron` is a copy of the FP32 ONNX `model` with each node's metrics; by default, of the one that the report names.
    """
    record = load_report(report)
    inputs = [None if isinstance(report, Report) else _file_and_key(report)[0], model]
    if isinstance(record, TraceReport):
        model = model or record.provenance.model
        inputs += [
            path for path in (model, record.provenance.target, record.provenance.data) if os.path.isfile(path or "")
        ]
    elif netron is not None:
        raise InputError("Only a trace has metrics for each node. Give --netron the report of `tracer trace`.")
    files = ReportFiles(json=json, html=html, markdown=markdown, csv=csv, netron=netron, model=model)
    files.check(inputs)
    files.write(record)
    return record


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


@dataclass(frozen=True, kw_only=True)
class ReportFiles:
    """Where a command saves its report."""

    json: StrPath | None = None
    html: StrPath | None = None
    markdown: StrPath | None = None
    csv: StrPath | None = None
    netron: StrPath | None = None
    model: StrPath | None = None  # what `netron` is a copy of

    def check(self, inputs: Iterable[StrPath | None]) -> None:
        """Fails before the work starts if a file could not be written after it."""
        sources = [function_file(path) if is_function_reference(path) else path for path in inputs if path]
        taken: dict[str, str] = {}
        for form in ("json", "html", "markdown", "csv", "netron"):
            path = getattr(self, form)
            if path is None:
                continue
            if os.fspath(path) in ("", "-"):
                raise InputError(f"--{form} writes a file, not the standard output. Give it a file name.")
            other = taken.setdefault(os.path.realpath(check_output(path, sources)), form)
            if other != form:
                raise InputError(f"--{other} and --{form} both name {path}. Give each a file of its own.")
        if self.netron is not None and not os.path.isfile(os.path.expanduser(self.model or "")):
            raise InputError(
                f"--netron copies the FP32 model, and {self.model} is not an ONNX file here. "
                "`tracer show` takes its path with --model."
            )

    def write(self, report: Report) -> None:
        forms = [
            (self.json, report.to_json),
            (self.html, report.to_html),
            (self.markdown, report.to_markdown),
            (self.csv, report.to_csv),
        ]
        for path, render in forms:
            if path is not None:
                write_text(path, render())
        if self.netron is not None and self.model is not None and isinstance(report, TraceReport):
            from tracer.inputs import write_annotated  # which loads the runtimes

            write_annotated(self.model, report, self.netron)
