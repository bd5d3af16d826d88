"""Takes the sums of a tensor against its reference: in float32 where that is exact enough, and else in float64."""

import math
import zlib
from collections.abc import Callable, Iterable
from typing import Any, TypeGuard

import numpy as np

from tracer.core.long_logits import LongLogits, at_positions, sampled_like
from tracer.core.protocols import Arrays
from tracer.metrics.stats import MOMENTS, Sums, largest_of, total

# Outside these magnitudes, float32 squares overflow or vanish.
_SAFE_LOW, _SAFE_HIGH = 1e-12, 1e12
_PIECE = 2**18  # values at a time, so that the passes over a difference stay in the cache
_SMALL = 256
_ABREAST = 128


def is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "fiub"


def as_array(value: object) -> np.ndarray | None:
    """The numbers in a tensor, a sequence of tensors or a sequence of maps. Strings count by a checksum."""
    if isinstance(value, LongLogits):
        return value.as_array()
    if isinstance(value, dict):
        return np.asarray(list(value.values()), np.float32)
    if isinstance(value, list):
        parts = [array for item in value if (array := as_array(item)) is not None]
        if len({part.shape for part in parts}) == 1:
            return np.stack(parts)
        return np.concatenate([part.reshape(-1) for part in parts]) if parts else None
    if not isinstance(value, np.ndarray) or is_numeric(value):
        return value if isinstance(value, np.ndarray) else None
    return np.array([zlib.crc32(str(item).encode()) for item in value.flat], np.int64).reshape(value.shape)


def as_arrays(values: Arrays) -> dict[str, np.ndarray]:
    return {name: array for name, value in values.items() if (array := as_array(value)) is not None}


def compare_taps(
    expected: Arrays, got: Arrays, kept: Callable[[str, tuple[int, ...]], np.ndarray | None] = lambda *_: None
) -> Sums:
    """Pooled over the taps that both have. `kept` gives the positions that count, from a tap's name and shape."""
    references, others = as_arrays(expected), as_arrays(got)
    return total(
        GoldenTensor(value, kept=kept(name, value.shape)).compare(others[name])
        for name, value in references.items()
        if name in others
    )


def error_size(expected: Arrays, got: Arrays) -> float:
    """Returns `compare_taps(expected, got).size`, in a third of the time where the taps are ordinary floats."""
    error = power = 0.0
    for name, reference in expected.items():
        other = got.get(name)
        if not _is_float32(reference) or not _is_float32(other) or other.shape != reference.shape:
            return compare_taps(expected, got).size
        ours, theirs = reference.reshape(-1), other.reshape(-1)
        with np.errstate(all="ignore"):
            for start in range(0, ours.size, _PIECE):
                part = ours[start : start + _PIECE]
                difference = theirs[start : start + _PIECE] - part
                error, power = error + float(difference @ difference), power + float(part @ part)
    is_safe = all(_SAFE_LOW**2 < squares < _SAFE_HIGH**2 for squares in (error, power))
    return math.sqrt(error / power) if is_safe else compare_taps(expected, got).size


def _is_float32(value: object) -> TypeGuard[np.ndarray]:
    return isinstance(value, np.ndarray) and value.dtype == np.float32


