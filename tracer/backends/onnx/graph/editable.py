"""An opened file as a model of onnx-ir, the form in which graphs are edited."""

from functools import partial

import onnx
import onnx_ir as ir

from tracer.backends.onnx.graph.graph import stored_tensors
from tracer.backends.onnx.graph.reading import is_placeholder
from tracer.backends.onnx.graph.weight_reader import WeightReader, release_pages
from tracer.core.errors import InputError


def editable(proto: onnx.ModelProto, weights: WeightReader) -> ir.Model:
    """Weights outside the proto are read each time that they are needed, and take no memory in between."""
    for tensor in stored_tensors(proto.graph):
        if tensor.data_location == onnx.TensorProto.EXTERNAL and not is_placeholder(tensor):
            weights.array(tensor)  # a missing or short file should fail now
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise InputError(f"is not a valid graph: {str(cause).partition('. ')[0]}. Export it again.") from None

    def read(tensor: onnx.TensorProto) -> ir.Tensor:
        release_pages()
        return ir.Tensor(weights.array(tensor))

    def lazy(tensor: ir.ExternalTensor) -> ir.LazyTensor:
        reading = partial(read, ir.serde.serialize_tensor(tensor))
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
