"""Reads the recipe out of a lifted target: which points each unit has, and which of them it is the reason for."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from emulators.affine import INT32, Affine
from emulators.inner_values import INSIDE, InnerRounder
from emulators.rounder import Role, Rounder
from tracer.backends.onnx.align.differences import describe_nodes, describe_weight, distance, shifted_codes
from tracer.backends.onnx.align.lifted import Chain, CodeView
from tracer.backends.onnx.align.lifted_runner import LiftedRunner
from tracer.backends.onnx.align.simulated import simulated_rounder
from tracer.backends.onnx.golden.parts import Part
from tracer.backends.onnx.golden.program import Program, TargetPoint
from tracer.backends.onnx.golden.weights import Scaled, Weight, same_grid
from tracer.backends.onnx.graph import ops
from tracer.backends.onnx.graph.graph import Graph, Node
from tracer.backends.onnx.runtimes.interpreter import Interpreter
from tracer.core.errors import CannotRun
from tracer.core.protocols import Point

_FLOAT_NOISE = 1e-4


@dataclass(frozen=True)
class Counterpart:
    """The piece of the lifted target that stands for one unit."""

    nodes: Sequence[Node]
    inputs: Mapping[str, str]  # golden taps by lifted tensor
    outputs: Mapping[str, str]
    output_chains: Mapping[str, Chain]  # by lifted tensor: the roundings that count as this unit's
    points: tuple[Point, ...] | None  # None where it cannot be emulated
    differences: tuple[str, ...]
    notes: tuple[str, ...]
    has_other_weights: bool
    is_replica: bool = False  # the model's own node between the points' roundings, and nothing else
    unread: str | None = None  # why it cannot be emulated


class Placer:
    def __init__(self, golden: Graph, runner: LiftedRunner, pairs: Mapping[str, str], taps: Mapping[str, Any]) -> None:
        self.golden, self.runner, self.pairs, self.taps = golden, runner, pairs, taps
        self.lifted, self.target = runner.lifted, runner.lifted.graph
        self.partners = {tap: base for base, tap in pairs.items()}
        self.interpreter = Interpreter(self.target.opsets)
        uses = defaultdict(list)
        for node in self.target.nodes:
            for name, chain in self._value_edges([node]):
                uses[name].append(chain)
        for name in self.target.outputs:
            uses[self.lifted.output_view(name).base].append(self.lifted.output_view(name).chain)
        self.producers_chain = {
            name: _common_start(uses[name]) if self._is_reason_for_rounding(node, name) else ()
            for name, node in self.target.producers.items()
        }
        for name in self.lifted.born_rounded & self.producers_chain.keys():
            self.producers_chain[name] = self.producers_chain[name] or self.lifted.views[name].chain

    def _value_edges(self, nodes: Sequence[Node]) -> Iterator[tuple[str, Chain]]:
        return (edge for node in nodes if node.op not in ops.READS_ONLY_SHAPE for edge in self.lifted.edges(node))

    def _last_rounders(self, node: Node) -> list[Rounder | None]:
        """What each float input of a node was last rounded to."""
        edges = self.lifted.edges(node)[: 1 if node.op in ("Resize", "Clip", "Pad") else None]
        return [
            self.lifted.weights[name].rounder if name in self.lifted.weights else next(reversed(chain), None)
            for name, chain in edges
            if self.target.is_float(name)
        ]

    def _is_reason_for_rounding(self, node: Node, name: str) -> bool:
        """Whether the node is in low precision, so that its output is rounded on its own account."""
        if name in self.lifted.born_rounded or name in self.target.outputs.values():
            return True
        if (
            node.op in ops.CLAMPS
            and node.inputs[0] not in self.pairs
            and self.lifted.is_fused_into_clamp(node.inputs[0])
        ):
            return True
        golden_node = self.golden.producers.get(self.pairs.get(name, ""))
        if golden_node is not None and golden_node.op in ops.CLAMPS and node.op not in ops.CLAMPS:
            return True
        if any(self.lifted.weights[read].rounder for read in node.reads if read in self.lifted.weights):
            return True
        rounders = self._last_rounders(node)
        return node.op in ops.HAS_INTEGER_KERNEL and bool(rounders) and all(rounders)

    def place(self, part: Part) -> Counterpart | None:
        outputs = {self.partners[tap]: tap for tap in part.unit.outputs if tap in self.partners}
        if not outputs:
            return None
        nodes, border = self.target.region(outputs, self.pairs.__contains__)
        inputs = {name: self.pairs[name] for name in border}
        output_chains = {name: self.producers_chain[name] for name in outputs}
        edges = dict(reversed(list(self._value_edges(nodes))))
        before = [
            Point(
                tap,
                "input",
                rounder,
                owned=position >= len(self.producers_chain.get(name, ())),
                origin=self.lifted.origins.get(CodeView(name, edges[name][: position + 1])),
            )
            for name, tap in inputs.items()
            for position, rounder in enumerate(edges.get(name, ()))
        ]
        after = [
            Point(
                tap,
                "output",
                rounder,
                owned=position > 0 or not self._is_inherited(part, nodes, rounder),
                origin=self.lifted.origins.get(CodeView(name, output_chains[name][: position + 1])),
            )
            for name, tap in outputs.items()
            for position, rounder in enumerate(output_chains[name])
        ]
        weights, differences, unplaced, faults = self._pair_weights(part, nodes)
        faults += [fault.words for node in nodes for fault in self.lifted.misreadings.get(node, ())]
        inner = {name: chain for name, chain in edges.items() if chain and name not in inputs}
        differences = faults or describe_nodes(part.nodes, nodes, [point.rounder for point in after]) + differences
        counterpart = partial(Counterpart, nodes, inputs, outputs, output_chains)
        if reasons := [self.lifted.opaque[node] for node in nodes if node in self.lifted.opaque]:
            reason = f"The target's {next(filter(None, reasons), 'dynamic quantization is unread')}."
            return counterpart(None, (), (f"Not emulated. {reason}",), False, unread=reason)
        has_own_form = inner or any(weight.rounder for weight in unplaced)
        if has_own_form and not faults and self._is_same_function(nodes, inputs, outputs):
            note = "Emulated on the target's own nodes: they differ from the model's, but compute the same function."
            points = self._points_in_target(nodes, inputs | outputs, inner)
            return counterpart((*before, *points, *after), (), (note,), False)
        kernels = {node.op: fact for node in nodes if (fact := self.lifted.fact_of(node))}
        inside = [
            Point(node.outputs[0] + INSIDE, "accumulator", InnerRounder(kernels[node.op]))
            for node in part.nodes
            if node.op in kernels
        ]
        piece = counterpart((*before, *weights, *inside, *after), tuple(differences), (), bool(unplaced))
        return replace(piece, is_replica=not differences and not unplaced and self._is_replica(part, piece, before))

    def _is_replica(self, part: Part, piece: Counterpart, before: Sequence[Point]) -> bool:
        """For a unit without differences, where a Relu that the target lacks is done by the range of its output."""
        ours, theirs = part.nodes[0], piece.nodes[0]
        if len(piece.nodes) > 1 or [node.op for node in part.nodes[1:]] not in ([], ["Relu"]) or ours.captures:
            return False

        def is_same_operand(our_name: str, their_name: str, chain: Chain) -> bool:
            if our_name in self.golden.constants:
                weight, exact = self.lifted.weights.get(their_name), self.golden.constants[our_name]
                return weight is not None and weight.shape == exact.shape and self.runner.holds(weight, exact)
            roundings = tuple(point.rounder for point in before if point.tensor == our_name)
            return piece.inputs.get(their_name, "") == our_name and chain == roundings

        return (
            (ours.op, ours.domain, ours.settings) == (theirs.op, theirs.domain, theirs.settings)
            and len(ours.inputs) == len(theirs.inputs)
            and tuple(map(piece.outputs.get, theirs.writes)) == part.unit.outputs
            and all(map(is_same_operand, ours.inputs, theirs.inputs, self.lifted.chains[theirs]))
        )

    def _is_inherited(self, part: Part, nodes: Sequence[Node], rounder: Rounder) -> bool:
        """Values that are only moved, and were on this grid already, lose nothing here."""
        floats = [node for node in nodes if self.target.is_float(node.writes[0])]
        sources = [source for node in floats for source in self._last_rounders(node)]
        only_moves = all(
            node.op in ops.MOVES
            for node in (*floats, *part.nodes)
            if node in floats or self.golden.is_float(node.writes[0])
        )
        return only_moves and bool(sources) and all(source and same_grid(source, rounder) for source in sources)

    def _pair_weights(
        self, part: Part, nodes: Sequence[Node]
    ) -> tuple[list[Point], list[str], list[Weight], list[str]]:
        """Points for the model's weights, how the target's differ, those without a partner, and wrong zero points."""
        theirs = {
            (node.op, slot, name): self.lifted.weights[name]
            for node in nodes
            for slot, name in enumerate(node.inputs + node.captures)
            if name in self.lifted.weights and self.target.is_float(name)
        }
        unplaced = dict.fromkeys(theirs.values())
        points: dict[str, Point] = {}
        differences, faults = [], []
        for node in part.nodes:
            for slot, name in enumerate(node.inputs + node.captures):
                if (
                    name not in self.golden.constants
                    or not self.golden.is_float(name)
                    or (node.op in ops.CLAMPS and not any(other.op == node.op for other in nodes))
                ):
                    continue
                exact = self.golden.constants[name]
                likeliest = sorted(theirs, key=lambda key: (theirs[key] not in unplaced, key[:2] != (node.op, slot)))
                forms = [(theirs[key], form) for key in likeliest for form in _forms(theirs[key], exact.shape)]
                found = next(((w, form) for w, form in forms if self.runner.holds(form, exact)), None)
                point = partial(Point, name, channel_axis=(axis := ops.weight_channel_axis(node, slot)))
                if found is None and forms and (form := forms[0][1]).rounder is None:
                    simulated = simulated_rounder(self._values(form), exact, axis)
                    found = (forms[0][0], replace(form, rounder=simulated)) if simulated else None
                if found is not None:
                    weight, form = found
                    unplaced.pop(weight, None)
                    if form.rounder is not None:
                        points[name] = point(_role(node, slot, form), form.rounder, stored=partial(self._values, form))
                    if (
                        form.decode is not weight.decode
                        and form.shape == weight.shape
                        and (node.op, slot) == likeliest[0][:2]
                    ):
                        differences.append(f"the target's weight is the transpose of {name!r}")
                elif forms:
                    form = forms[0][1]
                    if shift := shifted_codes(self._values(form), form.rounder, exact):
                        faults.append(f"the zero point of the weight {name!r} {shift}")
                        unplaced.pop(forms[0][0], None)
                    else:
                        differences.append(describe_weight(name, self._values(form), exact))
                    if form.rounder is not None:
                        points[name] = point(_role(node, slot, form), form.rounder)
        return list(points.values()), differences, list(unplaced), faults

    def _values(self, weight: Weight) -> np.ndarray:
        return self.runner.cache.values(weight)

    def _is_same_function(self, nodes: Sequence[Node], inputs: Mapping[str, str], outputs: Mapping[str, str]) -> bool:
        """On the probe, is the target no further from golden than the steps of its weights explain?"""
        if any(node.captures for node in nodes):
            return False
        if not all(tap in self.taps for tap in outputs.values()):
            return True  # a branch that the probe did not take: no evidence against it
        given = {name: self.taps[tap] for name, tap in inputs.items() if tap in self.taps}
        generator = np.random.default_rng(0)
        shaken = {}
        for name in (name for node in nodes for name in node.reads if name in self.lifted.weights):
            if (rounder := self.lifted.weights[name].rounder) is not None:
                values = self._values(self.lifted.weights[name])
                noise = generator.random(values.shape, np.float32) - np.float32(0.5)
                shaken[name] = np.asarray(values + noise * rounder.grid(values).step, np.float32)
        try:
            plain = self.runner.run(nodes, given, rounded=False)
            noisy = self.runner.run(nodes, given | shaken, rounded=False)
        except CannotRun:
            return False
        for name, tap in outputs.items():
            got, other = plain[name], noisy[name]
            if self.golden.producers[tap].op in ops.CLAMPS and self.producers_chain[name]:
                grid = self.producers_chain[name][-1].grid(got)
                got, other = (np.clip(value, grid.low, grid.high) for value in (got, other))
                expected = np.minimum(self.taps[tap], grid.high)
            else:
                expected = self.taps[tap]
            if distance(got, expected) > 4 * distance(other, got) + _FLOAT_NOISE:
                return False
        return True

    def _points_in_target(
        self, nodes: Sequence[Node], taps: Mapping[str, str], inner: Mapping[str, Chain]
    ) -> list[Point]:
        stems = Counter(name.partition("#")[0] for name in {n for node in nodes for n in (*node.reads, *node.writes)})

        def renamed(name: str) -> str:
            stem = name.partition("#")[0]  # what follows is the lifter's, to tell the readers of a weight apart
            return name and taps.get(name, f"{stem if stems[stem] == 1 else name} (target)")

        weights = {
            name: self.lifted.weights[name] for node in nodes for name in node.reads if name in self.lifted.weights
        }
        program = Program(
            [node.renamed(renamed) for node in nodes],
            {renamed(name): partial(self._values, weight) for name, weight in weights.items()},
            self.interpreter,
        )
        points: list[Point] = [
            TargetPoint(
                renamed(name),
                _role(node, slot, weights[name]),
                rounder,
                channel_axis=ops.weight_channel_axis(node, slot),
                stored=program.constants[renamed(name)],
                program=program,
            )
            for node in nodes
            for slot, name in enumerate(node.inputs)
            if name in weights and (rounder := weights[name].rounder) is not None
        ]
        points += [
            TargetPoint(renamed(name), "input", r, program=program) for name, chain in inner.items() for r in chain
        ]
        points += [
            TargetPoint(renamed(node.outputs[0]) + INSIDE, "accumulator", InnerRounder(fact), program=program)
            for node in nodes
            if (fact := self.lifted.fact_of(node))
        ]
        return points


def _common_start(chains: Sequence[Chain]) -> Chain:
    """The static roundings that all readers share. A dynamic one is always its reader's doing."""
    common = []
    for rounders in zip(*chains, strict=False):
        is_dynamic = rounders[0].encoding.scaling in ("dynamic", "block")
        if is_dynamic or not all(same_grid(rounders[0], other) for other in rounders[1:]):
            break
        common.append(rounders[0])
    return tuple(common)


def _forms(weight: Weight, shape: tuple[int, ...]) -> Iterator[Weight]:
    """The ways in which a target's weight may be a golden one of this shape."""
    has_axis = isinstance(weight.rounder, Scaled) and weight.rounder.axis is not None
    if weight.shape == shape:
        yield weight
    elif np.prod(weight.shape) == np.prod(shape) == max(shape, default=1) and not has_axis:
        yield Weight(shape, lambda: weight.decode().reshape(shape), weight.rounder)
    if len(shape) == 2 and weight.shape == shape[::-1] and min(shape) > 1:
        yield weight.transposed()


def _role(node: Node, slot: int, weight: Weight) -> Role:
    is_int32 = isinstance(weight.rounder, Affine) and weight.rounder.format == INT32
    return "bias" if is_int32 or ops.is_bias(node, slot) else "weight"
