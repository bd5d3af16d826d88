"""The module, with its units regrouped so that each lies between tensors that the export has too."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from tracer.backends.onnx.golden.model import OnnxStep
from tracer.backends.onnx.golden.program import round_through
from tracer.backends.torch.exports.value_matching import clamped
from tracer.core.errors import CannotRun
from tracer.core.protocols import Arrays, Batch, Change, FreeRun, Model, Point, Step, Unit


@dataclass(frozen=True)
class Group:
    unit: Unit
    last: str  # the module's unit that writes the taps
    # The export's nodes in FP32, with its weights as it stores them. None where it has no such tensor.
    shadow: Callable[[Arrays], OnnxStep] | None = None
    clamp: str | None = None  # the operation at the end that the export leaves to a range
    has_same_weights: bool = False  # apart from their rounding


class GroupStep:
    def __init__(self, group: Group, last: Step, inputs: Arrays) -> None:
        self.unit, self.samples, self.inputs = group.unit, last.samples, inputs
        self._group, self.last = group, last

    @property
    def outputs(self) -> Arrays:
        return {tap: value for tap, value in self.last.outputs.items() if tap in self.unit.outputs}

    @cached_property
    def _shadow(self) -> OnnxStep:
        if self._group.shadow is None:
            raise CannotRun("the target has no tensor that matches it")
        return self._group.shadow(self.inputs)

    def on_export(self, points: Sequence[Point]) -> Arrays:
        results, op = self._shadow.emulate(points), self._group.clamp
        return results if op is None else {tap: clamped(results[tap], self.outputs[tap], op) for tap in results}

    def emulate(self, points: Sequence[Point]) -> Arrays:
        """An export folds weights together, so roundings can only be laid on its own nodes."""
        # An accumulator may be named after its unit, as a tap is.
        outer = [point for point in points if point.tensor in self.unit.outputs and point.role != "accumulator"]
        inner = [point for point in points if point not in outer]
        results = self.outputs
        if self._group.has_same_weights and any(point.role in ("weight", "bias") for point in inner):
            results = self.on_export(inner)
        elif inner:
            rounded, plain = self.on_export(inner), self.on_export(())
            results = {tap: _moved(value, plain[tap], rounded[tap]) for tap, value in results.items()}
        return {
            tap: round_through(value, (point.rounder for point in outer if point.tensor == tap))
            for tap, value in results.items()
        }

    def exact(self, point: Point) -> np.ndarray:
        return self.outputs[point.tensor] if point.tensor in self.unit.outputs else self._shadow.exact(point)

    def rounded(self, point: Point) -> np.ndarray:
        is_output = point.tensor in self.unit.outputs
        return round_through(self.exact(point), [point.rounder]) if is_output else self._shadow.rounded(point)


def _moved(golden: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    if golden.dtype.kind != "f" or not golden.shape == before.shape == after.shape:
        return golden
    with np.errstate(all="ignore"):
        return np.where(golden == before, after, golden + (after - before))


class Regrouped:
    thread_safe = False
    can_rerun = True

    def __init__(self, model: Model, groups: Sequence[Group]) -> None:
        self._model = model
        self.units = [group.unit for group in groups]
        self.groups = {group.last: group for group in groups}
        self._by_name = {group.unit.name: group for group in groups}
        self._writers = {tap: unit.name for unit in model.units for tap in unit.outputs}

    def _handler(self, batch: Batch, runs: Mapping[str, Callable[[Step], Arrays | None]]) -> "_Handler":
        return _Handler(batch, {self._by_name[name].last: (self._by_name[name], run) for name, run in runs.items()})

    def golden(self, batch: Batch, visit: Callable[[Step], None]) -> Arrays:
        handler = self._handler(batch, dict.fromkeys(self._by_name, visit))
        return self._model.golden(batch, partial(_without_result, handler))

    def resume(self, batch: Batch, changes: Sequence[Change]) -> Iterator[Arrays | CannotRun]:
        handlers = [self._handler(batch, change) for change in changes]
        return self._model.resume(batch, [dict.fromkeys(h.units(self._writers), h) for h in handlers])

    def follow(self, batch: Batch, run_unit: Callable[[Step], Arrays]) -> FreeRun:
        run = self._model.follow(batch, self._handler(batch, dict.fromkeys(self._by_name, run_unit)))
        return _GroupRun(run)


def _without_result(handler: "_Handler", step: Step) -> None:
    handler(step)


class _Handler:
    """Sees the module's units of one run, and keeps the taps that groups still have to read."""

    def __init__(self, batch: Batch, runs: Mapping[str, tuple[Group, Callable[[Step], Arrays | None]]]) -> None:
        self._runs, self._values = runs, dict(batch.feed)
        self._readers = Counter(tap for group, _ in runs.values() for tap in group.unit.inputs)

    def units(self, writers: Mapping[str, str]) -> list[str]:
        return [*self._runs, *(writers[tap] for tap in self._readers if tap in writers)]

    def __call__(self, step: Step) -> Arrays:
        results: Arrays = {}
        try:
            if step.unit.name in self._runs:
                group, run = self._runs[step.unit.name]
                inputs = {tap: self._take(tap) for tap in group.unit.inputs if tap in self._values}
                if len(inputs) < len(group.unit.inputs):  # the module took a branch that the export lacks
                    group = Group(group.unit, group.last)
                results = run(GroupStep(group, step, inputs)) or {}
        finally:
            for tap in filter(self._readers.get, step.unit.outputs):
                if (value := results.get(tap, step.outputs.get(tap))) is not None:
                    self._values[tap] = value
        return results

    def _take(self, tap: str) -> np.ndarray:
        self._readers[tap] -= 1
        return self._values[tap] if self._readers[tap] else self._values.pop(tap)


class _GroupRun:
    def __init__(self, run: FreeRun) -> None:
        self._run, self.outputs = run, run.outputs

    def taps(self, step: Step) -> Arrays:
        assert isinstance(step, GroupStep)
        return self._run.taps(step.last)
