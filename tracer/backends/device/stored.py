"""A capture in place of the model: a dump is compared with stored taps, and nothing runs."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np

from reports.records.provenance import Provenance
from reports.records.trace import Finding, TraceReport
from tracer.analysis.findings import describe_departure
from tracer.analysis.measure import MeasureJob, Measurement, Tally, measure_batch
from tracer.analysis.remedies import remedy
from tracer.analysis.shape_probe import ShapeProbe
from tracer.analysis.tracing import unit_report
from tracer.backends.device.dumps import Dump, is_dump, is_free_running
from tracer.backends.device.manifest import EMULATED, GOLDEN, MANIFEST, CapturedUnit, Manifest, read_manifest
from tracer.core import environment
from tracer.core.case import Case
from tracer.core.errors import CannotRun, InputError
from tracer.core.progress import Progress
from tracer.core.protocols import Arrays, Batch, Data, FreeRun, Model, Point, Setup, Step, Target, Unit
from tracer.data.readers import read_file

_TOLERANCE = 0.05


def is_capture(model: Any) -> bool:
    return isinstance(model, str | os.PathLike) and Path(os.path.expanduser(model), MANIFEST).is_file()


class _StoredStep:
    def __init__(self, unit: Unit, files: CapturedUnit, folder: Path, samples: tuple[int, ...]) -> None:
        self.unit, self.samples, self._files, self._folder = unit, samples, files.outputs, folder

    def _read(self, part: str) -> Arrays:
        files = {tap: self._folder / part / name for tap, name in self._files.items()}
        return {tap: np.asarray(read_file(file, "tap")[...]) for tap, file in files.items() if file.exists()}

    @cached_property
    def outputs(self) -> Arrays:
        return self._read(GOLDEN)

    def emulate(self, points: Sequence[Point]) -> Arrays:
        return self._read(EMULATED)


class _Stored:
    """As much of Model and of Data as one pass of measurements needs."""

    def __init__(self, manifest: Manifest, folder: Path) -> None:
        self._manifest, self._folder = manifest, folder
        self.units = [
            Unit(
                name=unit.name,
                op=unit.op,
                nodes=unit.nodes,
                tensors=tuple(unit.outputs),
                inputs=unit.reads,
                outputs=tuple(unit.outputs),
                scope=(),
                channel_axis=unit.channel_axis,
                spare_roundings=unit.spare_roundings,
            )
            for unit in manifest.units
        ]

    def load(self, samples: tuple[int, ...]) -> Batch:
        return Batch(samples, {})

    def _steps(self, batch: Batch) -> Iterator[_StoredStep]:
        folder = self._folder / self._manifest.samples[batch.samples[0]]
        if not (folder / GOLDEN).is_dir():
            raise InputError(f"The capture lacks {folder / GOLDEN}. Copy it whole, or limit the --samples.")
        steps = (
            _StoredStep(*pair, folder, batch.samples) for pair in zip(self.units, self._manifest.units, strict=True)
        )
        return (step for step in steps if step.outputs)

    def golden(self, batch: Batch, visit: Callable[[Step], None]) -> Arrays:
        taps = {}
        for step in self._steps(batch):
            visit(cast(Step, step))
            taps.update({tap: value for tap, value in step.outputs.items() if tap in self.ends.values()})
        return {name: taps[tap] for name, tap in self.ends.items() if tap in taps}

    @property
    def ends(self) -> dict[str, str]:
        return self._manifest.model_outputs


class _Dumped(Target):
    """It is its own free run, of one sample at a time."""

    def __init__(self, dump: Dump, is_free: bool, ends: dict[str, str]) -> None:
        self._dump, self._is_free, self._ends = dump, is_free, ends
        self._outputs: dict[str, np.ndarray] = {}

    def run_unit(self, step: Step) -> Arrays:
        if self._is_free:
            raise CannotRun("the dump is free-running, and without the model no unit can be run on its inputs")
        return self._dump.taps(step)

    def run_free(self, model: Model, batch: Batch) -> FreeRun:
        self._outputs = {}
        return self

    def taps(self, step: Step) -> Arrays:
        if not self._is_free:
            raise CannotRun("the dump is teacher-forced")
        taps = self._dump.taps(step)
        self._outputs |= {name: taps[tap] for name, tap in self._ends.items() if tap in taps}
        return taps

    def outputs(self) -> Arrays:
        return self._outputs


def trace_stored(
    capture: Any, target: Any, mode: str | None, samples: int | None, tolerance: float | None, progress: Progress
) -> TraceReport:
    if not is_dump(target):
        raise InputError("A capture can only be compared with a dump. Give that folder as --target, or the model.")
    folder, is_free = Path(os.path.expanduser(capture)), is_free_running(mode)
    manifest = read_manifest(folder)
    stored, count = _Stored(manifest, folder), min(samples or len(manifest.samples), len(manifest.samples))
    dump = Dump(target, stored.units)
    points = {unit.name: () for unit in stored.units if manifest.recipe}
    setup = Setup(points, _Dumped(dump, is_free, stored.ends), manifest.recipe or "none", "a dump")
    case, measurement = Case(cast(Model, stored), setup, cast(Data, stored)), Measurement()
    for sample in range(count):
        progress("Measuring units", sample, count)
        measurement += measure_batch(case, MeasureJob((sample,), ShapeProbe(1, {}), False))
    tallies = measurement.units
    ranked = sorted(stored.units, key=lambda unit: _standing(tallies.get(unit.name, Tally())), reverse=True)
    ranks = {unit.name: rank for rank, unit in enumerate(ranked, 1)}
    notes = [
        "Stored taps stand in for the model, so no impact was measured, and no cause but a kernel's looked for. "
        f"Units are ranked by their {'cumulative' if is_free else 'own'} error. Give the model for the rest."
    ]
    if not is_free:
        notes.append("The dump is teacher-forced, so it does not show the model's outputs.")
    if not manifest.recipe:
        notes.append("The capture holds no emulation, so no kernel was judged. Capture with --recipe for that.")
    return TraceReport(
        samples=count,
        batch_size=1,
        tolerance=tolerance or _TOLERANCE,
        outputs_from="traced",
        outputs=measurement.traced.figures() if measurement.traced else (),
        findings=tuple(_finding(unit.name, tallies[unit.name]) for unit in ranked if _departs(tallies.get(unit.name))),
        units=tuple(
            replace(
                unit_report(unit, tallies.get(unit.name), None, ranks[unit.name], None),
                impact=None,
                impact_missing="not_measured",
            )
            for unit in stored.units
        ),
        notes=(*notes, *dump.notes(count)),
        provenance=Provenance(
            model=os.fspath(capture),
            data=manifest.data,
            target=dump.label,
            recipe=setup.recipe,
            runtime=setup.runtime,
            cpu=environment.cpu(),
            versions=environment.versions(),
        ),
    )


def _departs(tally: Tally | None) -> bool:
    return tally is not None and tally.kernel_mismatches > 0


def _standing(tally: Tally) -> tuple[bool, float]:
    sums = tally.target or tally.cumulative
    return _departs(tally), -1.0 if sums is None else sums.size


def _finding(name: str, tally: Tally) -> Finding:
    evidence, figures = describe_departure("runtime", tally)
    finite = {key: float(value) for key, value in figures.items() if np.isfinite(value)}
    return Finding(
        units=(name,),
        cause="runtime",
        evidence=evidence,
        remedy=remedy("runtime"),
        impact_missing="not_measured",
        figures=finite,
    )
