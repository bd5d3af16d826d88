"""What the reading of each quantized operator takes into account. A node that has anything else is not read."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import onnx

from tracer.backends.onnx.graph.graph import Node


class NotUnderstood(Exception):
    """A quantized operator in a form that has no float reading. The message is a clause about the node."""


@dataclass(frozen=True)
class OperatorSchema:
    inputs: int | None  # how many are read; None for any number
    attributes: str = ""  # those that are read at any value
    only: Mapping[str, Collection[object]] = field(default_factory=dict)  # those that are read at these values
    unread_inputs: Mapping[int, str] = field(default_factory=dict)


_WINDOW = "auto_pad kernel_shape pads strides"
_CONV = f"{_WINDOW} dilations group"
_CHANNELS_FIRST = {"channels_last": (0,)}

READINGS = {
    # round_mode is for e8m0 alone, which is no format of values.
    "Cast": OperatorSchema(1, "round_mode saturate to"),
    "QuantizeLinear": OperatorSchema(
        3, "axis block_size output_dtype saturate", {"precision": (0, onnx.TensorProto.FLOAT)}
    ),
    "DequantizeLinear": OperatorSchema(3, "axis block_size", {"output_dtype": (0, onnx.TensorProto.FLOAT)}),
    "DynamicQuantizeLinear": OperatorSchema(1),
    "MatMulInteger": OperatorSchema(4),
    "ConvInteger": OperatorSchema(4, _CONV),
    "MatMulIntegerToFloat": OperatorSchema(7),
    "DynamicQuantizeMatMul": OperatorSchema(5),
    # Levels 2 and 3 leave it to the kernel whether the input is rounded to 16 bits.
    "MatMulNBits": OperatorSchema(
        6, "K N bits block_size", {"accuracy_level": (0, 1, 4), "weight_prepacked": (0,)}, {4: "g_idx"}
    ),
    "GatherBlockQuantized": OperatorSchema(4, "bits block_size gather_axis quantize_axis"),
    "QLinearConv": OperatorSchema(9, _CONV, _CHANNELS_FIRST),
    "QLinearMatMul": OperatorSchema(8),
    "QGemm": OperatorSchema(9, "alpha transA transB"),
    "QLinearAdd": OperatorSchema(8),
    "QLinearMul": OperatorSchema(8),
    "QLinearSigmoid": OperatorSchema(5),
    "QLinearLeakyRelu": OperatorSchema(5, "alpha"),
    "QLinearSoftmax": OperatorSchema(5, "axis opset"),
    "QLinearAveragePool": OperatorSchema(5, f"{_WINDOW} ceil_mode count_include_pad", _CHANNELS_FIRST),
    "QLinearGlobalAveragePool": OperatorSchema(5, "", _CHANNELS_FIRST),
    "QLinearWhere": OperatorSchema(9),
    "QLinearConcat": OperatorSchema(None, "axis"),
}


def require_readable(node: Node) -> None:
    """Raises NotUnderstood."""
    if (reading := READINGS.get(node.op)) is None:
        return
    for slot, name in enumerate(node.inputs):
        if name and (slot in reading.unread_inputs or slot >= (reading.inputs or len(node.inputs))):
            raise NotUnderstood(f"its input {reading.unread_inputs.get(slot, slot)} is not supported")
    for name in (attribute.name for attribute in node.attributes):
        if name not in reading.attributes.split() and node.attribute(name) not in reading.only.get(name, ()):
            raise NotUnderstood(f"{name}={node.attribute(name)} is not supported")
