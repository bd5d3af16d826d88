"""One data file to its raw arrays. Nothing is unpickled, and no header is believed before the file's size is."""

import base64
import contextlib
import io
import json
import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, Literal

import ml_dtypes
import numpy as np

from tracer.core.errors import InputError
from tracer.core.files import require_file
from tracer.data.arrays import Array, RawFeed, StoredArray, format_shape

MAX_UNPACKED_BYTES = 8 << 30  # of what must be held in memory: a compressed .npz, a JSON file

# For the files of a framework. `tracer.inputs` brings them.
DECODERS: dict[Literal["torch", "onnx"], Callable[..., Any]] = {}

_DAMAGE = (
    ValueError,
    KeyError,
    TypeError,
    AttributeError,
    EOFError,
    OSError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)
_SAFETENSORS_TYPES = {
    "BOOL": "?",
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    **{
        f"{kind}{8 * size}": f"<{kind.lower()}{size}"
        for kind in "IUF"
        for size in (1, 2, 4, 8)
        if (kind, size) != ("F", 1)
    },
}


def read_file(path: Path, what: str = "data file") -> Any:
    """What the file holds: an array, arrays by name, or a list of feeds."""
    file = require_file(path, what)
    reader = READERS.get(file.suffix.lower())
    if reader is None:
        raise InputError(
            f"The {what} {file} is of no known kind. Give a {', '.join(READERS)} file, a folder of them, "
            "text as .txt or .jsonl, or file.py:function that yields the feeds."
        )
    with _reading(file):
        return reader(file)


def read_tensor_folder(folder: Path) -> RawFeed:
    """The `input_N.pb` files of an ONNX `test_data_set_*` folder, by name where all have one."""
    files = sorted(folder.glob("input_*.pb"), key=lambda file: (len(file.name), file.name))
    if not files:
        raise InputError(f"{folder} has no input_0.pb. Save the model's inputs there, or remove the folder.")
    tensors = []
    for file in files:
        with _reading(require_file(file, "data file")):
            tensors.append(DECODERS["onnx"](file))
    named = dict(tensors)
    return named if all(named) and len(named) == len(tensors) else tuple(array for _, array in tensors)


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(
            f"{file} is cut off, damaged or not a {file.suffix} file ({error}). Save or download it again."
        ) from None


def _read_numpy(file: Path) -> Array | dict[str, Array]:
    with file.open("rb") as stream:
        is_archive = stream.read(2) == b"PK"
        stream.seek(0)
        if is_archive:
            return _read_archive(file, stream)
        dtype, shape, order = _read_header(stream, file.stat().st_size, str(file))
        return StoredArray(file.absolute(), stream.tell(), dtype, shape, order)


def _read_archive(file: Path, stream: IO[bytes]) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    with zipfile.ZipFile(stream) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        packed = [member for member in members if member.compress_type != zipfile.ZIP_STORED]
        _check_unpacked_size(file, sum(member.file_size for member in packed))
        for member in members:
            name = member.filename.removesuffix(".npy")
            with archive.open(member) as content:
                dtype, shape, order = _read_header(content, member.file_size, f"Array {name!r} in {file}")
                if member.compress_type != zipfile.ZIP_STORED:
                    content.seek(0)
                    arrays[name] = np.lib.format.read_array(content, allow_pickle=False)
                    continue
                header_size = content.tell()
                while content.read(1 << 20):  # zipfile compares the checksum when it comes to the end
                    pass
            # A member's bytes follow its local header: 30 bytes that end with the sizes of two more fields.
            stream.seek(member.header_offset + 26)
            start = member.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))
            arrays[name] = StoredArray(file.absolute(), start + header_size, dtype, shape, order)
    return arrays


def _read_header(stream: IO[bytes], size: int, what: str) -> tuple[np.dtype, tuple[int, ...], Literal["C", "F"]]:
    major, _ = np.lib.format.read_magic(stream)
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read(stream)
    if dtype.hasobject:
        raise InputError(
            f"{what} holds pickled Python objects, which are never loaded because they can run code. Save plain "
            "arrays with np.savez(file, **arrays), and samples of different shapes as one file each in a folder."
        )
    if dtype.kind == "V":
        raise InputError(f"{what} holds records or raw bytes (NumPy saves bfloat16 so). Save it as float32.")
    needed, present = math.prod(shape) * dtype.itemsize, size - stream.tell()
    if needed > present or min(shape, default=0) < 0:
        raise InputError(
            f"{what} is cut off: shape {format_shape(shape)} needs {needed:,} bytes, and it has {present:,}. "
            "Save or download it again."
        )
    return dtype, shape, "F" if is_fortran else "C"


def _check_unpacked_size(file: Path, size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise InputError(
            f"{file} would take {size / 2**30:.1f} GiB of memory, over the limit of {MAX_UNPACKED_BYTES >> 30} GiB. "
            "Save it with np.savez, whose files are read a batch at a time."
        )


def _read_safetensors(file: Path) -> dict[str, Array]:
    # The safetensors package has no NumPy bfloat16, and its open files cannot be pickled.
    size = file.stat().st_size
    with file.open("rb") as stream:
        start = 8 + struct.unpack("<Q", stream.read(8))[0]
        if start > min(size, 100_000_000):  # the format's own limit
            raise ValueError("its header is longer than it can be")
        header = json.loads(stream.read(start - 8))
    arrays: dict[str, Array] = {}
    for name, entry in header.items():
        if name != "__metadata__":
            dtype, shape = np.dtype(_SAFETENSORS_TYPES[entry["dtype"]]), tuple(entry["shape"])
            begin, end = entry["data_offsets"]
            if min((begin, *shape)) < 0 or end - begin != math.prod(shape) * dtype.itemsize or start + end > size:
                raise ValueError(f"the bytes of {name!r} are not all there")
            arrays[name] = StoredArray(file.absolute(), start + begin, dtype, shape)
    return arrays


def _read_json(file: Path) -> Any:
    _check_unpacked_size(file, file.stat().st_size)
    return json.loads(file.read_bytes(), object_hook=lambda entry: _decode_polygraphy(entry, file))


def _decode_polygraphy(entry: dict[str, Any], file: Path) -> Any:
    kind = entry.get("polygraphy_class")
    if kind is None:
        return entry
    if kind == "ndarray":
        content = base64.b64decode(entry["array"], validate=True)
        _read_header(io.BytesIO(content), len(content), f"An array in {file}")
        return np.load(io.BytesIO(content), allow_pickle=False)
    if kind == "Tensor":
        return DECODERS["torch"](io.BytesIO(base64.b64decode(entry["tensor"], validate=True)), file)
    raise InputError(f"{file} holds a Polygraphy {kind}, not inputs. Give the file that --save-inputs wrote.")


READERS: dict[str, Callable[[Path], Any]] = {
    ".npz": _read_numpy,
    ".npy": _read_numpy,
    ".safetensors": _read_safetensors,
    ".json": _read_json,
    ".pt": lambda file: DECODERS["torch"](file, file),
    ".pth": lambda file: DECODERS["torch"](file, file),
    ".pb": lambda file: DECODERS["onnx"](file)[1],
}
