"""From an ONNX file or proto to a Graph: functions and Ifs inlined, constants folded, no-ops dropped."""

import copy
import heapq
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner

from tracer.backends.onnx.graph.external import ExternalWeights
from tracer.backends.onnx.graph.graph import Graph, Guard, Node, nested_nodes, subgraphs
from tracer.backends.onnx.graph.limits import check_limits
from tracer.backends.onnx.graph.noise import pin_noise
from tracer.backends.onnx.graph.reading import read_apart
from tracer.backends.onnx.graph.simplifying import simplified
from tracer.core.errors import InputError
from tracer.core.files import require_file
from tracer.core.protocols import InputSpec

_OLDEST_OPSET = 7

OnnxSource = str | os.PathLike[str] | onnx.ModelProto


@dataclass(frozen=True)
class LoadedModel:
    graph: Graph
    _original: Path | Callable[[], bytes]
    folder: Path  # where its external weights lie
    label: str
    has_noise: bool  # random nodes, which were given fixed noise

    @property
    def original(self) -> Path | bytes:
        """What a user would hand to the runtime."""
        return self._original if isinstance(self._original, Path) else self._original()


def load_model(source: OnnxSource, what: str) -> LoadedModel:
    weights: dict[str, np.ndarray] = {}
    if isinstance(source, onnx.ModelProto):
        path, label, proto = None, "an ONNX model in memory", copy.deepcopy(source)
    else:
        path, label = require_file(source, what), os.fspath(source)
        proto, weights = read_apart(source, what)
    folder = (Path() if path is None else path.parent).absolute()
    check_limits(proto, f"The {what} ({label})")
    if proto.functions:
        proto = onnx.inliner.inline_local_functions(proto)
    # The kernels that really run are looked up by node name.
    renamed = name_nodes(proto.graph)
    has_noise = pin_noise(proto)
    original = partial(_joined, proto.SerializeToString(), weights) if path is None or renamed or has_noise else path
    try:
        graph = _build_graph(proto, _Flattener(ExternalWeights(folder, path), weights))
    except InputError as error:
        raise InputError(f"The {what} ({label}) {error}") from None
    return LoadedModel(graph, original, folder, label, has_noise)


def _joined(content: bytes, weights: Mapping[str, np.ndarray]) -> bytes:
    """Protobuf reads messages that follow one another as one."""
    graphs = (onnx.GraphProto(initializer=[onnx.numpy_helper.from_array(a, name)]) for name, a in weights.items())
    return b"".join([content, *(onnx.ModelProto(graph=graph).SerializeToString() for graph in graphs)])


def name_nodes(graph: onnx.GraphProto) -> bool:
    """Gives each node a name of its own, after its output if it has none. Tells whether any needed one."""
    taken: set[str] = set()
    renamed = False
    for node in nested_nodes(graph.node):
        name = _claim(node.name or next(filter(None, node.output), node.op_type), taken)
        renamed |= name != node.name and node.op_type != "Constant"
        node.name = name
    return renamed


def _build_graph(proto: onnx.ModelProto, flat: "_Flattener") -> Graph:
    opsets = {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in proto.opset_import}
    if opsets.get("", _OLDEST_OPSET) < _OLDEST_OPSET:
        raise InputError(
            f"has opset {opsets['']}, and ONNX Runtime needs {_OLDEST_OPSET} or later. "
            "Upgrade it with onnx.version_converter."
        )
    flat.add(proto.graph, guard=())
    inputs = tuple(input_spec(value) for value in proto.graph.input if value.name not in flat.constants)
    nodes = _sorted(flat.nodes, {*flat.constants, *(spec.name for spec in inputs)})
    return simplified(Graph(nodes, flat.constants, inputs, {o.name: o.name for o in proto.graph.output}, opsets))


def input_spec(value: onnx.ValueInfoProto) -> InputSpec:
    tensor = value.type.tensor_type
    if not tensor.elem_type:
        return InputSpec(value.name)
    shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return InputSpec(value.name, dtype, shape if tensor.HasField("shape") else None)


