"""Rounders as a recipe spells them, such as "fp16:rounding=truncate" or "int4:block=32", and back."""

from collections.abc import Mapping
from dataclasses import replace
from typing import get_args

from emulators.affine import INT4, INT8, INT16, UINT4, UINT8, UINT16, DynamicAffine, IntFormat
from emulators.blocks import BlockFloat, Microscaled, Nvfp4, Packing, ScaleRule
from emulators.codebook import NF4, Codebook
from emulators.floats import BF16, E2M1, E3M2, E4M3, FORMAT_OF_DTYPE, FP16, TF32, FloatFormat, FloatRounder, Rounding
from emulators.granularity import WHOLE_AXIS
from emulators.options import Options, RecipeError, look_up, parse_options, plain, unknown
from emulators.rounder import Rounder
from emulators.scaled import DynamicScaledFloat
from emulators.two_term import TwoTerm

FLOAT_FORMATS = {format.name: format for format in (TF32, *FORMAT_OF_DTYPE.values())}

_FLOAT_ALIASES = {"bfloat16": BF16, "float16": FP16, "half": FP16} | {
    name.partition("-")[2]: format for name, format in FLOAT_FORMATS.items() if "-" in name
}
_INT_FORMATS = {format.name: format for format in (INT4, UINT4, INT8, UINT8, INT16, UINT16)} | {
    format.name: format for bits in (2, 3, 5, 6, 7) for format in (IntFormat(bits, True), IntFormat(bits, False))
}
_MX_ELEMENTS = {"mxfp8": E4M3, "mxfp6": E3M2, "mxfp4": E2M1}
_BLOCK_FLOAT_BITS = {"bfloat8_b": 8, "bfloat4_b": 4}
_EXACT = ("fp32", "float32")
_LARGEST_BLOCK = 2**20

BUILT_IN_NAMES = (
    *_EXACT,
    *FLOAT_FORMATS,
    *_FLOAT_ALIASES,
    *_INT_FORMATS,
    *_MX_ELEMENTS,
    "nvfp4",
    NF4.name,
    *_BLOCK_FLOAT_BITS,
)


def parse_rounder(text: str, formats: Mapping[str, FloatFormat] | None = None, where: str = "") -> Rounder | None:
    """None is FP32. `formats` are the user's own, by name."""
    name, options = parse_options(text, where)
    rounder = _build(name, options, {**FLOAT_FORMATS, **_FLOAT_ALIASES, **(formats or {})})
    options.finish()
    return rounder


def with_cast_options(rounder: FloatRounder, options: Options) -> FloatRounder:
    return replace(with_element_options(rounder, options), saturate=options.flag("saturate", rounder.saturate))


def with_element_options(rounder: FloatRounder, options: Options) -> FloatRounder:
    """An MX element always saturates, so it has no option for that."""
    return FloatRounder(
        rounder.format,
        options.choice("rounding", get_args(Rounding), rounder.rounding),
        rounder.saturate,
        options.flag("flush_to_zero", rounder.flush_to_zero),
    )


def _build(name: str, options: Options, floats: Mapping[str, FloatFormat]) -> Rounder | None:
    if plain(name) in _EXACT:
        return None
    if format := look_up(name, floats):
        return _float(format, options)
    if integers := look_up(name, _INT_FORMATS):
        symmetric = options.flag("symmetric", integers.signed)
        return DynamicAffine(integers, symmetric, *_granularity(options), options.flag("full_range", False))
    if plain(name) == NF4.name:
        return replace(NF4, block_size=options.whole("block", NF4.block_size, 1, _LARGEST_BLOCK))
    if element := look_up(name, _MX_ELEMENTS):
        return Microscaled(
            with_element_options(FloatRounder(floats[options.choice("element", floats, element.name)]), options),
            options.whole("block", 32, 1, _LARGEST_BLOCK),
            options.choice("scale", get_args(ScaleRule), "floor"),
        )
    if plain(name) == "nvfp4":
        return Nvfp4(options.whole("block", 16, 1, _LARGEST_BLOCK))
    if bits := look_up(name, _BLOCK_FLOAT_BITS):
        packing: Packing = options.choice("packing", get_args(Packing), "host")
        return BlockFloat(bits, packing, options.whole("block", 16, 1, _LARGEST_BLOCK))
    known = (name for name in (*BUILT_IN_NAMES, *floats) if name not in _FLOAT_ALIASES)
    raise options.error(unknown("format", name, known))


