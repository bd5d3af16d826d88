"""A small trained model with an int8 accuracy cliff. scripts/train_demo.py made it; CREDITS.md names its data."""

import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tracer.backends.onnx.quantize.stock import quantize_with_defaults

FILE_NAMES = ("float.onnx", "int8.onnx", "inputs.npz", "labels.npy")
RESULT = "fixed.onnx"
_SHIPPED = Path(__file__).parent
_INPUTS = ("places", "ink")


class DemoFiles(NamedTuple):
    model: Path
    target: Path
    data: Path
    labels: Path


def build(folder: Path) -> DemoFiles:
    """Writes the FP32 model, its int8 form as ONNX Runtime's quantizer makes it now, held-out inputs and labels."""
    files = DemoFiles(*(Path(folder, name) for name in FILE_NAMES))
    with np.load(_SHIPPED / "data.npz") as arrays:
        shutil.copyfile(_SHIPPED / "float.onnx", files.model)
        np.savez(files.data, **{name: arrays[name] for name in _INPUTS})
        np.save(files.labels, arrays["labels"])
        quantize_with_defaults(files.model, files.target, {name: arrays[f"calibration_{name}"] for name in _INPUTS})
    return files
