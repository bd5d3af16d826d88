"""The range to quantize a tensor to, chosen from a stream of batches in flat memory."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from emulators.histogram import Histogram
from emulators.pieces import as_float32

Method = Literal["minmax", "percentile", "entropy", "mse"]

MASK_SIZE = 2.0**100  # from here on a value stands for infinity, as an attention mask's -3.4e38 does

_ENTROPY_BINS = 2048


class Calibrator:
    """One tensor's range. NaN and infinity have no say in it.

    `bits` and `symmetric` describe the integers that the range is for. Min-max reports masks as they are.
    The other methods clip them with `skip_masks`, unless the tensor holds nothing else but zeros.
    """

    def __init__(
        self,
        method: Method = "minmax",
        *,
        percentile: float = 99.99,
        bits: int = 8,
        symmetric: bool = False,
        skip_masks: bool = True,
    ) -> None:
        if method not in get_args(Method):
            raise ValueError(f"Unknown calibration method {method!r}. Use one of: {', '.join(get_args(Method))}.")
        if not 50 < percentile <= 100:
            raise ValueError(f"percentile is {percentile}. It must be above 50 and at most 100, such as 99.99.")
        self.method, self.percentile, self.bits = method, percentile, bits
        self.symmetric, self.skip_masks = symmetric, skip_masks
        self._low, self._high = math.inf, -math.inf
        self._histogram = Histogram()

    def update(self, x: np.ndarray) -> None:
        x = as_float32(x)
        if x.size and not (math.isfinite(low := x.min()) & math.isfinite(high := x.max())):
            self.update(x[np.isfinite(x)])
        elif x.size:
            self._low, self._high = min(self._low, float(low)), max(self._high, float(high))
            if self.method != "minmax":
                self._histogram.update(x)

    def range(self) -> tuple[float, float]:
        """Low and high, within what was seen; (0, 0) if nothing was. A quantizer widens it to hold zero."""
        if self._low > self._high:
            return 0.0, 0.0
        if self.method == "minmax" or self._low == self._high:
            return self._low, self._high
        if self.symmetric or self.method == "entropy":
            high = self._threshold(self._bins(magnitudes=True))
            low = -high
        elif self.method == "percentile":
            bins, tail = self._bins(magnitudes=False), (100 - self.percentile) / 200
            low, high = bins.quantile(tail), bins.quantile(1 - tail)
        else:
            low, high = _least_squares(self._bins(magnitudes=False), 2**self.bits - 1)
        if low == high == 0:  # the few values of a sparse tensor are all that it has to say
            return self._low, self._high
        return min(max(low, self._low), self._high), max(min(high, self._high), self._low)

    def _threshold(self, sizes: "_Bins") -> float:
        if self.method == "percentile":
            return sizes.quantile(self.percentile / 100)
        two_sided = self.symmetric or self._low < 0 < self._high
        levels = 2 ** (self.bits - two_sided)
        return _least_divergence(sizes, levels) if self.method == "entropy" else _least_squares(sizes, levels - 1)[1]

    def _bins(self, magnitudes: bool) -> "_Bins":
        bins = _Bins(*self._histogram.bins(magnitudes))
        ordinary = bins.where(np.abs(bins.centres) < MASK_SIZE)
        return ordinary if self.skip_masks and ordinary.centres.any() else bins


@dataclass(frozen=True)
class _Bins:
    lower: np.ndarray
    upper: np.ndarray
    counts: np.ndarray

    @property
    def centres(self) -> np.ndarray:
        return (self.lower + self.upper) / 2

    def where(self, kept: np.ndarray) -> "_Bins":
        return _Bins(self.lower[kept], self.upper[kept], self.counts[kept])

    def quantile(self, share: float) -> float:
        """The outer edge of the bin that the quantile falls in, so that a value that repeats is not clipped."""
        running = np.cumsum(self.counts)
        if share < 0.5:
            return float(self.lower[np.searchsorted(running, share * running[-1], side="right")])
        return float(self.upper[np.searchsorted(running, share * running[-1])])

    def count_below(self, edges: np.ndarray) -> np.ndarray:
        """With each bin's values spread evenly across it."""
        running = np.cumsum(self.counts)
        knots = np.stack([self.lower, self.upper], axis=1).ravel()
        return np.interp(edges, knots, np.stack([running - self.counts, running], axis=1).ravel())


def _least_squares(bins: _Bins, steps: int) -> tuple[float, float]:
    """The range with the least squared error: what is clipped, plus step²/12 for each value that is rounded."""
    values = bins.centres
    squares = values**2

    def error(low: float, high: float) -> float:
        cut = values - np.clip(values, low, high)
        noise = np.minimum(squares, ((high - low) / steps) ** 2 / 12)  # a value near zero loses no more than itself
        return float(np.sum(bins.counts * np.where(cut == 0, noise, cut**2)))

    widest = low, high = min(float(bins.lower[0]), 0.0), max(float(bins.upper[-1]), 0.0)
    coarse, fine = np.geomspace(1, 2.0**-12, 49), np.geomspace(1.25, 0.8, 31)
    for factors in (coarse, fine, fine):
        if high:
            high = min(np.minimum(high * factors, widest[1]), key=lambda end: error(low, end))
        if low:
            low = min(np.maximum(low * factors, widest[0]), key=lambda end: error(end, high))
    return float(low), float(high)


def _least_divergence(sizes: _Bins, levels: int) -> float:
    """The threshold at which `levels` steps keep the distribution of magnitudes best, by Kullback-Leibler."""
    sizes = sizes.where(sizes.upper > 0)  # zero is always exact, and after a Relu it would drown the rest
    if not sizes.counts.size:
        return 0.0
    # A far outlier would leave all else in the first of the even bins, where no loss can be seen.
    top = min(float(sizes.upper[-1]), 8 * sizes.quantile(0.9999))
    if levels >= _ENTROPY_BINS // 4:
        return top
    below = sizes.count_below(np.linspace(0, top, _ENTROPY_BINS + 1)) / sizes.counts.sum()
    shares = np.diff(below)

    def divergence(kept: int) -> float:
        wanted = shares[:kept].copy()
        wanted[-1] += 1 - below[kept]
        used = wanted > 1e-15
        level = (np.arange(kept) * levels // kept)[used]
        held = np.bincount(level, shares[:kept][used])[level] / np.bincount(level)[level]
        return float(np.sum(wanted[used] * np.log(wanted[used] / np.maximum(held, 1e-15))))

    return top * min(range(_ENTROPY_BINS, levels - 1, -8), key=divergence) / _ENTROPY_BINS