def _float(format: FloatFormat, options: Options) -> Rounder:
    scaled = options.has("per") | options.has("block")
    rounder = with_cast_options(FloatRounder(format, saturate=scaled), options)
    if options.whole("terms", 1, 1, 2) == 2:
        if scaled:
            raise options.error("two terms cannot have a scale. Leave out terms, or per and block.")
        return TwoTerm(rounder)
    return DynamicScaledFloat(rounder, *_granularity(options)) if scaled else rounder


def _granularity(options: Options) -> tuple[int | None, int]:
    """The axis and the block size. The last axis stands in until a front end gives the real one."""
    block_size = options.whole("block", 0, 1, _LARGEST_BLOCK)
    per = options.choice("per", ("tensor", "channel", "row", "block"), "block" if block_size else "tensor")
    if (per == "block") != bool(block_size):
        raise options.error("give either per=tensor, per=channel or per=row, or a size such as block=32.")
    return (None if per == "tensor" else -1), (WHOLE_AXIS if per == "row" else block_size)


def spell_rounder(rounder: Rounder | None, formats: dict[str, FloatFormat]) -> str:
    """The text that `parse_rounder` reads as this rounder. A format that is not built in is added to `formats`."""
    name, options = _spelling(rounder, formats)
    text = f"{name}:{','.join(f'{key}={str(value).lower()}' for key, value in options.items())}" if options else name
    if rounder is not None and (not name or parse_rounder(text, formats) != rounder):
        raise RecipeError(
            f"A recipe file cannot hold {rounder.label}: it has no fixed scales or axes. "
            "Use a format that takes its scale from the values, on its default axis."
        )
    return text


def _spelling(rounder: Rounder | None, formats: dict[str, FloatFormat]) -> tuple[str, dict[str, object]]:
    match rounder:
        case None:
            return "fp32", {}
        case FloatRounder(format, rounding, saturate, flush_to_zero):
            if FLOAT_FORMATS.get(format.name) != format:
                formats.setdefault(format.name, format)
            settings = {"rounding": rounding, "saturate": saturate, "flush_to_zero": flush_to_zero}
            return format.name, {key: value for key, value in settings.items() if value not in ("even", False)}
        case TwoTerm(high):
            name, options = _spelling(high, formats)
            return name, options | {"terms": 2}
        case DynamicScaledFloat(element, axis, block_size):
            name, options = _spelling(element, formats)
            return name, options | {"saturate": element.saturate} | _spell_granularity(axis, block_size)
        case DynamicAffine(integers, symmetric, axis, block_size, full_range):
            options = {"symmetric": symmetric} | _spell_granularity(axis, block_size)
            return integers.name, options | ({"full_range": True} if full_range else {})
        case Codebook(name, _, _, block_size):
            return name, {"block": block_size}
        case Microscaled(element, block_size, scale_rule):
            name, options = _spelling(element, formats)
            family = f"mx{name[:3]}" if f"mx{name[:3]}" in _MX_ELEMENTS else "mxfp8"
            return family, {"element": name, "block": block_size, "scale": scale_rule} | options
        case Nvfp4(block_size):
            return "nvfp4", {"block": block_size}
        case BlockFloat(bits, packing, block_size):
            return f"bfloat{bits}_b", {"packing": packing, "block": block_size}
    return "", {}


def _spell_granularity(axis: int | None, block_size: int) -> dict[str, object]:
    if axis is None:
        return {"per": "tensor"}
    if block_size == WHOLE_AXIS:
        return {"per": "row"}
    return {"block": block_size} if block_size else {"per": "channel"}
