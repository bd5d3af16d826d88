"""Small tools for the ONNX protos that the builders edit in place."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from tracer.backends.onnx.graph.graph import nested_nodes, subgraphs

MICROSOFT = "com.microsoft"
_IR_VERSION_OF_4_BITS = 10


def graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """Inner graphs first, since rewriting a graph's nodes copies them."""
    for node in graph.node:
        for body in subgraphs(node.attribute):
            yield from graphs(body)
    yield graph


def reads(node: NodeProto) -> list[str]:
    """A node's inputs, and the outer tensors that its bodies read."""
    names = list(node.input)
    for body in subgraphs(node.attribute):
        own = {value.name for value in (*body.input, *body.initializer)} | {o for n in body.node for o in n.output}
        used = [*(name for inner in body.node for name in reads(inner)), *(value.name for value in body.output)]
        names += [name for name in used if name not in own]
    return list(dict.fromkeys(filter(None, names)))


def readers(graph: GraphProto) -> dict[str, list[NodeProto]]:
    found = defaultdict(list)
    for node in graph.node:
        for name in reads(node):
            found[name].append(node)
    return found


def float_weights(graph: GraphProto) -> dict[str, TensorProto]:
    return {t.name: t for inner in graphs(graph) for t in inner.initializer if t.data_type == TensorProto.FLOAT}


def attribute(node: NodeProto, name: str, default: object = None) -> object:
    return next((onnx.helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def opset(model: ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)


def import_microsoft(model: ModelProto) -> None:
    if all(entry.domain != MICROSOFT for entry in model.opset_import):
        model.opset_import.add(domain=MICROSOFT, version=1)
    model.ir_version = max(model.ir_version, _IR_VERSION_OF_4_BITS)


class Names:
    """Hands out names that no tensor or node of the graph has."""

    def __init__(self, graph: GraphProto) -> None:
        self._taken = {name for node in nested_nodes(graph.node) for name in (node.name, *node.output)}
        self._taken |= {value.name for inner in graphs(graph) for value in (*inner.input, *inner.initializer)}

    def new(self, wanted: str) -> str:
        name, count = wanted, 1
        while name in self._taken:
            count += 1
            name = f"{wanted}_{count}"
        self._taken.add(name)
        return name


def add_weight(graph: GraphProto, name: str, values: np.ndarray) -> str:
    graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return name


def set_nodes(graph: GraphProto, nodes: Iterable[NodeProto]) -> None:
    nodes = list(nodes)
    graph.ClearField("node")
    graph.node.extend(nodes)


def rename_reads(graph: GraphProto, names: dict[str, str]) -> None:
    for node in nested_nodes(graph.node):
        node.input[:] = [names.get(name, name) for name in node.input]


def tidy(model: ModelProto) -> None:
    """Sorts the nodes, keeping their order where it is valid, and drops what no output needs."""
    for graph in graphs(model.graph):
        nodes = list(graph.node)
        needs = [reads(node) for node in nodes]
        producers = {name: position for position, node in enumerate(nodes) for name in node.output}
        used = {value.name for value in graph.output}
        pending = list(used)
        while pending:
            if (name := pending.pop()) in producers:
                fresh = set(needs[producers[name]]) - used
                used |= fresh
                pending += fresh
        order: dict[int, None] = {}
        opened: set[int] = set()
        stack = [position for position, node in enumerate(nodes) if not used.isdisjoint(node.output)][::-1]
        while stack:
            if stack[-1] in opened:
                order.setdefault(stack.pop())
            else:
                opened.add(stack[-1])
                stack += [producers[n] for n in needs[stack[-1]][::-1] if n in producers and producers[n] not in opened]
        set_nodes(graph, (nodes[position] for position in order))
        for values in (graph.initializer, graph.value_info):
            for position in reversed(range(len(values))):
                if values[position].name not in used:
                    del values[position]
