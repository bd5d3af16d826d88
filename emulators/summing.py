"""A device's arithmetic as a rounding point, so that it is switched on and off like any other."""

from dataclasses import dataclass

import numpy as np

from emulators.arithmetic import Arithmetic, Linear, Reduction, product
from emulators.floats import FloatFormat, FloatRounder
from emulators.rounder import Encoding, Grid, Rounder

_FP32 = FloatRounder(FloatFormat("fp32", 23, -126, float(np.finfo(np.float32).max)))
_MULTIPLIER_BITS = {"LoFi": 5, "HiFi2": 7, "HiFi3": 8, "HiFi4": 10, None: 24}


@dataclass(frozen=True)
class Summing:
    """A front end that meets this rounder computes the unit's MatMuls and Convs with `product`."""

    arithmetic: Arithmetic
    operands: FloatRounder | None = None  # a format that the multiplier reads both operands in

    @property
    def label(self) -> str:
        return f"{self.operands.label} operands" if self.operands else self.arithmetic.label

    @property
    def encoding(self) -> Encoding:
        return self._register.encoding

    @property
    def significant_bits(self) -> int:
        return min(_MULTIPLIER_BITS[self.arithmetic.fidelity], self._register.significant_bits)

    @property
    def _register(self) -> FloatRounder:
        return self.arithmetic.accumulator or _FP32

    def round(self, x: np.ndarray) -> np.ndarray:
        """What the accumulator holds of a finished sum."""
        return self._register.round(x)

    def grid(self, x: np.ndarray) -> Grid:
        return self._register.grid(x)

    def product(
        self,
        linear: Linear,
        x: np.ndarray,
        w: np.ndarray,
        reduction: Reduction,
        formats: tuple[Rounder | None, Rounder | None] = (None, None),
    ) -> np.ndarray:
        """`formats` are what the operands were rounded to. Integer kernels need them to find the codes."""
        if self.operands is not None:
            x, w = self.operands.round(x), self.operands.round(w)
        if not self.arithmetic.saturate_pairs:
            return product(self.arithmetic, linear, x, w, reduction)
        if formats[0] is None or formats[1] is None:
            return linear(x, w)
        (x_codes, x_steps), (w_codes, w_steps) = _codes(x, formats[0]), _codes(w, formats[1])
        w_codes -= 2 ** (formats[1].significant_bits - 1)
        lost = product(self.arithmetic, linear, x_codes, w_codes, reduction) - linear(x_codes, w_codes)
        # The scale of each output, whatever the layout.
        scales = linear(x_steps, w_steps) / np.maximum(linear(np.ones_like(x), np.ones_like(w)), 1)
        return np.asarray(linear(x, w) + lost * scales, np.float32)


def _codes(values: np.ndarray, rounder: Rounder) -> tuple[np.ndarray, np.ndarray]:
    """Unsigned codes, and the step at each value."""
    grid = rounder.grid(values)
    steps = np.broadcast_to(grid.step, values.shape).astype(np.float32)
    return np.rint((values - grid.low) / steps).astype(np.float32), steps
