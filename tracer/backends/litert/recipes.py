"""A recipe on a float .tflite graph: as rounding points to emulate, or as a scheme to write."""

from collections.abc import Mapping

import numpy as np

from emulators.affine import INT16, Affine
from emulators.axes import for_activation, for_weight
from emulators.calibration import Calibrator
from emulators.floats import FP16, FloatRounder
from emulators.recipes import Recipe
from emulators.rounder import Fitting, Rounder
from tracer.backends.litert.graph import MOVES, WEIGHTED, LiteGraph
from tracer.backends.litert.model import LiteModel
from tracer.backends.litert.placement import role_of
from tracer.backends.litert.quantizing import Precision, Scheme, can_be, int8_grid
from tracer.backends.litert.sessions import LiteSession
from tracer.core.errors import CannotRun, InputError, unusable_data
from tracer.core.progress import Progress
from tracer.core.protocols import Point, Setup
from tracer.core.recipes import settings_of
from tracer.data import Dataset

BUILT = ("int8", "int8-dynamic", "int8-weights", "fp16")


def recipe_setup(model: LiteModel, recipe: Recipe) -> Setup:
    """For a model with a unit for each operator."""
    points, written, gaps = dict[str, list[Point]](), dict[str, Rounder](), set[str]()
    for part in model.parts:
        (operator,), unit = part.operators, part.unit
        own = points[unit.name] = []
        for slot, name in enumerate(operator.inputs):
            tensor = model.graph.tensors.get(name)
            if tensor is None or not tensor.is_real or tensor.is_packed or tensor.is_state:
                continue
            if tensor.content is None and (rounder := recipe.rounder(unit.name, unit.op, "input")):
                rounder = for_activation(rounder, -1)
                own.append(Point(name, "input", rounder, owned=written.get(name) != rounder))
            elif tensor.content is not None:
                role, axis = role_of(operator, slot)
                if rounder := recipe.rounder(unit.name, unit.op, role):
                    laid = rounder if len(tensor.shape) < 2 else for_weight(rounder, axis or 0, -1)
                    own.append(Point(name, role, laid, channel_axis=axis))
        if rounder := recipe.rounder(unit.name, unit.op, "output"):
            rounder = for_activation(rounder, -1)
            is_kept = operator.op in MOVES and {point.rounder for point in own} == {rounder}
            for name in (name for name in unit.outputs if model.graph.tensors[name].is_real):
                written[name] = rounder
                own.append(Point(name, "output", rounder, owned=not is_kept))
        if operator.bodies and own:
            gaps.add("Nothing is rounded inside the bodies of WHILE and IF.")
        if operator.op in WEIGHTED and recipe.arithmetic(unit.name, unit.op):
            gaps.add("The matrix products are summed in FP32, not as the recipe says.")
    return Setup(points, None, recipe.name, "none: emulated only", not_checked=tuple(sorted(gaps)))


def calibrate(graph: LiteGraph, recipe: Recipe, data: Dataset, progress: Progress) -> dict[str, Affine]:
    """Returns a grid in int8 for every activation."""
    settings = settings_of(recipe)
    names = [name for name in (*graph.inputs.values(), *graph.producers) if graph.tensors[name].is_real]
    ranges = {name: Calibrator(settings.method, percentile=settings.percentile) for name in names}
    session = LiteSession.of(graph, graph.operators, [name for name in names if name in graph.producers])
    batches = data.split(range(len(data)), 1)
    for done, samples in enumerate(batches):
        progress("Calibrating", done, len(batches))
        given = data.load(samples).feed
        feed = {tensor: given[name] for name, tensor in graph.inputs.items()}
        try:
            values = feed | session.run(feed)
        except CannotRun as error:
            raise unusable_data(map(data.position, samples), error) from None
        for name, calibrator in ranges.items():
            calibrator.update(values[name])
    return {name: int8_grid(*calibrator.range()) for name, calibrator in ranges.items()}


def scheme_of(
    model: LiteModel, graph: LiteGraph, recipe: Recipe, grids: Mapping[str, Affine]
) -> tuple[Scheme, list[str]]:
    """Returns the scheme, and the units that have no kernel for it. `graph` is the model's, with its fusions."""
    settings, units = settings_of(recipe), {tap: unit for unit in model.units for tap in unit.outputs}
    if unknown := [name for name in ("smooth", "gptq", "accuracy_level") if getattr(settings, name)]:
        raise InputError(f"The option {unknown[0]} is for ONNX models. Leave it out of the recipe.")
    precisions, weights, left = dict[str, Precision](), dict[str, tuple[Rounder, np.ndarray]](), []
    for operator in graph.operators:
        last = model.graph.producers[operator.outputs[0]]
        unit = units[last.outputs[0] if last.op == operator.op else last.inputs[0]]
        # A recipe's lists of operators are ONNX's, so those that it does not know follow its MatMuls.
        op = (
            unit.op
            if recipe.rule(unit.name, unit.op, "input") or recipe.rule(unit.name, unit.op, "weight")
            else "MatMul"
        )
        activations = recipe.rounder(unit.name, op, "input")
        precision: Precision = "float"
        if settings.family == "int8" and activations is not None:
            precision = "int16" if activations.significant_bits == INT16.bits else "int8"
        elif settings.family == "int8-dynamic" and activations is not None and can_be(graph, operator, "hybrid"):
            precision = "hybrid"
        if not can_be(graph, operator, precision):
            left += [unit.name] if any(graph.tensors[name].is_real for name in operator.outputs) else []
            precision = "float"
        precisions[operator.outputs[0]] = precision
        for slot, name in enumerate(operator.inputs):
            tensor = graph.tensors.get(name)
            if tensor is None or tensor.content is None or not tensor.is_real or tensor.is_packed:
                continue
            role, axis = role_of(operator, slot)
            rounder, values = recipe.rounder(unit.name, op, role), tensor.values()
            if rounder == FloatRounder(FP16):
                weights[name] = rounder, values
            elif isinstance(rounder, Fitting) and axis is not None and values.size >= settings.min_weight_size:
                if rounder.encoding.block_size:
                    raise InputError(
                        "Weights with a scale for each group cannot be written for LiteRT. Give per=channel."
                    )
                weights[name] = for_weight(rounder, axis % values.ndim, -1).fit(values), values
    return Scheme(precisions, grids, weights), left
