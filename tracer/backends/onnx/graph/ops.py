"""What the front end must know about kinds of operators. Their arithmetic is the runtime's."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from emulators.arithmetic import Reduction
from tracer.backends.onnx.graph.graph import Node


def op_set(names: str) -> frozenset[str]:
    return frozenset(names.split())


# The domains whose operators need no library of the user's.
RUNTIME_DOMAINS = op_set("ai.onnx ai.onnx.ml com.microsoft com.microsoft.nchwc com.ms.internal.nhwc") | {""}
MATMULS_AND_CONVS = op_set("Conv ConvTranspose Gemm MatMul")
# They only pick and move values, so a result lies on the grid of their input.
MOVES = op_set(
    "Abs Concat DepthToSpace Expand Flatten Gather GatherElements GatherND GlobalMaxPool Identity If MaxPool Neg "
    "Pad ReduceMax ReduceMin Relu Reshape Slice SpaceToDepth Split Squeeze Tile Transpose Unsqueeze"
)
# Quantizers give them an integer kernel even though they have no weight.
HAS_INTEGER_KERNEL = MOVES | op_set(
    "Add AveragePool Clip Conv Gemm GlobalAveragePool LeakyRelu MatMul Mul Resize Sigmoid Softmax Where"
)
# A quantizer deletes them and lets the range of the next QuantizeLinear do their work.
CLAMPS = frozenset({"Relu", "Clip"})
READS_ONLY_SHAPE = frozenset({"Shape", "Size"})
RANDOM = op_set("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
CHANNELS_FIRST = op_set(
    "AveragePool BatchNormalization Conv ConvTranspose GlobalAveragePool GlobalMaxPool GroupNormalization "
    "InstanceNormalization MaxPool"
)
ELEMENTWISE = op_set(
    "Abs Add Clip Div Elu Erf Exp Gelu HardSigmoid HardSwish LeakyRelu Mul Neg Pow PRelu Relu Sigmoid Softplus Sqrt "
    "Sub Tanh"
)
KEEPS_LAYOUT = ELEMENTWISE | op_set("Concat Pad Resize Slice Split Upsample")

_GIVES_BOOL = op_set("And Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Not Or Xor")
_GIVES_INDEX = op_set("ArgMax ArgMin NonMaxSuppression NonZero SequenceLength Shape Size")
_INDEX_OUTPUTS_FOLLOW = frozenset({"TopK", "MaxPool", "Unique"})
_TYPED_BY_SLOT = {
    "DequantizeLinear": 1,
    "GatherBlockQuantized": 2,
    "If": 1,
    "MatMulIntegerToFloat": 2,
    "OneHot": 2,
    "QuantizeLinear": 2,
    "CastLike": 1,
    "Where": 1,
    "EmbedLayerNormalization": 2,
    "QAttention": 3,
}
FLOAT32, INT64, UINT8 = np.dtype(np.float32), np.dtype(np.int64), np.dtype(np.uint8)


def is_quantizing(op: str) -> bool:
    """Whether an operator rounds to few bits, or computes on such codes."""
    return (op.startswith("Q") and op != "QuickGelu") or any(
        word in op for word in ("uantize", "Integer", "NBits", "Bnb4")
    )


def weight_channel_axis(node: Node, slot: int) -> int | None:
    """The axis of a weight's output channels, where the operator has such."""
    if node.op == "Gemm" and slot == 1:
        return 0 if node.attribute("transB") else 1
    return {("Conv", 1): 0, ("ConvTranspose", 1): 1, ("MatMul", 1): -1, ("Gather", 0): 0}.get((node.op, slot))


def reduction_of(node: Node, weight_rank: int) -> Reduction:
    if node.op == "Gemm":
        return Reduction(0 if node.attribute("transA") else 1, 1 if node.attribute("transB") else 0)
    if node.op == "MatMul":
        return Reduction()
    return Reduction(1, 1 if node.op == "Conv" else 0, node.attribute("group", 1), weight_rank - 2)


def is_bias(node: Node, slot: int) -> bool:
    return slot == 2 and node.op in ("Conv", "ConvTranspose", "Gemm", "LayerNormalization")


def output_dtypes(node: Node, dtypes: Mapping[str, np.dtype]) -> Sequence[np.dtype]:
    """Element types by rule of thumb. ONNX's own inference stops at the first com.microsoft operator."""
    count = len(node.outputs)
    code = node.attribute("to") or node.attribute("dtype") or node.attribute("output_dtype")
    if code and isinstance(code, int):
        return [np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))] * count
    if node.op in _GIVES_BOOL:
        return [np.dtype(bool)] * count
    if node.op in _GIVES_INDEX:
        return [INT64] * count
    if node.op == "ConstantOfShape":
        value = node.attribute("value")
        return [FLOAT32 if value is None else np.dtype(onnx.helper.tensor_dtype_to_np_dtype(value.data_type))]
    if node.op == "DynamicQuantizeLinear":
        return [UINT8, FLOAT32, UINT8]
    if node.op in ("MatMulInteger", "ConvInteger"):
        return [np.dtype(np.int32)]
    if node.op == "QGemm":
        return [dtypes.get(node.input(8), FLOAT32)]
    if node.op in ("QLinearConcat", "QLinearWhere"):
        return [dtypes.get(node.input(1), UINT8)]
    if node.op in ("If", "Loop", "Scan") and node.attributes:
        body = next(attribute.g for attribute in node.attributes if attribute.HasField("g"))
        codes = [output.type.tensor_type.elem_type or onnx.TensorProto.FLOAT for output in body.output][-count:]
        return [np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code)) for code in codes]
    if node.is_merge:
        return [dtypes.get(name, FLOAT32) for name in node.inputs[1 : 1 + count]]
    first = dtypes.get(node.input(_TYPED_BY_SLOT.get(node.op, 0)), UINT8 if node.op == "QuantizeLinear" else FLOAT32)
    if node.op == "LayerNormalization":  # its statistics have a type of their own
        return [first] + [FLOAT32] * (count - 1)
    return [first] + [INT64 if node.op in _INDEX_OUTPUTS_FOLLOW else first] * (count - 1)
