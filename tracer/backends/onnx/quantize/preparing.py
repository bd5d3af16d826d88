"""Brings an FP32 model into the form that quantizers expect, keeping the names that a trace shows."""

from collections.abc import Callable, Hashable

import numpy as np
import onnx
import onnx.version_converter
import onnx_ir as ir
from onnx.shape_inference import InferenceError
from onnx_ir.passes import common as passes

from tracer.backends.onnx.graph.editable import SMALL_TENSOR, from_proto, to_proto
from tracer.backends.onnx.graph.graph import name_nodes
from tracer.backends.onnx.graph.writing import GraphWriter, float_weight, input_at, shape_of, tidy
from tracer.backends.onnx.quantize.typing import complete_types
from tracer.core.errors import CannotRun

_IR_VERSION = 7  # weights need not be inputs, and opset 13 is allowed


def prepare(model: ir.Model) -> None:
    """Quantizers know a weight only as an initializer: not in a Constant, nor behind an Identity or a Transpose."""
    model.ir_version = max(model.ir_version, _IR_VERSION)
    model.graph.sort()
    passes.RemoveInitializersFromInputsPass()(model)
    passes.LiftConstantsToInitializersPass(size_limit=0)(model)
    writer = GraphWriter(model)
    for node in model.graph.all_nodes():
        weight, result = input_at(node, 0), node.outputs[0]
        if node.domain or weight is None or weight.const_value is None or result.is_graph_output():
            continue
        if node.op_type == "Identity":
            result.replace_all_uses_with(weight)
        elif node.op_type == "Transpose":
            axes = node.attributes.get_ints("perm") or range(len(shape_of(weight)))[::-1]
            name, result.name = result.name, writer.new_name("unused")
            result.replace_all_uses_with(folded := writer.transposed(f"{name}_folded", weight, axes))
            if result.graph is model.graph:  # sibling branches may share a name
                folded.name = name
    tidy(model)


def upgrade(model: ir.Model, opset: int) -> None:
    """Raises the opset if it is lower. The model then has a new graph."""
    current = model.opset_imports.get("", 0)
    if not 0 < current < opset:
        return
    try:
        _apply(lambda proto: onnx.version_converter.convert_version(proto, opset), model)
    except (RuntimeError, ValueError, onnx.version_converter.ConvertError, InferenceError) as error:
        raise CannotRun(
            f"it needs opset {opset}, and the model's opset {current} cannot be upgraded: {error}"
        ) from None
    opsets = [onnx.helper.make_opsetid(*entry) for entry in model.opset_imports.items()]
    model.ir_version = max(model.ir_version, onnx.helper.find_min_ir_version_for(opsets, True))
    prepare(model)


def infer_types(model: ir.Model) -> None:
    """The model then has a new graph. ShapeInferencePass would only log a failure."""
    _apply(onnx.shape_inference.infer_shapes, model)
    complete_types(model)


def _apply(tool: Callable[[onnx.ModelProto], onnx.ModelProto], model: ir.Model) -> None:
    """ONNX's tools serialize the model, which is slow and stops at 2 GB. So large weights are inputs meanwhile."""
    graph = model.graph
    large = {n: t for n, value in graph.initializers.items() if (t := value.const_value) and t.size > SMALL_TENSOR}
    graph.inputs.extend([graph.initializers.pop(name) for name in large])
    result = tool(to_proto(model))
    name_nodes(result.graph)
    model.graph = from_proto(result).graph
    for value in model.graph.inputs:
        if value.name in large:
            value.const_value = large[value.name]
            model.graph.register_initializer(value)
    passes.RemoveInitializersFromInputsPass()(model)


def unshare(model: ir.Model, treatment: Callable[[ir.Node, int], Hashable]) -> None:
    """Copies each weight whose readers treat it differently, so that none gets another's rounding."""
    writer = GraphWriter(model)
    copies: dict[ir.Value, dict[Hashable, ir.Value]] = {}
    for node in model.graph.all_nodes():
        for slot, weight in enumerate(node.inputs):
            if weight is not None and float_weight(weight):
                key = treatment(node, slot)
                known = copies.setdefault(weight, {key: weight})
                if key not in known:
                    known[key] = writer.derived(f"{weight.name}", weight, np.asarray)
                node.replace_input_with(slot, known[key])


def fold_batch_norms(model: ir.Model, may_fold: Callable[[ir.Node], bool]) -> None:
    """Folds each BatchNormalization into the Conv before it, since the runtime has no integer kernel for one."""
    writer = GraphWriter(model)
    for conv in model.graph:
        result = conv.outputs[0]
        if conv.op_type != "Conv" or len(result.uses()) != 1 or result.is_graph_output():
            continue
        (norm,) = result.consumers()
        if norm.op_type != "BatchNormalization" or len(norm.outputs) > 1 or norm.graph is not model.graph:
            continue
        operands = [float_weight(value) for value in (*norm.inputs[1:], *filter(None, conv.inputs[1:]))]
        tensors = list(filter(None, operands))
        if len(tensors) < len(operands) or not (may_fold(conv) and may_fold(norm)):
            continue
        scale, shift, mean, variance, weight, *bias = (tensor.numpy().astype(np.float64) for tensor in tensors)
        gain = scale / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
        weight, shift = weight * gain.reshape(-1, *[1] * (weight.ndim - 1)), (sum(bias) - mean) * gain + shift
        conv.resize_inputs(3)
        conv.replace_input_with(1, writer.constant(f"{tensors[4].name}_folded", weight.astype(np.float32)))
        conv.replace_input_with(2, writer.constant(f"{tensors[1].name}_folded", shift.astype(np.float32)))
        take_over(norm.outputs[0], result)
    tidy(model)


def take_over(old: ir.Value, new: ir.Value) -> None:
    """`new` gets the name, the type and the readers of `old`."""
    new.name, new.type, new.shape = old.name, old.type, old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def is_plain_matmul(node: ir.Node) -> bool:
    """A MatMul, or a Gemm that is one but for a bias and a transposed weight."""
    usual = {"alpha": 1, "beta": 1, "transA": 0}
    changed = (key for key, attribute in node.attributes.items() if attribute.value != usual.get(key, attribute.value))
    return node.op_type in ("MatMul", "Gemm") and not any(changed)


def replace_matmul(writer: GraphWriter, node: ir.Node, new: ir.Node) -> None:
    """Puts `new` in the place of a plain MatMul or Gemm, with an Add for the bias."""
    scope, result, bias = node.graph, new.outputs[0], input_at(node, 2)
    assert scope is not None
    scope.insert_before(node, new)
    if bias is not None:
        result.name = writer.new_name(f"{node.outputs[0].name}_MatMul")
        scope.insert_before(node, add := ir.node("Add", [result, bias], name=writer.new_name(f"{node.name}_Add")))
        result = add.outputs[0]
    take_over(node.outputs[0], result)
    scope.remove(node, safe=True)
