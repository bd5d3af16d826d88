"""A small trained model with an int8 accuracy cliff. scripts/train_demo.py made it; CREDITS.md names its data."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from tracer.core.errors import InputError
from tracer.core.files import StrPath, atomic_output
from tracer.inputs import quantize_with_defaults

__all__ = ["DemoFiles", "build"]

_SHIPPED = Path(__file__).parent
_INPUTS = ("places", "ink")


class DemoFiles(NamedTuple):
    model: Path
    target: Path
    data: Path
    labels: Path


def build(folder: StrPath) -> DemoFiles:
    """Writes the FP32 model, its int8 form as ONNX Runtime's quantizer makes it now, held-out inputs and labels."""
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create the folder {folder}: {error.strerror}. Choose another place.") from None
    files = DemoFiles(*(Path(folder, name) for name in ("float.onnx", "int8.onnx", "inputs.npz", "labels.npy")))
    with np.load(_SHIPPED / "data.npz") as arrays:
        with atomic_output(files.model) as temporary:
            temporary.write_bytes((_SHIPPED / "float.onnx").read_bytes())
        with atomic_output(files.data) as temporary, temporary.open("wb") as stream:
            np.savez(stream, **{name: arrays[name] for name in _INPUTS})
        with atomic_output(files.labels) as temporary, temporary.open("wb") as stream:
            np.save(stream, arrays["labels"])
        with atomic_output(files.target) as temporary:
            quantize_with_defaults(files.model, temporary, {name: arrays[f"calibration_{name}"] for name in _INPUTS})
    return files
