"""The one reader of a model's weights. External ones are mapped, so a model may be larger than the memory."""

import math
import mmap
import weakref
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx.external_data_helper import ExternalDataInfo

from tracer.backends.onnx.graph.graph import stored_tensors
from tracer.backends.onnx.graph.reading import PLAIN_TYPES, Loader, is_placeholder
from tracer.core.errors import InputError

_LARGE_FILE = 2**28  # bytes
_CAN_RELEASE = hasattr(mmap, "MADV_DONTNEED")

_large_files: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class WeightReader:
    def __init__(self, proto: onnx.ModelProto, path: Path | None, large: Mapping[str, Loader]) -> None:
        """`large` loads what the placeholders in `proto` stand for."""
        self.folder = (Path() if path is None else path.parent).absolute()
        entries = [e for tensor in stored_tensors(proto.graph) for e in tensor.external_data if e.key == "location"]
        self.files = tuple(sorted({self.folder / entry.value for entry in entries}))
        # A download cache keeps links to the model and to its weights, and both files in another folder.
        self._homes = [self.folder.resolve(), *([path.resolve().parent] if path else [])]
        self._large = large
        self._held: weakref.WeakValueDictionary[str, np.ndarray] = weakref.WeakValueDictionary()
        self._maps: dict[str, mmap.mmap] = {}
        self._follow_links(entries)

    def array(self, tensor: onnx.TensorProto) -> np.ndarray:
        try:
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                return onnx.numpy_helper.to_array(tensor)
            if not is_placeholder(tensor):
                return self._external(tensor)
            if (array := self._held.get(tensor.name)) is None:
                array = self._held[tensor.name] = self._large[tensor.name]()
            return array
        except InputError:
            raise
        except (OSError, ValueError, TypeError, KeyError, OverflowError, RuntimeError) as error:
            raise InputError(
                f"has a weight, {tensor.name!r}, that cannot be read: {error}. "
                "Weights kept in external files must lie, whole, in the model's own folder."
            ) from None

    def embedded(self, tensor: onnx.TensorProto) -> onnx.TensorProto:
        return onnx.numpy_helper.from_array(self.array(tensor), tensor.name)

    def release(self) -> None:
        """As `release_pages`, for this model's files of any size."""
        if _CAN_RELEASE:
            for content in list(self._maps.values()):
                content.madvise(mmap.MADV_DONTNEED)

    def _follow_links(self, locations: list[onnx.StringStringEntryProto]) -> None:
        """A runtime follows no link out of the folder for a model in memory, so it is told the real files."""
        home = self._homes[-1]
        if home == self._homes[0] or any(_climbs(entry.value) for entry in locations):
            return
        real = {file: file.resolve() for file in self.files if file.is_file()}
        if len(real) == len(self.files) and all(file.is_relative_to(home) for file in real.values()):
            for entry in locations:
                entry.value = real[self.folder / entry.value].relative_to(home).as_posix()
            self.folder = home

    def _external(self, tensor: onnx.TensorProto) -> np.ndarray:
        info = ExternalDataInfo(tensor)
        content, offset = self._mapped(info.location), info.offset or 0
        if tensor.data_type in PLAIN_TYPES and min(tensor.dims, default=0) >= 0:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            return np.frombuffer(content, dtype, math.prod(tensor.dims), offset).reshape(tensor.dims)
        data = content[offset : offset + info.length if info.length else None]
        return onnx.numpy_helper.to_array(onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data))

    def _mapped(self, location: str) -> mmap.mmap:
        if location not in self._maps:
            path = (self.folder / location).resolve()
            if _climbs(location) or not any(path.is_relative_to(home) for home in self._homes):
                raise ValueError(f"{location!r} leads outside the folder")
            if not path.is_file():
                raise ValueError(f"there is no file {self.folder / location}")
            with path.open("rb") as stream:
                content = self._maps[location] = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
            if len(content) >= _LARGE_FILE and _CAN_RELEASE:
                _large_files.add(content)
        return self._maps[location]


def _climbs(location: str) -> bool:
    return Path(location).is_absolute() or ".." in Path(location).parts


def release_pages() -> None:
    """Hands the pages of large files back to the system's cache, from where the next read maps them again."""
    for content in list(_large_files):
        content.madvise(mmap.MADV_DONTNEED)
