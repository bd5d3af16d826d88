"""An FP32 ONNX graph behind the Model protocol."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from emulators.inner_values import InnerRounder
from emulators.summing import Summing
from tracer.backends.device.calls import Operands, UnitCall, as_numbers
from tracer.backends.onnx.golden.loops import IteratedStep, join_taps, run_loop
from tracer.backends.onnx.golden.parts import Part
from tracer.backends.onnx.golden.program import SUM, Program, TargetPoint, round_through
from tracer.backends.onnx.golden.segments import Stretches, plan_segments
from tracer.backends.onnx.golden.weights import WeightCache
from tracer.backends.onnx.graph.graph import Graph, guard_holds
from tracer.backends.onnx.runtimes.interpreter import Interpreter
from tracer.core.errors import CannotRun
from tracer.core.protocols import Arrays, Batch, Change, Point, Step, Unit

InBody = Callable[["OnnxModel", Arrays], Arrays]  # runs one iteration of a body

_SMALL_BODY_BYTES = 2**20


class OnnxStep:
    def __init__(
        self, part: Part, program: Program, inputs: Arrays, cache: WeightCache, samples: tuple[int, ...] = ()
    ) -> None:
        self.unit = part.unit
        self.samples = samples
        self.inputs = inputs
        self._program = program
        self._cache = cache
        self._exact: dict[str, Any] | None = None
        self._latest: tuple[tuple[Point, ...], Arrays] | None = None  # setups with one recipe ask for the same

    @property
    def _values(self) -> dict[str, Any]:
        if self._exact is None:
            self._exact = self._program.run(self.inputs, {})
        return self._exact

    @property
    def outputs(self) -> Arrays:
        return {name: self._values[name] for name in self.unit.outputs}

    def emulate(self, points: Sequence[Point]) -> Arrays:
        if self._latest is None or self._latest[0] != tuple(points):
            self._latest = tuple(points), self._emulated(points)
        return self._latest[1]

    def _emulated(self, points: Sequence[Point]) -> Arrays:
        roundings = defaultdict(list)
        given = dict(self.inputs)
        program = next((point.program for point in points if isinstance(point, TargetPoint)), self._program)
        summing = None
        for point in points:
            if isinstance(point.rounder, Summing):
                summing = point.rounder
            elif point.tensor in program.constants:
                given[point.tensor] = self.rounded(point)
                if program is self._program:
                    given[point.tensor] = np.asarray(given[point.tensor], program.constants[point.tensor]().dtype)
            else:
                roundings[point.tensor.removesuffix(SUM)].append(point.rounder)
        if all(point.tensor in self.unit.outputs for point in points):
            return {name: round_through(value, roundings[name]) for name, value in self.outputs.items()}
        values = program.run(given, roundings, summing, {point.tensor: point.rounder for point in points})
        return {name: values[name] for name in self.unit.outputs}

    def exact(self, point: Point) -> np.ndarray:
        if isinstance(point.rounder, InnerRounder):
            if isinstance(point, TargetPoint):
                return point.program.inner_extremes(point.program.run(self.inputs, {}), point)
            return self._program.inner_extremes(self._values, point)
        if isinstance(point, TargetPoint):
            return point.program.run(self.inputs, {})[point.tensor]
        if (tensor := point.tensor.removesuffix(SUM)) not in self._values:
            raise CannotRun("its branch was not taken")
        return self._values[tensor]

    def operands(self) -> Operands:
        """Of a unit that is one node."""
        node, constants = self._program.nodes[0], self._program.constants
        slots = {str(slot): name for slot, name in enumerate(node.inputs + node.captures)}
        settings = {attribute.name: node.attribute(attribute.name) for attribute in node.attributes}
        return Operands(
            {slot: self.inputs[name] for slot, name in slots.items() if name in self.inputs},
            {slot: constants[name]() for slot, name in slots.items() if name in constants},
            {
                name: value.decode(errors="replace") if isinstance(value, bytes) else value
                for name, value in settings.items()
            },
        )

    def hand_to(self, callback: Callable[..., Any]) -> Arrays | None:
        node, operands = self._program.nodes[0], self.operands()
        if node.is_merge or node.captures:
            return None
        given = {**operands.inputs, **operands.weights}

        def function(*arrays: Any) -> Any:
            names = tuple(name and f"{slot}" for slot, name in enumerate(node.inputs))
            values = dict(zip(names, arrays, strict=True))
            results = tuple(self._program.interpreter.run_node(replace(node, inputs=names), values).values())
            return results[0] if len(results) == 1 else results

        unit = UnitCall(self.unit.name, self.unit.op, function, attributes=operands.settings)
        result = callback(unit, *(deepcopy(given.get(str(slot))) for slot in range(len(node.inputs))))
        if result is NotImplemented:
            return None
        values = result if isinstance(result, tuple | list) else [result]
        taps = zip(self.unit.outputs, values, strict=False)
        return {tap: np.array(as_numbers(value)) for tap, value in taps if value is not None}

    def rounded(self, point: Point) -> np.ndarray:
        if point.stored is not None:
            return point.stored()
        if point.tensor in self._program.constants:
            weight = self._program.constants[point.tensor]
            return self._cache.get((point.tensor, point.rounder), lambda: round_through(weight(), [point.rounder]))
        return round_through(self.exact(point), [point.rounder])


class OnnxModel:
    can_rerun = True

    def __init__(
        self,
        graph: Graph,
        parts: Sequence[Part],
        interpreter: Interpreter,
        cache: WeightCache,
        bodies: Mapping[str, "OnnxModel"] | None = None,
    ) -> None:
        """`bodies` are by the unit that ends in their Loop or Scan. Their units come before it, at its position."""
        self.graph = graph
        self.parts = parts
        self.bodies = bodies or {}
        self.units: list[Unit] = []
        self.positions: dict[str, int] = {}
        for position, part in enumerate(parts):
            inner = self.bodies[part.unit.name].units if part.unit.name in self.bodies else []
            self.units += [*inner, part.unit]
            self.positions |= {unit.name: position for unit in (*inner, part.unit)}
        # A small body is mostly Python's time, for which threads only get in each other's way.
        self.thread_safe: bool = all(body.graph.weight_bytes > _SMALL_BODY_BYTES for body in self.bodies.values())
        self._halves = {name for name, dtype in graph.dtypes.items() if dtype == np.float16}
        self._cache = cache
        self._programs = [Program.over(graph, part.nodes, interpreter) for part in parts]
        self._segments = plan_segments(graph, parts, self.expiring)
        self._stretches = Stretches(graph, parts, self.expiring)

    @cached_property
    def expiring(self) -> list[list[str]]:
        """For each unit, the taps that nothing after it reads."""
        last = {name: at for at, part in enumerate(self.parts) for name in part.unit.outputs + part.unit.inputs}
        expiring: list[list[str]] = [[] for _ in self.parts]
        for name, position in last.items():
            if name not in self.graph.outputs.values():
                expiring[position].append(name)
        return expiring

    def with_bodies(self) -> Iterator["OnnxModel"]:
        yield self
        for body in self.bodies.values():
            yield from body.with_bodies()

    def prepare(self, taps: Arrays) -> None:
        """Compiles what `resume` will need, given every tap of one batch."""
        for segment in self._segments:
            segment.prepare(taps)

    def step(
        self, position: int, values: Mapping[str, Any], samples: tuple[int, ...] = (), in_body: InBody | None = None
    ) -> OnnxStep:
        part, program = self.parts[position], self._programs[position]
        inputs = {name: values[name] for name in part.unit.inputs if name in values}
        for name in self._halves.intersection(inputs):  # a target's taps come as FP32, also for a model in fp16
            inputs[name] = inputs[name].astype(np.float16) if isinstance(inputs[name], np.ndarray) else inputs[name]
        if in_body is not None and (body := self.bodies.get(part.unit.name)):
            loop, condition = part.nodes[-1], next(iter(body.graph.outputs.values()))
            decides = loop.op == "Loop" and condition in body.graph.producers
            exact = partial(_only_changed({}, samples), body) if decides else None
            run = partial(run_loop, loop, run=partial(in_body, body), exact=exact)
            program = replace(program, loops={loop.name: run})
        return OnnxStep(part, program, inputs, self._cache, samples)

    def golden(self, batch: Batch, visit: Callable[[Step], None]) -> Arrays:
        def visited(step: Step) -> Arrays:
            if step.unit.name in self.bodies:
                for inner in self._iterated(step):
                    visit(inner)
            visit(step)
            return step.outputs

        return _Walk(self, batch.samples, batch.feed).advance(len(self.parts), visited).outputs()

    def _iterated(self, loop: Step) -> list[IteratedStep]:
        steps: dict[str, list[Step]] = {unit.name: [] for unit in self.bodies[loop.unit.name].units}

        def keep(step: Step) -> Arrays:
            steps[step.unit.name].append(step)
            return step.outputs

        self.step(self.positions[loop.unit.name], loop.inputs, loop.samples, _each_unit(keep, loop.samples)).emulate(())
        return [IteratedStep(tuple(iterations)) for iterations in steps.values() if iterations]

    def resume(self, batch: Batch, changes: Sequence[Change]) -> Iterator[Arrays | CannotRun]:
        prefix = _Walk(self, batch.samples, batch.feed)
        for change in changes:
            try:
                self.run_on(prefix, min((self.positions[name] for name in change), default=prefix.position))
                yield _run_changed(change, _Walk(self, batch.samples, prefix.values, prefix.position))
            except CannotRun as error:
                yield error

    def run_on(self, walk: "_Walk", stop: int, is_body: bool = False) -> "_Walk":
        """Runs on in FP32: unit by unit to the start of a segment, and whole segments from there."""
        for segment in (is_body and self._stretches.between(walk.position, stop)) or self._segments:
            if segment.start >= walk.position and segment.stop <= stop:
                walk.advance(segment.start)
                with suppress(CannotRun):  # its units may still run one by one, and if not they say why
                    walk.values = segment.run(walk.values)
                    walk.position = segment.stop
        return walk.advance(stop)

    def follow(self, batch: Batch, run_unit: Callable[[Step], Arrays]) -> "_Follower":
        return _Follower(self, batch, run_unit)


def _run_changed(change: Change, walk: "_Walk", is_body: bool = False) -> Arrays:
    model = walk.model
    positions = [model.positions[name] for name in change if name in model.positions]
    model.run_on(walk, min(positions, default=0), is_body)
    walk.advance(max(positions, default=-1) + 1, partial(_changed, change), _only_changed(change, walk.samples))
    return model.run_on(walk, len(model.parts), is_body).outputs()


def _only_changed(change: Change, samples: tuple[int, ...]) -> InBody:
    return lambda body, feed: _run_changed(change, _Walk(body, samples, feed), is_body=True)


def _each_unit(run: Callable[[Step], Arrays], samples: tuple[int, ...]) -> InBody:
    def in_body(body: OnnxModel, feed: Arrays) -> Arrays:
        return _Walk(body, samples, feed).advance(len(body.parts), run, in_body).outputs()

    return in_body


def _changed(change: Change, step: Step) -> Arrays:
    return _complete(step, change[step.unit.name](step)) if step.unit.name in change else step.outputs


def _complete(step: Step, outputs: Arrays) -> Arrays:
    """A target may have only some of a unit's taps."""
    return outputs if len(outputs) == len(step.unit.outputs) else {**step.outputs, **outputs}


