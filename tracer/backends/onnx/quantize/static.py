"""Static int8 in QDQ form: ONNX Runtime's quantizer, fed with our ranges."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxruntime.quantization import CalibrationMethod, QuantType
from onnxruntime.quantization.calibrate import TensorsData

from emulators.affine import INT8, UINT8, DynamicAffine, IntFormat
from tracer.backends.onnx.graph.editable import from_proto, to_proto
from tracer.backends.onnx.graph.ops import MATMULS_AND_CONVS, op_set
from tracer.backends.onnx.graph.writing import GraphWriter, float_weight, input_at, shape_of, tidy
from tracer.backends.onnx.internals import quantize_qdq
from tracer.backends.onnx.quantize import preparing
from tracer.backends.onnx.quantize.compensating import compensate
from tracer.backends.onnx.quantize.ranges import Ranges, Wanted
from tracer.backends.onnx.quantize.selecting import Selection, weight_slot
from tracer.core.errors import CannotRun
from tracer.core.recipes import REDUCED, BuildSettings

_PER_CHANNEL_OPSET = 13
_FLOAT = ir.TensorType(ir.DataType.FLOAT)
# What a kept node's result passes through on its way to the next node that computes.
_PASSES_ON = op_set("Clip Flatten Identity MaxPool Relu Reshape Slice Split Squeeze Transpose Unsqueeze")


def quant_type(format: IntFormat) -> QuantType:
    format = INT8 if format == REDUCED else format
    return QuantType[f"Q{'Int' if format.signed else 'UInt'}{format.bits}"]


def quantize_static(model: ir.Model, selection: Selection, settings: BuildSettings, calibration: Ranges) -> ir.Model:
    if any(node.op_type == "QuantizeLinear" for node in model.graph):
        raise CannotRun("the model is quantized already. Give the FP32 model, and this one as --target")
    preparing.upgrade(model, _PER_CHANNEL_OPSET)
    preparing.fold_batch_norms(model, lambda node: not selection.is_exempt(node) and _may_fold(node, selection))
    if settings.gptq:
        compensate(model, selection, calibration)
    preparing.infer_types(model)
    exact = _exact_tensors(model.graph, selection)
    chosen = dict.fromkeys(node for node in model.graph if _is_chosen(node, selection, exact))

    def treatment(node: ir.Node, slot: int) -> Hashable:
        if node not in chosen:
            return None
        # A bias takes its scale from its node's other operands.
        return node if slot == 2 else (node.op_type, slot, *_weight_override(node, selection).items())

    preparing.unshare(model, treatment)
    formats = _activation_formats(list(chosen), selection)
    wanted = {value: _wanted(value, format, settings) for value, format in formats.items()}
    measured = calibration.of(model, list(wanted.values()))
    ranges = {value: found for value, one in wanted.items() if (found := measured[one]) is not None}
    if not ranges:
        return model
    # Type inference stops at an operator that it does not know, and the quantizer would skip all that follows.
    for value in ranges:
        value.type = _FLOAT
    nodes = [node for node in chosen if not ranges.keys().isdisjoint(node.outputs)]  # the others work on other types

    # The quantizer makes all readers of a tensor take it rounded, even if only another reader is the reason.
    rounded_for_readers = ranges.keys() - {value for node in nodes for value in node.outputs}
    exact_inputs = {
        node.name: {slot: f"{v.name}" for slot, v in enumerate(node.inputs) if v and v in rounded_for_readers}
        for node in model.graph
        if selection.is_exempt(node, "input")
    }
    model = _run_quantizer(model, nodes, selection, formats, ranges)
    values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    for node in model.graph:
        for slot, name in exact_inputs.get(node.name, {}).items():
            node.replace_input_with(slot, values[name])
    _remove_roundings(model.graph, {value.name for value in exact})
    tidy(model)
    _keep_in_float(model)
    return model


def _run_quantizer(
    model: ir.Model,
    nodes: list[ir.Node],
    selection: Selection,
    formats: Mapping[ir.Value, DynamicAffine],
    ranges: Mapping[ir.Value, tuple[float, float]],
) -> ir.Model:
    usual = selection.recipe.rules[-1].rounders
    activation, weight = usual["input"], usual["weight"]
    assert isinstance(activation, DynamicAffine) and isinstance(weight, DynamicAffine)
    overrides: dict[ir.Value | None, dict[str, Any]] = {
        value: {"quant_type": quant_type(formats[value].format), "symmetric": formats[value].symmetric}
        for value in ranges
        if formats[value] != activation
    }
    for node in nodes:
        if (result := node.outputs[0]) in ranges and (grid := _fixed_grid(node, formats[result].format)):
            overrides[result] = grid
        if (slot := weight_slot(node)) is not None and (override := _weight_override(node, selection)):
            overrides[node.inputs[slot]] = override
    quantized = quantize_qdq(
        to_proto(model),
        per_channel=False,
        reduce_range=False,
        weight_qType=quant_type(weight.format),
        activation_qType=quant_type(activation.format),
        tensors_range=TensorsData(
            CalibrationMethod.MinMax,
            {value.name: tuple(np.array(end, np.float32) for end in ends) for value, ends in ranges.items()},
        ),
        nodes_to_quantize={node.name for node in nodes},
        nodes_to_exclude=[],
        op_types_to_quantize={node.op_type for node in nodes},
        extra_options={
            "TensorQuantOverrides": {value.name: [override] for value, override in overrides.items() if value},
            "ActivationSymmetric": activation.symmetric,
            # A Relu can be left to the next range only if that starts at zero.
            "QDQKeepRemovableActivations": any(format.symmetric for format in formats.values()),
        },
    )
    return from_proto(quantized)


def _fixed_grid(node: ir.Node, format: IntFormat) -> dict[str, Any]:
    """An NPU's 16-bit Sigmoid and Tanh write on the grid of their whole range, whatever scale the graph gives."""
    if format.bits != 16 or node.op_type not in ("Sigmoid", "Tanh"):
        return {}
    is_from_zero = node.op_type == "Sigmoid" and not format.signed
    zero_point = np.array(0 if is_from_zero or format.signed else 2**15, np.int16 if format.signed else np.uint16)
    scale = np.array(2.0**-16 if is_from_zero else 2.0**-15, np.float32)
    return {"quant_type": quant_type(format), "scale": scale, "zero_point": zero_point}


