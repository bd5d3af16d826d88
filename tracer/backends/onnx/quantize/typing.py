"""Element types where ONNX's own inference ends: at the runtime's operators and at custom ones."""

from collections.abc import Hashable, Sequence

import numpy as np
import onnx_ir as ir

from tracer.backends.onnx.graph.graph import Node
from tracer.backends.onnx.runtimes.sessions import OnnxRuntime, make_model
from tracer.core.errors import CannotRun

Types = Sequence[ir.DataType | None]


class TypeProbe:
    """Asks the runtime, by loading one node at a time."""

    def __init__(self, model: ir.Model) -> None:
        self._opsets = dict(model.opset_imports)
        self._answers: dict[Hashable, Types | None] = {}

    def results(self, node: ir.Node, given: Types) -> Types | None:
        """The type of each output for these types of the inputs, or None if the node does not take them."""
        attributes = tuple(map(ir.serde.serialize_attribute, node.attributes.values()))
        inputs = tuple("" if dtype is None else f"input{slot}" for slot, dtype in enumerate(given))
        outputs = tuple(f"output{slot}" if value.name else "" for slot, value in enumerate(node.outputs))
        alone = Node("probe", node.op_type, inputs, outputs, attributes, node.domain)
        key = node.op_identifier(), alone.settings, tuple(given), outputs
        if key not in self._answers:
            examples = {name: np.empty(0, dtype.numpy()) for name, dtype in zip(inputs, given, strict=True) if dtype}
            try:
                types = OnnxRuntime().output_types(make_model([alone], {}, examples, alone.writes, self._opsets, False))
                self._answers[key] = [ir.DataType(types[name]) if name in types else None for name in outputs]
            except CannotRun:
                self._answers[key] = None
        return self._answers[key]


def input_types(node: ir.Node) -> Types | None:
    """None unless all are tensors of known types."""
    given = [value if value is not None and value.name else None for value in node.inputs]
    if all(value is None or isinstance(value.type, ir.TensorType) for value in given):
        return [None if value is None else value.dtype for value in given]
    return None


def complete_types(model: ir.Model) -> None:
    probe = TypeProbe(model)

    def complete(graph: ir.Graph) -> None:
        for node in graph:
            bodies = [one.as_graph() for one in node.attributes.values() if one.type == ir.AttributeType.GRAPH]
            for body in bodies:
                complete(body)
            if all(value.type is not None or not value.name for value in node.outputs):
                continue
            types: Types | None = None
            if node.op_type in ("If", "Loop", "Scan"):
                types = [value.dtype for value in bodies[0].outputs][-len(node.outputs) :]
            elif not bodies and (given := input_types(node)) is not None:
                types = probe.results(node, given)
            for value, dtype in zip(node.outputs, types or (), strict=False):
                if value.type is None and dtype is not None:
                    value.type = ir.TensorType(dtype)

    complete(model.graph)
