"""An opened file as a model of onnx-ir, the form in which graphs are edited."""

import copy
from collections.abc import Iterator
from functools import partial

import onnx
import onnx_ir as ir

from tracer.backends.onnx.graph.graph import nested_graphs, stored_tensors
from tracer.backends.onnx.graph.reading import is_placeholder
from tracer.backends.onnx.graph.weight_reader import WeightReader
from tracer.core.errors import InputError

SMALL_TENSOR = 1024  # values; shape inference may need such a one
_MAP_TYPE = "tracer.map_type"


def editable(proto: onnx.ModelProto, weights: WeightReader) -> ir.Model:
    """Large weights outside the proto are read each time that they are needed, and take no memory in between."""
    for tensor in stored_tensors(proto.graph):
        if tensor.data_location == onnx.TensorProto.EXTERNAL and not is_placeholder(tensor):
            weights.array(tensor)  # a missing or short file should fail now
    try:
        model = from_proto(copy.deepcopy(proto))  # it renames tensors in the proto itself
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise InputError(f"cannot be edited: {str(cause).partition('. ')[0]}. Export it again.") from None

    def read(tensor: onnx.TensorProto) -> ir.Tensor:
        weights.release()
        return ir.Tensor(weights.array(tensor), name=tensor.name)

    def lazy(tensor: ir.ExternalTensor) -> ir.TensorProtocol:
        reading = partial(read, ir.serde.serialize_tensor(tensor))
        if tensor.size <= SMALL_TENSOR:
            return reading()
        return ir.LazyTensor(reading, tensor.dtype, tensor.shape, name=tensor.name)

    for graph in model.graphs():
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = lazy(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if isinstance(attribute.value, ir.ExternalTensor):
                    node.attributes[name] = ir.AttrTensor(name, lazy(attribute.value))
    return model


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """Takes `proto` over. onnx-ir has no type for maps, as ZipMap gives, so that is kept in the value's metadata."""
    for value in _value_infos(proto):
        if _holds_maps(value.type):
            value.metadata_props.add(key=_MAP_TYPE, value=value.type.SerializeToString().hex())
            value.ClearField("type")
    return ir.serde.deserialize_model(proto)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    proto = ir.serde.serialize_model(model)
    for value in _value_infos(proto):
        for entry in [entry for entry in value.metadata_props if entry.key == _MAP_TYPE]:
            value.type.ParseFromString(bytes.fromhex(entry.value))
            value.metadata_props.remove(entry)
    return proto


def _value_infos(proto: onnx.ModelProto) -> Iterator[onnx.ValueInfoProto]:
    for graph in nested_graphs(proto.graph):
        yield from (*graph.input, *graph.output, *graph.value_info)


def _holds_maps(kind: onnx.TypeProto) -> bool:
    return kind.HasField("map_type") or (kind.HasField("sequence_type") and _holds_maps(kind.sequence_type.elem_type))
