"""Puts a module and its export together as a Model and a Setup."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from reports.records.trace import Unaligned
from tracer.backends.onnx.align.aligning import setup_of
from tracer.backends.onnx.align.boundary import Boundary, Port, pair_boundary, partners
from tracer.backends.onnx.align.differences import distance
from tracer.backends.onnx.align.lifted_runner import LiftedRunner
from tracer.backends.onnx.align.lifting import lift
from tracer.backends.onnx.align.placement import Counterpart, Placer
from tracer.backends.onnx.align.target import OnnxTarget
from tracer.backends.onnx.align.whole import load_whole
from tracer.backends.onnx.golden.model import OnnxStep
from tracer.backends.onnx.golden.parts import Part
from tracer.backends.onnx.golden.program import Program
from tracer.backends.onnx.golden.weights import WeightCache
from tracer.backends.onnx.graph import ops
from tracer.backends.onnx.graph.graph import Graph, Node
from tracer.backends.onnx.opening.file import OnnxFile
from tracer.backends.onnx.runtimes.interpreter import Interpreter
from tracer.backends.onnx.runtimes.protocols import Runtime
from tracer.backends.torch.catalog import Entry
from tracer.backends.torch.exports.model import Group, GroupStep, Regrouped
from tracer.backends.torch.exports.value_matching import ValueMatcher
from tracer.backends.torch.model import TorchModel
from tracer.backends.torch.runner import Runner
from tracer.core.errors import BrokenModel, CannotRun, InputError, unusable_data
from tracer.core.protocols import Arrays, Batch, InputSpec, Point, Setup, Step, Unit
from tracer.data import Dataset
from tracer.data.datasets import Adapted

_SAME_MODULE = "Pass the module that this target was exported from, and inputs of the shapes that it takes."
_ALIKE = 0.9  # the cosine of two weights that are the same but for rounding and a factor on each channel
_WIDE_GROUP = 8
_CLEARLY_CLOSER = 10
_FLOAT_NOISE = 1e-4


def fitted_to(data: Dataset, target: OnnxFile) -> Dataset:
    """An export without dynamic axes takes batches of one size."""
    sizes = [spec.shape[0] for spec in target.inputs[:1] if spec.shape]
    if data.store.fixed_batch or not sizes or sizes[0] is None:
        return data
    return replace(data, store=Adapted(data.store, sizes[0])).subset(range(len(data)))


class _ExportTarget(OnnxTarget):
    def run_unit(self, step: Step) -> Arrays:
        if step.unit.name in self.counterparts and len(step.inputs) < len(step.unit.inputs):
            raise CannotRun("the module takes another branch here than the export has")
        return super().run_unit(step)


def export_boundary(module: Runner, target: OnnxFile, probe: Batch, runtime: Runtime) -> Boundary:
    """An exporter names outputs as it likes, so they are paired on a run of both."""
    inputs = [InputSpec(name, probe.feed[name].dtype) for name in module.binding.names]
    try:
        golden = module.outputs(probe)
    except CannotRun as error:
        raise unusable_data(probe.origins, error) from None
    boundary = pair_boundary(target, inputs, [InputSpec(spec.name, np.dtype(np.float32)) for spec in target.outputs])
    ports = boundary.outputs
    if not all(name in golden for name in ports):
        try:
            results = boundary.run(load_whole(target, runtime).run, probe)
        except CannotRun as error:
            message = f"The target ({target.label}) does not run on the data: {error}. {error.advice or _SAME_MODULE}"
            raise BrokenModel(message, "run", error) from None
        ports = {
            name: replace(ports[name], partner=ours)
            for name, ours in _pair_outputs(results, golden, target.label).items()
        }
    # An exporter's wrapper often drops outputs, so a missing one is no fault here.
    return Boundary(
        boundary.inputs,
        {name: port if golden[port.partner].dtype.kind == "f" else Port(port.partner) for name, port in ports.items()},
    )


def with_export(
    model: TorchModel, target: OnnxFile, boundary: Boundary, probe: Batch, runtime: Runtime
) -> tuple[Regrouped, Setup]:
    whole = load_whole(target, runtime, inspect=True)
    taps: dict[str, Any] = dict(probe.feed)
    golden = model.golden(probe, lambda step: taps.update(step.outputs))
    inputs, outputs = partners(boundary.inputs), partners(boundary.outputs)
    runner = LiftedRunner(lift(target.graph, {n for n in inputs if taps[inputs[n]].dtype.kind == "f"}), WeightCache())
    try:
        boundary.run(whole.run, probe)
    except CannotRun as error:
        raise InputError(
            f"The target ({target.label}) does not run on the data: {error}. {error.advice or _SAME_MODULE}"
        ) from None
    lifted = runner.lifted.graph
    ends = {lifted.outputs[name]: tap for name, ours in outputs.items() if (tap := model.catalog.outputs.get(ours))}
    weights = {entry.unit.name: model.weights_of(entry) for entry in model.catalog}
    uses = {entry.unit.name: _weight_uses(entry) for entry in model.catalog}
    matcher = ValueMatcher(model.units, uses, taps, runner, inputs, ends)
    groups, counterparts = _Grouper(model.units, matcher, runner, taps, weights).run()
    if not counterparts:
        raise InputError(f"The target ({target.label}) has no tensor of the module, nor its outputs. {_SAME_MODULE}")
    onnx_target = _ExportTarget(runner, counterparts, whole, boundary, runtime)
    # A wrong weight or a missing operation is a fault even on data that hardly shows it.
    onnx_target.is_under_test = any(piece.differences for piece in counterparts.values())
    lacking = tuple(group.unit.name for group in groups if group.shadow is None)
    notes = [
        f"Unit {group.unit.name} spans {len(group.unit.tensors)} of the module's tensors, since the export has none of "
        "those between. A difference there may lie in any of them."
        for group in groups
        if len(group.unit.tensors) > _WIDE_GROUP
    ]
    if unpaired := [name for name in golden if name not in outputs.values()]:
        notes.append(f"The export lacks these outputs of the module: {', '.join(unpaired[:8])}.")
    reason = "the export has no tensor that matches them, so they ran only in FP32"
    unaligned = (Unaligned("model", lacking, reason),) if lacking else ()
    setup = setup_of([group.unit for group in groups], onnx_target, runtime, unaligned)
    return Regrouped(model, groups), replace(setup, notes=(*setup.notes, *notes[:4]))


def _weight_uses(entry: Entry) -> int:
    """Not its weights: cross-attention cuts one into a matrix for each of its inputs."""
    operands = (operand for operation in entry.operations for operand in operation.operands.values())
    return sum(source.kind == "weight" and rank > 1 for source, rank in operands)


def _pair_outputs(theirs: Arrays, ours: Arrays, label: str) -> dict[str, str]:
    """By name; then by shape and value, since an exporter's wrapper often drops some; then by place."""
    pairs = {name: name for name in theirs if name in ours}
    for name in (name for name in ours if name not in theirs):
        fitting = [other for other in theirs if other not in pairs and np.shape(theirs[other]) == ours[name].shape]
        if fitting and len(theirs) != len(ours):
            closest = min(fitting, key=lambda other: distance(theirs[other], ours[name]))
            rivals = (distance(theirs[closest], value) for value in ours.values())
            if distance(theirs[closest], ours[name]) <= min(rivals):
                pairs[closest] = name
    if len(theirs) == len(ours):
        left = [name for name in theirs if name not in pairs]
        pairs |= zip(left, [name for name in ours if name not in pairs.values()], strict=True)
    if not pairs:
        raise InputError(f"No output of the target ({label}) has the name or shape of the module's. {_SAME_MODULE}")
    return pairs


