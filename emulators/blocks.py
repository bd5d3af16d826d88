"""Formats in which a block of neighbours shares one exponent or one small scale."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from emulators.floats import BF16, E2M1, E4M3, FloatRounder, round_to_whole
from emulators.granularity import extreme, largest_finite, spread
from emulators.pieces import as_float32
from emulators.rounder import Encoding, Fitting, Grid
from emulators.scaled import ScaledFloat

ScaleRule = Literal["floor", "ceil"]
Packing = Literal["host", "device"]

_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal


def _exponent(size: np.ndarray) -> np.ndarray:
    """floor(log2(size)), exactly, and no lower than -127."""
    return np.frexp(np.maximum(size, np.float32(2.0**-127)))[1] - 1


@dataclass(frozen=True)
class Microscaled(Fitting):
    """OCP MX: small floats under a power of two. A NaN or an infinity makes its whole block NaN.

    The rule "floor" may clip a block's largest value; "ceil" is the least scale that does not.
    """

    element: FloatRounder
    block_size: int = 32
    scale_rule: ScaleRule = "floor"
    axis: int = -1

    @property
    def label(self) -> str:
        return f"MX {self.element.format.name} per block of {self.block_size}"

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.element.format.bits, "block", block_size=self.block_size)

    @property
    def significant_bits(self) -> int:
        return self.element.significant_bits

    def fit(self, x: np.ndarray) -> ScaledFloat:
        format = self.element.format
        largest = extreme(np.maximum, np.abs(as_float32(x)), self.axis, self.block_size)
        with np.errstate(all="ignore"):
            exponent = _exponent(largest) - format.max_exponent
            if self.scale_rule == "ceil":
                exponent = exponent + (np.ldexp(format.largest, exponent) < largest)
            scale = np.where(np.isfinite(largest), np.ldexp(np.float32(1), np.clip(exponent, -127, 127)), np.nan)
        element = FloatRounder(format, self.element.rounding, True, self.element.flush_to_zero)
        return ScaledFloat(element, scale, self.axis, self.block_size)


@dataclass(frozen=True)
class Nvfp4(Fitting):
    """E2M1 values under an E4M3 scale for each block, under one float32 scale for the tensor."""

    block_size: int = 16
    axis: int = -1

    @property
    def label(self) -> str:
        return f"NVFP4 per block of {self.block_size}"

    @property
    def encoding(self) -> Encoding:
        return Encoding(E2M1.bits, "block", block_size=self.block_size)

    @property
    def significant_bits(self) -> int:
        return E2M1.mantissa_bits + 1

    def fit(self, x: np.ndarray) -> ScaledFloat:
        largest = largest_finite(as_float32(x), self.axis, self.block_size)
        with np.errstate(all="ignore"):
            tensor_scale = np.maximum(largest.max(initial=0) / (E4M3.largest * E2M1.largest), _SMALLEST_NORMAL)
            wanted = np.clip(largest / E2M1.largest / tensor_scale, 2.0**E4M3.min_exponent, E4M3.largest)
            scale = FloatRounder(E4M3).round(wanted) * tensor_scale
        return ScaledFloat(FloatRounder(E2M1), scale, self.axis, self.block_size)


@dataclass(frozen=True)
class BlockFloat:
    """Tenstorrent's bfloat8_b and bfloat4_b: a sign and a whole magnitude under the block's largest exponent.

    NaN and infinity are left as they are, so that they stay in sight.
    """

    bits: int  # with the sign
    packing: Packing = "host"
    block_size: int = 16
    axis: int = -1

    @property
    def label(self) -> str:
        return f"bfloat{self.bits}_b packed on the {self.packing}"

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.bits, "block", block_size=self.block_size)

    @property
    def significant_bits(self) -> int:
        return self.bits - 1

    def round(self, x: np.ndarray) -> np.ndarray:
        x = self._as_packed(x)
        leading = self._leading_bit(x)
        with np.errstate(all="ignore"):
            values = np.asarray(x / leading)
            if self.packing == "host":
                self._pack_on_host(values)
            else:
                self._pack_on_device(values)
            values *= 2.0 ** (2 - self.bits)
            values *= leading
            values += 0  # neither packer writes -0
        np.copyto(values, x, where=~np.isfinite(x))
        return values

    def grid(self, x: np.ndarray) -> Grid:
        step = self._leading_bit(self._as_packed(x)).astype(np.float64) * 2.0 ** (2 - self.bits)
        high = step * (2**self.significant_bits - 1)
        return Grid(-high, high, step)

    def _as_packed(self, x: np.ndarray) -> np.ndarray:
        """What reaches the packer."""
        if self.packing == "device":
            return FloatRounder(BF16, "truncate", flush_to_zero=True).round(x)
        x = as_float32(x)
        return np.where(np.abs(x) < _SMALLEST_NORMAL, 0, x)

    def _leading_bit(self, x: np.ndarray) -> np.ndarray:
        """For each value, the power of two at or below the largest of its block."""
        largest = np.maximum(largest_finite(x, self.axis, self.block_size), _SMALLEST_NORMAL)
        return spread(np.ldexp(np.float32(1), _exponent(largest)), x.shape, self.axis, self.block_size)

    def _pack_on_host(self, values: np.ndarray) -> None:
        """Turns fractions of the leading bit into magnitudes. Bits shifted out of 24 are lost before rounding."""
        values *= 2.0**23
        round_to_whole(values, "truncate")
        values *= 2.0 ** (self.bits - 2 - 23)
        round_to_whole(values, "even")
        most = 2**self.significant_bits - 1
        np.clip(values, -most, most, out=values)

    def _pack_on_device(self, values: np.ndarray) -> None:
        """The device always rounds to bfloat8_b, and cuts narrower formats from that."""
        values *= 2.0**6
        round_to_whole(values, "away")
        np.clip(values, -127, 127, out=values)
        values *= 2.0 ** (self.bits - 8)
        round_to_whole(values, "truncate")
