"""Formats that are a table of levels under a scale for each group, as NF4 is."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from emulators.granularity import describe, largest_finite, spread
from emulators.pieces import as_float32
from emulators.rounder import Encoding, Grid


@dataclass(frozen=True)
class Codebook:
    """The largest magnitude of each group is its scale, and each value takes the nearest level."""

    name: str
    levels: tuple[float, ...]  # rising, within -1 to 1
    axis: int | None = -1
    block_size: int = 64

    @property
    def label(self) -> str:
        return f"{self.name} {describe(self.axis, self.block_size, 'with group size')}"

    @property
    def significant_bits(self) -> int:
        return (len(self.levels) - 1).bit_length()

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.significant_bits, "dynamic", block_size=self.block_size)

    def _scale(self, x: np.ndarray) -> np.ndarray:
        largest = largest_finite(x, self.axis, self.block_size)
        return spread(np.where(largest > 0, largest, 1), x.shape, self.axis, self.block_size)

    def round(self, x: np.ndarray) -> np.ndarray:
        x, levels = as_float32(x), np.array(self.levels, np.float32)
        scale = self._scale(x)
        unscaled, codes = x / scale, np.zeros(x.shape, np.uint8)
        for middle in (levels[:-1] + levels[1:]) / 2:
            codes += unscaled > middle
        return np.asarray(np.where(np.isnan(x), x, levels[codes] * scale))

    def grid(self, x: np.ndarray) -> Grid:
        """The step is the mean one."""
        scale = self._scale(as_float32(x)).astype(np.float64)
        low, high = self.levels[0] * scale, self.levels[-1] * scale
        return Grid(low, high, (high - low) / (len(self.levels) - 1))


def _normal_float(bits: int) -> tuple[float, ...]:
    """Evenly spaced quantiles of a bell curve, with one more above zero than below (Dettmers et al., QLoRA)."""
    count = 2**bits
    outermost = 1 - (1 / (2 * count) + 1 / (2 * (count - 1))) / 2
    above, below = (
        [NormalDist().inv_cdf(share) for share in np.linspace(outermost, 0.5, levels + 1)[:-1]]
        for levels in (count // 2, count // 2 - 1)
    )
    return tuple(sorted(level / above[0] for level in (*above, 0.0, *(-level for level in below))))


NF4 = Codebook("nf4", _normal_float(4))
