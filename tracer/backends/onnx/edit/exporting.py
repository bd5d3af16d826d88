"""A plan in the terms of the tools that make targets: a named recipe, and ONNX Runtime's own settings."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from emulators.affine import Affine, DynamicAffine
from emulators.floats import FP16, FloatRounder
from emulators.recipes import ROLES, Recipe, Rule
from emulators.rounder import Role, Rounder
from reports.records.plan import ToolSettings
from reports.text import abridged
from tracer.backends.onnx.edit.editor import NodePairing
from tracer.core.protocols import Point
from tracer.planning.groups import Fix, Revision

Family = Literal["int8", "int8-dynamic", "weights", "fp16"]

_CALLS: dict[Family, str] = {
    "int8": "onnxruntime.quantization.quantize_static(..., **settings)",
    "int8-dynamic": "onnxruntime.quantization.quantize_dynamic(..., **settings)",
    "weights": "onnxruntime.quantization.matmul_nbits_quantizer.MatMulNBitsQuantizer(..., **settings)",
    "fp16": "onnxruntime.transformers.float16.convert_float_to_float16(..., **settings)",
}
_NAMED = 4


def _points(pairing: NodePairing, *roles: str) -> list[Point]:
    return [point for points in pairing.points.values() for point in points if point.role in roles]


def _commonest(values: Iterable[Any]) -> Any:
    return next((value for value, _ in Counter(values).most_common(1)), None)


def family_of(pairing: NodePairing) -> Family | None:
    activations = [point.rounder for point in _points(pairing, "input", "output")]
    if any(isinstance(rounder, Affine) for rounder in activations):
        return "int8"
    if any(isinstance(rounder, DynamicAffine) and not rounder.block_size for rounder in activations):
        return "int8-dynamic"
    if any(isinstance(point.rounder, Affine) for point in _points(pairing, "weight")):
        return "weights"
    return "fp16" if FloatRounder(FP16) in activations else None


def nearest_recipe(pairing: NodePairing) -> str | None:
    """The named recipe that builds a target most like this one."""
    family = family_of(pairing)
    weights = [
        p.rounder for p in _points(pairing, "weight") if p.channel_axis is not None and isinstance(p.rounder, Affine)
    ]
    if family in (None, "fp16") or not weights:
        return "fp16" if family == "fp16" else None
    format, block = _commonest(w.format for w in weights), _commonest(w.block_size for w in weights)
    per = "per=tensor" if _commonest(w.axis is None for w in weights) else "per=channel"
    parts = [part for unit, part in pairing.parts.items() if _is_quantized(pairing.points.get(unit, ()))]
    if family == "weights":
        return f"int{4 if format.bits <= 4 else 8}-weights:{f'block={block}' if block else per}"
    options = f"{per},weights={'int8' if format.signed else 'uint8'}"
    if family == "int8-dynamic":
        return f"int8-dynamic:{options}"
    rounders = (point.rounder for point in _points(pairing, "input", "output"))
    activations = _commonest(rounder.format.name for rounder in rounders if isinstance(rounder, Affine))
    ops = "+".join(sorted({node.op for part in parts for node in part.nodes if node.op.isalnum()}))
    return f"int8:{options},activations={activations},ops={ops}"


def exceptions(pairing: NodePairing, base: Recipe) -> tuple[Rule, ...]:
    """Rules for the units that the target treats otherwise than its nearest recipe would."""
    units: dict[tuple[tuple[Role, Rounder | None], ...], set[str]] = defaultdict(set)
    for name, points in pairing.points.items():
        node = pairing.parts[name].main
        usual = base.rounder(name, node.op, "weight")
        has_weight = any(np.ndim(pairing.golden.constants.get(read, 0)) > 1 for read in node.reads)
        if isinstance(usual, FloatRounder) and not points and all(map(pairing.golden.is_float, node.writes)):
            units[tuple((role, None) for role in ROLES)].add(name)
        elif usual and has_weight and name in pairing.pieces and all(point.role != "weight" for point in points):
            units[("input", None), ("weight", None), ("bias", None)].add(name)
        for point in points:
            if (
                point.role in ("input", "output")
                and isinstance(point.rounder, Affine)
                and point.rounder.format.bits > 8
            ):
                units[((point.role, DynamicAffine(point.rounder.format)),)].add(name)
    return tuple(Rule(dict(rounders), units=frozenset(names)) for rounders, names in units.items())


def _is_quantized(points: Sequence[Point]) -> bool:
    roles = {point.role for point in points}
    return "output" in roles and len(roles) > 1


def _runs_in_fp32(pairing: NodePairing, unit: str) -> bool:
    outputs = pairing.pieces[unit].outputs
    return any(map(pairing.lifted.graph.is_float, outputs)) and pairing.lifted.born_rounded.isdisjoint(outputs)


def settings_for(pairing: NodePairing, fixes: Sequence[Fix], revision: Revision) -> ToolSettings | None:
    family = family_of(pairing)
    if family is None or not fixes:
        return None
    if any(fix.remedy in ("int8", "dynamic") for fix in fixes):  # no one tool mixes these
        return None
    opened = {unit for unit, points in revision.points.items() if None in points} | revision.in_float
    if family == "fp16":  # the converter starts from the FP32 model, and must be told of all that stays so
        opened |= {unit for unit in pairing.pieces if _runs_in_fp32(pairing, unit)}
    nodes = [node for unit, part in pairing.parts.items() if unit in opened for node in part.nodes]
    names = [node.name for node in nodes]
    if family == "int8-dynamic":  # it turns a Gemm into a MatMul of another name first
        names += [f"{node.name}_MatMul" for node in nodes if node.op == "Gemm"]
    key = "node_block_list" if family == "fp16" else "nodes_to_exclude"
    lines = ["settings = {", f'    "{key}": [', *(f"        {name!r}," for name in names), "    ],"]
    gaps = _gaps(pairing, family, opened, revision)
    if any(node.name in node.writes for node in nodes):
        gaps.append("A node without a name is listed under its output's. Give it that name in the model first.")
    remedied = [fix for fix in fixes if fix.remedy != "float"]
    if remedied and family == "int8":
        overrides = [f"            {line}," for fix in remedied for line in _overrides(fix)]
        wide = ['        "UseQDQContribOps": True,'] if any(fix.remedy == "16bit" for fix in remedied) else []
        lines = ["import numpy as np", "from onnxruntime.quantization import QuantType", "", *lines]
        lines += [
            '    "extra_options": {',
            *wide,
            '        "TensorQuantOverrides": {',
            *overrides,
            "        },",
            "    },",
        ]
    elif remedied:
        lines = ["from onnxruntime.quantization import QuantType", "", *lines, '    "weight_type": QuantType.QUInt8,']
        lines += ['    "per_channel": True,'] * any(fix.remedy == "per_channel" for fix in remedied)
        gaps.append("This quantizer cannot treat single weights differently, so these settings change all of them.")
    return ToolSettings(tool=_CALLS[family], code="\n".join([*lines, "}"]) + "\n", gaps=tuple(gaps))


def _overrides(fix: Fix) -> Iterable[str]:
    for point in fix.replacements.values():
        rounder = point.rounder
        assert isinstance(rounder, Affine)
        kind = f'"quant_type": QuantType.Q{"Int" if rounder.format.signed else "UInt"}{rounder.format.bits}'
        if fix.remedy == "range":
            grid = rounder.grid(np.zeros(1, np.float32))
            entry = f'"rmin": np.float32({grid.low.item():.9g}), "rmax": np.float32({grid.high.item():.9g})'
        elif fix.remedy == "16bit":
            entry = kind
        else:
            entry = f'{kind}, "symmetric": True' + (f', "axis": {rounder.axis}' if rounder.axis is not None else "")
        yield f"{point.tensor!r}: [{{{entry}}}]"


def _gaps(pairing: NodePairing, family: Family, opened: set[str], revision: Revision) -> list[str]:
    units = [part.unit for name, part in pairing.parts.items() if name in opened]
    gaps = []
    written = {tap for unit in units for tap in unit.outputs}
    if family == "fp16" and any(not written.isdisjoint(unit.inputs) for unit in units):
        gaps.append(
            "The converter casts to fp16 and back between two nodes of its block list, which brings the fault back. "
            "Remove those pairs of Casts afterwards, or ship the written model."
        )
    weighted = [
        u.name
        for u in units
        if any(p.role == "weight" and p.channel_axis is not None for p in pairing.points.get(u.name, ()))
    ]
    if family != "fp16" and (extra := [name for name in weighted if name not in revision.in_float]):
        gaps.append(
            "The quantizer leaves a tensor in float only if every node at it is excluded. So these keep float weights "
            f"too, and the model is larger than the written one: {abridged(extra, _NAMED)}."
        )
    if family == "int8" and weighted:
        gaps.append(
            "A default session quantizes an excluded Conv or Gemm again. Load that model with "
            'InferenceSession(..., disabled_optimizers=["WeightBiasQuantization"]).'
        )
    if family == "int8" and (shared := _shared_inputs(pairing, opened, revision)):
        gaps.append(f"Other readers keep these quantized, for the excluded nodes too: {abridged(shared, _NAMED)}.")
    return gaps


def _shared_inputs(pairing: NodePairing, opened: set[str], revision: Revision) -> list[str]:
    freed = {
        was.tensor
        for unit, points in revision.points.items()
        for was, now in zip(pairing.points[unit], points, strict=True)
        if was.role == "input" and now is None
    }
    others = (point for unit, points in pairing.points.items() if unit not in opened for point in points)
    return sorted({point.tensor for point in others if point.role == "input"} & freed)
