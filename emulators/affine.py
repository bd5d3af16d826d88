"""Affine integers, `x = (code - zero_point) * scale`, with the arithmetic of ONNX's QuantizeLinear."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from emulators.granularity import describe, extreme, spread
from emulators.pieces import as_float32, in_pieces
from emulators.rounder import Encoding, Fitting, Grid


@dataclass(frozen=True)
class IntFormat:
    bits: int
    signed: bool

    @property
    def name(self) -> str:
        return f"{'int' if self.signed else 'uint'}{self.bits}"

    @property
    def low(self) -> int:
        return -(2 ** (self.bits - 1)) if self.signed else 0

    @property
    def high(self) -> int:
        return self.low + 2**self.bits - 1


@dataclass(frozen=True)
class ClippedFormat(IntFormat):
    """Some of the codes of a wider type, as a Clip between QuantizeLinear and DequantizeLinear leaves."""

    lowest: int
    highest: int
    container: IntFormat

    @staticmethod
    def of(format: IntFormat, low: int, high: int) -> IntFormat:
        low, high = max(low, format.low), min(high, format.high)
        if (low, high) == (format.low, format.high):
            return format
        return ClippedFormat(max((high - low).bit_length(), 1), low < 0, low, high, container_of(format))

    @property
    def name(self) -> str:
        return f"{super().name} (codes {self.low} to {self.high})"

    @property
    def low(self) -> int:
        return self.lowest

    @property
    def high(self) -> int:
        return self.highest


def container_of(format: IntFormat) -> IntFormat:
    """The type that the codes are stored in."""
    return format.container if isinstance(format, ClippedFormat) else format


INT4, UINT4 = IntFormat(4, True), IntFormat(4, False)
INT8, UINT8 = IntFormat(8, True), IntFormat(8, False)
INT16, UINT16 = IntFormat(16, True), IntFormat(16, False)
INT32 = IntFormat(32, True)


@dataclass(frozen=True, eq=False)
class Affine:
    """A static scale: one for the tensor, one for each index of `axis`, or one for each block along `axis`."""

    format: IntFormat
    scale: np.ndarray
    zero_point: np.ndarray
    axis: int | None = None
    block_size: int = 0

    @property
    def label(self) -> str:
        return f"{self.format.name} {describe(self.axis, self.block_size, 'with group size')}"

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.format.bits, "static", True, self.block_size, np.size(self.scale))

    @property
    def significant_bits(self) -> int:
        return self.format.bits

    def quantize(self, x: np.ndarray, dtype: DTypeLike = np.int64) -> np.ndarray:
        """The codes, in a type that can hold them. As in ONNX Runtime, a NaN gets the lowest."""
        scale, zero_point = self._parameters(np.shape(x))
        steps = np.empty(np.shape(x), self._working_type)
        with np.errstate(all="ignore"):
            self._count_steps(as_float32(x), scale, zero_point, steps)
        steps += zero_point
        return steps.astype(dtype)

    def dequantize(self, codes: np.ndarray) -> np.ndarray:
        scale, zero_point = self._parameters(np.shape(codes))
        values = np.array(codes, np.float32)
        with np.errstate(all="ignore"):
            values -= zero_point
            values *= scale
        return values

    def round(self, x: np.ndarray) -> np.ndarray:
        if self._working_type is not np.float32:
            return self.dequantize(self.quantize(x))
        scale, zero_point = self._parameters(np.shape(x))

        def fill(source: np.ndarray, out: np.ndarray) -> None:
            self._count_steps(source, scale, zero_point, out)
            out += 0  # integers have no -0
            out *= scale

        if scale.ndim == zero_point.ndim == 0:
            return in_pieces(fill, x)
        values = np.empty(np.shape(x), np.float32)
        with np.errstate(all="ignore"):
            fill(as_float32(x), values)
        return values

    def grid(self, x: np.ndarray) -> Grid:
        return self._grid(*self._parameters(np.shape(x)))

    def group_grid(self) -> Grid:
        """With an entry for each scale, where `grid` repeats it for each value of a group."""
        return self._grid(as_float32(self.scale), as_float32(self.zero_point))

    def _grid(self, scale: np.ndarray, zero_point: np.ndarray) -> Grid:
        scale, zero_point = scale.astype(np.float64), zero_point.astype(np.float64)
        with np.errstate(invalid="ignore"):
            ends = (self.format.low - zero_point) * scale, (self.format.high - zero_point) * scale
        return Grid(np.minimum(*ends), np.maximum(*ends), np.abs(scale))

    @property
    def _working_type(self) -> type[np.floating]:
        """What puts the ties where they really are: kernels divide in float32, the quantizer a bias in float64."""
        return np.float32 if self.format.bits <= 16 else np.float64

    def _count_steps(self, x: np.ndarray, scale: np.ndarray, zero_point: np.ndarray, out: np.ndarray) -> None:
        """Whole steps from the zero point."""
        zero_point = zero_point.astype(out.dtype, copy=False)
        fewest, most = self.format.low - zero_point, self.format.high - zero_point
        np.divide(x, scale, out=out, dtype=out.dtype)
        np.rint(out, out=out)
        if zero_point.ndim == 0 and not np.isnan(out.min(initial=0)):
            np.clip(out, fewest, most, out=out)  # the fastest, but only with scalar ends, and it keeps a NaN
        else:
            np.minimum(out, most, out=out)
            np.fmax(out, fewest, out=out)

    def _parameters(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        return (
            spread(self.scale, shape, self.axis, self.block_size),
            spread(self.zero_point, shape, self.axis, self.block_size),
        )


@dataclass(frozen=True)
class DynamicAffine(Fitting):
    """A scale taken from the values themselves. Unsigned and per tensor, this is DynamicQuantizeLinear."""

    format: IntFormat
    symmetric: bool = False
    axis: int | None = None
    block_size: int = 0
    # A symmetric range spans all codes, as in torchao and compressed-tensors: int4's is ±7.5 steps, and not ±7.
    full_range: bool = False

    @property
    def label(self) -> str:
        return f"{self.format.name} {describe(self.axis, self.block_size, 'with group size')}"

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.format.bits, "dynamic", True, self.block_size)

    @property
    def significant_bits(self) -> int:
        return self.format.bits

    def fit(self, x: np.ndarray) -> Affine:
        """The static rounder whose range just holds `x` and zero."""
        x = as_float32(x)
        low, high = (extreme(pick, x, self.axis, self.block_size) for pick in (np.minimum, np.maximum))
        with np.errstate(all="ignore"):
            if self.symmetric:
                steps = 2 ** (self.format.bits - 1) - (0.5 if self.full_range else 1)
                scale = np.maximum(-low, high) / np.float32(steps)
            else:
                scale = (high - low) / np.float32(self.format.high - self.format.low)
            scale = np.where(scale == 0, np.float32(1), scale)
            if self.symmetric:
                zero_point = np.full_like(scale, self.format.low + 2 ** (self.format.bits - 1))
            else:
                zero_point = np.rint(np.fmin(self.format.low - low / scale, self.format.high))
        return Affine(self.format, scale, zero_point, self.axis, self.block_size)
