"""What golden values look like, and what grid they meet."""

import math
from dataclasses import dataclass

import numpy as np

from reports.records.measures import Bin, Distribution
from reports.records.trace import PointReport
from tracer.core.protocols import Point
from tracer.metrics.comparing import Reference
from tracer.metrics.stats import Sums, finite_or_none

_HISTOGRAM_VALUES = 2048  # from each sample
_OCTAVES = 256  # float32's exponents; the histogram has as many again for negative values


@dataclass(frozen=True)
class Spread:
    shape: tuple[int, ...]
    low: float
    high: float
    sums: Sums
    counts: np.ndarray  # by sign and exponent

    @staticmethod
    def of(reference: Reference) -> "Spread":
        low, high = reference.extremes
        if not math.isfinite(low + high):
            low, high = _finite_range(reference.values)
        rows = reference.rows.reshape(len(reference.rows), -1) if reference.values.size else np.empty((0, 0))
        stride = rows.shape[1] // _HISTOGRAM_VALUES + 1
        while math.gcd(stride, max(rows.shape[1], 1)) > 1:  # or it would keep to a few channels
            stride += 1
        with np.errstate(over="ignore"):
            picked = rows[:, ::stride].astype(np.float32).reshape(-1)
        counts = np.bincount(picked.view(np.uint32) >> 23, minlength=2 * _OCTAVES).astype(np.int32)
        return Spread(reference.values.shape, low, high, reference.own, counts)

    def __add__(self, other: "Spread") -> "Spread":
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Spread(self.shape, low, high, self.sums + other.sums, self.counts + other.counts)

    def figures(self) -> Distribution:
        """float32's own subnormals count as zeros."""
        positive, negative = self.counts[:_OCTAVES], self.counts[_OCTAVES:]
        octaves = np.arange(1, _OCTAVES - 1)
        bins = [
            Bin(-(2.0 ** (e - 126)), -(2.0 ** (e - 127)), int(negative[e]))
            for e in octaves[negative[1:-1] > 0][::-1].tolist()
        ]
        if zeros := int(positive[0] + negative[0]):
            bins.append(Bin(0.0, 0.0, zeros))
        bins += [
            Bin(2.0 ** (e - 127), 2.0 ** (e - 126), int(positive[e])) for e in octaves[positive[1:-1] > 0].tolist()
        ]
        std = math.sqrt(self.sums.spread / max(self.sums.count, 1))
        return Distribution(
            shape=self.shape, low=self.low, high=self.high, mean=self.sums.mean, std=std, bins=tuple(bins)
        )


def _finite_range(values: np.ndarray) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)


def describe_point(point: Point, values: np.ndarray) -> PointReport:
    low = high = grid_low = grid_high = step_low = step_high = None
    if isinstance(values, np.ndarray) and values.size:
        low, high = finite_or_none(float(values.min())), finite_or_none(float(values.max()))
        grid = point.rounder.grid(values)
        grid_low, grid_high = finite_or_none(float(grid.low.min())), finite_or_none(float(grid.high.max()))
        if grid.smallest_normal is None:
            step_low, step_high = finite_or_none(float(grid.step.min())), finite_or_none(float(grid.step.max()))
    return PointReport(
        tensor=point.tensor,
        role=point.role,
        format=point.label,
        owned=point.owned,
        dynamic=point.rounder.encoding.scaling in ("dynamic", "block") and not point.is_constant,
        low=low,
        high=high,
        grid_low=grid_low,
        grid_high=grid_high,
        step_low=step_low,
        step_high=step_high,
    )
