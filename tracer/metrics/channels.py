"""Channels of an output that are too small to show in its pooled norm, such as scores beside box coordinates."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

# A channel is looked at alone if it is this much smaller than the output's largest value, and is mostly not zero.
_SMALL_CHANNEL = 1 / 32
_DEAD_CHANNEL = 2.0**-24  # under FP32's own step at the largest value, it is rounding residue and carries nothing
_FEWEST_VALUES = 16
_MOST_CHANNELS = 4096


@dataclass(frozen=True)
class _Axis:
    """Sums along one axis, a column for each index."""

    sums: np.ndarray  # squared error, squared reference, non-zero values, values
    peaks: np.ndarray


@dataclass(frozen=True)
class Channels:
    axes: Mapping[int, _Axis] = field(default_factory=dict)

    @staticmethod
    def of(values: np.ndarray) -> "Channels":
        """Of a finite golden output, with no error yet."""
        # Rare classes are small by nature, and rounding them to zero does no harm.
        if values.min() >= 0 and any(np.allclose(values.sum(axis), 1, atol=1e-3) for axis in range(1, values.ndim)):
            return Channels()
        axes = {}
        for axis in range(1, values.ndim):
            if 1 < values.shape[axis] <= _MOST_CHANNELS:
                others = tuple(other for other in range(values.ndim) if other != axis)
                counts = np.full(values.shape[axis], values.size // values.shape[axis])
                sums = np.stack([0.0 * counts, _squares_along(values, axis), np.count_nonzero(values, others), counts])
                axes[axis] = _Axis(sums, np.abs(values).max(others))
        return Channels(axes)

    def with_error(self, difference: np.ndarray) -> "Channels":
        return Channels(
            {
                axis: _Axis(np.vstack([_squares_along(difference, axis), ours.sums[1:]]), ours.peaks)
                for axis, ours in self.axes.items()
            }
        )

    def __add__(self, other: "Channels") -> "Channels":
        return Channels(
            {
                axis: _Axis(ours.sums + theirs.sums, np.maximum(ours.peaks, theirs.peaks))
                for axis, ours in self.axes.items()
                if (theirs := other.axes.get(axis)) is not None and theirs.peaks.shape == ours.peaks.shape
            }
        )

    def worst_small(self) -> tuple[float, str] | None:
        """Its rel-L2, and where it is."""
        found = []
        for axis, channels in self.axes.items():
            errors, powers, nonzero, counts = channels.sums
            small = (channels.peaks < _SMALL_CHANNEL * channels.peaks.max()) & (powers > 0)
            small &= channels.peaks > _DEAD_CHANNEL * channels.peaks.max()
            small &= (nonzero > counts / 2) & (counts >= _FEWEST_VALUES)
            if small.any():
                sizes = np.where(small, np.sqrt(errors / np.where(small, powers, 1)), 0)
                found.append((float(sizes.max()), f"axis {axis}, index {int(sizes.argmax())}"))
        return max(found, default=None)


def _squares_along(values: np.ndarray, axis: int) -> np.ndarray:
    rows = values.reshape(math.prod(values.shape[:axis]), values.shape[axis], -1)
    return np.einsum("oci,oci->c", rows, rows, dtype=np.float64)