def _shadow_graph(runner: LiftedRunner, pairs: Mapping[str, str]) -> Graph:
    """The export as an FP32 graph, with its tensors named after the module's taps."""
    graph, weights = runner.lifted.graph, runner.lifted.weights
    fixed = {"", *weights, *(name for node in graph.nodes for name in node.captures)}

    def renamed(name: str) -> str:
        return pairs.get(name, name if name in fixed else f"{name} (export)")

    nodes = tuple(node.renamed(renamed) for node in graph.nodes)
    constants = {name: runner.cache.values(weights[name]) for node in nodes for name in node.reads if name in weights}
    return Graph(nodes, constants, (), {}, graph.opsets, {renamed(name): dtype for name, dtype in graph.dtypes.items()})


@dataclass(frozen=True)
class _Last:
    """The probe's step, as far as a group needs it."""

    outputs: Arrays
    samples: tuple[int, ...] = ()


class _Grouper:
    def __init__(
        self,
        units: Sequence[Unit],
        matcher: ValueMatcher,
        runner: LiftedRunner,
        taps: Arrays,
        weights: Mapping[str, Mapping[str, np.ndarray]],
    ) -> None:
        self._units, self._matcher, self._taps, self._weights = units, matcher, taps, weights
        self._paired = set(matcher.pairs.values())
        self._positions = {unit.name: position for position, unit in enumerate(units)}
        self._graph = _shadow_graph(runner, matcher.pairs)
        self._placer = Placer(self._graph, runner, matcher.pairs, {})
        self._interpreter, self._cache = Interpreter(self._graph.opsets), runner.cache

    def run(self) -> tuple[list[Group], dict[str, Counterpart]]:
        groups: dict[str, Group] = {}
        counterparts = {}
        absorbed: set[str] = set()
        for unit in self._units:
            if self._paired.isdisjoint(unit.outputs):
                continue
            # What depends on no input has been folded into a constant, and is no part of any one unit.
            members = [
                other
                for other in self._matcher.unpaired_before(unit)[0]
                if other is unit
                or (other.name not in absorbed and other.name not in groups and self._matcher.unpaired_before(other)[1])
            ]
            absorbed.update(other.name for other in members)
            group, counterpart = self._group(sorted(members, key=lambda other: self._positions[other.name]))
            groups[unit.name], counterparts[group.unit.name] = group, counterpart
        alone = (unit for unit in self._units if unit.name in groups or unit.name not in absorbed)
        return [groups.get(unit.name) or Group(unit, unit.name) for unit in alone], counterparts

    def _group(self, members: Sequence[Unit]) -> tuple[Group, Counterpart]:
        last = members[-1]
        main = next((unit for unit in members if self._weights[unit.name]), last)
        outputs = tuple(tap for tap in last.outputs if tap in self._paired)
        nodes, inputs = self._graph.region(outputs, self._paired.__contains__)
        program = Program.over(self._graph, nodes, self._interpreter)
        dropped = self._dropped(members, program, inputs, outputs[0]) if len(members) > 1 else None
        unit = replace(
            dropped or main,
            nodes=tuple(dict.fromkeys(node for member in members for node in member.nodes)),
            tensors=tuple(tap for member in members for tap in member.tensors),
            inputs=tuple(tap for tap in inputs if tap not in outputs),
            outputs=outputs,
            channel_axis=last.channel_axis,
            joins=last.joins,
            spare_roundings=0,
        )
        part = Part(unit, tuple(nodes), nodes[-1])
        shadow = partial(OnnxStep, part, program, cache=self._cache)
        group = Group(unit, last.name, shadow, last.op if outputs[0] in self._matcher.folded_clamps else None)
        counterpart = self._placer.place(part)
        assert counterpart is not None
        differences = self._weight_differences(members, nodes)
        differences += (f"the target has no {dropped.op} for {dropped.name!r}",) if dropped else ()
        group = replace(group, has_same_weights=not differences and self._is_rounding(group, counterpart.points or ()))
        return group, replace(
            counterpart, differences=differences, notes=counterpart.notes * (counterpart.points is None)
        )

    def _dropped(self, members: Sequence[Unit], program: Program, inputs: Sequence[str], tap: str) -> Unit | None:
        """A unit at either end of the group, without which the module would compute what the export does."""
        taps, last = self._taps, members[-1]
        if tap in self._matcher.folded_clamps or not all(name in taps for name in inputs):
            return None
        given = {name: taps[name] for name in inputs}
        try:
            result = program.run(given, {})[tap]
            if (bound := distance(result, taps[tap]) / _CLEARLY_CLOSER) < _FLOAT_NOISE:
                return None
            for unit in (unit for unit in members[:-1] if len(unit.inputs) == 1 and unit.inputs[0] in given):
                bypassed = {**given, unit.inputs[0]: taps[unit.outputs[0]]}
                fits = bypassed[unit.inputs[0]].shape == given[unit.inputs[0]].shape
                if fits and distance(program.run(bypassed, {})[tap], taps[tap]) < bound:
                    return unit
        except (CannotRun, KeyError):
            return None
        return last if len(last.inputs) == 1 and distance(result, taps.get(last.inputs[0])) < bound else None

    def _is_rounding(self, group: Group, points: Sequence[Point]) -> bool:
        """On the probe, is the export no further from the module than the steps of its weights explain?"""
        stored = [point for point in points if point.stored is not None]
        if not stored or not all(tap in self._taps for tap in group.unit.inputs):
            return False
        probed: Any = _Last({tap: self._taps[tap] for tap in group.unit.outputs})
        step = GroupStep(group, probed, {tap: self._taps[tap] for tap in group.unit.inputs})
        try:
            plain = step.on_export(stored)
            shaken = step.on_export([replace(point, stored=partial(_shaken, point)) for point in stored])
        except CannotRun:
            return False
        return all(distance(plain[t], self._taps[t]) <= 4 * distance(shaken[t], plain[t]) + _FLOAT_NOISE for t in plain)

    def _weight_differences(self, members: Sequence[Unit], nodes: Sequence[Node]) -> tuple[str, ...]:
        ours = [item for member in members for item in self._weights[member.name].items()]
        weighted = [
            node for node in nodes if node.op in ops.MATMULS_AND_CONVS and node.input(1) in self._graph.constants
        ]
        if len(ours) != 1 or len(weighted) != 1:
            return ()
        (name, weight), stored = ours[0], self._graph.constants[weighted[0].inputs[1]]
        stored = np.moveaxis(stored, ops.weight_channel_axis(weighted[0], 1) or 0, 0)
        if stored.shape != weight.shape or _likeness(stored, weight) > _ALIKE:
            return ()
        swaps = (stored.swapaxes(*axes) for axes in combinations(range(stored.ndim), 2))
        if any(swapped.shape == weight.shape and _likeness(swapped, weight) > _ALIKE for swapped in swaps):
            return (f"the target's weight is a transpose of {name!r}",)
        return (f"the target's weight is not {name!r}",) if _likeness(stored, weight) < 0.3 else ()


def _shaken(point: Point) -> np.ndarray:
    assert point.stored is not None
    values = point.stored()
    noise = np.random.default_rng(0).random(values.shape, np.float32) - np.float32(0.5)
    return np.asarray(values + noise * point.rounder.grid(values).step, np.float32)


def _likeness(first: np.ndarray, second: np.ndarray) -> float:
    """The cosine of their output channels, whatever factor each has. Channels of zeros have none."""
    first, second = (weight.reshape(len(weight), -1) for weight in (first, second))
    norms = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return float(np.median(np.abs(np.vecdot(first, second))[norms > 0] / norms[norms > 0])) if norms.any() else 1.0
