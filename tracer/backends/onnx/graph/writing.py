"""Adds nodes and weights to a model of onnx-ir, for the builders and the editor alike."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tracer.backends.onnx.graph.graph import claim

MICROSOFT = "com.microsoft"


class GraphWriter:
    """New nodes go to the end of their graph, and `tidy` puts them in their place. No name is given twice."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._taken = {v.name or "" for v in all_values(model)} | {node.name or "" for node in model.graph.all_nodes()}

    def new_name(self, wanted: str) -> str:
        return claim(wanted, self._taken, "_")

    def constant(self, name: str, array: np.ndarray) -> ir.Value:
        return self.initializer(name, ir.tensor(np.asarray(array, order="C")))

    def initializer(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        value = self._value(name)
        tensor.name, value.const_value = value.name, tensor
        value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
        self.model.graph.register_initializer(value)
        return value

    def derived(self, name: str, weight: ir.Value, change: Callable[[np.ndarray], np.ndarray], **new: Any) -> ir.Value:
        """A weight that is computed from another when it is needed. `new` may give its `dtype` and `shape`."""
        source = weight.const_value
        assert source is not None
        kind: dict[str, Any] = {"dtype": source.dtype, "shape": source.shape} | new
        return self.initializer(name, ir.LazyTensor(lambda: ir.tensor(change(source.numpy())), **kind))

    def transposed(self, name: str, weight: ir.Value, axes: Sequence[int]) -> ir.Value:
        shape = ir.Shape([shape_of(weight)[axis] for axis in axes])
        return self.derived(name, weight, lambda values: values.transpose(axes), shape=shape)

    def add(self, scope: ir.Graph, op: str, inputs: Sequence[ir.Value | None], name: str, **settings: Any) -> ir.Value:
        return self.add_many(scope, op, inputs, [name], **settings)[0]

    def add_many(
        self, scope: ir.Graph, op: str, inputs: Sequence[ir.Value | None], names: Sequence[str], **settings: Any
    ) -> list[ir.Value]:
        """`settings` are the attributes, and may give a `domain`. The node is named after its first output."""
        domain = settings.pop("domain", "")
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        outputs = [self._value(name) for name in names]
        scope.append(ir.node(op, inputs, settings, domain=domain, outputs=outputs, name=outputs[0].name))
        return outputs

    def _value(self, name: str) -> ir.Value:
        return ir.Value(name=self.new_name(name))


def all_values(model: ir.Model) -> list[ir.Value]:
    given = (value for graph in model.graphs() for value in (*graph.inputs, *graph.initializers.values()))
    return list(dict.fromkeys([*given, *(value for node in model.graph.all_nodes() for value in node.outputs)]))


def weights_in(model: ir.Model) -> list[ir.TensorProtocol]:
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    return [value.const_value for value in values if value.const_value is not None]


def input_at(node: ir.Node, slot: int) -> ir.Value | None:
    return node.inputs[slot] if slot < len(node.inputs) else None


def float_weight(value: ir.Value | None) -> ir.TensorProtocol | None:
    tensor = None if value is None else value.const_value
    return tensor if tensor is not None and tensor.dtype == ir.DataType.FLOAT else None


def shape_of(weight: ir.Value | None) -> tuple[int, ...]:
    """Empty for what is no weight."""
    return () if weight is None or weight.const_value is None else tuple(weight.const_value.shape.numpy())


def tidy(model: ir.Model) -> None:
    """Sorts the nodes, keeping their order where it is valid, and drops what no output needs.

    RemoveUnusedNodesPass would also edit the nodes that stay, and a trace would report that as a difference.
    """

    def is_unused(value: ir.Value) -> bool:
        return not value.uses() and not value.is_graph_output()

    model.graph.sort()
    for node in reversed(list(model.graph.all_nodes())):
        if node.graph is not None and all(map(is_unused, node.outputs)):
            node.graph.remove(node, safe=True)
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            if is_unused(value) and not value.is_graph_input():
                del graph.initializers[name]
