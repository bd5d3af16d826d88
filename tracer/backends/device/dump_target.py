"""A dump behind the Target protocol.

A dump has each unit's result for one input only. To let it take part in experiments, what the device added to the
emulation is worked out once, and laid over the emulation of whatever input the unit gets.
"""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tracer.analysis.kernel_mismatch import is_mismatch, output_step
from tracer.backends.device.dumps import ABSENT, Dump
from tracer.core.errors import CannotRun
from tracer.core.protocols import Arrays, Batch, Data, FreeRun, Model, Point, Step, Target
from tracer.metrics.comparing import compare_taps

_TEACHER_FORCED = (
    "The dump is teacher-forced, so the target never ran freely. Its outputs, cumulative errors and blocks are "
    "estimates: the emulation, with what the device added in each unit laid over it."
)
_NO_WORSE = "on the dump's own inputs it rounds otherwise than the emulation, and no worse"
_FREE_RUNNING = (
    "The dump is free-running. Cumulative errors are measured. {checked} units have all their inputs in the dump and "
    "were checked on those; their target figures, and those of blocks, are estimates: the emulation on golden "
    "inputs, plus what the device added."
)


class DumpTarget(Target):
    is_under_test = is_recording = True

    def __init__(
        self, dump: Dump, is_free: bool, model: Model, points: Mapping[str, Sequence[Point]], data: Data
    ) -> None:
        self._dump, self.is_free, self._points = dump, is_free, points
        self.is_free_run_estimated = not is_free
        self._taps = {tap for unit in model.units for tap in unit.outputs}
        self._folder = tempfile.TemporaryDirectory(prefix="tracer-")
        # By sample and unit, for each tap: whether the file holds a difference or the values, and the file.
        self._added: dict[tuple[int, str], dict[str, tuple[bool, Path | None]] | str] = {}
        for samples in data.split(range(len(data)), 1):
            if is_free:
                run = model.follow(data.load(samples), self._learn)
                try:
                    run.outputs()
                except CannotRun:
                    continue  # the trace itself will say why
            else:
                model.golden(data.load(samples), self._learn_quietly)
        checked = {name for (_, name), added in self._added.items() if isinstance(added, dict) or added == _NO_WORSE}
        mode = _FREE_RUNNING.format(checked=len(checked)) if is_free else _TEACHER_FORCED
        self.notes = [mode, *dump.notes(len(data))]

    def _learn_quietly(self, step: Step) -> None:
        try:
            self._learn(step)
        except CannotRun:
            return

    def _learn(self, step: Step) -> Arrays:
        key = step.samples[0], step.unit.name
        try:
            got = self._dump.taps(step)
        except CannotRun as error:
            self._added[key] = str(error)
            raise
        points = self._points.get(step.unit.name, ())
        emulated = step.emulate(points)
        obstacle = self._obstacle(step, points, emulated, got) if self.is_free else None
        self._added[key] = obstacle or {tap: self._stored(got[tap], emulated[tap]) for tap in got}
        return got

    def _obstacle(self, step: Step, points: Sequence[Point], emulated: Arrays, got: Arrays) -> str | None:
        if missing := [tap for tap in step.unit.inputs if tap in self._taps and not self._dump.has(tap)]:
            return f"the dump is free-running and lacks its input {missing[0]!r}"
        added, expected = compare_taps(emulated, got), compare_taps(step.outputs, emulated)
        is_fault = is_mismatch(
            added, compare_taps(step.outputs, got), expected, output_step(points, emulated), step.unit.spare_roundings
        )
        if not is_fault and (added.is_broken or added.error > 0.1 * expected.error):
            # Laid over other inputs, rounding in other places would look like added error.
            return _NO_WORSE
        return None

    def _stored(self, got: np.ndarray, emulated: np.ndarray) -> tuple[bool, Path | None]:
        is_difference = got.shape == emulated.shape and got.dtype.kind == "f"
        if is_difference:
            with np.errstate(all="ignore"):
                difference = np.where(got == emulated, np.float32(0), got - emulated)
            if not difference.any():
                return True, None
            if is_difference := bool(np.isfinite(difference).all()):
                got = difference
        with tempfile.NamedTemporaryFile(dir=self._folder.name, suffix=".npy", delete=False) as file:
            np.save(file, got)
        return is_difference, Path(file.name)

    def run_unit(self, step: Step) -> Arrays:
        added = self._added.get((step.samples[0], step.unit.name), ABSENT)
        if isinstance(added, str):
            raise CannotRun(added)
        emulated = step.emulate(self._points.get(step.unit.name, ()))
        taps = {}
        for tap, (is_difference, file) in added.items():
            values = emulated[tap] if file is None else np.load(file)
            if file is not None and is_difference:
                if values.shape != emulated[tap].shape:
                    raise CannotRun("the dump has it for another shape")
                values = np.asarray(emulated[tap] + values)
            taps[tap] = values
        return taps

    def run_free(self, model: Model, batch: Batch) -> FreeRun:
        return model.follow(batch, self._dump.taps if self.is_free else self.run_unit)
