"""What an ONNX graph says of its outputs' tasks."""

from collections.abc import Mapping

import onnx

from tracer.backends.onnx.graph.ops import op_set
from tracer.core.tasks import Head, Structure

_HEADS: Mapping[str, Head] = {
    **dict.fromkeys(op_set("MatMul Gemm FusedMatMul FusedGemm MatMulNBits QGemm Einsum LinearClassifier"), "linear"),
    **dict.fromkeys(op_set("Softmax LogSoftmax"), "softmax"),
    "Sigmoid": "sigmoid",
    **dict.fromkeys(
        op_set("LayerNormalization SkipLayerNormalization RMSNormalization LpNormalization"), "normalization"
    ),
    **dict.fromkeys(op_set("SimplifiedLayerNormalization SkipSimplifiedLayerNormalization"), "normalization"),
}
# They leave scores as what they were.
_PASSING = op_set(
    "Identity Cast Reshape Flatten Squeeze Unsqueeze Transpose Slice Split Gather Dropout ZipMap "
    "QuantizeLinear DequantizeLinear"
)
_WITH_A_CONSTANT = op_set("Add Sub Mul Div")
_MOVING = _PASSING | _WITH_A_CONSTANT | op_set("Concat GatherND GatherElements Expand Tile Where Pad Clip Min Max TopK")


def structure_of(graph: onnx.GraphProto) -> Structure:
    writers = {name: node for node in graph.node for name in node.output}
    shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    constants = {*shapes, ""}
    for node in graph.node:
        if all(name in constants for name in node.input) and not node.op_type.startswith("Random"):
            constants.update(node.output)

    def head(name: str) -> Head:
        is_pooled = False
        while (node := writers.get(name)) is not None:
            varying = [one for one in node.input if one not in constants]
            if node.op_type in _HEADS:
                return _HEADS[node.op_type]
            if node.op_type == "Conv" and is_pooled:  # a classifier without a Gemm
                return "linear"
            if (
                node.op_type == "Div"
                and len(varying) == 2
                and varying[1] in writers
                and writers[varying[1]].op_type == "Sqrt"
            ):
                return "normalization"  # as exports before opset 17 spell it
            is_pooled |= node.op_type in ("Flatten", "GlobalAveragePool")
            if node.op_type in _PASSING or node.op_type == "GlobalAveragePool":
                name = node.input[0]
            elif node.op_type in _WITH_A_CONSTANT and len(varying) == 1:
                name = varying[0]
            else:
                break
        return "other"

    selected: set[str] = set()
    for node in graph.node:
        if node.op_type == "NonMaxSuppression" or (node.op_type in _MOVING and not selected.isdisjoint(node.input)):
            selected.update(node.output)
    heads = {output.name: "selection" if output.name in selected else head(output.name) for output in graph.output}
    tables = (
        shapes.get(node.input[0], ()) for node in graph.node if node.op_type in ("Gather", "GatherBlockQuantized")
    )
    return Structure(heads, frozenset(shape[0] for shape in tables if len(shape) == 2))
