"""A float .tflite graph behind the Model protocol. LiteRT's own float kernels do all arithmetic."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache

import numpy as np

from emulators.rounder import Rounder
from tracer.backends.litert.graph import JOINS, WEIGHTED, LiteGraph, LiteTensor, Operator
from tracer.backends.litert.sessions import LiteSession
from tracer.core.errors import CannotRun
from tracer.core.protocols import Arrays, Batch, Change, Point, Step, Unit

_KEPT_VARIANTS = 3  # of a unit with other weights: the target's, and those of a trial or two


def round_through(values: np.ndarray, rounders: Collection[Rounder]) -> np.ndarray:
    for rounder in rounders if values.dtype == np.float32 and values.size else ():
        values = rounder.round(values)
    return values


class LitePart:
    """The operators of one unit."""

    def __init__(self, graph: LiteGraph, operators: Sequence[Operator], unit: Unit) -> None:
        self.graph, self.operators, self.unit = graph, operators, unit
        self.session = LiteSession.of(graph, operators, unit.outputs)
        self._variants = lru_cache(_KEPT_VARIANTS)(self._with_constants)

    def constant(self, name: str) -> np.ndarray | None:
        tensor = self.graph.tensors.get(name)
        return None if tensor is None or tensor.content is None else tensor.values()

    def rounded(self, point: Point) -> np.ndarray:
        return point.stored() if point.stored else point.rounder.round(self.graph.tensors[point.tensor].values())

    def _with_constants(self, points: tuple[Point, ...]) -> LiteSession:
        replaced = {point.tensor: LiteTensor.holding(point.tensor, self.rounded(point)) for point in points}
        return LiteSession.of(self.graph, self.operators, self.unit.outputs, replaced=replaced)

    def run(self, inputs: Arrays, constants: tuple[Point, ...] = ()) -> Arrays:
        try:
            return (self._variants(constants) if constants else self.session).run(inputs)
        except CannotRun as error:
            raise CannotRun(f"{self.unit.name} ({self.unit.op}) fails: {error}", self.unit.name) from None


class LiteStep:
    def __init__(self, part: LitePart, inputs: Arrays, samples: tuple[int, ...]) -> None:
        self.part, self.unit, self.inputs, self.samples = part, part.unit, inputs, samples
        self._outputs: Arrays | None = None

    @property
    def outputs(self) -> Arrays:
        if self._outputs is None:
            self._outputs = self.part.run(self.inputs)
        return self._outputs

    def emulate(self, points: Sequence[Point]) -> Arrays:
        roundings = defaultdict(list)
        for point in points:
            if point.role == "accumulator":
                raise CannotRun("a device's own arithmetic is not emulated on LiteRT")
            roundings[point.tensor].append(point.rounder)
        if all(point.tensor in self.unit.outputs for point in points):
            results = self.outputs
        else:
            inputs = {name: round_through(values, roundings[name]) for name, values in self.inputs.items()}
            results = self.part.run(inputs, tuple(point for point in points if point.is_constant))
        return {name: round_through(values, roundings[name]) for name, values in results.items()}

    def exact(self, point: Point) -> np.ndarray:
        if point.is_constant:
            return self.part.graph.tensors[point.tensor].values()
        return self.inputs[point.tensor] if point.tensor in self.inputs else self.outputs[point.tensor]

    def rounded(self, point: Point) -> np.ndarray:
        return self.part.rounded(point) if point.is_constant else round_through(self.exact(point), [point.rounder])


def cut(graph: LiteGraph, taps: Collection[str]) -> list[LitePart]:
    """A unit ends in each operator that writes a tap. An operator between taps belongs to each unit that needs it."""
    ends = {*taps, *graph.outputs.values()}
    regions = []
    for last in graph.operators:
        if outputs := [name for name in last.outputs if name in ends]:
            operators, inputs = graph.region(outputs, ends.__contains__)
            main = next((operator for operator in operators if operator.op in WEIGHTED), operators[0])
            regions.append((operators, main, inputs, outputs))
    # TensorFlow's converter joins the names of all that it fused.
    short = Counter(main.outputs[0].partition(";")[0] for _, main, _, _ in regions)
    parts, taken = [], set[str]()
    for operators, main, inputs, outputs in regions:
        name = next((one for one in [main.outputs[0].partition(";")[0]] if short[one] == 1), main.outputs[0])
        taken.add(name := outputs[0] if name in taken else name)
        scopes = name.split("/")[:-1]
        unit = Unit(
            name=name,
            op=main.op,
            nodes=tuple(operator.outputs[0] for operator in operators),
            tensors=tuple(tensor for operator in operators for tensor in operator.outputs),
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            scope=tuple("/".join(scopes[: end + 1]) for end in range(len(scopes))),
            joins=main.op in JOINS,
        )
        parts.append(LitePart(graph, operators, unit))
    return parts


class LiteModel:
    thread_safe = can_rerun = True

    def __init__(self, graph: LiteGraph, taps: Collection[str]) -> None:
        self.graph, self.parts = graph, cut(graph, taps)
        self.units = [part.unit for part in self.parts]
        self.positions = {unit.name: position for position, unit in enumerate(self.units)}
        self._last_read = {name: at for at, unit in enumerate(self.units) for name in (*unit.outputs, *unit.inputs)}
        self._last_read |= dict.fromkeys(graph.outputs.values(), len(self.units))
        self._stride = max(math.isqrt(len(self.units)) // 2, 1)

    @cached_property
    def _segments(self) -> dict[int, LiteSession]:
        """By its first unit, each stretch as one session, which saves copying the taps inside it."""
        segments = {}
        for start in range(0, len(self.parts), self._stride):
            parts = self.parts[start : (stop := min(start + self._stride, len(self.parts)))]
            operators = sorted({one for part in parts for one in part.operators}, key=self.graph.positions.__getitem__)
            kept = [name for part in parts for name in part.unit.outputs if self._last_read[name] >= stop]
            segments[start] = LiteSession.of(self.graph, operators, kept)
        return segments

    def _start(self, batch: Batch) -> dict[str, np.ndarray]:
        return {tensor: batch.feed[name] for name, tensor in self.graph.inputs.items()}

    def _ends(self, values: Arrays) -> Arrays:
        tensors = self.graph.tensors
        return {
            name: values[one] if one in values else tensors[one].values() for name, one in self.graph.outputs.items()
        }

    def _advance(self, at: int, values: dict[str, np.ndarray], batch: Batch, run: Callable[[Step], Arrays]) -> None:
        unit = self.units[at]
        step = LiteStep(self.parts[at], {name: values[name] for name in unit.inputs}, batch.samples)
        results = run(step)
        values.update(results if len(results) == len(unit.outputs) else {**step.outputs, **results})
        for name in (*unit.inputs, *unit.outputs):
            if self._last_read[name] == at:
                del values[name]

    def _run_on(self, values: dict[str, np.ndarray], batch: Batch, at: int, stop: int) -> None:
        """In FP32, by whole segments where those fit."""
        while at < stop:
            if at in self._segments and (end := min(at + self._stride, len(self.units))) <= stop:
                values.update(self._segments[at].run(values))
                for name in [name for name in values if self._last_read.get(name, 0) < end]:
                    del values[name]
                at = end
            else:
                self._advance(at, values, batch, lambda step: step.outputs)
                at += 1

    def golden(self, batch: Batch, visit: Callable[[Step], None]) -> Arrays:
        def visited(step: Step) -> Arrays:
            visit(step)
            return step.outputs

        values = self._start(batch)
        for at in range(len(self.parts)):
            self._advance(at, values, batch, visited)
        return self._ends(values)

    def resume(self, batch: Batch, changes: Sequence[Change]) -> Iterator[Arrays | CannotRun]:
        prefix, reached = self._start(batch), 0
        for change in changes:
            changed = sorted(self.positions[name] for name in change)
            try:
                self._run_on(prefix, batch, reached, at := max([reached, *changed[:1]]))
                values, reached = dict(prefix), at
                for position in changed:
                    self._run_on(values, batch, at, position)
                    self._advance(position, values, batch, change[self.units[position].name])
                    at = position + 1
                self._run_on(values, batch, at, len(self.units))
                yield self._ends(values)
            except CannotRun as error:
                yield error

    def follow(self, batch: Batch, run_unit: Callable[[Step], Arrays]) -> "_SecondRun":
        return _SecondRun(self, batch, run_unit)


class _SecondRun:
    """A second run that keeps pace with the golden one, so that neither has to store its taps."""

    def __init__(self, model: LiteModel, batch: Batch, run_unit: Callable[[Step], Arrays]) -> None:
        self._model, self._batch, self._run_unit = model, batch, run_unit
        self._values, self._at = model._start(batch), 0
        self._latest: Arrays | CannotRun = {}

    def _run(self, step: Step) -> Arrays:
        try:
            self._latest = results = self._run_unit(step)
        except CannotRun as error:
            self._latest, results = error, step.outputs
        return results

    def _reach(self, stop: int) -> None:
        while self._at < stop:
            self._model._advance(self._at, self._values, self._batch, self._run)
            self._at += 1

    def taps(self, step: Step) -> Mapping[str, np.ndarray]:
        self._reach(self._model.positions[step.unit.name] + 1)
        if isinstance(self._latest, CannotRun):
            raise self._latest
        return self._latest

    def outputs(self) -> Arrays:
        self._reach(len(self._model.units))
        return self._model._ends(self._values)
