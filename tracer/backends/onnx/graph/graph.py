"""A flat, sorted view of an ONNX graph, light enough to cut and run node by node."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from reports.text import abridged
from tracer.core.protocols import InputSpec

# The If conditions under which a node runs, outermost first.
Guard = tuple[tuple[str, bool], ...]

_NODES_LISTED = 4


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    op: str
    inputs: tuple[str, ...]  # "" for an optional input that is left out
    outputs: tuple[str, ...]
    attributes: tuple[onnx.AttributeProto, ...] = ()
    domain: str = ""
    captures: tuple[str, ...] = ()  # outer tensors that the body of a Loop or Scan reads
    guard: Guard = ()
    is_noise: bool = False  # it draws the fixed noise of a random node, which no recipe rounds

    @cached_property
    def reads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for name in self.inputs + self.captures if name))

    @cached_property
    def writes(self) -> tuple[str, ...]:
        return tuple(name for name in self.outputs if name)

    @cached_property
    def settings(self) -> tuple[bytes, ...]:
        return tuple(sorted(attribute.SerializeToString() for attribute in self.attributes))

    @property
    def is_merge(self) -> bool:
        """Whether this is what is left of an inlined If: its inputs are the condition, then each branch's results."""
        return self.op == "If" and not self.attributes

    def attribute(self, name: str, default: Any = None) -> Any:
        return next((onnx.helper.get_attribute_value(a) for a in self.attributes if a.name == name), default)

    def input(self, slot: int) -> str:
        return self.inputs[slot] if slot < len(self.inputs) else ""

    def renamed(self, new_name: Callable[[str], str]) -> "Node":
        """The same node between tensors of other names."""
        guard = tuple((new_name(name), taken) for name, taken in self.guard)
        inputs, outputs = tuple(map(new_name, self.inputs)), tuple(map(new_name, self.outputs))
        return replace(self, inputs=inputs, outputs=outputs, guard=guard)

    def to_proto(self) -> onnx.NodeProto:
        return onnx.NodeProto(
            name=self.name,
            op_type=self.op,
            domain=self.domain,
            input=self.inputs,
            output=self.outputs,
            attribute=self.attributes,
        )


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: tuple[Node, ...]
    constants: Mapping[str, np.ndarray]
    inputs: tuple[InputSpec, ...]
    outputs: Mapping[str, str]  # the model's name for each output, and the tensor behind it
    opsets: Mapping[str, int]
    dtypes: Mapping[str, np.dtype] = field(default_factory=dict)
    # Nodes that change nothing, such as Identity, by the tensor that they pass on.
    passed_on: Mapping[str, Sequence[Node]] = field(default_factory=dict)

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.writes}

    @cached_property
    def positions(self) -> dict[Node, int]:
        return {node: position for position, node in enumerate(self.nodes)}

    @cached_property
    def _readers(self) -> dict[str, list[Node]]:
        readers = defaultdict(list)
        for node in self.nodes:
            for name in node.reads:
                readers[name].append(node)
        return dict(readers)

    @cached_property
    def weight_bytes(self) -> int:
        return sum(array.nbytes for array in self.constants.values())

    def readers(self, tensor: str) -> list[Node]:
        return self._readers.get(tensor, [])

    def is_float(self, tensor: str) -> bool:
        return tensor in self.dtypes and self.dtypes[tensor].kind == "f"

    def names_of(self, tensor: str) -> list[str]:
        return [tensor, *(node.outputs[0] for node in self.passed_on.get(tensor, ()))]

    def region(self, ends: Iterable[str], is_border: Callable[[str], bool]) -> tuple[list[Node], list[str]]:
        """The nodes that compute `ends` from border tensors and model inputs, in order, and those tensors."""
        nodes: set[Node] = set()
        border: dict[str, None] = {}
        pending = [self.producers[name] for name in ends if name in self.producers]
        while pending:
            node = pending.pop()
            if node in nodes:
                continue
            nodes.add(node)
            for name in node.reads:
                if name in self.constants:
                    continue
                if name not in self.producers or is_border(name):
                    border[name] = None
                else:
                    pending.append(self.producers[name])
        return sorted(nodes, key=self.positions.__getitem__), list(border)


def subgraphs(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.GraphProto]:
    for attribute in attributes:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for body in subgraphs(node.attribute):
            yield from nested_nodes(body.node)


def nested_graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    """The graph and all bodies in it, each before those that it holds."""
    return [graph, *(body for node in nested_nodes(graph.node) for body in subgraphs(node.attribute))]


def defined_names(graph: onnx.GraphProto) -> list[str]:
    names = [value.name for value in graph.input] + [tensor.name for tensor in graph.initializer]
    return list(dict.fromkeys(names + [name for node in graph.node for name in node.output if name]))


def captured_names(graph: onnx.GraphProto) -> list[str]:
    """The outer tensors that a body reads."""
    defined = set(defined_names(graph))
    used = [*(output.name for output in graph.output), *(name for node in graph.node for name in names_read(node))]
    return [name for name in used if name and name not in defined]


def names_read(node: onnx.NodeProto) -> list[str]:
    return [*filter(None, node.input), *(name for body in subgraphs(node.attribute) for name in captured_names(body))]


def stored_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    for inner in nested_graphs(graph):
        yield from inner.initializer
        yield from (attribute.t for node in inner.node for attribute in node.attribute if attribute.HasField("t"))


def opsets_of(model: onnx.ModelProto) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in model.opset_import}


def name_nodes(graph: onnx.GraphProto) -> bool:
    """Gives each node a name of its own, after its output if it has none. Tells whether any needed one."""
    taken: set[str] = set()
    renamed = False
    for node in nested_nodes(graph.node):
        name = claim(node.name or next(filter(None, node.output), node.op_type), taken)
        renamed |= name != node.name and node.op_type != "Constant"
        node.name = name
    return renamed


def claim(name: str, taken: set[str], separator: str = "#") -> str:
    """The name, with a number if it is taken."""
    unique, count = name, 1
    while unique in taken:
        count += 1
        unique = f"{name}{separator}{count}"
    taken.add(unique)
    return unique


def listed_nodes(nodes: Sequence[tuple[str, str]]) -> str:
    """For a message, from each one's name and operator."""
    return abridged([f"{name} ({op})" for name, op in nodes], _NODES_LISTED)


def free_inputs(nodes: Iterable[Node], constants: Mapping[str, object]) -> list[str]:
    """The tensors that these nodes need from outside."""
    written: set[str] = set()
    needed: dict[str, None] = {}
    for node in nodes:
        needed.update(dict.fromkeys(name for name in node.reads if name not in written and name not in constants))
        written.update(node.writes)
    return list(needed)


def guard_holds(guard: Guard, values: Mapping[str, np.ndarray]) -> bool:
    """A condition that is not at hand was settled by whoever chose to run this node."""
    return all(bool(np.all(values[name])) == taken for name, taken in guard if name in values)
