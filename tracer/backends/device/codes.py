"""A reference model that is quantized itself: a device dumps its integer codes, or the floats that they stand for."""

from dataclasses import dataclass

import numpy as np

from tracer.backends.device.calls import OpenStep
from tracer.core.protocols import Step

QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
_OFF_GRID = 0.01  # steps; float32 holds a 16-bit code times its scale more exactly than that


@dataclass(frozen=True)
class Coding:
    """How a float tap is held in the integer tap on the other side of its quantizer."""

    floats: str
    codes: str
    scale: float
    zero_point: int

    @staticmethod
    def of(step: Step) -> "Coding | None":
        if step.unit.op not in QUANTIZERS or not isinstance(step, OpenStep) or len(step.unit.inputs) != 1:
            return None
        weights = step.operands().weights
        if "1" not in weights or "0" in weights or weights["1"].size != 1:
            return None
        before, after = step.unit.inputs[0], step.unit.outputs[0]
        floats, codes = (before, after) if is_codes(step.outputs[after]) else (after, before)
        return Coding(floats, codes, float(weights["1"].item()), int(weights["2"].item()) if "2" in weights else 0)

    def encode(self, values: np.ndarray) -> np.ndarray:
        return np.rint(values / self.scale) + self.zero_point

    def holds(self, values: np.ndarray) -> bool:
        with np.errstate(all="ignore"):
            return bool((np.abs(values / self.scale + self.zero_point - self.encode(values)) < _OFF_GRID).all())


def is_codes(values: np.ndarray) -> bool:
    return values.dtype.kind in "iu" and values.itemsize <= 2


def as_codes(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Signed and unsigned codes of one width differ only in their zero point, by half the range."""
    if is_codes(values) and values.itemsize == dtype.itemsize:
        values = values.astype(np.int32) - np.iinfo(values.dtype).min + np.iinfo(dtype).min
    return np.clip(values, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
