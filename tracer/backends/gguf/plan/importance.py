"""Importance matrices as llama.cpp stores them: for each tensor, how much an error in each column counts."""

import math
import struct
from collections.abc import Mapping
from pathlib import Path

import gguf
import numpy as np
from gguf import Keys

from tracer.backends.gguf.file import GgufFile, read_gguf
from tracer.core.errors import InputError
from tracer.core.files import StrPath, require_file

Importance = Mapping[
    str, np.ndarray
]  # by the tensor's name; a stack of experts has a row of values for each, end to end

_SUMS, _COUNTS = ".in_sum2", ".counts"
_ADVICE = "Give what llama-imatrix wrote for this model, or leave --imatrix out."


def write_importance(path: Path, importance: Importance, data: str, samples: int, tokens: int) -> None:
    writer = gguf.GGUFWriter(path, "")
    writer.add_type(gguf.GGUFType.IMATRIX)
    writer.add_array(Keys.IMatrix.DATASETS, [data])
    writer.add_uint32(Keys.IMatrix.CHUNK_COUNT, samples)
    writer.add_uint32(Keys.IMatrix.CHUNK_SIZE, tokens // samples)
    for name, values in importance.items():
        writer.add_tensor(name + _SUMS, values.astype(np.float32)[None])
        writer.add_tensor(name + _COUNTS, np.ones((1, 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_importance(source: StrPath, model: GgufFile) -> Importance:
    """In GGUF, or in the older format of imatrix.dat."""
    with require_file(source, "importance matrix").open("rb") as file:
        is_gguf = file.read(4) == b"GGUF"
    entries = _read_gguf(source) if is_gguf else _read_legacy(source)
    if not entries:
        raise InputError(f"{source} is no importance matrix. {_ADVICE}")
    for name, values in entries.items():
        if name not in model.tensors or values.size != math.prod(shape := model.tensors[name].shape) // shape[-2:][0]:
            raise InputError(f"{source} is of another model: its {name} does not fit {model.label}. {_ADVICE}")
        if not np.isfinite(values).all():
            raise InputError(f"{source} is not finite for {name}. {_ADVICE}")
    return entries


def _read_gguf(source: StrPath) -> Importance:
    tensors, entries = read_gguf(source, "importance matrix").tensors, {}
    for name in (name.removesuffix(_SUMS) for name in tensors if name.endswith(_SUMS)):
        if name + _COUNTS in tensors:
            sums, count = tensors[name + _SUMS].values().ravel(), tensors[name + _COUNTS].values().max()
            entries[name] = sums / count if count > 0 else np.ones_like(sums)
    return entries


def _read_legacy(source: StrPath) -> Importance:
    """Empty if the file is not in that format."""
    data, at, entries = np.memmap(Path(source).expanduser(), np.uint8, "r").data, 4, {}
    try:
        for _ in range(*struct.unpack_from("<I", data)):
            (length,) = struct.unpack_from("<H2x", data, at)
            name, calls, count = struct.unpack_from(f"<{length}sII", data, at + 4)
            entries[name.decode()] = np.frombuffer(data, "<f4", count, at + 12 + length) / max(calls, 1)
            at += 12 + length + 4 * count
    except (struct.error, ValueError):
        return {}
    return entries
