"""Data files that only their own framework can read. It is imported when such a file is met."""

import pickle
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from tracer.core.errors import InputError
from tracer.data.readers import DECODERS


def read_torch(source: Path | IO[bytes], file: Path) -> Any:
    try:
        import torch
    except ImportError:
        raise InputError(f"Reading {file} needs PyTorch. Run `pip install torch`, or save it as .npz.") from None
    mappable = isinstance(source, Path) and zipfile.is_zipfile(source)
    try:
        return torch.load(source, map_location="cpu", weights_only=True, mmap=mappable)
    except (pickle.UnpicklingError, IndexError):
        raise InputError(
            f"{file} is damaged or holds Python objects, which are never loaded because they can run code. "
            "Save a plain dict of tensors: torch.save(dict(inputs), file)."
        ) from None


def read_onnx_tensor(file: Path) -> tuple[str, np.ndarray]:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        tensor = onnx.load_tensor(file)
    except DecodeError as error:
        raise ValueError(error) from None
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise InputError(f"{file} keeps its values in another file. Save the tensor with its values inside.")
    return tensor.name, onnx.numpy_helper.to_array(tensor)


DECODERS.update({"torch": read_torch, "onnx": read_onnx_tensor})
