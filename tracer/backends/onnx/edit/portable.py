"""Stores int8 weights as uint8, with the same values.

Without VNNI, the uint8 by int8 kernels add two products in 16 bits, which saturates for weights past ±64. The uint8
by uint8 kernels do not.
"""

import numpy as np
import onnx_ir as ir

from emulators.arithmetic import can_saturate
from tracer.backends.onnx.graph.ops import MATMULS_AND_CONVS, MOVES
from tracer.backends.onnx.graph.writing import GraphWriter, input_at, tidy

# Where an operator has its weight, and that weight's zero point.
_SLOTS = {
    "DequantizeLinear": (0, 2),
    **dict.fromkeys(("MatMulInteger", "ConvInteger", "DynamicQuantizeMatMul"), (1, 3)),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), (3, 5)),
    "MatMulIntegerToFloat": (1, 5),
    "QAttention": (1, 7),
}


def store_unsigned(model: ir.Model) -> None:
    writer, shifted = GraphWriter(model), dict[ir.Value, ir.Value]()
    for node in list(model.graph.all_nodes()):
        if node.op_type not in _SLOTS or (node.op_type == "DequantizeLinear" and not _is_multiplied(node.outputs[0])):
            continue
        weight_slot, zero_slot = _SLOTS[node.op_type]
        weight, zero = input_at(node, weight_slot), input_at(node, zero_slot)
        if weight is None or weight.const_value is None or weight.const_value.dtype != ir.DataType.INT8:
            continue
        if not can_saturate(weight.const_value.numpy()):
            continue  # It cannot saturate, and int8 has the faster kernel.
        if (zero is not None and zero.const_value is None) or not _can_take_unsigned(node):
            continue
        if zero is None:
            scale = input_at(node, 1) if node.op_type == "DequantizeLinear" else None
            shape = () if scale is None or scale.const_value is None else scale.const_value.numpy().shape
            zero = writer.constant(f"{weight.name}_zero_point", np.zeros(shape, np.int8))
        node.resize_inputs(max(len(node.inputs), zero_slot + 1))
        for slot, value in ((weight_slot, weight), (zero_slot, zero)):
            if value not in shifted:
                assert value.const_value is not None
                shifted[value] = writer.constant(f"{value.name}_unsigned", value.const_value.numpy().view("u1") ^ 128)
            node.replace_input_with(slot, shifted[value])
    tidy(model)


def _is_multiplied(weight: ir.Value) -> bool:
    return any(
        user.op_type in MATMULS_AND_CONVS or (user.op_type in MOVES and _is_multiplied(user.outputs[0]))
        for user in weight.consumers()
    )


def _can_take_unsigned(node: ir.Node) -> bool:
    """An operator that reads int8 activations has no kernel for uint8 weights."""
    zero = input_at(node, 2) if node.op_type.startswith(("QLinear", "QGemm")) else None
    return zero is None or zero.const_value is None or zero.const_value.dtype != ir.DataType.INT8
