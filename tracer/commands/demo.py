"""`tracer.demo`."""

import os
from dataclasses import replace
from typing import TypeVar

from reports.records.plan import PlanReport
from reports.records.trace import TraceReport
from tracer.commands.plan import plan
from tracer.commands.trace import trace
from tracer.core.files import StrPath, scratch_folder
from tracer.core.progress import Progress
from tracer.demo_model import build

Record = TypeVar("Record", TraceReport, PlanReport)

GOALS = ("agreement>=0.97", "accuracy_drop<=0.02")


def demo(folder: StrPath | None = None, *, progress: Progress | None = None) -> tuple[TraceReport, PlanReport]:
    """Quantizes a small trained model with ONNX Runtime, traces why that breaks it, and fixes it. Works offline.

    Args:
        folder: Where to leave the models, the data and the labels. By default nothing is left.
        progress: Called with a stage's name, the jobs that are done, and all of its jobs.
    """
    with scratch_folder() as scratch:
        files = build(scratch if folder is None else folder)
        traced = trace(files.model, files.data, target=files.target, progress=progress)
        planned = plan(
            *(files.model, files.data),
            target=files.target,
            goal=GOALS,
            labels=files.labels,
            output=files.model.with_name("fixed.onnx"),
            progress=progress,
        )
    gone = os.path.join(scratch, "")
    findings = tuple(replace(finding, remedy=finding.remedy.replace(gone, "")) for finding in traced.findings)
    output = planned.output and planned.output.removeprefix(gone)
    return _without(gone, replace(traced, findings=findings)), _without(gone, replace(planned, output=output))


def _without(folder: str, report: Record) -> Record:
    made = report.provenance
    model, target, data = (str(path).removeprefix(folder) for path in (made.model, made.target, made.data))
    return replace(report, provenance=replace(made, model=model, target=target, data=data))
