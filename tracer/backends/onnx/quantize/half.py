"""fp16, with FP32 inputs and outputs, and a Cast only where the precision really changes."""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from tracer.backends.onnx.graph.graph import listed_nodes
from tracer.backends.onnx.graph.ops import RANDOM, READS_ONLY_SHAPE
from tracer.backends.onnx.graph.writing import GraphWriter, all_values
from tracer.backends.onnx.quantize import preparing
from tracer.backends.onnx.quantize.selecting import Selection
from tracer.backends.onnx.quantize.typing import TypeProbe, input_types

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_LIMITS = np.finfo(np.float16)

Precisions = list[ir.DataType | None]  # for each input or output. None takes a tensor as it comes


def convert_to_half(model: ir.Model, selection: Selection) -> tuple[str, ...]:
    """Changes `model`. Returns a sentence on the nodes that compute in FP32 against the recipe, if there are any."""
    preparing.infer_types(model)
    floats = {value for value in all_values(model) if value.type == ir.TensorType(FLOAT)}
    writer, probe, left = _CastWriter(model), TypeProbe(model), []
    for scope in list(model.graphs()):  # each before its bodies, which read its tensors
        for node in list(scope):
            reading: Precisions = [None if node.op_type in READS_ONLY_SHAPE else FLOAT] * len(node.inputs)
            writing: Precisions = []
            if _is_wanted(node, selection):
                reading, writing = _precisions(node, probe, model.opset_imports.get("", 0)) or (reading, writing)
                reads = any(value in floats or (value and value.name and value.type is None) for value in node.inputs)
                writes = any(value in floats or (value.name and value.type is None) for value in node.outputs)
                if reads and writes and HALF not in writing:
                    left.append((node.name or "", node.op_type))
            for slot, (value, wanted) in enumerate(zip(node.inputs, reading, strict=True)):
                if value is not None and value in floats and wanted is not None and wanted != value.dtype:
                    node.replace_input_with(slot, writer.converted(scope, value, wanted))
            for value, wanted in zip(node.outputs, writing, strict=False):
                if value in floats and wanted == HALF:
                    _write_half(node)
                    writer.narrow(scope, value)
    return (f"{listed_nodes(left)} could not be converted to fp16, and stayed in FP32.",) if left else ()


class _CastWriter(GraphWriter):
    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self._twins: dict[tuple[ir.Graph | None, ir.Value], ir.Value] = {}

    def converted(self, scope: ir.Graph, value: ir.Value, wanted: ir.DataType) -> ir.Value:
        """The tensor in its other precision. All graphs share a weight, but a Cast serves its own graph only."""
        key = None if value.is_initializer() else scope, value
        if key not in self._twins:
            name = f"{value.name}_{'fp16' if wanted == HALF else 'fp32'}"
            if value.is_initializer():
                self._twins[key] = self.derived(name, value, _narrowed, dtype=HALF)
            else:
                self._twins[key] = self.add(scope, "Cast", [value], name, to=wanted)
                self._twins[key].type = ir.TensorType(wanted)
        return self._twins[key]

    def narrow(self, scope: ir.Graph, value: ir.Value) -> None:
        """Marks a result as fp16. If its graph returns it, a Cast to FP32 takes its name and its place there."""
        value.type = ir.TensorType(HALF)
        if value.is_graph_output():
            wide = self.converted(scope, value, FLOAT)
            wide.name, wide.shape, value.name = value.name, value.shape, self.new_name(f"{value.name}_fp16")
            for at in [at for at, output in enumerate(scope.outputs) if output is value]:
                scope.outputs[at] = wide


def _narrowed(values: np.ndarray) -> np.ndarray:
    """As converters do, keeps a mask finite and an epsilon above zero: 0 * -inf and 0 / 0 would be NaN."""
    values = np.where(np.isfinite(values), np.clip(values, _LIMITS.min, _LIMITS.max), values)
    if values.size == 1:
        values = np.copysign(np.maximum(np.abs(values), float(_LIMITS.smallest_subnormal) * (values != 0)), values)
    return np.asarray(values, np.float16)


def _is_wanted(node: ir.Node, selection: Selection) -> bool:
    """Nodes with a body and those on sequences only pass values on."""
    if node.op_type in RANDOM | READS_ONLY_SHAPE | {"Constant", "BitCast"} or selection.is_exempt(node):
        return False
    has_body = any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
    kinds = (value.type for value in (*node.inputs, *node.outputs) if value is not None)
    is_on_tensors = all(kind is None or isinstance(kind, ir.TensorType) for kind in kinds)
    return is_on_tensors and not has_body and selection.rounder(node, "output") is not None


def _precisions(node: ir.Node, probe: TypeProbe, opset: int) -> tuple[Precisions, Precisions] | None:
    """None if it has no form in fp16."""
    given = input_types(node)
    if given is None or any(value.name and value.type is None for value in node.outputs):
        return None
    if node.domain or not onnx.defs.has(node.op_type, opset):
        narrow: Precisions = [HALF if dtype == FLOAT else dtype for dtype in given]
        results = probe.results(node, narrow)
        return None if results is None else (narrow, list(results))
    if node.op_type == "Cast":
        return [None], [HALF]
    schema = onnx.defs.get_schema(node.op_type, opset)

    def allowed(formals: Sequence[onnx.defs.OpSchema.FormalParameter], count: int) -> Precisions:
        slots = (formals[min(slot, len(formals) - 1)] for slot in range(count))
        return [HALF if "tensor(float16)" in formal.types else FLOAT for formal in slots]

    reading, writing = allowed(schema.inputs, len(node.inputs)), allowed(schema.outputs, len(node.outputs))
    if node.op_type == "Resize":  # the region of interest may be fp16, but no kernel takes that
        reading[1:] = [FLOAT] * len(reading[1:])
    if node.op_type == "LayerNormalization":  # its statistics have a type of their own
        writing[1:] = [FLOAT] * len(writing[1:])
    return reading, writing


def _write_half(node: ir.Node) -> None:
    """For the operators whose type is an attribute."""
    for name in ("to", "dtype", "output_dtype", "output_datatype"):
        if node.attributes.get_int(name) == FLOAT:
            node.attributes[name] = ir.AttrInt64(name, HALF)
    if node.op_type == "ConstantOfShape":
        value = node.attributes.get_tensor("value", ir.tensor(np.zeros(1, np.float32)))
        node.attributes["value"] = ir.AttrTensor("value", ir.tensor(_narrowed(value.numpy())))
