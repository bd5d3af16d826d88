"""Turns a LiteGraph, or some of its operators, into the bytes of a .tflite file."""

import copy
from collections.abc import Mapping
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tracer.backends.litert import IDENTIFIER
from tracer.backends.litert.graph import LiteGraph, LiteTensor, Operator

_SCHEMA_VERSION, _ALIGNMENT = 3, 16
_LAST_OLD_CODE = schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES
# Other entries describe the tensors or operators of the file that they came in.
_KEPT_METADATA = (b"TFLITE_METADATA",)


class _AlignedBuffer(schema.BufferT):
    """Arm kernels and microcontrollers read weights in place, and need them aligned."""

    def __init__(self, data: np.ndarray | None = None) -> None:
        super().__init__()
        self.data = data

    def Pack(self, builder: flatbuffers.Builder) -> int:
        if self.data is not None:
            builder.Prep(_ALIGNMENT, len(self.data))
        return super().Pack(builder)


def serialize(
    graph: LiteGraph, signature: str | None = None, keeps_metadata: bool = False, is_brief: bool = False
) -> bytes:
    """Only the tensors that its operators use are written. A brief file holds no more than a run needs."""
    model, source = schema.ModelT(), graph.model
    model.version, model.buffers, model.operatorCodes = _SCHEMA_VERSION, [_AlignedBuffer()], []
    model.subgraphs = [subgraph := schema.SubGraphT()]
    if any(operator.bodies for operator in graph.operators):  # the others keep their places, and so do their parts
        model.subgraphs += source.subgraphs[1:]
        model.operatorCodes += source.operatorCodes
        used = {tensor.buffer for body in source.subgraphs[1:] for tensor in body.tensors or ()}
        model.buffers = [_AlignedBuffer(one.data if at in used else None) for at, one in enumerate(source.buffers)]
    used_names = (name for one in graph.operators for name in (*one.reads, *one.outputs, *one.intermediates))
    names = dict.fromkeys((*graph.inputs.values(), *used_names, *graph.outputs.values()))
    names |= {other: None for name in names for other in graph.tensors[name].scale_tensors.values()}
    places, codes = {"": -1} | {name: at for at, name in enumerate(names)}, dict[tuple[str, int], int]()

    def indices(tensors: Any) -> list[int]:
        return [places[name] for name in tensors]

    subgraph.name, subgraph.operators = b"main", []
    subgraph.tensors = [_written_tensor(graph.tensors[name], model.buffers, places) for name in names]
    for tensor in subgraph.tensors if is_brief else ():
        tensor.name, tensor.shapeSignature = tensor.name if tensor.buffer else None, None
    subgraph.inputs, subgraph.outputs = indices(graph.inputs.values()), indices(graph.outputs.values())
    for operator in graph.operators:
        if (key := (operator.op, operator.version)) not in codes:
            codes[key] = len(model.operatorCodes)
            model.operatorCodes.append(_code(operator))
        subgraph.operators.append(written := copy.copy(operator.original))
        written.opcodeIndex, written.intermediates = codes[key], indices(operator.intermediates) or None
        written.inputs, written.outputs, written.debugMetadataIndex = (
            indices(operator.inputs),
            indices(operator.outputs),
            -1,
        )
    if signature is not None:
        model.signatureDefs = [entry := schema.SignatureDefT()]
        entry.signatureKey = signature.encode()
        entry.inputs, entry.outputs = (
            [_port(name, places[tensor]) for name, tensor in side.items()] for side in (graph.inputs, graph.outputs)
        )
    for kept in (one for one in source.metadata or () if keeps_metadata and one.name in _KEPT_METADATA):
        model.buffers.append(_AlignedBuffer(source.buffers[kept.buffer].data))
        model.metadata = [*(model.metadata or ()), entry := copy.copy(kept)]
        entry.buffer = len(model.buffers) - 1
    builder = flatbuffers.Builder(1024 + sum(len(one.data) for one in model.buffers if one.data is not None))
    builder.Finish(model.Pack(builder), IDENTIFIER)
    return bytes(builder.Output())


def with_constants(content: bytes, values: Mapping[str, np.ndarray]) -> bytes:
    """Returns a serialized graph with other values in some constants, which is much quicker than writing it again."""
    model = schema.Model.GetRootAs(changed := bytearray(content))
    subgraph = model.Subgraphs(0)
    for tensor in map(subgraph.Tensors, range(subgraph.TensorsLength())):
        if (new := values.get((tensor.Name() or b"").decode())) is not None and new.size:
            model.Buffers(tensor.Buffer()).DataAsNumpy()[:] = np.ravel(new).view(np.uint8)
    return bytes(changed)


def _written_tensor(tensor: LiteTensor, buffers: list[Any], places: Mapping[str, int]) -> Any:
    written = schema.TensorT() if tensor.original is None else copy.copy(tensor.original)
    written.name, written.type, written.buffer = tensor.name.encode(), tensor.type, 0
    written.shape = np.array(tensor.shape, np.int32)
    if tensor.content is not None:
        written.buffer = len(buffers)
        buffers.append(_AlignedBuffer(tensor.content))
    if not tensor.is_packed:
        written.quantization = None
    elif tensor.scale_tensors:
        written.quantization = copy.deepcopy(written.quantization)
        vars(written.quantization.details).update({field: places[name] for field, name in tensor.scale_tensors.items()})
    if (grid := tensor.grid) is not None:
        written.quantization = scales = schema.QuantizationParametersT()
        scales.scale = np.array(grid.scale, np.float32).reshape(-1)
        scales.zeroPoint = np.broadcast_to(np.ravel(grid.zero_point), scales.scale.shape).astype(np.int64)
        scales.quantizedDimension = 0 if grid.axis is None else grid.axis % len(tensor.shape)
    return written


def _code(operator: Operator) -> Any:
    code = schema.OperatorCodeT()
    code.builtinCode = getattr(schema.BuiltinOperator, operator.op, schema.BuiltinOperator.CUSTOM)
    code.deprecatedBuiltinCode, code.version = min(code.builtinCode, _LAST_OLD_CODE), operator.version
    if code.builtinCode == schema.BuiltinOperator.CUSTOM:
        code.customCode = operator.op.encode()
    return code


def _port(name: str, index: int) -> Any:
    port = schema.TensorMapT()
    port.name, port.tensorIndex = name.encode(), index
    return port
