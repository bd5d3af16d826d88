"""A value held as the sum of two narrow floats."""

from dataclasses import dataclass, replace

import numpy as np

from emulators.floats import FloatRounder
from emulators.pieces import in_pieces
from emulators.rounder import Encoding, Grid


@dataclass(frozen=True)
class TwoTerm:
    """`high` rounds the value; what is left is rounded to the nearest of the same format."""

    high: FloatRounder

    @property
    def label(self) -> str:
        return f"two-term {self.high.label}"

    @property
    def encoding(self) -> Encoding:
        return Encoding(2 * self.high.format.bits)

    @property
    def significant_bits(self) -> int:
        # Rounding to nearest halves what is left, which is worth a bit.
        return min(24, 2 * self.high.significant_bits + (self.high.rounding != "truncate"))

    def round(self, x: np.ndarray) -> np.ndarray:
        return in_pieces(self._fill, x)

    def grid(self, x: np.ndarray) -> Grid:
        """The step is the widest that the second term meets."""
        format, first = self.high.format, self.high.grid(x)
        step = first.step * 2.0 ** (self.high.significant_bits - self.significant_bits)
        return replace(first, step=np.maximum(step, 2.0 ** (format.min_exponent - format.mantissa_bits)))

    def _fill(self, x: np.ndarray, out: np.ndarray) -> None:
        out[:] = self.high.round(x)
        low = replace(self.high, rounding="even").round(x - out)
        np.add(out, low, out=out, where=np.isfinite(out))
