"""Floating-point formats no wider than float32, and the ways of rounding to them."""

import math
from dataclasses import dataclass
from typing import Literal

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from emulators.pieces import as_float32, in_pieces
from emulators.rounder import Encoding, Grid

Rounding = Literal["even", "away", "truncate"]  # to nearest with ties to even or away from zero; towards zero
Overflow = Literal["inf", "nan", "saturate"]

_FP32_MANTISSA_BITS, _FP32_MIN_EXPONENT = 23, -126
_FP32_EXPONENT_MASK = np.uint32(0x7F800000)
_JUST_UNDER_HALF = np.nextafter(np.float32(0.5), np.float32(0))


@dataclass(frozen=True)
class FloatFormat:
    name: str
    mantissa_bits: int  # stored bits, without the leading 1
    min_exponent: int  # of the smallest normal number
    largest: float
    overflow: Overflow = "inf"  # what a plain cast makes of a value past the largest
    negative_zero: bool = True

    def __post_init__(self) -> None:
        if not 1 <= self.mantissa_bits <= _FP32_MANTISSA_BITS:
            raise ValueError(f"mantissa_bits is {self.mantissa_bits}; it must be from 1 to 23")
        if not _FP32_MIN_EXPONENT <= self.min_exponent <= 127:
            raise ValueError(f"min_exponent is {self.min_exponent}; it must be from -126 to 127")
        if not 2.0**self.min_exponent <= self.largest < 2.0**128:
            raise ValueError(f"largest is {self.largest}; it must be from 2^min_exponent to float32's largest")
        step = 2.0 ** (self.max_exponent - self.mantissa_bits)
        if self.largest % step:
            raise ValueError(
                f"largest is {self.largest}, which {self.mantissa_bits} mantissa bits cannot hold; "
                f"the nearest below is {self.largest // step * step}"
            )

    @property
    def bits(self) -> int:
        """In memory, where tf32's 19 bits take 32."""
        bits = 1 + (self.max_exponent - self.min_exponent + 1).bit_length() + self.mantissa_bits
        return bits if bits <= 16 else 32

    @property
    def max_exponent(self) -> int:
        return math.frexp(self.largest)[1] - 1


BF16 = FloatFormat("bf16", 7, -126, (2 - 2**-7) * 2.0**127)
TF32 = FloatFormat("tf32", 10, -126, (2 - 2**-10) * 2.0**127)
FP16 = FloatFormat("fp16", 10, -14, 65504.0)
E4M3 = FloatFormat("fp8-e4m3", 3, -6, 448.0, "nan")
E5M2 = FloatFormat("fp8-e5m2", 2, -14, 57344.0)
E4M3_FNUZ = FloatFormat("fp8-e4m3fnuz", 3, -7, 240.0, "nan", negative_zero=False)
E5M2_FNUZ = FloatFormat("fp8-e5m2fnuz", 2, -15, 57344.0, "nan", negative_zero=False)
E3M2 = FloatFormat("fp6-e3m2", 2, -2, 28.0, "saturate")
E2M3 = FloatFormat("fp6-e2m3", 3, 0, 7.5, "saturate")
E2M1 = FloatFormat("fp4-e2m1", 1, 0, 6.0, "saturate")

FORMAT_OF_DTYPE: dict[np.dtype, FloatFormat] = {
    np.dtype(ml_dtypes.bfloat16): BF16,
    np.dtype(np.float16): FP16,
    np.dtype(ml_dtypes.float8_e4m3fn): E4M3,
    np.dtype(ml_dtypes.float8_e5m2): E5M2,
    np.dtype(ml_dtypes.float8_e4m3fnuz): E4M3_FNUZ,
    np.dtype(ml_dtypes.float8_e5m2fnuz): E5M2_FNUZ,
    np.dtype(ml_dtypes.float6_e3m2fn): E3M2,
    np.dtype(ml_dtypes.float6_e2m3fn): E2M3,
    np.dtype(ml_dtypes.float4_e2m1fn): E2M1,
}

ROUNDING_WORDS: dict[Rounding, str] = {"even": "", "away": "ties away", "truncate": "truncated"}


def round_to_whole(x: np.ndarray, rounding: Rounding) -> None:
    """In place, on float32."""
    if rounding == "even":
        np.rint(x, out=x)
        return
    if rounding == "away":
        x += np.copysign(_JUST_UNDER_HALF, x)  # a full half would carry 0.49999997 up to 1
    np.trunc(x, out=x)


