"""A MatMul's weight written as `(Cast(codes) - zero_point) * scale`, as a plan does so that the runtime folds it."""

from dataclasses import dataclass

import numpy as np
import onnx

from tracer.backends.onnx.golden.weights import Weight, scaled_rounder
from tracer.backends.onnx.graph.graph import Graph, Node


@dataclass(frozen=True)
class DecodedAtLoad:
    weight: Weight
    nodes: tuple[Node, ...]  # after the Cast; the last writes the weight


def decoded_at_load(graph: Graph, cast: Node) -> DecodedAtLoad | None:
    is_to_float = cast.op == "Cast" and cast.attribute("to") == onnx.TensorProto.FLOAT
    codes = graph.constants.get(cast.input(0)) if is_to_float else None
    if codes is None or codes.dtype not in (np.int8, np.uint8) or codes.ndim != 2:
        return None
    steps, tensor = {}, cast.outputs[0]
    for op in ("Sub", "Mul"):
        readers = graph.readers(tensor)
        if len(readers) == 1 and readers[0].op == op and readers[0].inputs[1] in graph.constants:
            steps[op], tensor = readers[0], readers[0].outputs[0]
    matmuls = graph.readers(tensor)
    if "Mul" not in steps or not matmuls or any(node.op not in ("MatMul", "Gemm") for node in matmuls):
        return None
    operands = {op: graph.constants[node.inputs[1]] for op, node in steps.items()}
    scale, zero_point = np.broadcast_arrays(operands["Mul"], operands.get("Sub", 0))
    axis = {(): 0, (codes.shape[0], 1): 0, (1, codes.shape[1]): 1}.get(scale.shape)
    if axis is None or not (scale > 0).all() or (zero_point != np.rint(zero_point)).any():
        return None
    rounder = scaled_rounder(codes.dtype, scale.ravel().squeeze(), zero_point.ravel().squeeze(), axis)
    assert rounder is not None
    return DecodedAtLoad(Weight.coded(codes, rounder), tuple(steps.values()))
