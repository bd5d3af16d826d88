"""What golden values look like, and what grid they meet."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from emulators.affine import Affine
from emulators.floats import FloatRounder
from emulators.rounder import Fitting
from reports.records.measures import Bin, Distribution
from reports.records.trace import PointReport
from tracer.core.protocols import Point
from tracer.metrics.comparing import GoldenTensor
from tracer.metrics.stats import Sums, finite_or_none

_HISTOGRAM_VALUES = 2048  # from each sample
_OCTAVES = 256  # float32's exponents; the histogram has as many again for negative values


@dataclass(frozen=True)
class Extremes:
    """Of the finite values of a tensor."""

    low: float
    high: float
    sample: int | None = None  # that holds the one further from 0

    @staticmethod
    def of(values: np.ndarray, samples: Sequence[int], axis: int | None, kept: np.ndarray | None = None) -> "Extremes":
        """`axis` runs over `samples` in equal parts. `kept` is False on padding, which counts as 0."""
        if not values.size:
            return Extremes(0.0, 0.0)
        places = [np.unravel_index(at, values.shape) for at in (values.argmin(), values.argmax())]
        low, high = (float(values[place]) for place in places)
        if kept is not None and not all(np.broadcast_to(kept, values.shape)[place] for place in places):
            return Extremes.of(np.where(kept, values, 0), samples, axis)
        if not math.isfinite(low) or not math.isfinite(high):
            finite = np.isfinite(values)
            filler = np.clip(0, values[finite].min(), values[finite].max()) if finite.any() else 0
            return Extremes.of(np.where(finite, values, filler), samples, axis, kept)
        if len(samples) == 1:
            return Extremes(low, high, samples[0])
        if axis is None or not values.ndim or not samples or values.shape[axis] % len(samples):
            return Extremes(low, high)
        return Extremes(low, high, samples[places[high > -low][axis] * len(samples) // values.shape[axis]])

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    def __add__(self, other: "Extremes") -> "Extremes":
        sample = other.sample if other.peak > self.peak else self.sample
        return Extremes(min(self.low, other.low), max(self.high, other.high), sample)


@dataclass(frozen=True)
class Spread:
    shape: tuple[int, ...]
    extremes: Extremes
    sums: Sums
    counts: np.ndarray  # by sign and exponent

    @staticmethod
    def of(reference: GoldenTensor) -> "Spread":
        rows = reference.rows.reshape(len(reference.rows), -1) if reference.values.size else np.empty((0, 0))
        stride = rows.shape[1] // _HISTOGRAM_VALUES + 1
        while math.gcd(stride, max(rows.shape[1], 1)) > 1:  # or it would keep to a few channels
            stride += 1
        with np.errstate(over="ignore"):
            picked = rows[:, ::stride].astype(np.float32).reshape(-1)
        counts = np.bincount(picked.view(np.uint32) >> 23, minlength=2 * _OCTAVES).astype(np.int32)
        return Spread(reference.values.shape, Extremes.of(rows, reference.samples, 0), reference.own, counts)

    @property
    def low(self) -> float:
        return self.extremes.low

    @property
    def high(self) -> float:
        return self.extremes.high

    def __add__(self, other: "Spread") -> "Spread":
        return Spread(self.shape, self.extremes + other.extremes, self.sums + other.sums, self.counts + other.counts)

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


def describe_point(point: Point, values: np.ndarray) -> PointReport:
    low = high = grid_low = grid_high = step_low = step_high = None
    if isinstance(values, np.ndarray) and values.size:
        low, high = finite_or_none(float(values.min())), finite_or_none(float(values.max()))
        rounder = point.rounder.fit(values) if isinstance(point.rounder, Fitting) else point.rounder
        values = values.flat[:1] if isinstance(rounder, FloatRounder) else values  # Its range is its own.
        grid = rounder.group_grid() if isinstance(rounder, Affine) and rounder.block_size else rounder.grid(values)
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
