"""Saves a command's report in each form that was asked for."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from reports.records.plan import PlanReport
from reports.records.record import FORMS, Report
from reports.records.trace import TraceReport
from tracer.commands.merging import check_merge, holds_other_things, merged
from tracer.commands.resolving import Keywords, claim, writer_for
from tracer.core.errors import InputError
from tracer.execution.opener import backend_class

Record = TypeVar("Record", bound=Report)
_FORMS = ("json", "html", "markdown", "csv", "junit", "netron")


class Saving:
    def __init__(self, keywords: Keywords, *more_inputs: Keywords) -> None:
        """Fails before the work starts if a file could not be written after it."""
        self.writer, self._model = writer_for(keywords, *more_inputs), keywords.get("model")
        asked = {form: keywords[form] for form in _FORMS if keywords.get(form) is not None}
        self._files = {form: self.writer.reserve(path, f"--{form}") for form, path in asked.items()}
        if "netron" in asked and not (
            isinstance(self._model, str | os.PathLike) and Path(self._model).expanduser().is_file()
        ):
            raise InputError(
                f"--netron copies the FP32 model, and {self._model} is no file here. "
                "`tracer show` takes its path with --model."
            )
        self.key, json = keywords.get("key"), self._files.get("json")
        if self.key is not None and json is None:
            raise InputError("--key says where in the JSON file the results go. Give --json too.")
        if json is not None and "key" in keywords and self.key is None and holds_other_things(json):
            self.key = "sweep"
        if json is not None and self.key is not None:
            check_merge(json, self.key)

    def finish(self, report: Record, *steps: Callable[[], object]) -> Record:
        """Runs the steps that write models, and saves the report. If any fails, the error holds the report."""
        errors: list[InputError] = []

        def attempt(step: Callable[[], object]) -> None:
            try:
                step()
            except InputError as error:
                errors.append(error)

        for at, step in enumerate(steps):
            attempt(step)
            if errors and not at and isinstance(report, PlanReport):
                report = replace(report, output=None)
        for form, path in self._files.items():
            attempt(partial(self._save, report, form, path))
        for error in errors:
            error.report = report
            raise error
        return report

    def _save(self, report: Report, form: str, path: Path) -> None:
        if form == "netron":
            assert isinstance(report, TraceReport)
            model = claim(self._model, "model")
            self.writer.write(path, backend_class(model.kind).annotated(model, report))
        else:
            text = merged(report, path, self.key) if form == "json" and self.key is not None else FORMS[form](report)
            self.writer.write(path, text.encode())
