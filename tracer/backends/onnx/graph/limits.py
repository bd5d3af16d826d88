"""The largest and oldest ONNX graphs that are taken. This is checked before anything is inlined or run."""

from collections.abc import Iterable

import onnx

from tracer.backends.onnx.graph.graph import opsets_of, subgraphs
from tracer.core.errors import InputError

MAX_NESTING = 16  # of subgraphs and local functions
MAX_NODES = 200_000  # with functions inlined
MAX_CONSTANT_VALUES = 2**31  # in a tensor that is built from constants alone
_OLDEST_OPSET = 7


def check_limits(model: onnx.ModelProto, subject: str) -> None:
    if (opset := opsets_of(model).get("", _OLDEST_OPSET)) < _OLDEST_OPSET:
        raise InputError(
            f"{subject} has opset {opset}, and ONNX Runtime needs {_OLDEST_OPSET} or later. "
            "Upgrade it with onnx.version_converter."
        )
    functions = {(function.domain, function.name): function for function in model.functions}
    count = 0

    def visit(nodes: Iterable[onnx.NodeProto], depth: int) -> None:
        nonlocal count
        if depth > MAX_NESTING:
            raise InputError(f"{subject} nests graphs more than {MAX_NESTING} deep, which is the limit. Flatten it.")
        for node in nodes:
            count += 1
            if count > MAX_NODES:
                raise InputError(f"{subject} has over {MAX_NODES:,} nodes, the limit. Trace one part at a time.")
            for body in subgraphs(node.attribute):
                visit(body.node, depth + 1)
            if (node.domain, node.op_type) in functions:
                visit(functions[node.domain, node.op_type].node, depth + 1)

    visit(model.graph.node, 0)
