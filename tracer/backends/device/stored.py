"""A capture in place of the model: a dump is compared with stored taps, and nothing runs."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import cast

import numpy as np

from emulators.recipes import Recipe
from tracer.backends.device.dumps import Dump
from tracer.backends.device.manifest import EMULATED, GOLDEN, CapturedUnit, Manifest, read_manifest
from tracer.core.case import Case
from tracer.core.errors import CannotRun, InputError
from tracer.core.files import StrPath
from tracer.core.protocols import Arrays, Batch, FreeRun, Model, Point, Runner, Setup, Step, Target, Unit
from tracer.data import Dataset
from tracer.data.readers import read_file
from tracer.execution.backend import Reference
from tracer.execution.candidates import Candidate
from tracer.execution.opener import FP32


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
    """A model that can only show its golden run, and the store of its samples, which have no inputs."""

    thread_safe = can_rerun = False
    fixed_batch = 1

    def __init__(self, manifest: Manifest, folder: Path) -> None:
        self._manifest, self._folder = manifest, folder
        self.count, self.ends = len(manifest.samples), manifest.model_outputs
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

    def read(self, rows: Sequence[int]) -> Arrays:
        return {}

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


class _Dumped(Target):
    """It is its own free run, of one sample at a time."""

    is_under_test = is_recording = True

    def __init__(self, dump: Dump, is_free: bool, stored: _Stored, samples: int) -> None:
        self._dump, self._is_free, self._stored, self._samples = dump, is_free, stored, samples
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
        self._outputs |= {name: taps[tap] for name, tap in self._stored.ends.items() if tap in taps}
        return taps

    def outputs(self) -> Arrays:
        return self._outputs

    def closing_notes(self) -> Sequence[str]:
        return [*self._dump.notes(), *self._dump.missing_samples(self._samples)]


class CaptureReference(Reference):
    def __init__(self, capture: StrPath, samples: int | None) -> None:
        self._manifest = read_manifest(folder := Path(os.path.expanduser(capture)))
        self.label, self._stored = os.fspath(capture), _Stored(self._manifest, folder)
        self.data = Dataset(self._manifest.data, self._stored, tuple(range(self._stored.count)), None).first(samples)

    def golden(self) -> Runner:
        return partial(self._stored.golden, visit=lambda _: None)

    def emulating(self, recipe: Recipe) -> tuple[Model, Setup]:
        """A capture has the emulation that it was made with, and no other."""
        points = {unit.name: () for unit in self._stored.units if self._manifest.recipe}
        setup = Setup(points, None, self._manifest.recipe or "none", "a dump", has_unread=True)
        return cast(Model, self._stored), setup

    def with_dump(self, source: StrPath, is_free: bool) -> Candidate:
        model, setup = self.emulating(FP32)
        dump = Dump(source, model, self.data)
        notes = [
            "Captured tensors stand in for the model, so no impact was measured, and no cause but a kernel's looked "
            f"for. Units are ranked by their {'cumulative' if is_free else 'own'} error. Give the model for the rest."
        ]
        if not is_free:
            notes.append("The dump is teacher-forced, so it does not show the model's outputs.")
        if not self._manifest.recipe:
            notes.append("The capture holds no emulation, so no kernel was judged. Capture with --recipe for that.")
        target = _Dumped(dump, is_free, self._stored, len(self.data))
        case = Case(model, replace(setup, target=target, notes=tuple(notes)), self.data)
        return Candidate(kind="dump", label=dump.label, runtime=setup.runtime, data=self.data, open_case=lambda: case)
