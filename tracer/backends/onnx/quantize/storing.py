"""Where a model's weights lie. Large ones in external files stay there until a quantizer needs them in memory."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx
from onnx import ModelProto, TensorProto
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

from tracer.backends.onnx.graph.graph import nested_nodes
from tracer.backends.onnx.graph.reading import read_proto
from tracer.backends.onnx.quantize.protos import graphs
from tracer.core.errors import InputError
from tracer.core.files import StrPath, check_output

if TYPE_CHECKING:
    import onnx_ir as ir

SMALL_TENSOR = 1024  # values
_MOST_BYTES_IN_ONE_FILE = 2**31 - 2**27  # protobuf's limit, less room for the graph
_NO_MODELS = (".npz", ".npy", ".safetensors", ".pt")  # and large, so not worth a look
_FOLDER = "basepath"  # ONNX's key for the folder of an external tensor


def tensors(model: ModelProto) -> Iterator[TensorProto]:
    yield from (tensor for graph in graphs(model.graph) for tensor in graph.initializer)
    nodes = nested_nodes([*model.graph.node, *(node for function in model.functions for node in function.node)])
    yield from (attribute.t for node in nodes for attribute in node.attribute if attribute.HasField("t"))


def external_files(model: ModelProto, folder: Path) -> list[Path]:
    entries = (entry for tensor in tensors(model) for entry in tensor.external_data)
    return sorted({folder / entry.value for entry in entries if entry.key == "location"})


def weights_file(path: Path) -> Path:
    """Of a model that we write."""
    return path.with_name(f"{path.name}.data")


def check_model_output(path: Path, inputs: Sequence[StrPath]) -> None:
    """Neither a model written to `path` nor its weights may replace an input, or an input's weights."""
    taken = [file for file in (path, weights_file(path)) if file.exists()]
    inputs = [*inputs, *weights_of(inputs)] if taken else inputs
    for file in (path, weights_file(path)):
        check_output(file, inputs)


def weights_of(inputs: Iterable[StrPath]) -> Iterator[Path]:
    """The external files of those inputs that are ONNX models."""
    for given in inputs:
        if (file := Path(given).expanduser()).suffix.lower() not in _NO_MODELS and file.is_file():
            with suppress(InputError):  # whoever reads it says what is wrong
                yield from external_files(read_proto(file, "model"), file.parent)


def attach(model: ModelProto, folder: Path) -> None:
    """Tells the main graph's large external weights where their files are, and reads all others in."""
    large = [t for t in model.graph.initializer if uses_external_data(t) and math.prod(t.dims) > SMALL_TENSOR]
    try:
        for tensor in large:
            tensor.external_data.add(key=_FOLDER, value=str(folder.absolute()))
            values_of(tensor)  # a missing or short file should fail now
            tensor.data_location = TensorProto.DEFAULT  # hides it from the next step
        onnx.load_external_data_for_model(model, str(folder))
    except (OSError, ValueError, TypeError, RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"The model has a weight that cannot be read: {error}. "
            "Weights kept in external files must lie, whole, in the model's own folder."
        ) from None
    for tensor in large:
        tensor.data_location = TensorProto.EXTERNAL


def _folder_of(tensor: TensorProto) -> str:
    """The last entry is that of `attach`. One that the file brought must not count."""
    return tensor.external_data[-1].value


def values_of(tensor: TensorProto) -> np.ndarray:
    """An external weight is mapped, and takes no memory once the array is dropped."""
    if not uses_external_data(tensor):
        return onnx.numpy_helper.to_array(tensor)
    import onnx_ir as ir  # slow to import

    return ir.serde.deserialize_tensor(tensor, _folder_of(tensor)).numpy()


def embed(model: ModelProto) -> None:
    """ONNX Runtime's quantizers read no external weight."""
    for tensor in filter(uses_external_data, model.graph.initializer):
        load_external_data_for_tensor(tensor, _folder_of(tensor))


def has_external_weights(model: ModelProto) -> bool:
    return any(map(uses_external_data, model.graph.initializer))


def save(model: ModelProto, path: Path, apart: bool = False) -> None:
    """The weights go to a second file if that is asked for, if some are external still, or if one cannot hold them."""
    external = next(filter(uses_external_data, model.graph.initializer), None)
    if not apart and external is None and sum(t.ByteSize() for t in tensors(model)) <= _MOST_BYTES_IN_ONE_FILE:
        onnx.save(model, path, "protobuf")
        return
    import onnx_ir as ir

    lazy = ir.serde.deserialize_model(model)
    ir.external_data.set_base_dir(lazy.graph, "" if external is None else _folder_of(external))
    save_lazy(lazy, path, apart=True)


def save_lazy(model: "ir.Model", path: Path, apart: bool) -> list[Path]:
    """The same for a model of onnx-ir, one weight at a time. Returns the second file, if there is one."""
    import onnx_ir as ir

    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    for value in values:
        if not value.is_graph_input() and not value.is_graph_output():
            value.type = value.shape = None  # or each would be described twice in the file
    weights = [value.const_value for value in values if value.const_value is not None]
    apart = apart or any(isinstance(tensor, ir.ExternalTensor) for tensor in weights)
    if not apart and sum(tensor.nbytes for tensor in weights) <= _MOST_BYTES_IN_ONE_FILE:
        ir.save(model, path, format="protobuf")
        return []
    ir.save(model, path, format="protobuf", external_data=weights_file(path).name)
    return [weights_file(path)]
