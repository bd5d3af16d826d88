"""Puts an FP32 graph and a target, or a recipe, together as a Model and a Setup."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from emulators.recipes import Recipe
from reports.records.trace import Unaligned
from tracer.backends.onnx.align.differences import distance
from tracer.backends.onnx.align.lifted_runner import LiftedRunner
from tracer.backends.onnx.align.lifting import lift
from tracer.backends.onnx.align.matching import match_tensors
from tracer.backends.onnx.align.placement import Counterpart, Placer
from tracer.backends.onnx.align.target import OnnxTarget
from tracer.backends.onnx.golden.model import OnnxModel
from tracer.backends.onnx.golden.parts import Part, cut
from tracer.backends.onnx.golden.program import Program
from tracer.backends.onnx.golden.recipe_points import recipe_points
from tracer.backends.onnx.golden.weights import WeightCache
from tracer.backends.onnx.graph import ops
from tracer.backends.onnx.graph.graph import Graph
from tracer.backends.onnx.opening.file import OnnxFile
from tracer.backends.onnx.runtimes.crashes import refuse_fp16_crash
from tracer.backends.onnx.runtimes.interpreter import Interpreter
from tracer.backends.onnx.runtimes.protocols import Compiled, Runtime
from tracer.backends.onnx.runtimes.sessions import make_model
from tracer.core.errors import CannotRun, InputError
from tracer.core.protocols import Batch, Setup

_SAME_MODEL = "Pass the FP32 model that this target was made from."


def with_recipe(model: OnnxFile, recipe: Recipe) -> tuple[OnnxModel, Setup]:
    graph = model.graph
    parts = cut(graph, graph.producers, {})
    setup = Setup(recipe_points(graph, parts, recipe), None, recipe.name, "none: emulated only", notes=_notes(model))
    return OnnxModel(graph, parts, Interpreter(graph.opsets), WeightCache(graph.weight_bytes)), setup


def with_target(model: OnnxFile, target: OnnxFile, probe: Batch, runtime: Runtime) -> tuple[OnnxModel, Setup]:
    golden = model.graph
    _check_order(model, target)
    inputs = pair_names("input", [s.name for s in target.graph.inputs], [s.name for s in golden.inputs], target)
    outputs = pair_names("output", list(target.graph.outputs), list(golden.outputs), target)
    interpreter, cache = Interpreter(golden.opsets), WeightCache(golden.weight_bytes)
    with ThreadPoolExecutor(2) as helper:  # sessions are made without the interpreter's lock
        whole = helper.submit(load_whole, target, runtime)
        taps = _probe_taps(model, interpreter, probe)
        try:
            runner = LiftedRunner(lift(target.graph, {n for n in inputs if golden.is_float(inputs[n])}), cache)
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
        onnx_target = OnnxTarget(runner, counterparts, session, inputs, outputs, runtime, target)
        checked = helper.submit(_check_same_model, golden, parts, onnx_target, probe, taps, target.label)
        probed = [at for at, part in enumerate(parts) if taps.keys() >= {*part.unit.inputs, *part.unit.outputs}]
        list(helper.map(lambda at: onnx_target.prepare(onnx_model.step(at, taps)), probed))
    checked.result()
    # A unit that the target lacks is computed inside others there, and loses nothing of its own.
    points = {
        part.unit.name: counterparts[part.unit.name].points if part.unit.name in counterparts else () for part in parts
    }
    setup = Setup(
        {name: unit_points for name, unit_points in points.items() if unit_points is not None},
        onnx_target,
        summarize_formats(counterparts),
        runtime.label,
        _unaligned(golden, parts, onnx_target),
        _notes(model),
    )
    return onnx_model, setup


def load_whole(target: OnnxFile, runtime: Runtime) -> Compiled:
    try:
        if np.dtype(np.float16) in target.graph.dtypes.values():
            refuse_fp16_crash(target.runnable, {node.op for node in target.graph.nodes}, runtime, target.folder)
        return runtime.load(target.runnable, inspect=True, folder=target.folder)
    except CannotRun as error:
        raise InputError(
            f"The target ({target.label}) does not load{_failing_node(target, str(error), runtime)}: {error}. "
            "Mend or convert it again; a format that this runtime lacks, such as bf16, can be emulated with --recipe."
        ) from None


def _failing_node(target: OnnxFile, message: str, runtime: Runtime) -> str:
    """Where the runtime's message names no node, the first one that does not load by itself."""
    graph = target.graph
    if any(f"'{node.name}'" in message or f"({node.name})" in message for node in graph.nodes):
        return ""
    tried = set()
    for node in graph.nodes:
        if node.is_merge or not all(name in graph.dtypes for name in node.reads):
            continue
        kind = node.op, node.settings, tuple(graph.dtypes[name] for name in node.reads)
        if kind not in tried:
            tried.add(kind)
            examples = {name: np.empty(0, graph.dtypes[name]) for name in node.reads}
            try:
                runtime.load(make_model([node], {}, examples, node.writes, graph.opsets, ranks=False))
            except CannotRun:
                return f" at node {node.name!r} ({node.op})"
    return ""


def _notes(model: OnnxFile) -> tuple[str, ...]:
    noise = "The model has random nodes. Every run, the target's too, got the same fixed noise in their place."
    return (noise,) if model.has_noise else ()


def _check_order(model: OnnxFile, target: OnnxFile) -> None:
    def is_low_precision(graph: Graph) -> bool:
        narrow = any(array.dtype == np.float16 and array.size > 1 for array in graph.constants.values())
        return narrow or any(ops.is_quantizing(node.op) for node in graph.nodes)

    if is_low_precision(model.graph) and not is_low_precision(target.graph):
        raise InputError(
            f"The model ({model.label}) is in low precision and the target ({target.label}) is in FP32. "
            "Swap them: the FP32 model comes first, and the other after --target."
        )


def pair_names(kind: str, theirs: Sequence[str], ours: Sequence[str], target: OnnxFile) -> dict[str, str]:
    """The model's name for each of the target's inputs or outputs: the same name, or else the same place."""
    pairs = {name: name for name in theirs if name in ours}
    left, spare = [name for name in theirs if name not in pairs], [name for name in ours if name not in pairs]
    if len(left) == len(spare):
        return pairs | dict(zip(left, spare, strict=True))
    if not left or (kind == "output" and pairs):
        return pairs
    raise InputError(
        f"The target ({target.label}) seems to come from another model: its {kind}s are {', '.join(theirs)}, "
        f"and the model's are {', '.join(ours)}. {_SAME_MODEL}"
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
        results = target.run_untouched(probe)
    except CannotRun as error:
        raise InputError(
            f"The target ({label}) does not run on data that the model takes: {error}. {_SAME_MODEL}"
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
            f"weights are in it, and its output {name!r} {output}. {_SAME_MODEL}"
        )


def summarize_formats(counterparts: Mapping[str, Counterpart]) -> str:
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
