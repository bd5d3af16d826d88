"""A GGUF model in one file or several: its metadata, and where its tensors lie.

The `gguf` package's reader makes arrays for each string of the vocabulary, which takes seconds, and trusts every count.
"""

import math
import mmap
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType, Keys

from tracer.core.errors import BrokenModel
from tracer.core.files import StrPath, require_file

FLOAT_TYPES = (Type.F32, Type.F16, Type.BF16)
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_AGAIN = "Download or convert it again."


@dataclass(frozen=True)
class GgufTensor:
    name: str
    type: Type
    shape: tuple[int, ...]  # as in NumPy: a row is the last axis
    path: Path
    offset: int

    @property
    def nbytes(self) -> int:
        return bytes_in(self.type, self.shape)

    def raw(self) -> np.ndarray:
        shape = gguf.quant_shape_to_byte_shape(self.shape, self.type)
        return np.asarray(np.memmap(self.path, np.uint8, "c", self.offset, shape))

    def values(self) -> np.ndarray:
        return dequantize(self.raw(), self.type)


def bytes_in(kind: Type, shape: tuple[int, ...]) -> int:
    block, size = gguf.GGML_QUANT_SIZES[kind]
    return math.prod(shape) // block * size


def dequantize(raw: np.ndarray, kind: Type) -> np.ndarray:
    try:
        with np.errstate(all="ignore"):
            return gguf.dequantize(raw, kind)
    except NotImplementedError:
        raise BrokenModel(f"The gguf package cannot decode {kind.name}. Run: pip install --upgrade gguf") from None


@dataclass(frozen=True, eq=False)
class GgufFile:
    label: str
    paths: tuple[Path, ...]
    metadata: Mapping[str, Any]
    tensors: Mapping[str, GgufTensor]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get(Keys.General.ARCHITECTURE, ""))

    @property
    def size_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    def setting(self, key: str, default: Any = None) -> Any:
        """`key` is one of gguf's, with `{arch}` in it."""
        return self.metadata.get(key.format(arch=self.architecture), default)


def read_gguf(source: StrPath, what: str) -> GgufFile:
    """Any part names them all. A file that is there and broken raises BrokenModel."""
    path = require_file(source, what).absolute()
    metadata, tensors = _read_part(path)
    paths, count = [path], metadata.get(Keys.Split.LLM_KV_SPLIT_COUNT, 1)
    if isinstance(count, int) and count > 1:
        if not (named := _PART.fullmatch(path.name)) or int(named[2]) != count:
            raise BrokenModel(f"{source} is one of {count} parts. Name them as NAME-00001-of-{count:05}.gguf.")
        paths = [path.with_name(f"{named[1]}-{at:05}-of-{count:05}{named[3]}") for at in range(1, count + 1)]
        if lacking := [part for part in paths if not part.is_file()]:
            raise BrokenModel(f"{source} is one of {count} parts, and {lacking[0].name} is missing. Put it beside it.")
        parts = [_read_part(require_file(part, what)) for part in paths]
        metadata, tensors = parts[0][0], {name: one for _, found in parts for name, one in found.items()}
        if len(tensors) != metadata.get(Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT):
            raise BrokenModel(f"The parts of {source} do not belong together. {_AGAIN}")
    return GgufFile(str(source), tuple(paths), metadata, tensors)


def open_gguf(source: StrPath, what: str) -> GgufFile:
    """The same, of a language model."""
    file = read_gguf(source, what)
    if "token_embd.weight" not in file.tensors:
        held = file.metadata.get(Keys.General.TYPE, "model")
        kind = f"a {file.architecture!r} {held}" if file.architecture else f"the type {held!r}"
        raise BrokenModel(f"{source} has no token embedding: it holds {kind}. Give a language model's GGUF file.")
    return file


class _Cursor:
    """Raises struct.error at the end of the file."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data, self.at = data, 4

    def numbers(self, code: str) -> tuple[Any, ...]:
        found = struct.unpack_from(f"<{code}", self._data, self.at)
        self.at += struct.calcsize(f"<{code}")
        return found

    def count(self) -> int:
        (count,) = self.numbers("Q")
        if count > len(self._data) - self.at:
            raise struct.error
        return count

    def string(self) -> str:
        length = self.count()
        self.at += length
        return self._data[self.at - length : self.at].decode("utf-8", "replace")

    def value(self) -> Any:
        kind, count = GGUFValueType(*self.numbers("I")), None
        if kind == GGUFValueType.ARRAY:
            kind, count = GGUFValueType(*self.numbers("I")), self.count()
        if kind == GGUFValueType.STRING:
            return self.string() if count is None else [self.string() for _ in range(count)]
        if kind == GGUFValueType.ARRAY:
            raise ValueError("an array holds arrays")
        dtype = np.dtype(gguf.GGUFReader.gguf_scalar_to_np[kind]).newbyteorder("<")
        (data,) = self.numbers(f"{dtype.itemsize * (1 if count is None else count)}s")
        values = np.frombuffer(data, dtype).tolist()
        return values[0] if count is None else values


def _read_part(path: Path) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    size = path.stat().st_size
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise BrokenModel(f"{path} is no GGUF file. {_AGAIN}")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                metadata, tensors = _read_header(_Cursor(data), path)
            except struct.error:
                raise BrokenModel(f"{path} is cut short or damaged: it ends inside its header. {_AGAIN}") from None
            except ValueError as error:
                raise BrokenModel(
                    f"{path} cannot be read: {error}. It is damaged, or newer than the gguf package. {_AGAIN}"
                ) from None
    if (needed := max((one.offset + one.nbytes for one in tensors.values()), default=0)) > size:
        raise BrokenModel(f"{path} is cut short: it has {size:,} of {needed:,} bytes. {_AGAIN}")
    return metadata, tensors


def _read_header(cursor: _Cursor, path: Path) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    if (version := cursor.numbers("I")[0]) not in (2, 3):
        raise ValueError(f"its version is {version}" if version & 0xFFFF else "it is big-endian")
    tensor_count, key_count = cursor.count(), cursor.count()
    metadata = {cursor.string(): cursor.value() for _ in range(key_count)}
    table = []
    for _ in range(tensor_count):
        name, (rank,) = cursor.string(), cursor.numbers("I")
        if not 0 < rank <= 4:
            raise ValueError(f"{name!r} has {rank} axes")
        *shape, code, offset = cursor.numbers(f"{rank}QIQ")
        if not all(shape) or shape[0] % gguf.GGML_QUANT_SIZES[Type(code)][0]:
            raise ValueError(f"the rows of {name!r} are no whole blocks")
        table.append((name, Type(code), tuple(shape[::-1]), offset))
    alignment = metadata.get(Keys.General.ALIGNMENT, gguf.GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError(f"its alignment is {alignment!r}")
    start = cursor.at + -cursor.at % alignment
    return metadata, {name: GgufTensor(name, kind, shape, path, start + offset) for name, kind, shape, offset in table}
