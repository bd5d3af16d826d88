"""Static int8 in QDQ form: ONNX Runtime's quantizer, fed with our ranges."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper
from onnxruntime.quantization import CalibrationMethod, QuantType
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.quantization.onnx_model import ONNXModel
from onnxruntime.quantization.qdq_quantizer import QDQQuantizer
from onnxruntime.quantization.quant_utils import add_infer_metadata

from emulators.affine import INT8, UINT8, DynamicAffine, IntFormat
from tracer.backends.onnx.graph.ops import op_set
from tracer.backends.onnx.quantize import preparing, protos, storing
from tracer.backends.onnx.quantize.ranges import Range, Wanted
from tracer.backends.onnx.quantize.recipes import REDUCED, Settings
from tracer.backends.onnx.quantize.selecting import PRODUCTS, Selection
from tracer.core.errors import CannotRun

_PER_CHANNEL_OPSET = 13
# What a kept node's result passes through on its way to the next node that computes.
_PASSES_ON = op_set("Clip Flatten Identity MaxPool Relu Reshape Slice Split Squeeze Transpose Unsqueeze")


def quant_type(format: IntFormat) -> QuantType:
    format = INT8 if format == REDUCED else format
    return QuantType[f"Q{'Int' if format.signed else 'UInt'}{format.bits}"]


class _IndexedModel(ONNXModel):
    """The quantizer walks all nodes for each tensor that it rounds, which takes minutes on thousands of them."""

    def __init__(self, model: ModelProto) -> None:
        super().__init__(model)
        self._readers = protos.readers(model.graph)

    def replace_input_of_all_nodes(self, old_input_name: str, new_input_name: str) -> None:
        for node in self._readers[old_input_name]:
            self.replace_node_input(node, old_input_name, new_input_name)


def quantize_static(
    model: ModelProto,
    selection: Selection,
    settings: Settings,
    ranges_of: Callable[[ModelProto, list[Wanted]], Mapping[Wanted, Range]],
) -> ModelProto:
    graph = model.graph
    if any(node.op_type == "QuantizeLinear" for node in graph.node):
        raise CannotRun("the model is quantized already. Give the FP32 model, and this one as --target")
    preparing.upgrade(model, _PER_CHANNEL_OPSET)
    selection.refresh()
    preparing.fold_batch_norms(graph, lambda node: not selection.is_exempt(node) and _may_fold(node, selection))
    protos.tidy(model)
    selection.refresh()
    exact = _exact_tensors(graph, selection)
    chosen = {node.name for node in graph.node if _is_chosen(node, selection, exact)}

    def treatment(node: NodeProto, slot: int) -> Hashable:
        if node.name not in chosen:
            return None
        # A bias takes its scale from its node's other operands.
        return node.name if slot == 2 else (node.op_type, slot, *_weight_override(node, selection).items())

    preparing.unshare(model, treatment)
    selection.refresh()
    nodes = [node for node in graph.node if node.name in chosen]
    formats = _activation_formats(graph, nodes, selection)
    wanted = [_wanted(name, format, settings) for name, format in formats.items()]
    ranges = {w.tensor: found for w, found in ranges_of(model, wanted).items() if found is not None}
    if not ranges:
        return model
    _declare_floats(graph, ranges)
    nodes = [node for node in nodes if not ranges.keys().isdisjoint(node.output)]  # the others work on other types

    # The quantizer makes all readers of a tensor take it rounded, even if only another reader is the reason.
    at_source = {name for node in nodes for name in node.output}
    exact_inputs = {
        node.name: {slot: name for slot, name in enumerate(node.input) if name in ranges and name not in at_source}
        for node in graph.node
        if selection.is_exempt(node, "input")
    }
    _run_quantizer(model, nodes, selection, formats, ranges)
    for node in graph.node:
        for slot, name in exact_inputs.get(node.name, {}).items():
            node.input[slot] = name
    _remove_roundings(graph, exact)
    protos.tidy(model)
    _shield_float_products(graph)
    return model


def _run_quantizer(
    model: ModelProto,
    nodes: list[NodeProto],
    selection: Selection,
    formats: Mapping[str, DynamicAffine],
    ranges: Mapping[str, tuple[float, float]],
) -> None:
    graph = model.graph
    usual = selection.recipe.rules[-1].rounders
    activation, weight = usual["input"], usual["weight"]
    assert isinstance(activation, DynamicAffine) and isinstance(weight, DynamicAffine)
    overrides: dict[str, list[dict[str, Any]]] = {
        name: [{"quant_type": quant_type(formats[name].format), "symmetric": formats[name].symmetric}]
        for name in ranges
        if formats[name] != activation
    }
    for node in nodes:
        if (slot := selection.weight_slot(node)) is not None and (override := _weight_override(node, selection)):
            overrides[node.input[slot]] = [override]
    # It would rename an input that is an output too.
    inputs = {value.name for value in graph.input}
    passed_through = [(at, value) for at, value in enumerate(graph.output) if value.name in inputs]
    for at, _ in reversed(passed_through):
        del graph.output[at]
    storing.embed(model)
    add_infer_metadata(model)  # or the quantizer would copy the model to disk and back
    quantizer = QDQQuantizer(
        model,
        per_channel=False,
        reduce_range=False,
        weight_qType=quant_type(weight.format),
        activation_qType=quant_type(activation.format),
        tensors_range=TensorsData(
            CalibrationMethod.MinMax,
            {name: tuple(np.array(end, np.float32) for end in ends) for name, ends in ranges.items()},
        ),
        nodes_to_quantize={node.name for node in nodes},
        nodes_to_exclude=[],
        op_types_to_quantize={node.op_type for node in nodes},
        extra_options={
            "TensorQuantOverrides": overrides,
            "ActivationSymmetric": activation.symmetric,
            # A Relu can be left to the next range only if that starts at zero.
            "QDQKeepRemovableActivations": any(format.symmetric for format in formats.values()),
        },
    )
    quantizer.model = _IndexedModel(model)
    # It also searches all initializers many times a node, and most of them are sizes and indices.
    places = [at for at, tensor in enumerate(graph.initializer) if tensor.data_type == TensorProto.INT64]
    integers = [graph.initializer.pop(at) for at in reversed(places)]
    quantizer.quantize_model()
    graph.initializer.extend(integers)
    for at, value in passed_through:
        graph.output.insert(at, value)


def _may_fold(node: NodeProto, selection: Selection) -> bool:
    return node.op_type != "Conv" or selection.weight_format(node) is not None


def _exact_tensors(graph: GraphProto, selection: Selection) -> set[str]:
    """The results that a rule leaves in FP32. Excluding their nodes is not enough: a reader would round them."""
    exact: set[str] = set()
    for node in graph.node:
        if selection.is_exempt(node, "output") or (node.op_type in _PASSES_ON and node.input[0] in exact):
            exact.update(node.output)
    return exact


def _is_chosen(node: NodeProto, selection: Selection, exact: set[str]) -> bool:
    if selection.is_exempt(node, "input", "weight", "bias") or selection.format(node, "input") is None:
        return False
    if node.op_type in _PASSES_ON and node.output[0] in exact:
        return False
    return selection.weight_slot(node) is None or selection.weight_format(node) is not None


def _weight_override(node: NodeProto, selection: Selection) -> dict[str, Any]:
    format = selection.placed_weight_format(node)
    if format is None or node.op_type not in PRODUCTS:
        return {}
    override = {
        "quant_type": quant_type(format.format),
        "symmetric": format.symmetric,
        "reduce_range": format.format == REDUCED,
    }
    return override | ({"axis": format.axis} if format.axis is not None and _takes_channels(node, selection) else {})


def _takes_channels(node: NodeProto, selection: Selection) -> bool:
    """Whether the kernel and the bias can follow one scale for each output channel."""
    shape = selection.shapes.get(node.input[1], ())
    if node.op_type == "ConvTranspose":
        return protos.attribute(node, "group", 1) == 1
    if node.op_type == "Gemm" and len(shape) == 2 and len(node.input) > 2 and node.input[2] in selection.shapes:
        return selection.shapes[node.input[2]] == (shape[0 if protos.attribute(node, "transB") else 1],)
    return node.op_type == "Conv" or len(shape) == 2


def _activation_formats(graph: GraphProto, nodes: list[NodeProto], selection: Selection) -> dict[str, DynamicAffine]:
    """A tensor is rounded once, to the widest format that its writer or a reader asks for."""
    skipped = {tensor.name for tensor in graph.initializer} | {""}
    for value in (*graph.input, *graph.value_info, *graph.output):
        if value.type.tensor_type.elem_type not in (TensorProto.FLOAT, TensorProto.UNDEFINED):
            skipped.add(value.name)
    formats: dict[str, DynamicAffine] = {}
    for node in nodes:
        reading = selection.format(node, "input") or DynamicAffine(UINT8)
        for names, format in ((node.input, reading), (node.output, selection.format(node, "output") or reading)):
            for name in names:
                if name not in skipped and (name not in formats or format.format.bits > formats[name].format.bits):
                    formats[name] = format
    return formats


def _wanted(name: str, format: DynamicAffine, settings: Settings) -> Wanted:
    if settings.method == "minmax":  # the same for every format, so that a sweep measures it once
        format = DynamicAffine(UINT8)
    return Wanted(name, settings.method, settings.percentile, format.format.bits, format.symmetric)


def _declare_floats(graph: GraphProto, names: Mapping[str, object]) -> None:
    """Type inference stops at an operator that it does not know, and the quantizer would skip all that follows."""
    declared = {value.name: value for value in (*graph.value_info, *graph.input, *graph.output)}
    for name in names:
        (declared.get(name) or graph.value_info.add(name=name)).type.tensor_type.elem_type = TensorProto.FLOAT


def _remove_roundings(graph: GraphProto, exact: set[str]) -> None:
    sources = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    producers = {name: node for node in graph.node for name in node.output}
    bypassed = {}
    for node in graph.node:
        source = sources.get(node.input[0]) if node.op_type == "DequantizeLinear" else None
        if source in exact:
            bypassed[node.output[0]] = source
        elif source is not None and node.output[0] in exact:  # a model's output: the quantizer renamed its source
            writer = producers[source].output
            bypassed[source] = writer[list(writer).index(source)] = node.output[0]
            node.output[0] = source
    protos.rename_reads(graph, bypassed)


def _shield_float_products(graph: GraphProto) -> None:
    """A default session quantizes a float Conv or Gemm that it finds between a DequantizeLinear and a
    QuantizeLinear. A Sum of one term, which no optimizer removes, hides the pattern.
    """
    weights, readers, names = protos.float_weights(graph), protos.readers(graph), protos.Names(graph)
    rounded = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}

    def is_quantized_next(name: str) -> bool:
        return any(
            user.op_type == "QuantizeLinear" or (user.op_type in _PASSES_ON and is_quantized_next(user.output[0]))
            for user in readers[name]
        )

    nodes = []
    for node in graph.node:
        if node.op_type in _PASSES_ON and node.input[0] in rounded:
            rounded.update(node.output)
        is_float_product = node.op_type in PRODUCTS and node.input[1] in weights
        if is_float_product and node.input[0] in rounded and is_quantized_next(node.output[0]):
            name = names.new(f"{node.name}_in_float")
            nodes.append(helper.make_node("Sum", [node.input[0]], [name], name))
            node.input[0] = name
        nodes.append(node)
    protos.set_nodes(graph, nodes)
