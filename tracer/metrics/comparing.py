"""Takes the sums of a tensor against its reference: in float32 where that is exact enough, and else in float64."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from tracer.metrics.stats import Sums, largest_of

# Outside these magnitudes, float32 squares overflow or vanish.
_SAFE_LOW, _SAFE_HIGH = 1e-12, 1e12
_PIECE = 2**18  # values at a time, so that the passes over a difference stay in the cache
_SMALL = 256


def is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "fiub"


class Reference:
    """A tensor that others are compared with. What depends on it alone is worked out once."""

    def __init__(
        self, values: np.ndarray, samples: tuple[int, ...] = (), sample_axis: int | None = 0, channel_axis: int = -1
    ) -> None:
        """The errors are told apart by sample where `sample_axis` runs over `samples`, in equal parts."""
        self.values = values
        if len(samples) > 1 and (sample_axis is None or not values.ndim or values.shape[sample_axis] % len(samples)):
            samples = ()
        self.samples = samples
        self._sample_axis = sample_axis or 0 if len(samples) > 1 else 0
        axis = channel_axis % values.ndim if values.ndim > 1 and channel_axis < values.ndim else 0
        after = [size for at, size in enumerate(values.shape) if at > axis and at != self._sample_axis]
        is_channel = axis not in (0, self._sample_axis)
        self._inner = (values.shape[axis], math.prod(after)) if is_channel else (1, 1)
        self.rows = self._arranged(values)
        self.extremes = (0.0, 0.0)  # NaN if any value is
        self._powers: np.ndarray | None = None
        self.own = self._summarize()  # the reference against itself

    def _arranged(self, values: np.ndarray) -> np.ndarray:
        """As [sample, outer, channel, inner]."""
        if not values.size:
            return values.reshape(0, 0, 1, 1)
        if self._sample_axis:
            values = np.moveaxis(values, self._sample_axis, 0)
        return values.reshape(len(self.samples) or 1, -1, *self._inner)

    def _summarize(self) -> Sums:
        """Keeps the squares by sample and channel, if float32 sums are good enough for this tensor."""
        if not self.values.size:
            return self._compare_in_float64(self.rows)
        is_quick = self.values.dtype == np.float32 and self.values.size >= _SMALL
        ends, value_sum, powers = [], 0.0, np.zeros((len(self.rows), self._inner[0]))
        with np.errstate(all="ignore"):
            for piece in _pieces(self.rows.shape):
                part = self.rows[piece]
                ends += [part.min(), part.max()]
                if is_quick:
                    powers[piece[0], piece[2]] += _squares(part)
                    value_sum += _sum(part)
        self.extremes = float(np.min(ends)), float(np.max(ends))
        if is_quick and _SAFE_LOW < max(map(abs, self.extremes)) < _SAFE_HIGH:
            count, power = self.values.size, float(powers.sum())
            mean = value_sum / count
            spread = power - count * mean * mean
            if spread > 0.02 * power:  # else the mean is far from zero, and the difference has lost its digits
                self._powers = powers
                channels = np.stack([np.zeros(self._inner[0]), powers.sum(0)])
                return Sums(count, mean, mean, spread, spread, spread, channels=channels)
        return self._compare_in_float64(self.rows)

    def compare(self, got: np.ndarray) -> Sums:
        if not is_numeric(got) or got.shape != self.values.shape:
            first = self.samples[:1]
            shapes = np.shape(got), self.values.shape
            return Sums(
                shapes=shapes,
                resized=abs(np.size(got) - self.values.size) / max(self.values.size, 1),
                first_broken=min(first, default=None),
                worst_samples=tuple((math.inf, s) for s in first),
            )
        if are_equal(got, self.values):
            return self.own
        rows = self._arranged(got)
        quick = (
            self._compare_in_float32(rows, self._powers)
            if self._powers is not None and got.dtype == np.float32
            else None
        )
        return quick or self._compare_in_float64(rows)

    def _compare_in_float32(self, rows: np.ndarray, powers: np.ndarray) -> Sums | None:
        """Works from the difference, whose sums stay accurate when it is small. None where they would not."""
        errors = np.zeros(powers.shape)
        difference_sum = product = abs_error = max_abs = 0.0
        with np.errstate(all="ignore"):
            for piece in _pieces(rows.shape):
                expected = self.rows[piece]
                difference = rows[piece] - expected
                flat = difference.reshape(-1)
                errors[piece[0], piece[2]] += _squares(difference)
                product += float(flat @ expected.reshape(-1))
                difference_sum += _sum(flat)
                np.abs(flat, out=flat)
                abs_error += _sum(flat)
                max_abs = max(max_abs, float(flat[flat.argmax()]))  # quicker than max
        own, error = self.own, float(errors.sum())
        shift = difference_sum / own.count
        cross = product - own.mean * difference_sum
        spread_got = own.spread + 2 * cross + error - own.count * shift * shift
        if not spread_got > 0.01 * max(own.spread, error) or not math.isfinite(error) or max_abs < _SAFE_LOW**1.5:
            return None
        return replace(
            own,
            mean_got=own.mean + shift,
            spread_got=spread_got,
            cospread=own.spread + cross,
            error=error,
            abs_error=abs_error,
            max_abs=max_abs,
            worst_samples=self._worst_samples(errors.sum(1), powers.sum(1)),
            channels=np.stack([errors.sum(0), powers.sum(0)]),
        )

    def _compare_in_float64(self, rows: np.ndarray) -> Sums:
        expected, got = self.rows.astype(np.float64), rows.astype(np.float64)
        finite = np.isfinite(expected) & np.isfinite(got)
        count = int(np.count_nonzero(finite))
        broken = np.zeros(len(rows), bool)
        nan_count = inf_count = 0
        if count < finite.size:
            # A mask of -inf that both have is no error.
            strays = ~finite & (got != expected) & ~(np.isnan(got) & np.isnan(expected))
            nan_count = int(np.count_nonzero(strays & (np.isnan(got) | np.isnan(expected))))
            inf_count = int(np.count_nonzero(strays)) - nan_count
            broken = strays.any((1, 2, 3))
            expected[~finite] = got[~finite] = 0
        difference = got - expected
        errors, powers = _squares(difference), _squares(expected)
        np.abs(difference, out=difference)
        if count < finite.size:
            expected, got = expected[finite], got[finite]
        (mean, expected), (mean_got, got) = _centred(expected), _centred(got)
        return Sums(
            count=count,
            mean=mean,
            mean_got=mean_got,
            spread=float(expected @ expected),
            spread_got=float(got @ got),
            cospread=float(expected @ got),
            error=float(errors.sum()),
            abs_error=float(difference.sum()),
            max_abs=float(difference.max(initial=0)),
            nan_count=nan_count,
            inf_count=inf_count,
            flips=None if self.values.dtype.kind == "f" else int(np.count_nonzero(difference)),
            first_broken=min((self.samples[at] for at in np.flatnonzero(broken[: len(self.samples)])), default=None),
            worst_samples=self._worst_samples(np.where(broken, np.inf, errors.sum(1)), powers.sum(1)),
            channels=np.stack([errors.sum(0), powers.sum(0)]),
        )

    def _worst_samples(self, errors: np.ndarray, powers: np.ndarray) -> tuple[tuple[float, int], ...]:
        with np.errstate(all="ignore"):
            return largest_of(np.where(errors > 0, np.sqrt(errors / powers), 0), self.samples)


def _centred(values: np.ndarray) -> tuple[float, np.ndarray]:
    """Taken about the first value, so that a constant tensor has a spread of exactly zero."""
    values = values.reshape(-1)
    if not values.size:
        return 0.0, values
    first = values[0]
    values -= first
    mean = values.mean()
    values -= mean
    return float(first + mean), values


def are_equal(first: Any, second: Any) -> bool:
    """Most tensors that differ do so early."""
    if first is second or not isinstance(first, np.ndarray) or not isinstance(second, np.ndarray):
        return first is second
    start = slice(_SMALL)
    return np.array_equal(first.flat[start], second.flat[start]) and np.array_equal(first, second)


def _squares(rows: np.ndarray) -> np.ndarray:
    if rows.shape[3] >= 16:
        return np.vecdot(rows, rows).sum(1)
    return np.einsum("soci,soci->sc", rows, rows)


_ONES = np.ones(_PIECE, np.float32)


def _sum(values: np.ndarray) -> float:
    """A dot product with ones is several times quicker than NumPy's sum."""
    flat = values.reshape(-1)
    if flat.size <= _PIECE:
        return float(flat @ _ONES[: flat.size])
    return sum(
        float(flat[at : at + _PIECE] @ _ONES[: min(_PIECE, flat.size - at)]) for at in range(0, flat.size, _PIECE)
    )


def _pieces(shape: tuple[int, ...]) -> Iterable[tuple[slice, slice, slice]]:
    """Contiguous parts of a [sample, outer, channel, inner] array, of about _PIECE values."""
    samples, outer, channels, inner = shape
    steps = [max(1, _PIECE // size) for size in (outer * channels * inner, channels * inner, inner)]
    for sample in range(0, samples, steps[0]):
        for row in range(0, outer, steps[1]):
            for channel in range(0, channels, steps[2]):
                yield slice(sample, sample + steps[0]), slice(row, row + steps[1]), slice(channel, channel + steps[2])
