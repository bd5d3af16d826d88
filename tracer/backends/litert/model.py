"""A float .tflite graph behind the Model protocol. LiteRT's own float kernels do all arithmetic."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from emulators.rounder import Rounder
from tracer.backends.litert.graph import JOINS, WEIGHTED, LiteGraph, Operator
from tracer.backends.litert.sessions import LiteSession
from tracer.core.errors import CannotRun
from tracer.core.protocols import Arrays, Batch, Change, Lending, Point, Step, Unit

_KEPT_VARIANTS = 1  # of a unit with other weights. Each holds an arena, and most trials take the target's weights.
_SHORT_IN_LONG = 3  # stretches
_SMALL_BYTES = 2**26  # of weights, up to which another copy of them, in the long stretches, is of no account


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
        return self.session.with_constants({point.tensor: self.rounded(point) for point in points})

    def run(self, inputs: Arrays, constants: tuple[Point, ...] = ()) -> Arrays:
        try:
            return (self._variants(constants) if constants else self.session).run(inputs)
        except CannotRun as error:
            raise CannotRun(f"{self.unit.name} ({self.unit.op}) fails: {error}", self.unit.name) from None


class LiteStep:
    def __init__(self, part: LitePart, inputs: Arrays, samples: tuple[int, ...], outputs: Arrays | None = None) -> None:
        self.part, self.unit, self.inputs, self.samples = part, part.unit, inputs, samples
        self._outputs = outputs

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


class _Stretch(NamedTuple):
    stop: int  # the position after its last unit
    session: LiteSession
    alive: Sequence[str]  # those of its taps that are read after it


class LiteModel(Lending):
    thread_safe = can_rerun = True

    def __init__(self, graph: LiteGraph, taps: Collection[str]) -> None:
        self.graph, self.parts = graph, cut(graph, taps)
        self.units = [part.unit for part in self.parts]
        self.positions = {unit.name: position for position, unit in enumerate(self.units)}
        self._last_read = {name: at for at, unit in enumerate(self.units) for name in (*unit.outputs, *unit.inputs)}
        self._last_read |= dict.fromkeys(graph.outputs.values(), len(self.units))
        # Copying each tap into the next session takes longer than most operators do. So stretches of units run whole.
        stride = max(math.isqrt(len(self.units)) // 2, 1)
        self._short = self._stretches(stride, shows_taps=True)
        is_small = sum(len(one.content) for one in graph.tensors.values() if one.content is not None) < _SMALL_BYTES
        self._long = self._stretches(_SHORT_IN_LONG * stride, shows_taps=False) if is_small else {}

    def _stretches(self, stride: int, shows_taps: bool) -> dict[int, _Stretch]:
        """Returns them by their first unit."""
        stretches = {}
        for start in range(0, len(self.parts), stride):
            parts = self.parts[start : (stop := min(start + stride, len(self.parts)))]
            operators = sorted({one for part in parts for one in part.operators}, key=self.graph.positions.__getitem__)
            taps = [name for part in parts for name in part.unit.outputs]
            alive = [name for name in taps if self._last_read[name] >= stop]
            session = LiteSession.of(self.graph, operators, taps if shows_taps else alive)
            stretches[start] = _Stretch(stop, session, alive)
        return stretches

    def _start(self, batch: Batch) -> dict[str, np.ndarray]:
        return {tensor: batch.feed[name] for name, tensor in self.graph.inputs.items()}

    def _ends(self, values: Arrays) -> Arrays:
        tensors = self.graph.tensors
        return {
            name: values[one] if one in values else tensors[one].values() for name, one in self.graph.outputs.items()
        }

    def _advance(
        self,
        at: int,
        values: dict[str, np.ndarray],
        batch: Batch,
        run: Callable[[Step], Arrays],
        outputs: Arrays | None = None,
    ) -> None:
        unit = self.units[at]
        step = LiteStep(self.parts[at], {name: values[name] for name in unit.inputs}, batch.samples, outputs)
        results = run(step)
        values.update(results if len(results) == len(unit.outputs) else {**step.outputs, **results})
        for name in (*unit.inputs, *unit.outputs):
            if self._last_read[name] == at:
                del values[name]

    def _run_on(self, values: dict[str, np.ndarray], batch: Batch, at: int, stop: int) -> None:
        """Runs in FP32, by the longest stretches that fit."""
        while at < stop:
            starting = filter(None, (self._long.get(at), self._short.get(at)))
            if stretch := next((one for one in starting if one.stop <= stop), None):
                self._pass(stretch, values, stretch.session.run(values, stretch.alive))
                at = stretch.stop
            else:
                self._advance(at, values, batch, lambda step: step.outputs)
                at += 1

    def _pass(self, stretch: _Stretch, values: dict[str, np.ndarray], results: Arrays) -> None:
        values.update(results)
        for name in [name for name in values if self._last_read.get(name, 0) < stretch.stop]:
            del values[name]

    def lend_taps(self, batch: Batch, look: Callable[[Unit, Arrays], None]) -> Arrays:
        values = self._start(batch)
        try:
            for start, stretch in self._short.items():
                with stretch.session.lending(values) as taps:
                    for unit in self.units[start : stretch.stop]:
                        look(unit, {name: taps[name] for name in unit.outputs})
                    self._pass(stretch, values, {name: taps[name].copy() for name in stretch.alive})
        except CannotRun:
            return self.golden(batch, lambda step: look(step.unit, step.outputs))  # which names the unit that fails
        return self._ends(values)

    def golden(self, batch: Batch, visit: Callable[[Step], None]) -> Arrays:
        def visited(step: Step) -> Arrays:
            visit(step)
            return step.outputs

        values = self._start(batch)
        for start, stretch in self._short.items():
            taps = None
            with suppress(CannotRun):  # Its units then run one by one, and the one that fails is named.
                taps = stretch.session.run(values)
            for at in range(start, stretch.stop):
                outputs = taps and {name: taps.pop(name) for name in self.units[at].outputs}
                self._advance(at, values, batch, visited, outputs or None)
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
