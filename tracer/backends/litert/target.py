"""A low-precision .tflite file on LiteRT, behind the Target protocol."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from emulators.affine import INT8, DynamicAffine
from emulators.granularity import WHOLE_AXIS
from reports.records.trace import Unaligned
from tracer.backends.litert.boundary import Ports
from tracer.backends.litert.graph import WEIGHTED, LiteGraph
from tracer.backends.litert.lifting import LiftedGraph, lift
from tracer.backends.litert.model import LiteModel, LiteStep, round_through
from tracer.backends.litert.pairing import TensorPairing, distance
from tracer.backends.litert.placement import Piece, PointPlacer
from tracer.backends.litert.sessions import LiteSession, runtime_label
from tracer.core.errors import CannotRun, InputError, unusable_data
from tracer.core.protocols import Arrays, Batch, Point, Runner, Setup, Step, Target, Unit, UnitFacts

# What a kernel for float inputs and int8 weights may make of its input. It depends on the operator, its options and
# the set of kernels, so each is tried.
_HYBRID_ROUNDERS = [
    DynamicAffine(INT8, is_symmetric, *scales)
    for scales in ((None, 0), (-1, WHOLE_AXIS))
    for is_symmetric in (False, True)
]
_OTHER_MODEL_ERROR, _FEWEST_SHARED = 0.3, 0.4  # the rel-L2 of an output, and the share of the weights
_REMEDIES = {
    ("weight_range", ""): "Quantize these weights per channel, or keep them in float.",
    ("resolution", ""): "Give these units int16 activations, or keep them in float.",
    ("runtime", ""): "The file is right, so another format may not be needed. Try another set with --kernels, keep "
    "these operators in float, and report it to LiteRT's makers.",
    ("unknown", "unread"): "Keep these operators in float, to see whether they are the cause.",
}


class LiteTarget(Target):
    runs_whole = has_graph = True
    approximates = True  # its sound integer kernels use tables and fixed-point multipliers
    remedies = _REMEDIES

    def __init__(self, lifted: LiftedGraph, pieces: Mapping[str, Piece], whole: Runner, kernels: str) -> None:
        self.lifted, self.pieces, self.kernels, self._whole = lifted, pieces, kernels, whole
        self.sessions = {name: self._cut_out(piece) for name, piece in pieces.items()}
        self._as_written = {one: LiteSession.of(lifted.graph, [one], one.outputs) for one in lifted.graph.operators}

    def _cut_out(self, piece: Piece) -> LiteSession:
        """With the conversions of its weights, and without those of its inputs, which several units may share."""
        real, views = self.lifted.real, self.lifted.views
        operators, _ = real.region(piece.outputs, lambda name: views[name].base in piece.inputs)
        return LiteSession.of(real, operators, piece.outputs, self.kernels)

    def _piece(self, unit: Unit) -> Piece:
        if unit.name not in self.pieces:
            raise CannotRun("the target has no tensor that matches it")
        return self.pieces[unit.name]

    def feed(self, unit: Unit, inputs: Arrays) -> dict[str, np.ndarray]:
        """A unit's golden inputs, under the target's names and in its types."""
        piece, feed = self._piece(unit), {}
        for name in self.sessions[unit.name].inputs:
            view, tensor = self.lifted.views[name], self.lifted.real.tensors[name]
            if (values := inputs.get(piece.inputs[view.base])) is None:
                raise CannotRun("the target computes it from other tensors")
            feed[name] = tensor.encoded(round_through(values, view.chain[: -1 if tensor.rounder else None]))
        return feed

    def run_unit(self, step: Step) -> Arrays:
        piece, tensors = self._piece(step.unit), self.lifted.real.tensors
        results = self.sessions[step.unit.name].run(self.feed(step.unit, step.inputs))
        later = {name: chain[len(self.lifted.views[name].chain) :] for name, chain in piece.output_chains.items()}
        return {
            tap: round_through(tensors[name].decoded(results[name]), later[name]) for name, tap in piece.outputs.items()
        }

    def run_as_written(self, step: Step) -> Arrays:
        piece = self._piece(step.unit)
        values = {name: step.inputs[tap] for name, tap in piece.inputs.items()}
        dynamic = [point.rounder for point in piece.points or () if point.rounder in _HYBRID_ROUNDERS]
        for operator in piece.operators:
            session = self._as_written[operator]
            chains = {name: (*self.lifted.chain_into(operator, name), *dynamic) for name in session.inputs}
            values |= session.run({name: round_through(values[name], chain) for name, chain in chains.items()})
        return {tap: round_through(values[name], piece.output_chains[name]) for name, tap in piece.outputs.items()}

    def run_end_to_end(self, batch: Batch) -> Arrays:
        return self._whole(batch)

    def describe(self, unit: Unit) -> UnitFacts:
        if (piece := self.pieces.get(unit.name)) is None:
            return UnitFacts()
        notes = (f"Not emulated. {piece.unread}",) if piece.unread else ()
        kernels = tuple(dict.fromkeys(operator.op for operator in piece.operators))
        return UnitFacts(kernels, notes, differences=piece.differences, unread=piece.unread)


def align(
    by_operator: LiteModel, real: LiteGraph, ports: Ports, whole: Runner, probe: Batch, kernels: str, label: str
) -> tuple[LiteModel, Setup]:
    """Cuts the model into the units that the target has too."""
    golden, lifted = by_operator.graph, lift(real)
    taps = {tensor: probe.feed[name] for name, tensor in golden.inputs.items()}
    try:
        by_operator.golden(probe, lambda step: taps.update(step.outputs))
    except CannotRun as error:
        raise unusable_data(probe.origins or probe.samples, error) from None
    inputs = {real.inputs[name]: golden.inputs[port.partner] for name, port in ports.inputs.items()}
    outputs = {lifted.graph.outputs[name]: golden.outputs[port.partner] for name, port in ports.outputs.items()}
    pairs = TensorPairing(
        golden, lifted, taps, inputs, {name: tap for name, tap in outputs.items() if tap in taps}
    ).pairs
    paired, placer = set(pairs.values()), PointPlacer(golden, lifted, pairs)
    model = by_operator if paired >= golden.producers.keys() else LiteModel(golden, paired)
    pieces = {part.unit.name: piece for part in model.parts if (piece := placer.place(part))}
    target = LiteTarget(lifted, pieces, whole, kernels)
    _require_same_model(model, pieces, whole(probe), taps, label)
    for part in model.parts:
        if part.unit.name in pieces:
            step = LiteStep(part, {name: taps[name] for name in part.unit.inputs}, probe.samples)
            pieces[part.unit.name] = _with_hybrid_input(target, step, pieces[part.unit.name])
    points = {unit.name: pieces[unit.name].points if unit.name in pieces else () for unit in model.units}
    emulated = {name: own for name, own in points.items() if own is not None}
    unread = tuple(
        dict.fromkeys(f"{piece.unread} That is run but not emulated." for piece in pieces.values() if piece.unread)
    )
    lacking = tuple(node for unit in model.units if unit.name not in pieces for node in unit.nodes)
    unaligned = (Unaligned("model", lacking, "the target has no tensor that matches them"),) if lacking else ()
    return model, Setup(
        emulated, target, _formats(emulated), runtime_label(kernels), unaligned, (), unread, bool(unread)
    )


def _with_hybrid_input(target: LiteTarget, step: Step, piece: Piece) -> Piece:
    """Dynamic range quantization: the kernel rounds its float input, which the file does not say."""
    tensors = target.lifted.real.tensors
    for operator in map(target.lifted.originals.__getitem__, piece.operators):
        weight = tensors.get(operator.input(WEIGHTED.get(operator.op, (None,))[0]))
        x = next((tensors[name] for name in operator.reads if target.lifted.views[name].base in piece.inputs), None)
        if piece.points is None or weight is None or weight.grid is None or x is None or x.rounder or not x.is_real:
            continue
        tap = piece.inputs[target.lifted.views[x.name].base]
        choices = [piece.points, *((Point(tap, "input", rounder), *piece.points) for rounder in _HYBRID_ROUNDERS)]
        with suppress(CannotRun):
            name, real = next(iter(target.run_unit(step).items()))
            return replace(piece, points=min(choices, key=lambda points: distance(step.emulate(points)[name], real)))
    return piece


def _require_same_model(
    model: LiteModel, pieces: Mapping[str, Piece], results: Arrays, taps: Arrays, label: str
) -> None:
    weighted = [unit.name for unit in model.units if unit.op in WEIGHTED]
    total = sum(operator.op in WEIGHTED for operator in model.graph.operators)
    shared = sum(name in pieces and pieces[name].has_models_weights for name in weighted)
    ends = {name: taps[tensor] for name, tensor in model.graph.outputs.items() if tensor in taps and name in results}
    error = max((distance(results[name], values) for name, values in ends.items()), default=0.0)
    if error > _OTHER_MODEL_ERROR and total > 1 and shared < _FEWEST_SHARED * total:
        raise InputError(
            f"The target ({label}) seems to come from another model: only {shared} of the model's {total} weights are "
            "in it, and its outputs differ. Give the float file that it was made from, or use `tracer check`."
        )


def _formats(points: Mapping[str, Sequence[Point]]) -> str:
    """The formats that the target uses, most used first."""
    owned = [point for own in points.values() for point in own if point.owned and point.role != "bias"]
    kinds = {
        kind: Counter(p.label for p in owned if p.is_constant == (kind == "weights"))
        for kind in ("weights", "activations")
    }
    found = (
        f"{kind} {' and '.join(label for label, _ in labels.most_common())}" for kind, labels in kinds.items() if labels
    )
    return "; ".join(found) or "FP32 throughout"
