"""Weights in files beside the model. They are mapped, not read, so a model may be larger than the memory."""

import math
import mmap
import weakref
from pathlib import Path

import numpy as np
import onnx
from onnx.external_data_helper import ExternalDataInfo

from tracer.backends.onnx.graph.reading import PLAIN_TYPES

_LARGE_FILE = 2**28  # bytes

_large_files: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class ExternalWeights:
    def __init__(self, folder: Path, model: Path | None) -> None:
        self._folder = folder
        # A download cache keeps links to the model and to its weights, and both files in another folder.
        self._homes = [folder.resolve(), *([model.resolve().parent] if model else [])]
        self._files: dict[str, mmap.mmap] = {}

    def array(self, tensor: onnx.TensorProto) -> np.ndarray:
        """Raises OSError or ValueError."""
        info = ExternalDataInfo(tensor)
        content, offset = self._mapped(info.location), info.offset or 0
        if tensor.data_type in PLAIN_TYPES and min(tensor.dims, default=0) >= 0:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            return np.frombuffer(content, dtype, math.prod(tensor.dims), offset).reshape(tensor.dims)
        data = content[offset : offset + info.length if info.length else None]
        return onnx.numpy_helper.to_array(onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data))

    def _mapped(self, location: str) -> mmap.mmap:
        if location not in self._files:
            path = (self._folder / location).resolve()
            climbs = Path(location).is_absolute() or ".." in Path(location).parts
            if climbs or not any(path.is_relative_to(home) for home in self._homes):
                raise ValueError(f"{location!r} leads outside the folder")
            if not path.is_file():
                raise ValueError(f"there is no file {self._folder / location}")
            with path.open("rb") as stream:
                content = self._files[location] = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
            if len(content) >= _LARGE_FILE and hasattr(mmap, "MADV_DONTNEED"):
                _large_files.add(content)
        return self._files[location]


def release_pages() -> None:
    """Hands the pages of large files back to the system's cache, from where the next read maps them again."""
    for content in list(_large_files):
        content.madvise(mmap.MADV_DONTNEED)