class _Walk:
    """A run in progress. It holds only the taps that are still to be read."""

    def __init__(
        self, model: OnnxModel, samples: tuple[int, ...], values: Mapping[str, Any], position: int = 0
    ) -> None:
        self.model = model
        self.samples = samples
        self.values = dict(values)
        self.position = position

    def advance(
        self, stop: int, run: Callable[[Step], Arrays] = lambda step: step.outputs, in_body: InBody | None = None
    ) -> "_Walk":
        while self.position < stop:
            if guard_holds(self.model.parts[self.position].guard, self.values):
                self.values.update(run(self.model.step(self.position, self.values, self.samples, in_body)))
            for name in self.model.expiring[self.position]:
                self.values.pop(name, None)
            self.position += 1
        return self

    def outputs(self) -> Arrays:
        graph = self.model.graph
        return {
            name: self.values[tensor] if tensor in self.values else graph.constants[tensor]
            for name, tensor in graph.outputs.items()
        }


class _Follower:
    """A second run that keeps pace with the golden one, so that neither has to store its taps."""

    def __init__(self, model: OnnxModel, batch: Batch, run_unit: Callable[[Step], Arrays]) -> None:
        self._walk = _Walk(model, batch.samples, batch.feed)
        self._run_unit = run_unit
        self._in_body = _each_unit(self._run, batch.samples)
        # Of the last unit, and of each iteration of those in its body.
        self._latest: dict[str, list[Arrays | CannotRun]] = defaultdict(list)
        self._failure: CannotRun | None = None

    def _run(self, step: Step) -> Arrays:
        try:
            outputs = self._run_unit(step)
        except CannotRun as error:
            self._latest[step.unit.name].append(error)
            return step.outputs
        self._latest[step.unit.name].append(outputs)
        return _complete(step, outputs)

    def _advance(self, stop: int) -> None:
        while self._failure is None and self._walk.position < stop:
            self._latest.clear()
            try:
                self._walk.advance(self._walk.position + 1, self._run, self._in_body)
            except CannotRun as error:
                self._failure = CannotRun(f"free-running, {error}")
        if self._failure is not None:
            raise self._failure

    def taps(self, step: Step) -> Arrays:
        self._advance(self._walk.model.positions[step.unit.name] + 1)
        if step.unit.name not in self._latest:
            raise CannotRun("free-running, the target took the other branch")
        iterations = []
        for result in self._latest[step.unit.name]:
            if isinstance(result, CannotRun):
                raise result
            iterations.append(result)
        return join_taps(iterations)

    def outputs(self) -> Arrays:
        self._advance(len(self._walk.model.parts))
        return self._walk.outputs()
