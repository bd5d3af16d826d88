"""`tracer.demo`."""

import os
from dataclasses import replace

from reports.records.plan import PlanReport
from reports.records.provenance import Provenance
from reports.records.trace import TraceReport
from tracer.commands.plan import plan
from tracer.commands.trace import trace
from tracer.core.files import StrPath, scratch_folder
from tracer.core.progress import Progress
from tracer.core.writer import Writer
from tracer.demo_model import FILE_NAMES, RESULT, build

GOALS = ("agreement>=0.97", "accuracy_drop<=0.02")


def demo(folder: StrPath | None = None, *, progress: Progress | None = None) -> tuple[TraceReport, PlanReport]:
    """Quantizes a small trained model to int8, traces why that breaks it, and fixes it. Works offline.

    Args:
        folder: Where to leave the models, the data and the labels. By default nothing is left.
        progress: Called with a stage's name, the jobs that are done, and all of its jobs.
    """
    writer = Writer()
    place = None if folder is None else writer.make_folder(folder)
    kept = [writer.reserve(place / name, "--keep", is_kept=True) for name in (*FILE_NAMES, RESULT) if place]
    with scratch_folder() as scratch:
        model, target, data, labels = build(scratch)
        traced = trace(model, data, target=target, progress=progress)
        planned = plan(
            model,
            data,
            target=target,
            goal=GOALS,
            labels=labels,
            cost="latency",
            output=scratch / RESULT,
            progress=progress,
        )
        for file in kept:
            writer.write(file, scratch / file.name)

    def moved(path: str | None) -> str | None:
        return path and path.replace(os.path.join(scratch, ""), os.path.join(folder or "", ""))

    def with_paths(made: Provenance) -> Provenance:
        return replace(made, model=str(moved(made.model)), target=moved(made.target), data=str(moved(made.data)))

    findings = tuple(replace(finding, command=moved(finding.command)) for finding in traced.findings)
    traced = replace(traced, findings=findings, provenance=with_paths(traced.provenance))
    return traced, replace(planned, output=moved(planned.output), provenance=with_paths(planned.provenance))
