"""Dynamic int8, through ONNX Runtime's quantizer."""

from collections import defaultdict

import onnx_ir as ir
from onnxruntime.quantization import QuantizationMode, QuantType

from emulators.affine import DynamicAffine
from tracer.backends.onnx.graph.editable import from_proto, to_proto
from tracer.backends.onnx.graph.writing import MICROSOFT, GraphWriter, tidy
from tracer.backends.onnx.internals import quantize_integer_ops
from tracer.backends.onnx.quantize import preparing
from tracer.backends.onnx.quantize.selecting import Selection, weight_slot
from tracer.backends.onnx.quantize.static import quant_type
from tracer.core.recipes import DYNAMIC_OPS, REDUCED

_OPSET = 11  # of DynamicQuantizeLinear


def quantize_dynamic(model: ir.Model, selection: Selection) -> ir.Model:
    preparing.upgrade(model, _OPSET)
    preparing.unshare(model, lambda node, slot: _format_of(node, selection))
    for format, names in _passes(model, selection).items():
        tidy(model)
        preparing.infer_types(model)
        quantized = quantize_integer_ops(
            to_proto(model),
            per_channel=format.axis is not None,
            reduce_range=format.format == REDUCED,
            mode=QuantizationMode.IntegerOps,
            weight_qType=quant_type(format.format),
            activation_qType=QuantType.QUInt8,
            tensors_range=None,
            nodes_to_quantize=names,
            nodes_to_exclude=[],
            op_types_to_quantize=DYNAMIC_OPS,
            extra_options={
                "MatMulConstBOnly": True,
                "EnableSubgraph": True,
                "DefaultTensorType": int(ir.DataType.FLOAT),
            },
        )
        model = from_proto(quantized)
    _drop_zero_offsets(model)
    return model


def _drop_zero_offsets(model: ir.Model) -> None:
    """A zero point for each column takes the CPU kernel a tenth longer, even if all are 0, which is the default."""
    for node in model.graph.all_nodes():
        if node.op_type == "MatMulInteger" and len(node.inputs) == 4 and node.inputs[3] is not None:
            offsets = node.inputs[3].const_value
            if offsets is not None and offsets.size > 1 and not offsets.numpy().any():
                node.resize_inputs(3)


def _format_of(node: ir.Node, selection: Selection) -> DynamicAffine | None:
    if node.op_type == "Attention" and node.domain != MICROSOFT:  # ONNX's own has no weight
        return None
    if selection.is_exempt(node, "input") or (node.op_type != "Gather" and weight_slot(node) != 1):
        return None
    return selection.weight_format(node)


def _passes(model: ir.Model, selection: Selection) -> dict[DynamicAffine, set[str | None]]:
    """The nodes for each run of the quantizer, which takes one format. A Gemm among them becomes a MatMul."""
    passes: dict[DynamicAffine, set[str | None]] = defaultdict(set)
    writer = GraphWriter(model)
    transposed: dict[ir.Value, ir.Value] = {}
    for node in sorted(model.graph.all_nodes(), key=lambda node: (node.op_type == "Gather", node.op_type == "Conv")):
        if (format := _format_of(node, selection)) is None:
            continue
        # The quantizer treats the table of a Gather as an activation, and has no scales by channel for a Conv.
        if node.op_type in ("Gather", "Conv"):
            format = next((f for f in passes if node.op_type == "Gather" or f.format == format.format), format)
        if node.op_type == "Gemm" and preparing.is_plain_matmul(node):
            node = _as_matmul(node, writer, transposed)
        passes[format].add(node.name)
    return passes


def _as_matmul(gemm: ir.Node, writer: GraphWriter, transposed: dict[ir.Value, ir.Value]) -> ir.Node:
    """With the names that ONNX Runtime's own tool gives."""
    weight = gemm.inputs[1]
    if weight is not None and gemm.attributes.get_int("transB"):
        if weight not in transposed:
            transposed[weight] = writer.transposed(f"{weight.name}_Transposed", weight, (1, 0))
        weight = transposed[weight]
    matmul = ir.node("MatMul", [gemm.inputs[0], weight], name=writer.new_name(f"{gemm.name}_MatMul"))
    preparing.replace_matmul(writer, gemm, matmul)
    return matmul
