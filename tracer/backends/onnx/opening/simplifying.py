"""Folds constants and drops nodes that change nothing, so that two exports of one model look alike."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from tracer.backends.onnx.graph import ops
from tracer.backends.onnx.graph.graph import Graph, Node
from tracer.backends.onnx.graph.limits import MAX_CONSTANT_VALUES
from tracer.backends.onnx.opening.decoded_at_load import decoded_at_load
from tracer.backends.onnx.runtimes.interpreter import Interpreter
from tracer.core.errors import CannotRun, InputError


def simplified(graph: Graph) -> Graph:
    interpreter = Interpreter(graph.opsets)
    constants = dict(graph.constants)
    dtypes = {name: array.dtype for name, array in constants.items()}
    dtypes.update({spec.name: spec.dtype for spec in graph.inputs if spec.dtype is not None})
    captured = {name for node in graph.nodes for name in node.captures}
    source: dict[str, str] = {}
    passed_on = defaultdict(list)
    nodes = []
    for node in graph.nodes:
        node = replace(
            node,
            inputs=tuple(source.get(name, name) for name in node.inputs),
            guard=tuple((source.get(name, name), taken) for name, taken in node.guard),
        )
        typed = zip(node.outputs, ops.output_dtypes(node, dtypes), strict=False)
        dtypes.update({name: dtype for name, dtype in typed if name})  # "" stands for whatever is left out
        if _changes_nothing(node, dtypes, constants, graph) and node.outputs[0] not in captured:
            source[node.outputs[0]] = node.inputs[0]
            passed_on[node.inputs[0]].append(node)
        elif not decoded_at_load(graph, node) and (folded := _folded(node, dtypes, constants, interpreter)):
            constants.update(folded)
            dtypes.update({name: array.dtype for name, array in folded.items()})
        else:
            nodes.append(node)
    outputs = {name: source.get(name, name) for name in graph.outputs}
    used = {*outputs.values(), *_names_read(nodes)}
    if unwritten := [
        name for name, tensor in outputs.items() if tensor not in {*dtypes, *(s.name for s in graph.inputs)}
    ]:
        raise InputError(f"is not a valid graph: nothing writes its output {unwritten[0]!r}. Export it again.")
    constants = {name: array for name, array in constants.items() if name in used}
    return Graph(tuple(nodes), constants, graph.inputs, outputs, graph.opsets, dtypes, dict(passed_on))


def _names_read(nodes: Iterable[Node]) -> Iterable[str]:
    return (name for node in nodes for name in node.reads)


def _changes_nothing(node: Node, dtypes: dict[str, np.dtype], constants: dict[str, np.ndarray], graph: Graph) -> bool:
    if node.op == "Dropout":
        training = node.input(2) and np.any(constants.get(node.input(2), True))
        return not training and not any(graph.readers(mask) or mask in graph.outputs for mask in node.writes[1:])
    if node.op in ("Cast", "CastLike"):
        return node.inputs[0] in dtypes and dtypes[node.inputs[0]] == dtypes[node.outputs[0]]
    return node.op == "Identity"


def _folded(
    node: Node, dtypes: dict[str, np.dtype], constants: dict[str, np.ndarray], interpreter: Interpreter
) -> dict[str, np.ndarray] | None:
    if not all(name in constants for name in node.reads) or node.op in ops.RANDOM or ops.is_quantizing(node.op):
        return None
    if (
        node.op in ("ConstantOfShape", "Expand")
        and math.prod(constants[node.inputs[-1]].tolist()) > MAX_CONSTANT_VALUES
    ):
        raise InputError(f"builds a constant of over {MAX_CONSTANT_VALUES:,} values, the limit, at node {node.name!r}.")
    # A cast to or from a narrow float is a rounding point, which folding would hide.
    if node.op == "Cast" and any(_is_narrow_float(dtypes[name]) for name in (*node.reads, *node.writes)):
        return None
    try:
        values = interpreter.run_node(node, constants)
    except CannotRun:
        return None
    return values if all(isinstance(value, np.ndarray) for value in values.values()) else None


def _is_narrow_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name and dtype.itemsize < 4
