"""A capture in place of the model: a dump is compared with stored taps, and nothing runs."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np

from reports.records.provenance import Provenance
from tracer.backends.device.dumps import Dump, is_dump, is_free_running
from tracer.backends.device.manifest import EMULATED, GOLDEN, MANIFEST, CapturedUnit, Manifest, read_manifest
from tracer.core import environment
from tracer.core.case import Case
from tracer.core.errors import CannotRun, InputError
from tracer.core.protocols import Arrays, Batch, FreeRun, Model, Point, Setup, Step, Target, Unit
from tracer.data.readers import read_file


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
    """The data, and a model that can only show its golden run."""

    thread_safe = can_rerun = False

    def __init__(self, manifest: Manifest, folder: Path, samples: int | None) -> None:
        self._manifest, self._folder, self._count = manifest, folder, len(manifest.samples[:samples])
        self.label, self.ends = manifest.data, manifest.model_outputs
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

    def __len__(self) -> int:
        return self._count

    def split(self, samples: Sequence[int], batch_size: int) -> list[tuple[int, ...]]:
        return [(sample,) for sample in samples]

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


class _Dumped(Target):
    """It is its own free run, of one sample at a time."""

    is_under_test = True

    def __init__(self, dump: Dump, is_free: bool, stored: _Stored) -> None:
        self._dump, self._is_free, self._stored = dump, is_free, stored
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
        return [*self._dump.notes(), *self._dump.missing_samples(len(self._stored))]


def open_capture(capture: Any, target: Any, mode: str | None, samples: int | None) -> tuple[Case, Provenance]:
    if not is_dump(target):
        raise InputError("A capture can only be compared with a dump. Give that folder as --target, or the model.")
    folder, is_free = Path(os.path.expanduser(capture)), is_free_running(mode)
    manifest = read_manifest(folder)
    stored = _Stored(manifest, folder, samples)
    dump = Dump(target, cast(Model, stored), stored)
    notes = [
        "Captured tensors stand in for the model, so no impact was measured, and no cause but a kernel's looked for. "
        f"Units are ranked by their {'cumulative' if is_free else 'own'} error. Give the model for the rest."
    ]
    if not is_free:
        notes.append("The dump is teacher-forced, so it does not show the model's outputs.")
    if not manifest.recipe:
        notes.append("The capture holds no emulation, so no kernel was judged. Capture with --recipe for that.")
    points = {unit.name: () for unit in stored.units if manifest.recipe}
    setup = Setup(points, _Dumped(dump, is_free, stored), manifest.recipe or "none", "a dump", notes=tuple(notes))
    provenance = environment.provenance(
        model=os.fspath(capture),
        data=stored.label,
        target=dump.label,
        target_kind="dump",
        recipe=setup.recipe,
        runtime=setup.runtime,
    )
    return Case(cast(Model, stored), setup, stored), provenance