class _Flattener:
    """Gathers nodes and constants under unique names. Both branches of an If join the main graph, guarded."""

    def __init__(self, external: ExternalWeights, weights: Mapping[str, np.ndarray]) -> None:
        self._external = external
        self.nodes: list[Node] = []
        self.constants = dict(weights)
        self._tensor_names: set[str] = set()

    def add(self, graph: onnx.GraphProto, guard: Guard) -> None:
        # Sibling branches may use the same names.
        names = {name: _claim(name, self._tensor_names) for name in _defined_names(graph)}
        self._tensor_names.update(self.constants if not guard else ())
        _rename(graph, {old: new for old, new in names.items() if old != new})
        for tensor in graph.initializer:
            self.constants[tensor.name] = self._array(tensor)
        for proto in graph.node:
            outputs = tuple(proto.output)
            if proto.op_type == "Constant" and proto.attribute[0].name == "value":
                self.constants[outputs[0]] = self._array(proto.attribute[0].t)
                continue
            if proto.op_type == "If":
                self._add_if(proto, guard)
                continue
            bodies = list(subgraphs(proto.attribute))
            for body in bodies:
                self._embed_weights(body)
            # Copies, since any part of the proto that is kept keeps all of its weights in memory.
            attributes = tuple(onnx.AttributeProto.FromString(a.SerializeToString()) for a in proto.attribute)
            captures = tuple(dict.fromkeys(name for body in bodies for name in _captured_names(body)))
            domain = "" if proto.domain == "ai.onnx" else proto.domain
            self.nodes.append(
                Node(proto.name, proto.op_type, tuple(proto.input), outputs, attributes, domain, captures, guard)
            )

    def _add_if(self, proto: onnx.NodeProto, guard: Guard) -> None:
        branches = {attribute.name: attribute.g for attribute in proto.attribute}
        inputs = [proto.input[0]]
        for taken, branch in ((True, branches["then_branch"]), (False, branches["else_branch"])):
            self.add(branch, (*guard, (proto.input[0], taken)))
            inputs += [output.name for output in branch.output]
        self.nodes.append(Node(proto.name, "If", tuple(inputs), tuple(proto.output), guard=guard))

    def _embed_weights(self, body: onnx.GraphProto) -> None:
        """A body is run from memory, where the runtime cannot find external files."""
        inner = (graph for node in nested_nodes(body.node) for graph in subgraphs(node.attribute))
        for tensor in (tensor for graph in (body, *inner) for tensor in graph.initializer):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor.CopyFrom(onnx.numpy_helper.from_array(self._array(tensor), tensor.name))

    def _array(self, tensor: onnx.TensorProto) -> np.ndarray:
        try:
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                return onnx.numpy_helper.to_array(tensor)
            return self._external.array(tensor)
        except (OSError, ValueError, TypeError, KeyError, OverflowError, RuntimeError) as error:
            raise InputError(
                f"has a weight, {tensor.name!r}, that cannot be read: {error}. "
                "Weights kept in external files must lie, whole, in the model's own folder."
            ) from None


def _claim(name: str, taken: set[str]) -> str:
    unique, count = name, 1
    while unique in taken:
        count += 1
        unique = f"{name}#{count}"
    taken.add(unique)
    return unique


def _defined_names(graph: onnx.GraphProto) -> list[str]:
    names = [value.name for value in graph.input] + [tensor.name for tensor in graph.initializer]
    return list(dict.fromkeys(names + [name for node in graph.node for name in node.output if name]))


def _captured_names(graph: onnx.GraphProto) -> list[str]:
    defined = set(_defined_names(graph))
    used = [output.name for output in graph.output]
    for node in graph.node:
        used += [*node.input, *(name for body in subgraphs(node.attribute) for name in _captured_names(body))]
    return [name for name in used if name and name not in defined]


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
