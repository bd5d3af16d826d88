"""Reads a recipe, including those that a backend can build into a model, with their options."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import get_args

from emulators.affine import INT8, INT16, UINT8, UINT16, DynamicAffine, IntFormat
from emulators.calibration import Method
from emulators.matching import op_family
from emulators.options import Options, parse_options
from emulators.recipe_files import kept_rules, load_recipe, with_options
from emulators.recipes import LINEAR_OPS, NAMED_RECIPES, Recipe, Rule
from emulators.rounder import Role, Rounder
from tracer.core.errors import InputError, as_input_errors

# What ONNX Runtime's static and dynamic quantizers take by default.
STATIC_OPS = (
    *LINEAR_OPS,
    *("Add", "AveragePool", "BatchNormalization", "Clip", "Concat", "CumSum", "Flatten", "Gather", "GatherElements"),
    *("GlobalAveragePool", "InstanceNormalization", "LayerNormalization", "LeakyRelu", "MaxPool", "Mul", "Pad"),
    *("Relu", "Reshape", "Resize", "Sigmoid", "Slice", "Softmax", "Split", "Squeeze", "TopK", "Transpose"),
    *("Unsqueeze", "Where"),
)
DYNAMIC_OPS = ("MatMul", "Conv", "Gather", "LSTM", "Attention")
WEIGHT_OPS = (*LINEAR_OPS, "Gather")

REDUCED = IntFormat(7, signed=True)
ACTIVATIONS = {format.name: format for format in (UINT8, INT8, UINT16, INT16)}


@dataclass(frozen=True)
class BuildSettings:
    """What a builder needs to know besides the rules."""

    family: str
    min_weight_size: int = 0
    method: Method = "minmax"
    percentile: float = 99.99
    smooth: float = 0  # SmoothQuant's strength
    gptq: bool = False  # whether each weight's rounding makes up for those before it
    accuracy_level: int = 0  # of MatMulNBits; at 4 it rounds each group of its input to int8


def read_recipe(source: str | os.PathLike[str] | Recipe) -> Recipe:
    """A name, a name with options, or a TOML file, including the recipes that are built."""
    if isinstance(source, Recipe):
        return source
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"The recipe is a {type(source).__name__}. Give a name such as 'int8', or a TOML file.")
    with as_input_errors():
        return load_recipe(source, BUILDERS)


def settings_of(recipe: Recipe) -> BuildSettings:
    family, options = parse_options(recipe.base)
    return _read_settings(family, options)


def not_emulated(recipe: Recipe) -> tuple[str, ...]:
    """Returns a sentence for each option that only a built model has."""
    settings = settings_of(recipe)
    options = {"smooth": settings.smooth, "gptq": settings.gptq, "accuracy_level": settings.accuracy_level}
    return tuple(f"{name} is left out, as only a built ONNX model has it." for name in options if options[name])


def _read_settings(family: str, options: Options) -> BuildSettings:
    settings = BuildSettings(family, options.whole("min_weight_size", 0, 0, 2**40))
    if family.endswith("-weights"):
        return replace(settings, accuracy_level=int(options.choice("accuracy_level", ("0", "4"), "0")))
    if family in ("int8", "int8-dynamic"):
        settings = replace(settings, smooth=options.number("smooth", 0))
        if not 0 <= settings.smooth <= 1:
            raise options.error(f"smooth is {settings.smooth:g}. It must be from 0 to 1, such as 0.5.")
    if family != "int8":
        return settings
    method: Method = options.choice(
        "calibration", get_args(Method), "percentile" if options.has("percentile") else "minmax"
    )
    percentile = options.number("percentile", settings.percentile)
    if options.has("percentile") and method != "percentile":
        raise options.error(f"percentile has no meaning for calibration={method}. Leave one of them out.")
    if not 50 < percentile <= 100:
        raise options.error(f"percentile is {percentile:g}. It must be above 50 and at most 100, such as 99.99.")
    return replace(settings, method=method, percentile=percentile, gptq=options.flag("gptq"))


def _chosen_ops(options: Options, default: tuple[str, ...], possible: tuple[str, ...] | None = None) -> tuple[str, ...]:
    ops = options.texts("ops") or default
    for op in ops:
        if possible and not _among((op,), possible):
            raise options.error(f"this recipe cannot quantize {op!r}. Choose ops among: {', '.join(possible)}.")
    return ops


def _among(ops: tuple[str, ...], others: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(op for op in ops if op_family(op) in map(op_family, others))


def _rules(*pairs: tuple[tuple[str, ...], dict[Role, Rounder | None]]) -> tuple[Rule, ...]:
    """A rule without operations would match all of them."""
    return tuple(Rule(rounders, ops=ops) for ops, rounders in pairs if ops)


def _eight_bit_weight(options: Options, per: str) -> DynamicAffine:
    signed = options.choice("weights", ("int8", "uint8"), "int8") == "int8"
    reduced = options.flag("reduce_range")
    if reduced and not signed:
        raise options.error("uint8 weights cannot saturate, so they need no reduce_range. Leave one of them out.")
    axis = -1 if options.choice("per", ("channel", "tensor"), per) == "channel" else None
    return DynamicAffine(REDUCED if reduced else INT8 if signed else UINT8, symmetric=True, axis=axis)


def _static(options: Options) -> Recipe:
    _read_settings("int8", options)
    weight = _eight_bit_weight(options, "channel")
    format = ACTIVATIONS[options.choice("activations", ACTIVATIONS, "uint8")]
    if format == INT8 and not weight.format.signed:
        raise options.error("ONNX Runtime has no kernel for int8 activations with uint8 weights. Change one of them.")
    activation = DynamicAffine(format, options.flag("symmetric"))
    ops = _chosen_ops(options, STATIC_OPS)
    rules = _rules(
        (_among(ops, LINEAR_OPS), {"weight": weight}),
        (ops, {"input": activation, "output": activation, "weight": replace(weight, axis=None)}),
    )
    return Recipe("int8", (*kept_rules(options), *rules), "Static int8 in QDQ form, with calibrated activations")


def _dynamic(options: Options) -> Recipe:
    _read_settings("int8-dynamic", options)
    weight, activation = _eight_bit_weight(options, "tensor"), DynamicAffine(UINT8)
    ops = _chosen_ops(options, DYNAMIC_OPS, DYNAMIC_OPS)
    rules = _rules(
        (_among(ops, ("MatMul", "LSTM", "Attention")), {"input": activation, "weight": weight}),
        (_among(ops, ("Conv",)), {"input": activation, "weight": replace(weight, axis=None)}),
        (_among(ops, ("Gather",)), {"weight": activation}),
    )
    return Recipe(
        "int8-dynamic", (*kept_rules(options), *rules), "int8 weights; activations get their scale at run time"
    )


def _weights(bits: int, options: Options) -> Recipe:
    name = f"int{bits}-weights"
    _read_settings(name, options)
    key = "group_size" if options.has("group_size") else "block"
    per = options.choice("per", ("block", "channel", "tensor"), "block" if bits == 4 or options.has(key) else "channel")
    if options.has(key) and per != "block":
        raise options.error(f"{key} has no meaning with per={per}. Leave one of them out.")
    block_size = options.whole(key, 32, 2, 2**20) if per == "block" else 0
    symmetric = options.flag("symmetric", True)
    weight = DynamicAffine(IntFormat(bits, symmetric), symmetric, None if per == "tensor" else -1, block_size)
    rule = Rule({"weight": weight}, ops=_chosen_ops(options, LINEAR_OPS, WEIGHT_OPS))
    return Recipe(
        name, (*kept_rules(options), rule), f"The weights of MatMuls and Convs in int{bits}; all else in FP32"
    )


def _half(options: Options) -> Recipe:
    recipe = with_options(NAMED_RECIPES["fp16"], options)
    return replace(recipe, rules=(*kept_rules(options), *recipe.rules))


BUILDERS: dict[str, Callable[[Options], Recipe]] = {
    "int8": _static,
    "int8-dynamic": _dynamic,
    "int8-weights": partial(_weights, 8),
    "int4-weights": partial(_weights, 4),
    "fp16": _half,
}
