"""The body of a Loop or Scan, as a graph of its own."""

import copy
from collections.abc import Sequence

import numpy as np
import onnx

from tracer.backends.onnx.graph.graph import Graph, Node, captured_names
from tracer.backends.onnx.graph.ops import INT64
from tracer.backends.onnx.graph.weight_reader import WeightReader
from tracer.backends.onnx.opening.flattening import flattened
from tracer.backends.onnx.opening.simplifying import simplified
from tracer.core.protocols import InputSpec


def is_loop(graph: Graph, node: Node) -> bool:
    """Before opset 9 a Scan has a batch axis and lengths of its own."""
    return not node.domain and (node.op == "Loop" or (node.op == "Scan" and graph.opsets[""] >= 9))


def body_of(graph: Graph, loop: Node, before: Sequence[Node] = ()) -> Graph:
    """Its inputs are its own, and then the outer tensors that it reads. The outer nodes `before` are moved into it."""
    body = copy.deepcopy(loop.attribute("body"))
    body.node.extend(node.to_proto() for node in before)  # flattening sorts them
    dtypes = [graph.dtypes.get(name) for name in loop.inputs]
    if loop.op == "Loop":
        dtypes[:2] = INT64, np.dtype(bool)
    captured = dict.fromkeys(captured_names(body))
    inputs = [InputSpec(value.name, dtype) for value, dtype in zip(body.input, dtypes, strict=False)]
    inputs += [InputSpec(name, graph.dtypes.get(name)) for name in captured if name not in graph.constants]
    opsets = [onnx.helper.make_opsetid(*entry) for entry in graph.opsets.items()]
    proto = onnx.ModelProto(graph=body, opset_import=opsets)
    weights = {name: graph.constants[name] for name in captured if name in graph.constants}
    return simplified(flattened(proto, tuple(inputs), WeightReader(proto, None, {}), weights))
