"""Pairs a Loop or Scan with the target's, so that their bodies can be aligned like two models."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tracer.backends.onnx.align.lifted_runner import LiftedRunner
from tracer.backends.onnx.align.placement import Counterpart, Placer
from tracer.backends.onnx.align.target import OnnxTarget
from tracer.backends.onnx.golden.loops import IteratedStep, run_loop
from tracer.backends.onnx.golden.parts import Part
from tracer.backends.onnx.golden.program import Program
from tracer.backends.onnx.graph.graph import Graph, Node
from tracer.backends.onnx.opening.bodies import body_of, is_loop
from tracer.core.protocols import Arrays, Point, Step, Unit, UnitFacts

_NOTE = "The units in its body are measured by themselves. Its own error is that of the roundings around it."


@dataclass(frozen=True)
class GraphPair:
    golden: Graph
    target: Graph
    taps: Mapping[str, Any]  # golden's, on a probe
    inputs: Mapping[str, str]  # the model's name for each of the target's
    outputs: Mapping[str, str]


def pair_bodies(part: Part, piece: Counterpart, placer: Placer) -> GraphPair | None:
    """None unless the unit ends in a loop, and the target has one that iterates over the same things."""
    golden, real, ours, theirs = placer.golden, placer.lifted.real, part.nodes[-1], piece.nodes[-1]
    if not is_loop(golden, ours) or not _is_same_loop(ours, theirs, placer.runner, placer.pairs, golden):
        return None
    twin = real.producers[theirs.writes[0]]
    # What lies between a paired tensor and the body, such as a DequantizeLinear, is a rounding of the body's.
    before, _ = real.region([name for name in twin.captures if name not in placer.pairs], placer.pairs.__contains__)
    if any(node.is_merge for node in before) or not all(name in placer.taps for name in ours.writes):
        return None
    bodies = body_of(golden, ours), body_of(real, twin, before)
    their_body, our_body = twin.attribute("body"), ours.attribute("body")
    inputs = {spec.name: placer.pairs.get(spec.name, "") for spec in bodies[1].inputs}
    inputs |= {a.name: b.name for a, b in zip(their_body.input, our_body.input, strict=True)}
    outputs = {a.name: b.name for a, b in zip(their_body.output, our_body.output, strict=True)}
    taps = _last_iteration(ours, bodies[0], placer)
    if not taps.keys() >= set(inputs.values()):
        return None
    return GraphPair(*bodies, taps, inputs, outputs)


def _is_same_loop(ours: Node, theirs: Node, runner: LiftedRunner, pairs: Mapping[str, str], golden: Graph) -> bool:
    def form(node: Node) -> tuple[object, ...]:
        settings = {one.name: node.attribute(one.name) for one in node.attributes if one.name != "body"}
        return node.op, settings, tuple(map(bool, node.inputs)), len(node.outputs)

    def is_same(our_name: str, their_name: str) -> bool:
        if (exact := golden.constants.get(our_name)) is None:
            return pairs.get(their_name, "") == our_name
        weight = runner.lifted.weights.get(their_name)
        return weight is not None and weight.shape == exact.shape and runner.holds(weight, exact)

    return form(ours) == form(theirs) and all(map(is_same, ours.inputs, theirs.inputs))


def _last_iteration(loop: Node, body: Graph, placer: Placer) -> dict[str, Any]:
    """In the first, the state is often all zeros, and tensors cannot be told apart by their values."""
    program, taps = Program(body.nodes, {}, placer.interpreter), {}

    def run(feed: Arrays) -> Arrays:
        taps.update(program.run({**body.constants, **feed}, {}))
        return {name: taps[tensor] for name, tensor in body.outputs.items()}

    run_loop(loop, placer.taps, run)
    return taps


def around_body(piece: Counterpart, placer: Placer) -> Counterpart:
    """A loop's counterpart, without what its body does."""
    loop = piece.nodes[-1]
    chains = dict(zip(loop.inputs, placer.lifted.chains[loop], strict=False))
    before = [
        Point(tap, "input", rounder, owned=position >= len(placer.producers_chain.get(name, ())))
        for name, tap in piece.inputs.items()
        for position, rounder in enumerate(chains.get(name, ()))
    ]
    after = [
        Point(tap, "output", rounder, owned=position > 0 or name not in placer.lifted.born_rounded)
        for name, tap in piece.outputs.items()
        for position, rounder in enumerate(piece.output_chains[name])
    ]
    return replace(piece, points=(*before, *after), differences=(), notes=(_NOTE,), unread=None)


class TargetWithBodies(OnnxTarget):
    """A unit in a body runs on the target's kernels once for each iteration."""

    def __init__(self, *arguments: Any, bodies: Mapping[str, OnnxTarget], loops: Collection[str]) -> None:
        """`bodies` has the target of each unit in the body of one of the `loops`."""
        super().__init__(*arguments)
        self._bodies, self._loops = bodies, loops
        inner = {name: body.counterparts[name] for name, body in bodies.items() if name in body.counterparts}
        self.counterparts = {**self.counterparts, **inner}

    def prepare(self, step: Step) -> None:
        if step.unit.name in self._bodies:
            self._bodies[step.unit.name].prepare(step)
        elif step.unit.name not in self._loops:
            super().prepare(step)

    def run_unit(self, step: Step) -> Arrays:
        name = step.unit.name
        if isinstance(step, IteratedStep):
            return step.each(self.run_unit)
        if name in self._loops:
            return step.emulate(self.counterparts[name].points or ())
        return self._bodies[name].run_unit(step) if name in self._bodies else super().run_unit(step)

    def run_as_written(self, step: Step) -> Arrays:
        name = step.unit.name
        if isinstance(step, IteratedStep):
            return step.each(self.run_as_written)
        return self._bodies[name].run_as_written(step) if name in self._bodies else super().run_as_written(step)

    def describe(self, unit: Unit) -> UnitFacts:
        if unit.name in self._loops:
            return UnitFacts(notes=self.counterparts[unit.name].notes, is_emulation=True)
        return self._bodies[unit.name].describe(unit) if unit.name in self._bodies else super().describe(unit)
