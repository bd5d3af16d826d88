"""Puts an FP32 graph and a target, or a recipe, together as a Model and a Setup."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from emulators.recipes import Recipe
from reports.records.trace import Unaligned
from tracer.backends.onnx.align.boundary import SAME_MODEL, pair_boundary, partners
from tracer.backends.onnx.align.differences import distance
from tracer.backends.onnx.align.lifted_runner import LiftedRunner
from tracer.backends.onnx.align.lifting import lift
from tracer.backends.onnx.align.matching import match_tensors
from tracer.backends.onnx.align.placement import Counterpart, Placer
from tracer.backends.onnx.align.target import OnnxTarget
from tracer.backends.onnx.align.whole import load_whole
from tracer.backends.onnx.golden.model import OnnxModel
from tracer.backends.onnx.golden.parts import Part, cut
from tracer.backends.onnx.golden.program import Program
from tracer.backends.onnx.golden.recipe_points import recipe_points
from tracer.backends.onnx.golden.weights import WeightCache
from tracer.backends.onnx.graph import ops
from tracer.backends.onnx.graph.graph import Graph
from tracer.backends.onnx.opening.file import OnnxFile
from tracer.backends.onnx.runtimes.interpreter import Interpreter
from tracer.backends.onnx.runtimes.protocols import Runtime
from tracer.core.errors import CannotRun, InputError
from tracer.core.protocols import Batch, Setup, Unit


def with_recipe(model: OnnxFile, recipe: Recipe) -> tuple[OnnxModel, Setup]:
    graph = model.graph
    parts = cut(graph, graph.producers, {})
    setup = Setup(recipe_points(graph, parts, recipe), None, recipe.name, "none: emulated only")
    return OnnxModel(graph, parts, Interpreter(graph.opsets), WeightCache(graph.weight_bytes)), setup


def with_target(model: OnnxFile, target: OnnxFile, probe: Batch, runtime: Runtime) -> tuple[OnnxModel, Setup]:
    golden = model.graph
    _check_order(model, target)
    boundary = pair_boundary(target, model.inputs, model.outputs)
    inputs, outputs = partners(boundary.inputs), partners(boundary.outputs)
    interpreter, cache = Interpreter(golden.opsets), WeightCache(golden.weight_bytes)
    with ThreadPoolExecutor(2) as helper:  # sessions are made without the interpreter's lock
        whole = helper.submit(load_whole, target, runtime, inspect=True)
        taps = _probe_taps(model, interpreter, probe)
        try:
            runner = LiftedRunner(lift(target.graph, {n for n in inputs if golden.is_float(inputs[n])}, golden), cache)
            pairs = match_tensors(golden, runner, taps, inputs, outputs)
        finally:
            session = whole.result()  # why a target does not load says more than why it cannot be read
        lifted = runner.lifted.graph
        also_reads = {
            tap: [pairs[name] for name in lifted.region([base], pairs.__contains__)[1]] for base, tap in pairs.items()
        }
        parts = cut(golden, set(pairs.values()), also_reads)
        onnx_model = OnnxModel(golden, parts, interpreter, cache)
        helper.submit(onnx_model.prepare, taps)
        placer = Placer(golden, runner, pairs, taps)
        counterparts = {part.unit.name: piece for part in parts if (piece := placer.place(part)) is not None}
        onnx_target = OnnxTarget(runner, counterparts, session, boundary, runtime, target)
        checked = helper.submit(_check_same_model, golden, parts, onnx_target, probe, taps, target.label)
        probed = [at for at, part in enumerate(parts) if taps.keys() >= {*part.unit.inputs, *part.unit.outputs}]
        list(helper.map(lambda at: onnx_target.prepare(onnx_model.step(at, taps)), probed))
    checked.result()
    return onnx_model, setup_of(onnx_model.units, onnx_target, runtime, _unaligned(golden, parts, onnx_target))


def setup_of(units: Sequence[Unit], target: OnnxTarget, runtime: Runtime, unaligned: tuple[Unaligned, ...]) -> Setup:
    pieces = target.counterparts
    # A unit that the target lacks is computed inside others there, and loses nothing of its own.
    points = {unit.name: pieces[unit.name].points if unit.name in pieces else () for unit in units}
    emulated = {name: unit_points for name, unit_points in points.items() if unit_points is not None}
    return Setup(emulated, target, _summarize_formats(pieces), runtime.label, unaligned)


def _check_order(model: OnnxFile, target: OnnxFile) -> None:
    def is_low_precision(graph: Graph) -> bool:
        narrow = any(array.dtype == np.float16 and array.size > 1 for array in graph.constants.values())
        return narrow or any(ops.is_quantizing(node.op) for node in graph.nodes)

    if is_low_precision(model.graph) and not is_low_precision(target.graph):
        raise InputError(
            f"The model ({model.label}) is in low precision and the target ({target.label}) is in FP32. "
            "Swap them: the FP32 model comes first, and the other after --target."
        )


def _probe_taps(model: OnnxFile, interpreter: Interpreter, probe: Batch) -> dict[str, Any]:
    try:
        return Program(model.graph.nodes, {}, interpreter).run({**model.graph.constants, **probe.feed}, {})
    except CannotRun as error:
        raise InputError(
            f"The model ({model.label}) does not run on the first sample: {error}. Check that the data is this model's."
        ) from None


def _check_same_model(
    golden: Graph, parts: Sequence[Part], target: OnnxTarget, probe: Batch, taps: Mapping[str, Any], label: str
) -> None:
    try:
        results = target.run_end_to_end(probe)
    except CannotRun as error:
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
    for point in (point for piece in counterparts.values() for point in piece.points or () if point.owned):
        counts[{"weight": "weights", "bias": "biases"}.get(point.role, "activations")][point.label] += 1
    kinds = [
        f"{kind} {' and '.join(label for label, _ in labels.most_common())}"
        for kind, labels in counts.items()
        if labels
    ]
    return "; ".join(kinds) or "FP32 throughout"


def _unaligned(golden: Graph, parts: Sequence[Part], target: OnnxTarget) -> tuple[Unaligned, ...]:
    by_reason: dict[str, list[str]] = defaultdict(list)
    for part in parts:
        piece = target.counterparts.get(part.unit.name)
        if piece is None:
            by_reason["the target has no tensor that matches them, so only golden ran them"] += part.unit.nodes
        elif piece.points is None:
            by_reason["the target rounds inside one operator here, so it is measured but not emulated"] += (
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
