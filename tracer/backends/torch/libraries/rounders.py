"""Formats of activations that quantization libraries have, and recipes do not."""

from dataclasses import dataclass, replace

import numpy as np

from emulators.affine import Affine
from emulators.blocks import Microscaled
from emulators.floats import E2M1, E4M3, FloatRounder
from emulators.granularity import largest_finite
from emulators.rounder import Encoding, Fitting, Grid, Rounder
from emulators.scaled import ScaledFloat


@dataclass(frozen=True)
class StaticNvfp4(Fitting):
    """NVFP4 whose scale for the tensor was calibrated. A block's own scale saturates, so larger values are clipped."""

    tensor_scale: float
    block_size: int = 16
    smallest_block_scale: float = 0.0

    @property
    def label(self) -> str:
        return f"NVFP4 per block of {self.block_size}, under a global scale"

    @property
    def encoding(self) -> Encoding:
        return Encoding(E2M1.bits, "static", False, self.block_size, 1)

    @property
    def significant_bits(self) -> int:
        return E2M1.mantissa_bits + 1

    def fit(self, x: np.ndarray) -> ScaledFloat:
        with np.errstate(all="ignore"):
            wanted = largest_finite(np.asarray(x, np.float32), -1, self.block_size) / E2M1.largest / self.tensor_scale
            scale = FloatRounder(E4M3).round(np.clip(wanted, self.smallest_block_scale, E4M3.largest))
        # A block whose scale becomes 0 is all zeros.
        scale = np.maximum(scale * np.float32(self.tensor_scale), np.finfo(np.float32).tiny)
        return ScaledFloat(FloatRounder(E2M1), scale, -1, self.block_size)

    def grid(self, x: np.ndarray) -> Grid:
        high = np.array(E2M1.largest * E4M3.largest * self.tensor_scale)
        return replace(self.fit(x).grid(x), low=-high, high=high)


@dataclass(frozen=True)
class RoundedMicroscaled(Microscaled):
    """MX whose scale doubles once a block's largest value is `threshold` times a power of two."""

    threshold: float = 2.0

    def fit(self, x: np.ndarray) -> ScaledFloat:
        return super().fit(np.asarray(x, np.float64) * (2 / self.threshold * (1 + 2.0**-23)))

    @staticmethod
    def to_nearest(element: FloatRounder, block_size: int, mantissa_bits: int) -> "RoundedMicroscaled":
        """The largest value is rounded to so many bits before its exponent is taken."""
        return RoundedMicroscaled(element, block_size, threshold=2 - 2.0 ** -(mantissa_bits + 1))


@dataclass(frozen=True, eq=False)
class PerHead(Fitting):
    """A static scale for each head of [batch, heads, tokens, width]. Attention may repeat a key-value head."""

    rounder: ScaledFloat | Affine

    @property
    def label(self) -> str:
        return self.rounder.label.replace("per tensor", "per head")

    @property
    def encoding(self) -> Encoding:
        return self.rounder.encoding

    @property
    def significant_bits(self) -> int:
        return self.rounder.significant_bits

    def fit(self, x: np.ndarray) -> Rounder:
        def spread(values: np.ndarray) -> np.ndarray:
            return np.repeat(values.reshape(-1), x.shape[1] // values.size)

        rounder = replace(self.rounder, scale=spread(self.rounder.scale), axis=1)
        return replace(rounder, zero_point=spread(rounder.zero_point)) if isinstance(rounder, Affine) else rounder
