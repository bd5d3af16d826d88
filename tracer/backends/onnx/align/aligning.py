"""Puts an FP32 graph and a target together as a Model and a Setup."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from emulators.inner_values import InnerRounder
from reports.records.trace import Unaligned
from reports.text import count
from tracer.backends.onnx.align.boundary import SAME_MODEL, pair_boundary, partners
from tracer.backends.onnx.align.differences import distance
from tracer.backends.onnx.align.fallbacks import fallback_gaps, fallback_notes
from tracer.backends.onnx.align.lifted_runner import LiftedRunner
from tracer.backends.onnx.align.lifting import lift
from tracer.backends.onnx.align.loops import GraphPair, TargetWithBodies, around_body, pair_bodies
from tracer.backends.onnx.align.matching import match_tensors
from tracer.backends.onnx.align.placement import Counterpart, Placer
from tracer.backends.onnx.align.target import OnnxTarget
from tracer.backends.onnx.align.whole import load_whole
from tracer.backends.onnx.golden.model import OnnxModel
from tracer.backends.onnx.golden.parts import Part, cut
from tracer.backends.onnx.golden.program import Program
from tracer.backends.onnx.golden.weights import WeightCache
from tracer.backends.onnx.graph import ops
from tracer.backends.onnx.graph.graph import Graph
from tracer.backends.onnx.opening.bodies import body_of, is_loop
from tracer.backends.onnx.opening.file import OnnxFile
from tracer.backends.onnx.runtimes.interpreter import Interpreter
from tracer.backends.onnx.runtimes.probing import overflows_inside
from tracer.backends.onnx.runtimes.protocols import Runtime
from tracer.core.errors import CHECK_THE_DATA, CannotRun, InputError
from tracer.core.protocols import Batch, Point, Setup, Step, Unit


def node_by_node(graph: Graph, opens_loops: bool, loop: Part | None = None) -> OnnxModel:
    """For recipes, which can round anywhere."""
    parts = cut(graph, graph.producers, {}, loop)
    loops = [part for part in parts if opens_loops and is_loop(graph, part.main)]
    bodies = {part.unit.name: node_by_node(body_of(graph, part.main), opens_loops, part) for part in loops}
    return OnnxModel(graph, parts, Interpreter(graph.opsets), WeightCache(graph.weight_bytes), bodies)


class _Alignment:
    """A graph of the model, cut into the units that its counterpart in the target has too."""

    def __init__(self, pair: GraphPair, opens_loops: bool, loop: Part | None = None) -> None:
        golden, self._taps, inputs = pair.golden, pair.taps, pair.inputs
        cache = WeightCache(golden.weight_bytes)
        self._runner = LiftedRunner(lift(pair.target, {n for n in inputs if golden.is_float(inputs[n])}, golden), cache)
        pairs = match_tensors(golden, self._runner, pair.taps, inputs, pair.outputs)
        pairs = {name: tap for name, tap in pairs.items() if not self._runner.lifted.is_fused_into_clamp(name)}
        lifted = self._runner.lifted.graph
        also_reads = {
            tap: [pairs[name] for name in lifted.region([base], pairs.__contains__)[1]] for base, tap in pairs.items()
        }
        parts = cut(golden, set(pairs.values()), also_reads, loop)
        placer = Placer(golden, self._runner, pairs, pair.taps)
        self._counterparts: dict[str, Counterpart] = {}
        self._bodies: dict[str, _Alignment] = {}
        for part in parts:
            if (piece := placer.place(part)) is None:
                continue
            if opens_loops and (bodies := pair_bodies(part, piece, placer)):
                self._bodies[part.unit.name] = _Alignment(bodies, opens_loops, part)
                piece = around_body(piece, placer)
            self._counterparts[part.unit.name] = piece
        models = {name: body.model for name, body in self._bodies.items()}
        self.model: OnnxModel = OnnxModel(golden, parts, Interpreter(golden.opsets), cache, models)

    def targets(self, *whole: Any) -> list[tuple[OnnxModel, OnnxTarget]]:
        """Its own, and then those of the bodies in it. `whole` is what an OnnxTarget takes of the whole file."""
        inner = [body.targets(*whole) for body in self._bodies.values()]
        if inner:
            bodies = {unit.name: target for (model, target), *_ in inner for unit in model.units}
            own: OnnxTarget = TargetWithBodies(
                self._runner, self._counterparts, *whole, bodies=bodies, loops=self._bodies.keys()
            )
        else:
            own = OnnxTarget(self._runner, self._counterparts, *whole)
        return [(self.model, own), *(pair for pairs in inner for pair in pairs)]

    def probe_steps(self) -> list[Step]:
        return [
            self.model.step(at, self._taps)
            for at, part in enumerate(self.model.parts)
            if self._taps.keys() >= {*part.unit.inputs, *part.unit.outputs}
        ] + [step for body in self._bodies.values() for step in body.probe_steps()]


def with_target(
    model: OnnxFile, target: OnnxFile, probe: Batch, runtime: Runtime, opens_loops: bool = True
) -> tuple[OnnxModel, Setup]:
    golden = model.graph
    _check_order(model, target)
    boundary = pair_boundary(target, model.inputs, model.outputs)
    inputs, outputs = partners(boundary.inputs), partners(boundary.outputs)
    with ThreadPoolExecutor(2) as helper:  # sessions are made without the interpreter's lock
        whole = helper.submit(load_whole, target, runtime, inspect=True)
        taps = _probe_taps(model, probe)
        try:
            aligned = _Alignment(GraphPair(golden, target.graph, taps, inputs, outputs), opens_loops)
        finally:
            session = whole.result()  # why a target does not load says more than why it cannot be read
        helper.submit(aligned.model.prepare, taps)
        graphs = aligned.targets(session, boundary, runtime, target)
        onnx_model, onnx_target = graphs[0]
        checked = helper.submit(_check_same_model, golden, onnx_model.parts, onnx_target, probe, taps, target.label)
        list(helper.map(onnx_target.prepare, [] if runtime.compiles else aligned.probe_steps()))
    checked.result()
    unaligned = tuple(entry for one, its_target in graphs for entry in _unaligned(one.graph, one.parts, its_target))
    return onnx_model, setup_of(onnx_model.units, onnx_target, runtime, unaligned)


def setup_of(units: Sequence[Unit], target: OnnxTarget, runtime: Runtime, unaligned: tuple[Unaligned, ...]) -> Setup:
    pieces = target.counterparts
    # A unit that the target lacks is computed inside others there, and loses nothing of its own.
    points = {unit.name: pieces[unit.name].points if unit.name in pieces else () for unit in units}
    emulated = {name: _on_runtime(own, runtime) for name, own in points.items() if own is not None}
    unread = [piece.unread for piece in pieces.values() if piece.unread]
    more = [f"{count(len(unread) - 1, 'more unit')} of the target cannot be read either."] if unread[1:] else []
    is_quantized = any(ops.is_quantizing(node.op) for node in target.lifted.real.nodes)
    formats = _summarize_formats(pieces) or ("the model's own quantization" if is_quantized else "FP32 throughout")
    placed = target.placement, target.lifted.real
    gaps = (*unread[:1], *more, *fallback_gaps(*placed))
    return Setup(emulated, target, formats, runtime.label, unaligned, fallback_notes(*placed), gaps, bool(unread))


def _on_runtime(points: Sequence[Point], runtime: Runtime) -> Sequence[Point]:
    """A runtime that really computes in fp16 decides for itself what can overflow inside its kernels."""
    return tuple(
        point
        for point in points
        if not isinstance(point.rounder, InnerRounder)
        or runtime.widens_fp16
        or overflows_inside(runtime, point.rounder.fact)
    )


def _check_order(model: OnnxFile, target: OnnxFile) -> None:
    def is_low_precision(graph: Graph) -> bool:
        narrow = any(array.dtype == np.float16 and array.size > 1 for array in graph.constants.values())
        return narrow or any(ops.is_quantizing(node.op) for node in graph.nodes)

    if is_low_precision(model.graph) and not is_low_precision(target.graph):
        raise InputError(
            f"The model ({model.label}) is in low precision and the target ({target.label}) is in FP32. "
            "Swap them: the FP32 model comes first, and the other after --target."
        )


def _probe_taps(model: OnnxFile, probe: Batch) -> dict[str, Any]:
    graph = model.graph
    try:
        return Program(graph.nodes, {}, Interpreter(graph.opsets)).run({**graph.constants, **probe.feed}, {})
    except CannotRun as error:
        raise InputError(
            f"The model ({model.label}) does not run on the first sample: {error}. {error.advice or CHECK_THE_DATA}"
        ) from None


def _check_same_model(
    golden: Graph, parts: Sequence[Part], target: OnnxTarget, probe: Batch, taps: Mapping[str, Any], label: str
) -> None:
    try:
        results = target.run_end_to_end(probe)
    except CannotRun as error:
        if error.advice:
            raise InputError(f"The target ({label}) does not run: {error}. {error.advice}") from None
        raise InputError(
            f"The target ({label}) does not run on data that the model takes: {error}. {SAME_MODEL}"
        ) from None
    weighted = [part for part in parts if any(np.ndim(golden.constants.get(name, 0)) > 1 for name in part.main.reads)]
    pieces = [target.counterparts.get(part.unit.name) for part in weighted]
    alike = sum(piece is not None and not piece.has_other_weights for piece in pieces)
    errors = {name: distance(value, taps[golden.outputs[name]]) for name, value in results.items()}
    name = max(errors, key=errors.__getitem__)
    shapes = np.shape(results[name]), np.shape(taps[golden.outputs[name]])
    reshaped = isinstance(results[name], np.ndarray) and shapes[0] != shapes[1]
    weight_count = sum(array.ndim > 1 and array.dtype.kind == "f" for array in golden.constants.values())
    if errors[name] > 0.3 and alike < 0.4 * len(weighted) and (weight_count > 1 or reshaped):
        output = f"has shape {shapes[0]}, not {shapes[1]}" if reshaped else f"is off by rel-L2 {errors[name]:.2g}"
        raise InputError(
            f"The target ({label}) seems to come from another model: only {alike} of the model's {weight_count} "
            f"weights are in it, and its output {name!r} {output}. {SAME_MODEL}"
        )


def _summarize_formats(counterparts: Mapping[str, Counterpart]) -> str:
    """The formats that the target uses, most used first."""
    counts: dict[str, Counter[str]] = {"weights": Counter(), "biases": Counter(), "activations": Counter()}
    points = (point for piece in counterparts.values() for point in piece.points or ())
    for point in (point for point in points if point.owned and point.role != "accumulator"):
        counts[{"weight": "weights", "bias": "biases"}.get(point.role, "activations")][point.label] += 1
    kinds = [
        f"{kind} {' and '.join(label for label, _ in labels.most_common())}"
        for kind, labels in counts.items()
        if labels
    ]
    if unread := sum(piece.points is None for piece in counterparts.values()):
        kinds.append(f"unread quantization in {count(unread, 'unit')}")
    return "; ".join(kinds)


def _unaligned(golden: Graph, parts: Sequence[Part], target: OnnxTarget) -> tuple[Unaligned, ...]:
    by_reason: dict[str, list[str]] = defaultdict(list)
    for part in parts:
        piece = target.counterparts.get(part.unit.name)
        if piece is None:
            by_reason["the target has no tensor that matches them, so they ran only in FP32"] += part.unit.nodes
        elif piece.points is None:
            by_reason["the target's quantization cannot be read here, so it is measured but not emulated"] += (
                part.unit.nodes
            )
    for spec in golden.inputs:
        by_reason["they pass an input on unchanged"] += [node.name for node in golden.passed_on.get(spec.name, ())]
    found = [Unaligned("model", tuple(nodes), reason) for reason, nodes in by_reason.items() if nodes]
    used = {node for cutout in target.cutouts.values() for node in cutout.nodes}
    if unused := [
        n.name for n in target.lifted.real.nodes if n not in used and n.op not in ("Cast", "DequantizeLinear")
    ]:
        found.append(Unaligned("target", tuple(unused), "they lead to no tensor that the model has"))
    return tuple(found)
