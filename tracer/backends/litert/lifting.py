"""Reads any .tflite graph as a float graph with roundings on its edges."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from emulators.rounder import Rounder
from tracer.backends.litert.graph import LiteGraph, LiteTensor, Operator
from tracer.backends.litert.sessions import LiteSession

Chain = tuple[Rounder, ...]
_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE", "CAST")


@dataclass(frozen=True)
class LiteView:
    """A tensor of the file, as a tensor of the float graph after some roundings."""

    base: str
    chain: Chain = ()


@dataclass
class LiftedGraph:
    real: LiteGraph
    graph: LiteGraph
    views: Mapping[str, LiteView]  # by the file's tensor
    originals: Mapping[Operator, Operator]  # the file's operator for each of the float graph's
    stored: Mapping[str, Rounder]  # the format of each constant that has fewer bits
    unread: Mapping[Operator, str] = field(default_factory=dict)  # each with a clause on why

    def chain_into(self, operator: Operator, name: str) -> Chain:
        """The roundings between a tensor's float values and an operator that reads it."""
        return next(self.views[one].chain for one in self.originals[operator].reads if self.views[one].base == name)


def lift(real: LiteGraph) -> LiftedGraph:
    real = _densified(real)
    tensors, views, stored = dict[str, LiteTensor](), dict[str, LiteView](), dict[str, Rounder]()
    for name, tensor in real.tensors.items():
        tensors[name], views[name] = tensor, LiteView(name)
        if (rounder := tensor.rounder) is None or tensor.is_packed:
            continue
        if tensor.content is None:
            tensors[name], views[name] = tensor.held_as(None), LiteView(name, (rounder,))
        else:
            tensors[name], stored[name] = LiteTensor.holding(name, tensor.values()), rounder
    originals, unread = {}, {}
    for operator in real.operators:
        source, result = (
            real.tensors.get(names[0]) if names else None for names in (operator.inputs, operator.outputs)
        )
        if operator.op in _CONVERSIONS and source and result and _converts(operator, source, result):
            base, chain = views[source.name].base, views[source.name].chain
            if tensors[base].content is not None and result.rounder is None:
                tensors[result.name] = replace(tensors[base], name=result.name)
                stored |= {result.name: stored[base]} if base in stored else {}
            else:
                views[result.name] = LiteView(base, (*chain, *filter(None, [result.rounder])))
            continue
        lifted = _in_float(replace(operator, inputs=tuple(name and views[name].base for name in operator.inputs)))
        if lifted.op == "Convolution2DTransposeBias":
            shape = LiteTensor.holding(
                f"{lifted.outputs[0]}/shape", np.array(tensors[lifted.outputs[0]].shape, np.int32)
            )
            tensors[shape.name], lifted = shape, _as_transpose_conv(lifted, shape.name)
        originals[lifted] = operator
        if why := _why_unread(real, operator):
            unread[lifted] = why
    outputs = {name: views[tensor].base for name, tensor in real.outputs.items()}
    graph = LiteGraph(tensors, list(originals), real.inputs, outputs, real.model)
    return LiftedGraph(real, graph, views, originals, stored, unread)


def _densified(graph: LiteGraph) -> LiteGraph:
    """Sparse weights behind DENSIFY become plain constants."""
    if not (unpacking := [one for one in graph.operators if one.op == "DENSIFY"]):
        return graph
    dense = LiteSession.of(graph, unpacking, [one.outputs[0] for one in unpacking], "builtin").run({})
    tensors = {
        name: replace(graph.tensors[name], content=one.reshape(-1).view(np.uint8)) for name, one in dense.items()
    }
    operators = [one for one in graph.operators if one.op != "DENSIFY"]
    return replace(graph, tensors={**graph.tensors, **tensors}, operators=operators)


def _as_transpose_conv(operator: Operator, shape: str) -> Operator:
    """MediaPipe's transposed convolution has only a float kernel, and the builtin one computes the same."""
    original, (x, weight, bias) = schema.OperatorT(), operator.inputs
    original.builtinOptionsType = schema.BuiltinOptions.TransposeConvOptions
    original.builtinOptions = options = schema.TransposeConvOptionsT()
    padding, options.strideW, options.strideH = operator.original.customOptions[:12].view(np.int32).tolist()
    options.padding = padding - 1  # the C API counts from "unknown"
    return Operator("TRANSPOSE_CONV", (shape, weight, x, bias), operator.outputs, original, 3)


def _converts(operator: Operator, source: LiteTensor, result: LiteTensor) -> bool:
    """A CAST of integers reads them as numbers, whatever scale they have."""
    has_codes = source.grid is not None or result.grid is not None
    return source.is_real and result.is_real and not source.is_packed and not (operator.op == "CAST" and has_codes)


def _in_float(operator: Operator) -> Operator:
    if not operator.options.get("quantizedBiasType"):
        return operator
    original = copy.copy(operator.original)
    original.builtinOptions = copy.copy(original.builtinOptions)
    original.builtinOptions.quantizedBiasType = 0
    return replace(operator, original=original)


def _why_unread(real: LiteGraph, operator: Operator) -> str | None:
    tensors = [real.tensors[name] for name in (*operator.reads, *operator.outputs)]
    is_rounded = any(tensor.grid is not None for tensor in tensors)
    bodies = (tensor for index in operator.bodies for tensor in real.model.subgraphs[index].tensors or ())
    if any(one.quantization and one.quantization.scale is not None for one in bodies) or (
        operator.bodies and is_rounded
    ):
        return "rounds inside its body"
    if any(tensor.has_unread_format for tensor in tensors):
        return "has scales by block, or a type that is not read"
    if is_rounded and (
        operator.op == "CAST"
        or not operator.op.isupper()
        or any(word in operator.op for word in ("LSTM", "RNN", "SVDF"))
    ):
        return "rounds inside its kernel"
    return None