@dataclass(frozen=True)
class FloatRounder:
    """By default a plain cast: to nearest, ties to even. A NaN stays a NaN, also in a format that has none."""

    format: FloatFormat
    rounding: Rounding = "even"
    saturate: bool = False  # values past the largest, infinities too, become the largest
    flush_to_zero: bool = False  # results that are subnormal become zero

    @property
    def label(self) -> str:
        words = (
            self.format.name,
            ROUNDING_WORDS[self.rounding],
            "saturating" if self.saturate and self.format.overflow != "saturate" else "",
            "flushed to zero" if self.flush_to_zero else "",
        )
        return " ".join(filter(None, words))

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.format.bits)

    @property
    def significant_bits(self) -> int:
        return self.format.mantissa_bits + 1

    def round(self, x: np.ndarray) -> np.ndarray:
        return in_pieces(self._fill, x)

    def grid(self, x: np.ndarray) -> Grid:
        smallest_normal = 2.0**self.format.min_exponent
        x = as_float32(x)
        step = np.multiply(self._leading_bit(x), 2.0**-self.format.mantissa_bits, dtype=np.float64)
        if self.flush_to_zero:
            step = np.where(np.abs(x) < smallest_normal, smallest_normal, step)
        largest = np.asarray(self.format.largest)
        return Grid(-largest, largest, np.asarray(step), smallest_normal)

    def _fill(self, x: np.ndarray, out: np.ndarray) -> None:
        # NumPy's own passes, not a cast: they are faster than one to float16 or fp8, and let go of the GIL.
        if self.format.min_exponent == _FP32_MIN_EXPONENT:
            self._round_bits(x.view(np.uint32), out.view(np.uint32))
        else:
            self._round_steps(x, out)
        if not -self.format.largest <= x.min() <= x.max() <= self.format.largest:
            self._settle_overflow(x, out)
        if self.flush_to_zero:
            out *= np.abs(out) >= 2.0**self.format.min_exponent
        if not self.format.negative_zero:
            out += 0

    def _round_bits(self, bits: np.ndarray, out: np.ndarray) -> None:
        """With float32's own exponents, the same low bits go from every value."""
        dropped = _FP32_MANTISSA_BITS - self.format.mantissa_bits
        if self.rounding == "truncate" or not dropped:
            out[:] = bits
        elif self.rounding == "away":
            np.add(bits, 1 << (dropped - 1), out=out)
        else:
            np.right_shift(bits, dropped, out=out)
            out &= 1
            out += bits
            out += (1 << (dropped - 1)) - 1
        out &= 2**32 - 2**dropped

    def _round_steps(self, x: np.ndarray, out: np.ndarray) -> None:
        step = self._leading_bit(x)
        step *= 2.0**-self.format.mantissa_bits
        np.divide(x, step, out=out)
        round_to_whole(out, self.rounding)
        out *= step

    def _leading_bit(self, x: np.ndarray) -> np.ndarray:
        """The power of two at or below each magnitude, kept within the format's normal numbers."""
        power = np.asarray(x.view(np.uint32) & _FP32_EXPONENT_MASK).view(np.float32)
        return np.clip(power, 2.0**self.format.min_exponent, 2.0**self.format.max_exponent, out=power)

    def _settle_overflow(self, x: np.ndarray, out: np.ndarray) -> None:
        largest = self.format.largest
        if self.saturate or self.format.overflow == "saturate":
            np.clip(out, -largest, largest, out=out)
        else:
            beyond = np.abs(out) > largest
            if self.rounding == "truncate":  # as in IEEE 754, rounding towards zero never overflows
                np.clip(out, -largest, largest, out=out)
                beyond = np.isinf(x)
            np.multiply(x, np.inf if self.format.overflow == "inf" else np.nan, out=out, where=beyond)
        np.copyto(out, np.nan, where=np.isnan(x))


def rounder_for_dtype(dtype: DTypeLike, saturate: bool = False) -> FloatRounder | None:
    """The cast to float16 or to one of ml-dtypes' floats; None for any other type."""
    format = FORMAT_OF_DTYPE.get(np.dtype(dtype))
    return None if format is None else FloatRounder(format, saturate=saturate)