class GoldenTensor:
    """A tensor that others are compared with. What depends on it alone is worked out once."""

    def __init__(
        self,
        values: np.ndarray,
        samples: tuple[int, ...] = (),
        sample_axis: int | None = 0,
        channel_axis: int = -1,
        kept: np.ndarray | None = None,
    ) -> None:
        """The errors are told apart by sample where `sample_axis` runs over `samples`, in equal parts.

        `kept` broadcasts over the values, and is False at those that no metric counts.
        """
        self._given = values if isinstance(values, LongLogits) else np.empty(0)
        if isinstance(values, LongLogits):
            values, kept = values.sample, None if kept is None else at_positions(kept, values.sampled_positions)
        self._kept = kept
        self.values = values = self.shown(values)
        if len(samples) > 1 and (sample_axis is None or not values.ndim or values.shape[sample_axis] % len(samples)):
            samples = ()
        self.samples = samples
        self._sample_axis = sample_axis or 0 if len(samples) > 1 else 0
        axis = channel_axis % values.ndim if values.ndim > 1 and channel_axis < values.ndim else 0
        after = [size for at, size in enumerate(values.shape) if at > axis and at != self._sample_axis]
        is_channel = axis not in (0, self._sample_axis)
        self._inner = (values.shape[axis], math.prod(after)) if is_channel else (1, 1)
        self.rows = self._arranged(values)
        self._counted = None if kept is None else self._arranged(np.broadcast_to(kept, values.shape))
        self.extremes = (0.0, 0.0)  # NaN if any value is
        self._powers: np.ndarray | None = None
        self.own, self._own_moments = self._summarize()  # the reference against itself

    def shown(self, values: np.ndarray) -> np.ndarray:
        """With zeros for padding, which then adds to no sum."""
        return values if self._kept is None else np.where(self._kept, values, values.dtype.type(0))

    def _arranged(self, values: np.ndarray) -> np.ndarray:
        """As [sample, outer, channel, inner]."""
        if not values.size:
            return values.reshape(len(self.samples) or 1, 0, 1, 1)
        if self._sample_axis:
            values = np.moveaxis(values, self._sample_axis, 0)
        return values.reshape(len(self.samples) or 1, -1, *self._inner)

    def _summarize(self) -> tuple[Sums, np.ndarray]:
        """Keeps the squares by sample and channel, if float32 sums are good enough for this tensor."""
        if not self.values.size:
            return self._compare_in_float64(self.rows)
        is_quick = self.values.dtype == np.float32 and self.values.size >= _SMALL
        ends, sums, powers = [], np.zeros(len(self.rows)), np.zeros((len(self.rows), self._inner[0]))
        with np.errstate(all="ignore"):
            for piece in _pieces(self.rows.shape):
                part = self.rows[piece]
                ends += [part.min(), part.max()]
                if is_quick:
                    powers[piece[0], piece[2]] += _squares(part)
                    sums[piece[0]] += _sum(part.reshape(len(part), -1))
        self.extremes = float(np.min(ends)), float(np.max(ends))
        if is_quick and _SAFE_LOW < max(map(abs, self.extremes)) < _SAFE_HIGH:
            moments = np.zeros(len(self.rows), MOMENTS)
            moments["count"] = (
                self.rows[0].size if self._counted is None else np.count_nonzero(self._counted, (1, 2, 3))
            )
            moments["mean"] = moments["mean_got"] = sums / np.maximum(moments["count"], 1)
            moments["spread"] = moments["spread_got"] = moments["cospread"] = powers.sum(1) - sums * moments["mean"]
            own = Sums.pooled(moments, channels=np.stack([np.zeros(self._inner[0]), powers.sum(0)]))
            if own.spread > 0.02 * own.power:  # else the mean is far from zero, and the difference has lost its digits
                self._powers = powers
                return own, moments
        return self._compare_in_float64(self.rows)

    def compare(self, got: np.ndarray) -> Sums:
        return self.compare_samples(got)[0]

    def compare_samples(self, got: np.ndarray) -> tuple[Sums, np.ndarray]:
        """The pooled sums, and the MOMENTS of each sample."""
        if not is_numeric(got := sampled_like(self._given, got)) or got.shape != self.values.shape:
            first = self.samples[:1]
            sums = Sums(
                shapes=(np.shape(got), self.values.shape),
                resized=abs(np.size(got) - self.values.size) / max(self.values.size, 1),
                first_broken=min(first, default=None),
                worst_samples=tuple((math.inf, s) for s in first),
            )
            return sums, np.zeros(len(self.rows), MOMENTS)
        if are_equal(got := self.shown(got), self.values):
            return self.own, self._own_moments
        rows = self._arranged(got)
        is_quick = self._powers is not None and got.dtype == np.float32
        return (self._compare_in_float32(rows) if is_quick else None) or self._compare_in_float64(rows)

    def _compare_in_float32(self, rows: np.ndarray) -> tuple[Sums, np.ndarray] | None:
        """Works from the difference, whose sums stay accurate when it is small. None where they would not."""
        assert self._powers is not None
        errors, moments = np.zeros(self._powers.shape), self._own_moments.copy()
        sums, dots, abs_errors, peaks = np.zeros((4, len(rows)))
        with np.errstate(all="ignore"):
            for piece in _pieces(rows.shape):
                at, expected = piece[0], self.rows[piece]
                difference = rows[piece] - expected
                flat = difference.reshape(len(difference), -1)
                errors[at, piece[2]] += _squares(difference)
                dots[at] += np.vecdot(flat, expected.reshape(flat.shape))
                sums[at] += _sum(flat)
                np.abs(flat, out=flat)
                abs_errors[at] += _sum(flat)
                peaks[at] = np.maximum(peaks[at], flat.max(1))
            shifts, cross = sums / np.maximum(moments["count"], 1), dots - moments["mean"] * sums
            moments["error"], moments["abs_error"], moments["max_abs"] = errors.sum(1), abs_errors, peaks
            moments["mean_got"] += shifts
            moments["spread_got"] += 2 * cross + moments["error"] - sums * shifts
            moments["cospread"] += cross
        if not np.isfinite(moments["error"]).all() or peaks.max() < _SAFE_LOW**1.5:
            return None
        pooled = self._pooled(moments, errors, self._powers)
        return (pooled, moments) if pooled.spread_got > 0.01 * max(pooled.spread, pooled.error) else None

    def _compare_in_float64(self, rows: np.ndarray) -> tuple[Sums, np.ndarray]:
        with np.errstate(invalid="ignore"):  # a device may give signalling NaNs
            expected, got = (side.astype(np.float64).reshape(len(side), -1) for side in (self.rows, rows))
        moments = np.zeros(len(rows), MOMENTS)
        counted = np.isfinite(expected) & np.isfinite(got)
        if self._counted is not None:
            counted &= self._counted.reshape(counted.shape)
        moments["count"] = np.count_nonzero(counted, 1)
        if not counted.all():
            # A mask of -inf that both have is no error.
            strays = ~counted & (got != expected) & ~(np.isnan(got) & np.isnan(expected))
            moments["nan_count"] = np.count_nonzero(strays & (np.isnan(got) | np.isnan(expected)), 1)
            moments["inf_count"] = np.count_nonzero(strays, 1) - moments["nan_count"]
            expected[~counted] = got[~counted] = 0
        difference = np.abs(got - expected)
        errors, powers = _squares(difference.reshape(rows.shape)), _squares(expected.reshape(rows.shape))
        moments["error"], moments["abs_error"] = errors.sum(1), difference.sum(1)
        moments["max_abs"] = difference.max(1, initial=0)
        if difference.size:
            moments["mean"], moments["mean_got"] = (
                _centre(side, counted, moments["count"]) for side in (expected, got)
            )
            moments["spread"], moments["spread_got"] = np.vecdot(expected, expected), np.vecdot(got, got)
            moments["cospread"] = np.vecdot(expected, got)
        flips = None if self.values.dtype.kind == "f" else int(np.count_nonzero(difference))
        return self._pooled(moments, errors, powers, flips), moments

    def _pooled(self, moments: np.ndarray, errors: np.ndarray, powers: np.ndarray, flips: int | None = None) -> Sums:
        """`errors` and `powers` are sums of squares by sample and channel."""
        is_broken = moments["nan_count"] + moments["inf_count"] > 0
        with np.errstate(all="ignore"):
            sizes = np.where(moments["error"] > 0, np.sqrt(moments["error"] / powers.sum(1)), 0)
        return Sums.pooled(
            moments,
            flips=flips,
            first_broken=min((self.samples[at] for at in np.flatnonzero(is_broken[: len(self.samples)])), default=None),
            worst_samples=largest_of(np.where(is_broken, np.inf, sizes), self.samples),
            channels=np.stack([errors.sum(0), powers.sum(0)]),
        )


