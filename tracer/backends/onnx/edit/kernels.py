"""Checks a plan against the graph that ONNX Runtime really runs, after its optimizers."""

import re
from collections.abc import Collection, Mapping

from emulators.affine import INT8, Affine
from tracer.backends.onnx.edit.editor import NodePairing
from tracer.backends.onnx.graph.ops import op_set

_INTEGER = op_set(
    "ConvInteger DynamicQuantizeLSTM DynamicQuantizeMatMul MatMulInteger MatMulIntegerToFloat MatMulNBits QAttention "
    "QGemm QLinearConv QLinearConvTranspose QLinearMatMul"
)
_FLOAT = op_set("Attention Conv ConvTranspose FusedConv FusedGemm FusedMatMul Gemm LSTM MatMul NhwcFusedConv")
_HAS_INTEGER_KERNEL = op_set("Conv Gemm MatMul")
_SUFFIXES = re.compile(r"(_quant|_MatMul|_Q\d|_\d+|/\w+(Fusion|Transformer)/?)$")


def count_integer(kernels: Mapping[str, str]) -> int:
    return sum(op in _INTEGER for op in kernels.values())


def count_float(kernels: Mapping[str, str]) -> int:
    return sum(op in _FLOAT for op in kernels.values())


def integer_units(pairing: NodePairing, kernels: Mapping[str, str]) -> set[str]:
    """Those whose MatMul or Conv has an integer kernel, as far as the optimizers kept the names."""
    units = {node.name: unit for unit, part in pairing.parts.items() for node in part.nodes}
    for unit, piece in pairing.pieces.items():
        units.update({name: unit for node in piece.nodes for name in (node.name, *node.writes)})
    found = set()
    for name in (name for name, op in kernels.items() if op in _INTEGER):
        while name not in units and (shorter := _SUFFIXES.sub("", name)) != name:
            name = shorter
        if name in units:
            found.add(units[name])
    return found


def unfused(pairing: NodePairing, kernels: Mapping[str, str]) -> list[str]:
    """The share in float goes by the graph. A runtime may lack a kernel for what the graph asks."""
    quantized = sum(
        pairing.parts[unit].unit.op in _HAS_INTEGER_KERNEL
        and any(p.role == "input" and isinstance(p.rounder, Affine) for p in points)
        for unit, points in pairing.points.items()
    )
    if count_integer(kernels) >= quantized:
        return []
    note = (
        f"Even before the plan, this runtime had integer kernels for only {count_integer(kernels)} of the target's "
        f"{quantized} quantized MatMuls and Convs, and ran the rest in float."
    )
    inputs = (point.rounder for points in pairing.points.values() for point in points if point.role == "input")
    if any(isinstance(rounder, Affine) and rounder.format == INT8 for rounder in inputs):
        note += " On x86, uint8 activations get more of them than int8 ones."
    return [note]


def surprises(
    pairing: NodePairing,
    before: Mapping[str, str],
    after: Mapping[str, str],
    rebuilt: Collection[str],
    paid: Collection[str],
) -> list[str]:
    """`rebuilt` are the units put in float, and `paid` all whose MatMuls and Convs the plan counts as float."""
    was, now = integer_units(pairing, before), integer_units(pairing, after)
    found = []
    if again := sorted(now.intersection(rebuilt)):
        found.append(f"ONNX Runtime quantizes these again as it loads the model: {', '.join(again)}.")
    lost = sorted(was - now - set(paid))
    if lost and count_integer(after) < count_integer(before) - len(was.intersection(paid)):
        found.append(f"These lose their integer kernel too, which the share in float leaves out: {', '.join(lost)}.")
    return found