def _may_fold(node: ir.Node, selection: Selection) -> bool:
    return node.op_type != "Conv" or selection.weight_format(node) is not None


def _exact_tensors(graph: ir.Graph, selection: Selection) -> set[ir.Value]:
    """The results that a rule leaves in FP32. Excluding their nodes is not enough: a reader would round them."""
    exact: set[ir.Value] = set()
    for node in graph:
        if selection.is_exempt(node, "output") or (node.op_type in _PASSES_ON and node.inputs[0] in exact):
            exact.update(node.outputs)
    return exact


def _is_chosen(node: ir.Node, selection: Selection, exact: set[ir.Value]) -> bool:
    if selection.is_exempt(node, "input", "weight", "bias") or selection.format(node, "input") is None:
        return False
    if node.op_type in _PASSES_ON and node.outputs[0] in exact:
        return False
    return weight_slot(node) is None or selection.weight_format(node) is not None


def _weight_override(node: ir.Node, selection: Selection) -> dict[str, Any]:
    format = selection.placed_weight_format(node)
    if format is None or node.op_type not in MATMULS_AND_CONVS:
        return {}
    override = {
        "quant_type": quant_type(format.format),
        "symmetric": format.symmetric,
        "reduce_range": format.format == REDUCED,
    }
    return override | ({"axis": format.axis} if format.axis is not None and _takes_channels(node) else {})


def _takes_channels(node: ir.Node) -> bool:
    """Whether the kernel and the bias can follow one scale for each output channel."""
    shape, bias = shape_of(node.inputs[1]), input_at(node, 2)
    if node.op_type == "ConvTranspose":
        return node.attributes.get_int("group", 1) == 1
    if node.op_type == "Gemm" and len(shape) == 2 and float_weight(bias):
        return shape_of(bias) == (shape[0 if node.attributes.get_int("transB") else 1],)
    return node.op_type == "Conv" or len(shape) == 2


def _activation_formats(nodes: list[ir.Node], selection: Selection) -> dict[ir.Value, DynamicAffine]:
    """A tensor is rounded once, to the widest format that its writer or a reader asks for."""
    formats: dict[ir.Value, DynamicAffine] = {}
    for node in nodes:
        reading = selection.format(node, "input") or DynamicAffine(UINT8)
        for values, format in ((node.inputs, reading), (node.outputs, selection.format(node, "output") or reading)):
            for value in values:
                if value is None or not value.name or value.is_initializer() or value.type not in (None, _FLOAT):
                    continue
                if value not in formats or format.format.bits > formats[value].format.bits:
                    formats[value] = format
    return formats


def _wanted(value: ir.Value, format: DynamicAffine, settings: BuildSettings) -> Wanted:
    if settings.method == "minmax":  # the same for every format, so that a sweep measures it once
        format = DynamicAffine(UINT8)
    return Wanted(f"{value.name}", settings.method, settings.percentile, format.format.bits, format.symmetric)


def _remove_roundings(graph: ir.Graph, exact: set[str | None]) -> None:
    for quantize in (node for node in graph if node.op_type == "QuantizeLinear"):
        source = quantize.inputs[0]
        assert source is not None
        for result in (n.outputs[0] for n in quantize.outputs[0].consumers() if n.op_type == "DequantizeLinear"):
            if source.name in exact:
                result.replace_all_uses_with(source)
            elif result.name in exact:  # a model's output: the quantizer renamed its source
                preparing.take_over(result, source)


def _keep_in_float(model: ir.Model) -> None:
    """A default session quantizes a float Conv or Gemm that it finds between a DequantizeLinear and a
    QuantizeLinear. A Sum of one term, which no optimizer removes, hides the pattern.
    """

    def is_quantized_next(value: ir.Value) -> bool:
        return any(
            user.op_type == "QuantizeLinear" or (user.op_type in _PASSES_ON and is_quantized_next(user.outputs[0]))
            for user in value.consumers()
        )

    writer = GraphWriter(model)
    rounded: set[ir.Value] = set()
    for node in list(model.graph):
        if node.op_type == "DequantizeLinear" or (node.op_type in _PASSES_ON and node.inputs[0] in rounded):
            rounded.update(node.outputs)
        is_in_float = node.op_type in MATMULS_AND_CONVS and float_weight(node.inputs[1])
        if is_in_float and node.inputs[0] in rounded and is_quantized_next(node.outputs[0]):
            node.replace_input_with(0, writer.add(model.graph, "Sum", node.inputs[:1], f"{node.name}_in_float"))
