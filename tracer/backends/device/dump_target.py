"""A dump behind the Target protocol.

A dump has each unit's result for one input only. To let it take part in experiments, what the device added to the
emulation is worked out once, and laid over the emulation of whatever input the unit gets.
"""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tracer.analysis.kernel_mismatch import is_mismatch, output_step
from tracer.analysis.risks import some_of
from tracer.backends.device.codes import QUANTIZERS, is_codes
from tracer.backends.device.dumps import ABSENT, Dump
from tracer.backends.device.stretches import DumpStretches, in_floats, is_jump
from tracer.core.errors import CannotRun
from tracer.core.protocols import Arrays, Batch, Data, FreeRun, Jump, Model, Point, Step, Target, Unit
from tracer.metrics.comparing import compare_taps

_TEACHER_FORCED = (
    "The dump is teacher-forced, so the target never ran freely. Its outputs, cumulative errors and blocks are "
    "estimates: the emulation, with what the device added in each unit laid over it."
)
_NO_WORSE = "on the dump's own inputs it rounds otherwise than the emulation, and no worse"
_FREE_RUNNING = (
    "The dump is free-running. Cumulative errors are measured. Units with all their inputs in the dump ({checked}) "
    "were checked on those; their target metrics, and those of blocks, are estimates: the emulation on golden "
    "inputs, plus what the device added."
)
_STRETCHES = (
    "{count} tensors of the dump lack an input of their unit. Each was checked against the emulation of all units "
    "since the dump's tensors before it, which shows only an error of at least twice the format's."
)


class DumpTarget(Target):
    is_under_test = is_recording = True

    def __init__(
        self, dump: Dump, is_free: bool, model: Model, points: Mapping[str, Sequence[Point]], data: Data
    ) -> None:
        self._dump, self.is_free, self._points = dump, is_free, points
        self.is_free_run_estimated = not is_free
        self.shares_quantizers = any(unit.op in QUANTIZERS for unit in model.units)
        self._folder = tempfile.TemporaryDirectory(prefix="tracer-")
        # By sample and unit, for each tap: whether the file holds a difference or the values, and the file.
        self._added: dict[tuple[int, str], dict[str, tuple[bool, Path | None]] | str] = {}
        self._stretches = DumpStretches(dump, is_free, model, points)
        self._ran: set[str] = set()  # units
        self._dumped: set[str] = set()
        for samples in data.split(range(len(data)), 1):
            self._stretches.measure(data.load(samples))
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
        stretches = len(self._stretches.checked)
        self.notes = [mode, *([_STRETCHES.format(count=stretches)] if stretches else []), *dump.notes()]
        self.not_checked = dump.missing_samples(len(data))
        if missing := self._missing(model.units, checked):
            stand_in = "FP32" if is_free else "the emulation"
            self.not_checked.append(
                f"The dump has no result of its own for {some_of(missing)}, so at the outputs {stand_in} stands in."
            )

    def _missing(self, units: Sequence[Unit], checked: set[str]) -> list[str]:
        """The units whose error on the device is not in the outputs. Free-running, a later tensor has it in it."""
        missing, shown = [], set[str]()
        for unit in reversed(units):
            if self.is_free and (unit.name in self._dumped or not shown.isdisjoint(unit.outputs)):
                shown.update(unit.inputs)
            elif unit.name not in checked and unit.name in self._ran and unit.op not in QUANTIZERS:
                missing.append(unit.name)
        return missing[::-1]

    def jumps(self) -> Sequence[Jump]:
        return list(self._stretches.jumps())

    def _learn_quietly(self, step: Step) -> None:
        try:
            self._learn(step)
        except CannotRun:
            return

    def _learn(self, step: Step) -> Arrays:
        key = step.samples[0], step.unit.name
        self._ran.add(step.unit.name)
        try:
            got = self._dump.taps(step)
        except CannotRun as error:
            self._added[key] = str(error)
            raise
        self._dumped.add(step.unit.name)
        if step.unit.name in self._stretches.units:
            self._added[key] = "the dump lacks an input of it, so it is checked together with the units before it"
            return got
        points = self._points.get(step.unit.name, ())
        emulated = step.emulate(points)
        obstacle = self._obstacle(step, points, emulated, got) if self.is_free else None
        self._added[key] = obstacle or {tap: self._stored(got[tap], emulated[tap]) for tap in got}
        return got

    def _obstacle(self, step: Step, points: Sequence[Point], emulated: Arrays, got: Arrays) -> str | None:
        if all(map(is_codes, got.values())):
            errors = [[in_floats(step.outputs[tap], side[tap]) for side in (got, emulated)] for tap in got]
            return None if any(is_jump(ours, theirs, True, [step.unit]) for ours, theirs in errors) else _NO_WORSE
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
