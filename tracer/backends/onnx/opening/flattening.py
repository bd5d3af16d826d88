"""From a proto to a flat Graph, with both branches of each If inlined."""

import heapq
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import onnx

from tracer.backends.onnx.graph.graph import (
    Graph,
    Guard,
    Node,
    captured_names,
    claim,
    defined_names,
    opsets_of,
    stored_tensors,
    subgraphs,
)
from tracer.backends.onnx.graph.noise import NOISE_MARK
from tracer.backends.onnx.graph.weight_reader import WeightReader
from tracer.core.errors import InputError
from tracer.core.protocols import Arrays, InputSpec


def flattened(proto: onnx.ModelProto, inputs: tuple[InputSpec, ...], weights: WeightReader, outer: Arrays) -> Graph:
    """Changes `proto`. `outer` has the constants that a body reads from the graph around it."""
    flat = _Flattener(weights)
    flat.constants.update(outer)
    flat.add(proto.graph, guard=())
    nodes = _sorted(flat.nodes, {*flat.constants, *(spec.name for spec in inputs)})
    return Graph(nodes, flat.constants, inputs, {o.name: o.name for o in proto.graph.output}, opsets_of(proto))


class _Flattener:
    """Gathers nodes and constants under unique names. Both branches of an If join the main graph, guarded."""

    def __init__(self, weights: WeightReader) -> None:
        self._weights = weights
        self.nodes: list[Node] = []
        self.constants: dict[str, np.ndarray] = {}
        self._tensor_names: set[str] = set()

    def add(self, graph: onnx.GraphProto, guard: Guard) -> None:
        # Sibling branches may use the same names.
        names = {name: claim(name, self._tensor_names) for name in defined_names(graph)}
        _rename(graph, {old: new for old, new in names.items() if old != new})
        for tensor in graph.initializer:
            self.constants[tensor.name] = self._weights.array(tensor)
        for proto in graph.node:
            outputs = tuple(proto.output)
            if proto.op_type == "Constant" and proto.attribute[0].name == "value":
                self.constants[outputs[0]] = self._weights.array(proto.attribute[0].t)
                continue
            if proto.op_type == "If":
                self._add_if(proto, guard)
                continue
            bodies = list(subgraphs(proto.attribute))
            for body in bodies:
                self._embed_weights(body)
            # Copies, since any part of the proto that is kept keeps all of its weights in memory.
            attributes = tuple(onnx.AttributeProto.FromString(a.SerializeToString()) for a in proto.attribute)
            captures = tuple(dict.fromkeys(name for body in bodies for name in captured_names(body)))
            domain = "" if proto.domain == "ai.onnx" else proto.domain
            node = Node(proto.name, proto.op_type, tuple(proto.input), outputs, attributes, domain, captures, guard)
            self.nodes.append(replace(node, is_noise=True) if proto.doc_string == NOISE_MARK else node)

    def _add_if(self, proto: onnx.NodeProto, guard: Guard) -> None:
        branches = {attribute.name: attribute.g for attribute in proto.attribute}
        inputs = [proto.input[0]]
        for taken, branch in ((True, branches["then_branch"]), (False, branches["else_branch"])):
            self.add(branch, (*guard, (proto.input[0], taken)))
            inputs += [output.name for output in branch.output]
        self.nodes.append(Node(proto.name, "If", tuple(inputs), tuple(proto.output), guard=guard))

    def _embed_weights(self, body: onnx.GraphProto) -> None:
        """A body is run from memory, where the runtime cannot find external files."""
        for tensor in stored_tensors(body):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor.CopyFrom(self._weights.embedded(tensor))


def _rename(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    if not names:
        return
    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for body in subgraphs(node.attribute):
            _rename(body, names)


def _sorted(nodes: list[Node], given: set[str]) -> tuple[Node, ...]:
    """The file's own order where that is valid. Some converters leave nodes unsorted."""
    written = Counter([*given, *(name for node in nodes for name in node.writes)])
    if twice := [name for name, count in written.items() if count > 1]:
        raise InputError(f"is not a valid graph: {twice[0]!r} is written twice. Export it again.")
    needs = [{*node.reads, *(name for name, _ in node.guard)} - given for node in nodes]
    waiting = defaultdict(list)
    for position, names in enumerate(needs):
        for name in names:
            waiting[name].append(position)
    ready = [position for position, names in enumerate(needs) if not names]
    order = []
    while ready:
        node = nodes[heapq.heappop(ready)]
        order.append(node)
        for name in node.writes:
            for position in waiting.pop(name, ()):
                needs[position].remove(name)
                if not needs[position]:
                    heapq.heappush(ready, position)
    if len(order) < len(nodes):
        stuck, names = next((node, names) for node, names in zip(nodes, needs, strict=True) if names)
        raise InputError(
            f"is not a valid graph: node {stuck.name!r} reads {min(names)!r}, which nothing before it writes. "
            "Export it again."
        )
    return tuple(order)
