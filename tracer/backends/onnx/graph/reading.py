"""Reads an ONNX model into a light proto, in which placeholders stand for the large weights."""

import math
import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx.helper import tensor_dtype_to_np_dtype

from tracer.backends.onnx.graph.graph import nested_graphs
from tracer.backends.onnx.graph.limits import MAX_CONSTANT_VALUES
from tracer.core.errors import InputError
from tracer.core.files import StrPath, require_file

_LARGE = 2**16  # bytes
PLAIN_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
# Protobuf's wire types that have a fixed size, and the two that have none.
_FIXED_SIZES, _VARINT, _SIZED = {1: 8, 5: 4}, 0, 2

Span = tuple[int, int]
Loader = Callable[[], np.ndarray]


def read_proto(path: StrPath, what: str) -> onnx.ModelProto:
    """The file's proto, with external weights left where they are."""
    with _opened(path, what) as content, memoryview(content) as view:
        return _whole(onnx.ModelProto.FromString(view))


def read_apart(file: Path, what: str) -> tuple[onnx.ModelProto, dict[str, Loader]]:
    """The light proto, and a loader for each placeholder.

    Protobuf would copy each weight twice on its way to an array, and hold all of them twice meanwhile.
    """
    proto, version = onnx.ModelProto(), _version(file)
    loaders: dict[str, Loader] = {}
    with _opened(file, what) as content:
        for graph in _large_fields(content, (0, len(content)), proto, onnx.ModelProto.GRAPH_FIELD_NUMBER):
            for span in _large_fields(content, graph, proto.graph, onnx.GraphProto.INITIALIZER_FIELD_NUMBER):
                tensor = onnx.TensorProto()
                data = list(_large_fields(content, span, tensor, onnx.TensorProto.RAW_DATA_FIELD_NUMBER))
                if data and _is_plain(tensor) and _size(tensor) == data[-1][1] - data[-1][0]:
                    loaders[tensor.name] = partial(_array, file.absolute(), version, tensor, data[-1][0])
                    proto.graph.initializer.append(_placeholder(tensor))
                else:
                    proto.graph.initializer.add().MergeFromString(content[slice(*span)])
        return _whole(proto), loaders


def split_apart(model: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, Loader]]:
    """The same for a model in memory, which is left as it is."""

    def fields(message: Any, but: str) -> dict[str, Any]:
        return {field.name: value for field, value in message.ListFields() if field.name != but}

    proto = onnx.ModelProto(**fields(model, "graph"), graph=onnx.GraphProto(**fields(model.graph, "initializer")))
    loaders: dict[str, Loader] = {}
    for tensor in model.graph.initializer:
        if _is_plain(tensor) and _size(tensor) >= _LARGE:
            loaders[tensor.name] = partial(onnx.numpy_helper.to_array, tensor)
        proto.graph.initializer.append(_placeholder(tensor) if tensor.name in loaders else tensor)
    return proto, loaders


def densify(proto: onnx.ModelProto, subject: str) -> None:
    """Makes sparse weights dense, as a runtime does when it loads them. onnx-ir would drop them."""
    for graph in nested_graphs(proto.graph):
        for sparse in graph.sparse_initializer:
            name, shape = sparse.values.name, tuple(sparse.dims)
            try:
                if math.prod(shape) > MAX_CONSTANT_VALUES:
                    raise ValueError(f"it has over {MAX_CONSTANT_VALUES:,} values, the limit")
                if sparse.values.data_location or sparse.indices.data_location:
                    raise ValueError("it lies in an external file")
                values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
                dense = np.zeros(shape, values.dtype)
                dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)] = values
            except (ValueError, TypeError, IndexError, KeyError) as error:
                raise InputError(
                    f"{subject} has a sparse weight, {name!r}, that cannot be read: {error}. Export it as a dense one."
                ) from None
            graph.initializer.append(onnx.numpy_helper.from_array(dense, name))
        graph.ClearField("sparse_initializer")


def _placeholder(tensor: onnx.TensorProto) -> onnx.TensorProto:
    """An external tensor that names no file."""
    return onnx.TensorProto(
        name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, data_location=onnx.TensorProto.EXTERNAL
    )


def is_placeholder(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL and not any(e.value for e in tensor.external_data)


@contextmanager
def _opened(path: StrPath, what: str) -> Iterator[mmap.mmap]:
    file = require_file(path, what)
    try:
        with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            yield content
    except DecodeError:
        raise InputError(
            f"The {what} {file} is not a whole ONNX model: it is cut off, or another kind of file. "
            "Copy or export it again."
        ) from None


def _whole(proto: onnx.ModelProto) -> onnx.ModelProto:
    if not proto.graph.output or not proto.opset_import:
        raise DecodeError
    return proto


def _is_plain(tensor: onnx.TensorProto) -> bool:
    return tensor.data_type in PLAIN_TYPES and not tensor.data_location and min(tensor.dims, default=0) >= 0


def _size(tensor: onnx.TensorProto) -> int:
    return math.prod(tensor.dims) * tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _version(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def _array(file: Path, version: tuple[int, int], tensor: onnx.TensorProto, offset: int) -> np.ndarray:
    """A copy, since the user may write the file again while it is traced."""
    if _version(file) != version:
        raise InputError("was written again while it was in use. Run the command again.")
    dtype = tensor_dtype_to_np_dtype(tensor.data_type)
    return np.fromfile(file, dtype, math.prod(tensor.dims), offset=offset).reshape(tensor.dims)


def _large_fields(content: mmap.mmap, span: Span, message: Any, number: int) -> Iterator[Span]:
    """Where the large values of one field lie in a message. Protobuf parses all the rest into `message`."""
    at, end = span
    parsed = at
    while at < end:
        start = at
        key, at = _varint(content, at, end)
        if key & 7 in _FIXED_SIZES:
            at += _FIXED_SIZES[key & 7]
        elif key & 7 == _VARINT:
            _, at = _varint(content, at, end)
        elif key & 7 == _SIZED:
            size, at = _varint(content, at, end)
            at += size
            if key >> 3 == number and size >= _LARGE and at <= end:
                message.MergeFromString(content[parsed:start])
                parsed = at
                yield at - size, at
        else:
            raise DecodeError
        if at > end or not key >> 3:
            raise DecodeError
    message.MergeFromString(content[parsed:end])


def _varint(content: mmap.mmap, at: int, end: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(content[at : min(at + 10, end)]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, at + place + 1
    raise DecodeError
