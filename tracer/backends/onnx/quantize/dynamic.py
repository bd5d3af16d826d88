"""Dynamic int8, through ONNX Runtime's quantizer."""

from collections import defaultdict

from onnx import ModelProto, NodeProto, TensorProto
from onnxruntime.quantization import QuantType
from onnxruntime.quantization.onnx_model import ONNXModel
from onnxruntime.quantization.onnx_quantizer import ONNXQuantizer
from onnxruntime.quantization.quant_utils import QuantizationMode, add_infer_metadata

from emulators.affine import DynamicAffine
from tracer.backends.onnx.graph.graph import nested_nodes
from tracer.backends.onnx.quantize import preparing, protos, storing
from tracer.backends.onnx.quantize.recipes import DYNAMIC_OPS, REDUCED
from tracer.backends.onnx.quantize.selecting import Selection
from tracer.backends.onnx.quantize.static import quant_type

_OPSET = 11  # of DynamicQuantizeLinear


def quantize_dynamic(model: ModelProto, selection: Selection) -> ModelProto:
    preparing.upgrade(model, _OPSET)
    selection.refresh()

    def format_of(node: NodeProto) -> DynamicAffine | None:
        if node.op_type == "Attention" and node.domain != protos.MICROSOFT:  # ONNX's own has no weight
            return None
        if selection.is_exempt(node, "input") or (node.op_type != "Gather" and selection.weight_slot(node) != 1):
            return None
        return selection.weight_format(node)

    # The quantizer treats the table of a Gather as an activation, and has no scales by channel for a Conv.
    def pass_of(node: NodeProto) -> DynamicAffine | None:
        format = format_of(node)
        if format is None or node.op_type not in ("Gather", "Conv"):
            return format
        return next((f for f in passes if node.op_type == "Gather" or f.format == format.format), format)

    preparing.unshare(model, lambda node, slot: format_of(node))
    selection.refresh()
    passes: dict[DynamicAffine, set[str]] = defaultdict(set)
    for node in sorted(
        nested_nodes(model.graph.node), key=lambda node: (node.op_type == "Gather", node.op_type == "Conv")
    ):
        if (format := pass_of(node)) is not None:
            passes[format].add(f"{node.name}_MatMul" if node.op_type == "Gemm" else node.name)
    if not passes:
        return model
    protos.tidy(model)
    storing.embed(model)
    ONNXModel(model).replace_gemm_with_matmul()
    for format, names in passes.items():
        preparing.upgrade(model)
        add_infer_metadata(model)
        quantizer = ONNXQuantizer(
            model,
            per_channel=format.axis is not None,
            reduce_range=format.format == REDUCED,
            mode=QuantizationMode.IntegerOps,
            static=True,  # only to skip the steps above, for which it would copy all weights twice
            weight_qType=quant_type(format.format),
            activation_qType=QuantType.QUInt8,
            tensors_range=None,
            nodes_to_quantize=names,
            nodes_to_exclude=[],
            op_types_to_quantize=DYNAMIC_OPS,
            extra_options={"MatMulConstBOnly": True, "EnableSubgraph": True, "DefaultTensorType": TensorProto.FLOAT},
        )
        quantizer.static = False
        model = quantizer.quantize_model()
        protos.tidy(model)
    return model