def _centre(values: np.ndarray, counted: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Takes each row's mean out of it, and returns that. About its first value, so that a constant leaves zeros."""
    first = values[np.arange(len(values)), counted.argmax(1)]
    np.subtract(values, first[:, None], out=values, where=counted)
    means = values.sum(1) / np.maximum(counts, 1)
    np.subtract(values, means[:, None], out=values, where=counted)
    return first + means


def are_equal(first: Any, second: Any) -> bool:
    """Most tensors that differ do so early."""
    if first is second or not isinstance(first, np.ndarray) or not isinstance(second, np.ndarray):
        return first is second
    start = slice(_SMALL)
    return np.array_equal(first.flat[start], second.flat[start]) and np.array_equal(first, second)


def _squares(rows: np.ndarray) -> np.ndarray:
    if rows.shape[3] >= 16:
        return np.vecdot(rows, rows).sum(1)
    # With the channels last, NumPy's inner loop is only as long as they are, unless several rows lie side by side.
    samples, outer, channels, inner = rows.shape
    abreast = math.gcd(outer, _ABREAST) if outer > _ABREAST > channels * inner else 1
    wide = rows.reshape(samples, outer // abreast, abreast * channels * inner)
    return np.einsum("sow,sow->sw", wide, wide).reshape(samples, abreast, channels, inner).sum((1, 3))


_ONES = np.ones(_PIECE, np.float32)


def _sum(rows: np.ndarray) -> np.ndarray:
    """Of each row. A dot product with ones is several times quicker than NumPy's sum."""
    if rows.shape[1] <= _PIECE:
        return np.vecdot(rows, _ONES[: rows.shape[1]])
    parts = (rows[:, at : at + _PIECE] for at in range(0, rows.shape[1], _PIECE))
    return sum((np.vecdot(part, _ONES[: part.shape[1]]) for part in parts), np.zeros(len(rows)))


def _pieces(shape: tuple[int, ...]) -> Iterable[tuple[slice, slice, slice]]:
    """Contiguous parts of a [sample, outer, channel, inner] array, of about _PIECE values."""
    samples, outer, channels, inner = shape
    steps = [max(1, _PIECE // size) for size in (outer * channels * inner, channels * inner, inner)]
    for sample in range(0, samples, steps[0]):
        for row in range(0, outer, steps[1]):
            for channel in range(0, channels, steps[2]):
                yield slice(sample, sample + steps[0]), slice(row, row + steps[1]), slice(channel, channel + steps[2])
