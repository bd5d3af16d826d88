"""A copy of the user's ONNX model to add nodes to, in whichever branch of an If they belong."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx.version_converter
import onnx_ir as ir
from onnx_ir.passes import common as passes

from tracer.backends.onnx.graph.graph import Graph, Node, free_inputs
from tracer.backends.onnx.graph.writing import GraphWriter, all_values, tidy
from tracer.core.errors import CannotRun

_FIRST_IR_WITHOUT_WEIGHT_INPUTS = 4


class GraphBuilder(GraphWriter):
    def __init__(self, model: ir.Model, flat: Graph) -> None:
        """`flat` is the loaded view of `model`. Its node names are the model's, but a tensor may have another."""
        super().__init__(model)
        self._flat = flat
        self._nodes = {node.name: node for node in model.graph.all_nodes()}
        values = all_values(model)
        uses = Counter(value.name for value in values)
        self._named = {value.name: value for value in values if uses[value.name] == 1}
        self._taken = {name or "" for name in uses}  # a tensor may have a node's name
        self._wanted: dict[ir.Value, str] = {}
        self._ends = [(value.name, value.type, value.shape) for value in model.graph.outputs]
        self._replaced: dict[ir.Value, ir.Value] = {}
        self._weights = set(model.graph.initializers.values())

    def scope_of(self, node: Node) -> ir.Graph:
        graph = self._nodes[node.name].graph
        assert graph is not None
        return graph

    def branches(self, node: Node) -> list[ir.Graph]:
        return [self._nodes[node.name].attributes[name].as_graph() for name in ("then_branch", "else_branch")]

    def set_attribute(self, node: Node, name: str, value: int) -> None:
        self._nodes[node.name].attributes[name] = ir.AttrInt64(name, value)

    def find(self, tensor: str) -> ir.Value | None:
        """The value behind a tensor of the flat view, or what took its place."""
        producer = self._flat.producers.get(tensor)
        if producer is not None and producer.name in self._nodes:
            value: ir.Value | None = self._nodes[producer.name].outputs[producer.outputs.index(tensor)]
        else:
            value = next(filter(None, map(self._named.get, self._flat.names_of(tensor))), None)
        return value if value is None else self._replaced.get(value, value)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self._replaced[old] = new

    def splice(
        self, scope: ir.Graph, nodes: Sequence[Node], given: Mapping[str, ir.Value], source: Graph
    ) -> dict[str, ir.Value]:
        """Copies nodes of `source` in, reading `given`, and returns what they write."""
        written = [name for node in nodes for name in node.writes]
        piece = ir.serde.deserialize_model(self._as_model(nodes, written, source)).graph
        results = dict(zip(written, piece.outputs, strict=True))
        piece.outputs.clear()
        for value in piece.inputs:
            value.replace_all_uses_with(given[value.name or ""])
        for value in piece.initializers.values():
            assert value.const_value is not None
            value.replace_all_uses_with(self.constant(value.name or "", value.const_value.numpy()))
        copies = list(piece)
        piece.remove(copies)
        for copy in copies:
            if copy.domain:
                self.model.opset_imports.setdefault(copy.domain, source.opsets[copy.domain])
            for value in filter(lambda value: value.name, copy.outputs):
                self._name(value, value.name or "")
                value.type = value.shape = None
        scope.extend(copies)
        return results

    def _as_model(self, nodes: Sequence[Node], written: Sequence[str], source: Graph) -> onnx.ModelProto:
        """Quantizers raise a model's opset, and some operators changed on the way."""

        def info(name: str) -> onnx.ValueInfoProto:
            code = onnx.helper.np_dtype_to_tensor_dtype(source.dtypes.get(name, np.dtype(np.float32)))
            return onnx.helper.make_tensor_value_info(name, code, None)

        inputs, outputs = map(info, free_inputs(nodes, {})), map(info, written)
        graph = onnx.helper.make_graph([node.to_proto() for node in nodes], "piece", list(inputs), list(outputs))
        opsets = [onnx.helper.make_opsetid(*entry) for entry in source.opsets.items()]
        model, wanted = onnx.helper.make_model(graph, opset_imports=opsets), self._flat.opsets.get("")
        if wanted in (None, source.opsets.get("")):
            return model
        try:
            return onnx.version_converter.convert_version(model, wanted)
        except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
            raise CannotRun(f"{nodes[-1].name} has no form in the target's opset {wanted}: {error}") from None

    def _value(self, name: str) -> ir.Value:
        return self._name(ir.Value(), name)

    def _name(self, value: ir.Value, name: str) -> ir.Value:
        """The name itself is given at the end, if what holds it now is gone by then."""
        unique = name
        while unique in self._taken:
            unique += "_fixed"
        self._taken.add(unique)
        value.name, self._wanted[value] = unique, name
        return value

    def finished(self) -> ir.Model:
        model, graph = self.model, self.model.graph
        tidy(model)
        is_old = model.ir_version < _FIRST_IR_WITHOUT_WEIGHT_INPUTS
        model.ir_version = max(model.ir_version, _FIRST_IR_WITHOUT_WEIGHT_INPUTS)
        for value in [value for value in graph.inputs if value in self._weights and (is_old or not value.uses())]:
            graph.inputs.remove(value)
            if not value.uses() and not value.is_graph_output():
                del graph.initializers[value.name or ""]
        self._restore_outputs()
        self._give_wanted_names()
        passes.NameFixPass()(model)
        return model

    def _restore_outputs(self) -> None:
        graph = self.model.graph
        for at, (name, kind, shape) in enumerate(self._ends):
            value = graph.outputs[at]
            if value.name != name:
                if value.producer() is None or list(graph.outputs).count(value) > 1:
                    value = graph.outputs[at] = self.add(graph, "Identity", [value], f"{name}_copy")
                self._wanted.pop(value, None)
                value.name, value.type, value.shape = name, kind, shape

    def _give_wanted_names(self) -> None:
        graphs = list(self.model.graphs())
        alive = {value for graph in graphs for value in (*graph.inputs, *graph.initializers.values())}
        alive.update(value for graph in graphs for node in graph for value in node.outputs)
        names = {value.name for value in alive}
        for value, name in self._wanted.items():
            if value in alive and name not in names:
                names.add(name)
                value.name = name
