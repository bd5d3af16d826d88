"""Applies a recipe to a model, and turns whatever goes wrong into one clear error."""

import onnx_ir as ir

from emulators.recipes import Recipe
from tracer.backends.onnx.graph.ops import is_quantizing
from tracer.backends.onnx.graph.writing import tidy, weights_in
from tracer.backends.onnx.quantize.half import convert_to_half
from tracer.backends.onnx.quantize.omissions import unrounded_products
from tracer.backends.onnx.quantize.preparing import prepare
from tracer.backends.onnx.quantize.ranges import Ranges
from tracer.backends.onnx.quantize.selecting import Selection, check_rules
from tracer.backends.onnx.quantize.smoothing import smooth
from tracer.backends.onnx.quantize.weights import quantize_weights
from tracer.core.errors import BrokenModel, CannotRun, InputError
from tracer.core.recipes import BuildSettings, settings_of


def converted(model: ir.Model, recipe: Recipe, calibration: Ranges) -> tuple[ir.Model, tuple[str, ...]]:
    """Takes `model` apart. Also says what stays in FP32 against the recipe."""
    check_rules(model, recipe)
    try:
        prepare(model)
        before = _count_roundings(model)
        model, omitted = _convert(model, recipe, calibration)
        tidy(model)
    except InputError:
        raise
    except Exception as error:  # the quantizers raise every kind, and bare assertions
        reason = " ".join(str(error).split()).rstrip(".")
        if not isinstance(error, CannotRun):
            reason = f"the quantizer failed with {type(error).__name__}: {reason}"
        raise BrokenModel(f"The recipe {recipe.name} cannot be built: {reason}.", "build", reason) from error
    if _count_roundings(model) == before and not omitted:
        raise InputError(
            f"The recipe {recipe.name} changes nothing in this model: it has no FP32 node that the recipe takes. "
            "Check its ops, keep and min_weight_size, or choose another recipe."
        )
    return model, omitted


def _convert(model: ir.Model, recipe: Recipe, calibration: Ranges) -> tuple[ir.Model, tuple[str, ...]]:
    settings = settings_of(recipe)
    selection = Selection(recipe, settings.min_weight_size)
    if settings.family == "fp16":
        return model, convert_to_half(model, selection)
    model = _quantized(model, selection, settings, calibration)
    tidy(model)
    return model, unrounded_products(model, selection, is_static=settings.family == "int8")


def _quantized(model: ir.Model, selection: Selection, settings: BuildSettings, calibration: Ranges) -> ir.Model:
    if settings.family.endswith("-weights"):
        return quantize_weights(model, selection, settings.accuracy_level)
    if settings.smooth:
        smooth(model, selection, settings.smooth, calibration)
    # ONNX Runtime's quantizers take a while to import.
    from tracer.backends.onnx.quantize.dynamic import quantize_dynamic
    from tracer.backends.onnx.quantize.static import quantize_static

    if settings.family == "int8-dynamic":
        return quantize_dynamic(model, selection)
    return quantize_static(model, selection, settings, calibration)


def _count_roundings(model: ir.Model) -> int:
    half, nodes = ir.DataType.FLOAT16, model.graph.all_nodes()
    rounding = sum(
        is_quantizing(n.op_type) or (n.op_type == "Cast" and n.attributes["to"].value == half) for n in nodes
    )
    return rounding + sum(tensor.dtype == half for tensor in weights_in(model))
