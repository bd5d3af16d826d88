"""Brings an FP32 model into the form that quantizers expect, keeping the names that a trace shows."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper
from onnx.shape_inference import InferenceError

from tracer.backends.onnx.graph.file import OnnxSource
from tracer.backends.onnx.graph.graph import name_nodes, nested_nodes
from tracer.backends.onnx.graph.reading import read_proto
from tracer.backends.onnx.quantize import protos, storing
from tracer.core.errors import CannotRun

_IR_VERSION = 7  # weights need not be inputs, and opset 13 is allowed


def open_model(source: OnnxSource) -> ModelProto:
    """A copy of our own, with functions inlined, every node named, and no weight among the inputs."""
    if isinstance(source, ModelProto):
        model, folder = ModelProto(), Path()
        model.CopyFrom(source)
    else:
        model, folder = read_proto(source, "model"), Path(source).expanduser().parent
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    storing.attach(model, folder)
    name_nodes(model.graph)
    model.ir_version = max(model.ir_version, _IR_VERSION)
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    model.graph.ClearField("input")
    model.graph.input.extend(inputs)
    protos.tidy(model)
    return model


def upgrade(model: ModelProto, opset: int = 0) -> None:
    """Raises the opset if it is lower, lifts constants, and infers the type of each tensor."""
    _lift_constants(model)
    if 0 < protos.opset(model) < opset:
        try:
            newer = onnx.version_converter.convert_version(_skeleton(model), opset)
        except (RuntimeError, ValueError, onnx.version_converter.ConvertError, InferenceError) as error:
            raise CannotRun(
                f"it needs opset {opset}, and the model's opset {protos.opset(model)} cannot be upgraded: {error}"
            ) from None
        known = {tensor.name for tensor in model.graph.initializer}
        model.graph.initializer.extend(tensor for tensor in newer.graph.initializer if tensor.name not in known)
        model.ClearField("opset_import")
        model.opset_import.extend(newer.opset_import)
        model.ir_version = max(model.ir_version, helper.find_min_ir_version_for(model.opset_import, True))
        protos.set_nodes(model.graph, newer.graph.node)
        name_nodes(model.graph)
        _lift_constants(model)
    inferred = onnx.shape_inference.infer_shapes(_skeleton(model)).graph
    protos.set_nodes(model.graph, inferred.node)  # their bodies have types now
    model.graph.ClearField("value_info")
    model.graph.value_info.extend(inferred.value_info)


def _skeleton(model: ModelProto) -> ModelProto:
    """ONNX's tools serialize the model, which is slow and stops at 2 GB. So large weights become inputs."""
    graph = model.graph
    light = GraphProto(
        name="light", node=graph.node, input=graph.input, output=graph.output, value_info=graph.value_info
    )
    for tensor in graph.initializer:
        if math.prod(tensor.dims) > storing.SMALL_TENSOR:
            light.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        else:
            light.initializer.append(tensor)
    return ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, graph=light)


def _lift_constants(model: ModelProto) -> None:
    """Quantizers know a weight only as an initializer: not in a Constant, nor behind an Identity or a Transpose."""
    for graph in protos.graphs(model.graph):
        weights = {tensor.name: tensor for tensor in graph.initializer}
        outputs = {value.name for value in graph.output}
        nodes = []
        same: dict[str, str] = {}
        for node in graph.node:
            node.input[:] = [same.get(name, name) for name in node.input]
            name, weight = node.output[0], weights.get(node.input[0]) if node.input else None
            if name in outputs or node.domain not in ("", "ai.onnx"):
                nodes.append(node)
            elif node.op_type == "Constant" and node.attribute[0].name == "value":
                weights[name] = graph.initializer.add()
                weights[name].CopyFrom(node.attribute[0].t)
                weights[name].name = name
            elif node.op_type == "Transpose" and weight is not None:
                protos.add_weight(graph, name, storing.values_of(weight).transpose(protos.attribute(node, "perm")))  # type: ignore[call-overload]
                weights[name] = graph.initializer[-1]
            elif node.op_type == "Identity" and weight is not None:
                same[name] = weight.name
                nodes.append(node)
            else:
                nodes.append(node)
        protos.set_nodes(graph, nodes)


def unshare(model: ModelProto, treatment: Callable[[NodeProto, int], Hashable]) -> None:
    """Copies each weight whose readers treat it differently, so that none gets another's rounding."""
    names = protos.Names(model.graph)
    for graph in protos.graphs(model.graph):
        weights = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}
        copies: dict[str, dict[Hashable, str]] = defaultdict(dict)
        for node in nested_nodes(graph.node):
            for slot, name in enumerate(node.input):
                if name not in weights:
                    continue
                key, known = treatment(node, slot), copies[name]
                if known and key not in known:
                    known[key] = protos.add_weight(graph, names.new(name), storing.values_of(weights[name]))
                node.input[slot] = known.setdefault(key, name)


def fold_batch_norms(graph: GraphProto, may_fold: Callable[[NodeProto], bool]) -> None:
    """Folds each BatchNormalization into the Conv before it, since the runtime has no integer kernel for one."""
    weights, readers, names = protos.float_weights(graph), protos.readers(graph), protos.Names(graph)
    outputs = {value.name for value in graph.output}
    for conv in graph.node:
        users = readers[conv.output[0]]
        if conv.op_type != "Conv" or len(users) != 1 or conv.output[0] in outputs:
            continue
        norm = users[0]
        if norm.op_type != "BatchNormalization" or len(norm.output) > 1 or not (may_fold(conv) and may_fold(norm)):
            continue
        operands = [*norm.input[1:], *filter(None, conv.input[1:])]
        if not all(name in weights for name in operands):
            continue
        scale, shift, mean, variance, weight, *bias = (
            storing.values_of(weights[n]).astype(np.float64) for n in operands
        )
        gain = scale / np.sqrt(variance + protos.attribute(norm, "epsilon", 1e-5))  # type: ignore[operator]
        folded = weight * gain.reshape(-1, *[1] * (weight.ndim - 1)), (sum(bias) - mean) * gain + shift
        conv.input[1:] = [
            protos.add_weight(graph, names.new(f"{name}_folded"), values.astype(np.float32))
            for name, values in zip((conv.input[1], norm.input[2]), folded, strict=True)
        ]
        conv.output[0], norm.output[0] = norm.output[0], names.new("unused")
