"""Small floats under a float32 scale, `x = element * scale`, as in ONNX's QuantizeLinear to fp8 and fp4."""

from dataclasses import dataclass

import numpy as np

from emulators.floats import FloatRounder
from emulators.granularity import describe, largest_finite, spread
from emulators.pieces import as_float32
from emulators.rounder import Encoding, Fitting, Grid


@dataclass(frozen=True, eq=False)
class ScaledFloat:
    """A static scale: one for the tensor, one for each index of `axis`, or one for each block along `axis`."""

    rounder: FloatRounder
    scale: np.ndarray
    axis: int | None = None
    block_size: int = 0

    @property
    def label(self) -> str:
        return f"{self.rounder.format.name} {describe(self.axis, self.block_size)}"

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.rounder.format.bits, "static", False, self.block_size, np.size(self.scale))

    @property
    def significant_bits(self) -> int:
        return self.rounder.significant_bits

    def quantize(self, x: np.ndarray) -> np.ndarray:
        """The elements, as float32."""
        return self.rounder.round(self._unscaled(x))

    def dequantize(self, codes: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.asarray(as_float32(codes) * self._scale(codes))

    def round(self, x: np.ndarray) -> np.ndarray:
        scale = self._scale(x)
        with np.errstate(all="ignore"):
            values = self.rounder.round(as_float32(x) / scale)
            values *= scale
        return values

    def grid(self, x: np.ndarray) -> Grid:
        """Where scales differ, `smallest_normal` is the least of theirs."""
        scale = np.abs(self._scale(x)).astype(np.float64)
        unscaled = self.rounder.grid(self._unscaled(x))
        smallest_normal = 2.0**self.rounder.format.min_exponent * float(scale.min() if scale.size else 1)
        return Grid(unscaled.low * scale, unscaled.high * scale, unscaled.step * scale, smallest_normal)

    def _unscaled(self, x: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return as_float32(x) / self._scale(x)

    def _scale(self, x: np.ndarray) -> np.ndarray:
        return spread(self.scale, np.shape(x), self.axis, self.block_size)


@dataclass(frozen=True)
class DynamicScaledFloat(Fitting):
    """A scale that puts the largest finite magnitude on the format's largest value."""

    rounder: FloatRounder
    axis: int | None = None
    block_size: int = 0

    @property
    def label(self) -> str:
        return f"{self.rounder.label} {describe(self.axis, self.block_size)}"

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.rounder.format.bits, "dynamic", block_size=self.block_size)

    @property
    def significant_bits(self) -> int:
        return self.rounder.significant_bits

    def fit(self, x: np.ndarray) -> ScaledFloat:
        largest = largest_finite(as_float32(x), self.axis, self.block_size)
        with np.errstate(all="ignore"):
            scale = np.maximum(largest / np.float32(self.rounder.format.largest), np.finfo(np.float32).tiny)
        return ScaledFloat(self.rounder, scale, self.axis, self.block_size)
