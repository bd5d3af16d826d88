"""fp16, with FP32 inputs and outputs, and a Cast only where the precision really changes."""

from collections import ChainMap
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper
from onnx.numpy_helper import from_array, to_array

from tracer.backends.onnx.graph.graph import subgraphs
from tracer.backends.onnx.graph.ops import RANDOM, READS_ONLY_SHAPE
from tracer.backends.onnx.quantize import preparing, protos, storing
from tracer.backends.onnx.quantize.selecting import Selection

FLOAT, HALF = TensorProto.FLOAT, TensorProto.FLOAT16
_LIMITS = np.finfo(np.float16)
# The name of a float tensor in each precision that it has so far. The first is the one that it was written in.
Forms = ChainMap[str, dict[int, str]]


def convert_to_half(model: ModelProto, selection: Selection) -> ModelProto:
    preparing.upgrade(model)
    protos.tidy(model)
    _Converter(model, selection).convert(model.graph, ChainMap())
    return model


def _narrowed(values: np.ndarray) -> np.ndarray:
    """As converters do, keeps a mask finite and an epsilon above zero: 0 * -inf and 0 / 0 would be NaN."""
    values = np.where(np.isfinite(values), np.clip(values, _LIMITS.min, _LIMITS.max), values)
    if values.size == 1:
        values = np.copysign(np.maximum(np.abs(values), float(_LIMITS.smallest_subnormal) * (values != 0)), values)
    return np.asarray(values, np.float16)


class _Converter:
    def __init__(self, model: ModelProto, selection: Selection) -> None:
        self.selection, self.opset, self.names = selection, protos.opset(model), protos.Names(model.graph)
        self.weights = protos.float_weights(model.graph)
        self.types = {
            value.name: value.type.tensor_type.elem_type
            for graph in protos.graphs(model.graph)
            for value in (*graph.value_info, *graph.input, *graph.output)
            if value.HasField("type")
        }
        self.types |= {t.name: t.data_type for graph in protos.graphs(model.graph) for t in graph.initializer}

    def convert(self, graph: GraphProto, outer: Forms) -> None:
        forms = outer.new_child()
        nodes: list[NodeProto] = []

        def as_type(name: str, wanted: int | None) -> str:
            if self.types.get(name) != FLOAT:
                return name
            known = forms[name] = dict(forms.get(name, {FLOAT: name}))  # a body must not hand its casts outwards
            wanted = wanted or next(iter(known))
            if wanted not in known:
                known[wanted] = new = self.names.new(f"{name}_{'fp16' if wanted == HALF else 'fp32'}")
                if name in self.weights:
                    protos.add_weight(graph, new, _narrowed(storing.values_of(self.weights[name])))
                else:
                    nodes.append(helper.make_node("Cast", [next(iter(known.values()))], [new], new, to=wanted))
            return known[wanted]

        outputs = {value.name for value in graph.output}
        for node in graph.node:
            for body in subgraphs(node.attribute):
                self.convert(body, forms)
            reading, writing = self._precisions(node)
            node.input[:] = [as_type(name, wanted) for name, wanted in zip(node.input, reading, strict=True)]
            nodes.append(node)
            for slot, name in enumerate(node.output):
                if writing[slot] == HALF and self.types.get(name) == FLOAT:
                    _write_half(node)
                    forms[name] = {HALF: name}
                    if name in outputs:
                        node.output[slot] = self.names.new(f"{name}_fp16")
                        forms[name] = {HALF: node.output[slot], FLOAT: name}
                        cast = self.names.new(f"{name}_fp32")
                        nodes.append(helper.make_node("Cast", [node.output[slot]], [name], cast, to=FLOAT))
        for value in graph.output:  # a body may return an outer tensor
            value.name = as_type(value.name, FLOAT)
        protos.set_nodes(graph, nodes)
        for value in graph.value_info:
            if forms.get(value.name, {}).get(HALF) == value.name:
                value.type.tensor_type.elem_type = HALF

    def _precisions(self, node: NodeProto) -> tuple[list[int | None], list[int]]:
        """For each input and output. None takes a tensor as it comes."""
        stays: tuple[list[int | None], list[int]] = [FLOAT] * len(node.input), [FLOAT] * len(node.output)
        if node.op_type in READS_ONLY_SHAPE:
            return [None], stays[1]
        is_known = node.domain in ("", "ai.onnx") and all(self.types.get(n) for n in (*node.input, *node.output) if n)
        recipe = self.selection.recipe
        is_wanted = recipe.rounder(node.name, node.op_type, "output") and not self.selection.is_exempt(node)
        if not is_known or not is_wanted or node.op_type in RANDOM or any(subgraphs(node.attribute)):
            return stays
        if node.op_type in ("Constant", "BitCast") or not onnx.defs.has(node.op_type):
            return stays
        if node.op_type == "Cast":
            return [None], [HALF]
        schema = onnx.defs.get_schema(node.op_type, self.opset)

        def allowed(formals: Sequence[onnx.defs.OpSchema.FormalParameter], count: int) -> list[int]:
            slots = (formals[min(slot, len(formals) - 1)] for slot in range(count))
            return [HALF if "tensor(float16)" in formal.types else FLOAT for formal in slots]

        reading, writing = allowed(schema.inputs, len(node.input)), allowed(schema.outputs, len(node.output))
        if node.op_type == "Resize":  # the region of interest may be fp16, but no kernel takes that
            reading[1:] = stays[0][1:]  # type: ignore[assignment]
        if node.op_type == "LayerNormalization":  # its statistics have a type of their own
            writing[1:] = stays[1][1:]
        return [*reading], writing


def _write_half(node: NodeProto) -> None:
    """For the operators whose type is an attribute."""
    for attribute in node.attribute:
        if attribute.name in ("to", "dtype", "output_dtype", "output_datatype") and attribute.i == FLOAT:
            attribute.i = HALF
    if node.op_type == "ConstantOfShape":
        value = to_array(node.attribute[0].t) if node.attribute else np.zeros(1, np.float32)
        node.ClearField("attribute")
        node.attribute.append(helper.make_attribute("value", from_array(_narrowed(value))))
