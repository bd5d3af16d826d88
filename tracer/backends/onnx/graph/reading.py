"""Reads an ONNX file into a proto, with its large weights in it or beside it."""

import math
import mmap
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx.helper import tensor_dtype_to_np_dtype

from tracer.core.errors import InputError
from tracer.core.files import StrPath, require_file

_LARGE = 2**16  # bytes
_READERS = 4
PLAIN_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
# Protobuf's wire types that have a fixed size, and the two that have none.
_FIXED_SIZES, _VARINT, _SIZED = {1: 8, 5: 4}, 0, 2

Span = tuple[int, int]


def read_proto(path: StrPath, what: str) -> onnx.ModelProto:
    """The file's proto, with external weights left where they are."""
    with _opened(path, what) as content, memoryview(content) as view:
        return _whole(onnx.ModelProto.FromString(view))


def read_apart(path: StrPath, what: str) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """The file's proto without its large weights, and those by name.

    Protobuf would copy each weight twice on its way to an array, and hold all of them twice meanwhile.
    """
    proto, file, weights = onnx.ModelProto(), require_file(path, what), {}
    with _opened(file, what) as content, ThreadPoolExecutor(_READERS) as readers:
        for graph in _large_fields(content, (0, len(content)), proto, onnx.ModelProto.GRAPH_FIELD_NUMBER):
            for span in _large_fields(content, graph, proto.graph, onnx.GraphProto.INITIALIZER_FIELD_NUMBER):
                tensor = onnx.TensorProto()
                data = list(_large_fields(content, span, tensor, onnx.TensorProto.RAW_DATA_FIELD_NUMBER))
                if data and _is_plain(tensor, data[-1]):
                    weights[tensor.name] = readers.submit(_array, file, tensor, data[-1])
                else:
                    proto.graph.initializer.add().MergeFromString(content[slice(*span)])
        return _whole(proto), {name: reading.result() for name, reading in weights.items()}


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


def _is_plain(tensor: onnx.TensorProto, span: Span) -> bool:
    if tensor.data_type not in PLAIN_TYPES or tensor.data_location or min(tensor.dims, default=0) < 0:
        return False
    return math.prod(tensor.dims) * tensor_dtype_to_np_dtype(tensor.data_type).itemsize == span[1] - span[0]


def _array(file: StrPath, tensor: onnx.TensorProto, span: Span) -> np.ndarray:
    """A copy, since the user may write the file again while it is traced."""
    dtype = tensor_dtype_to_np_dtype(tensor.data_type)
    return np.fromfile(file, dtype, math.prod(tensor.dims), offset=span[0]).reshape(tensor.dims)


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
