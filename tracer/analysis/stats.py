"""Comparisons of tensors, as sums that merge: batch by batch, in any number of places."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from reports.measures import Comparison, Missing, Worst

WORST_KEPT = 8
# Outside these magnitudes, float32 squares overflow or vanish.
_SAFE_LOW, _SAFE_HIGH = 1e-12, 1e12
_PIECE = 2**18  # values at a time, so that the passes over a difference stay in the cache
_SMALL = 256


@dataclass(frozen=True)
class Sums:
    """A tensor against its reference, over the values that are finite in both."""

    count: int = 0
    mean: float = 0.0  # of the reference
    mean_got: float = 0.0
    spread: float = 0.0  # the sum of squares about the mean
    spread_got: float = 0.0
    cospread: float = 0.0
    error: float = 0.0  # the sum of squared differences
    abs_error: float = 0.0
    max_abs: float = 0.0
    nan_count: int = 0
    inf_count: int = 0
    flips: int | None = None  # for indices and masks: how many differ
    choices: tuple[int, int] = (0, 0)  # of indices that come beside values, as in TopK: flipped, and all
    shapes: tuple[tuple[int, ...], tuple[int, ...]] | None = None  # the first pair that differed: got, reference
    resized: float = 0.0  # by what share the number of values changed, added over batches
    first_broken: int | None = None  # the first sample with a NaN or an infinity of its own
    worst_samples: tuple[tuple[float, int], ...] = ()
    channels: np.ndarray | None = field(default=None, compare=False)  # [2, C]: squared errors, squared reference

    @property
    def power(self) -> float:
        return self.spread + self.count * self.mean**2

    @property
    def is_broken(self) -> bool:
        return bool(self.nan_count or self.inf_count or self.shapes)

    @property
    def size(self) -> float:
        """One number to rank by: rel-L2, the share of flips for decisions, infinity if broken."""
        if self.is_broken:
            return math.inf
        if self.flips is not None:
            return self.flips / max(self.count, 1)
        return ratio_of_norms(self.error, self.power)

    def __add__(self, other: "Sums") -> "Sums":
        count = self.count + other.count
        share = other.count / count if count else 0.0
        shift, shift_got, weight = other.mean - self.mean, other.mean_got - self.mean_got, self.count * share
        if self.channels is not None and other.channels is not None:
            channels = self.channels + other.channels if self.channels.shape == other.channels.shape else None
        else:
            channels = other.channels if not self.count else self.channels if not other.count else None
        worst: dict[int, float] = {}
        for size, sample in self.worst_samples + other.worst_samples:
            worst[sample] = max(size, worst.get(sample, 0.0))
        flips = [side.flips for side in (self, other) if side.count]
        return Sums(
            count=count,
            mean=self.mean + shift * share,
            mean_got=self.mean_got + shift_got * share,
            spread=self.spread + other.spread + shift * shift * weight,
            spread_got=self.spread_got + other.spread_got + shift_got * shift_got * weight,
            cospread=self.cospread + other.cospread + shift * shift_got * weight,
            error=self.error + other.error,
            abs_error=self.abs_error + other.abs_error,
            max_abs=max(self.max_abs, other.max_abs),
            nan_count=self.nan_count + other.nan_count,
            inf_count=self.inf_count + other.inf_count,
            flips=None if None in flips or not flips else sum(filter(None, flips)),
            choices=(self.choices[0] + other.choices[0], self.choices[1] + other.choices[1]),
            shapes=self.shapes or other.shapes,
            resized=self.resized + other.resized,
            first_broken=min((s for s in (self.first_broken, other.first_broken) if s is not None), default=None),
            worst_samples=largest((size, sample) for sample, size in worst.items()),
            channels=channels,
        )

    def of_copy(self) -> "Sums":
        """What a bit-equal copy of the compared tensor gives against it."""
        mean, spread = self.mean_got, self.spread_got
        # Its own power by channel was not taken; the reference's is as good for ranking channels.
        channels = None if self.channels is None else self.channels * [[0], [1]]
        return Sums(self.count, mean, mean, spread, spread, spread, flips=self.flips and 0, channels=channels)

    def figures(self) -> Comparison:
        power_got = self.spread_got + self.count * self.mean_got**2
        product = self.cospread + self.count * self.mean * self.mean_got
        rel_l2 = ratio_of_norms(self.error, self.power)
        values = {
            "rel_l2": rel_l2,
            "pcc": _correlation(self.cospread, self.spread, self.spread_got),
            "cosine": _correlation(product, self.power, power_got),
            "sqnr_db": -20 * math.log10(rel_l2) if 0 < rel_l2 < math.inf else math.inf,
            "gain": product / self.power if self.power else math.nan,
            "max_abs": self.max_abs,
            "mean_abs": self.abs_error / max(self.count, 1),
        }
        missing: dict[str, Missing]
        if self.is_broken:
            missing = dict.fromkeys(values, "shape_mismatch" if self.shapes else "not_finite")
        else:
            missing = {
                name: "undefined" if math.isnan(v) else "not_finite"
                for name, v in values.items()
                if not math.isfinite(v)
            }
        channels: tuple[tuple[float, int], ...] = ()
        if self.channels is not None and self.channels.shape[1] > 1:
            errors, powers = self.channels
            sizes = np.sqrt(errors / np.where(powers > 0, powers, np.inf))
            channels = largest((float(sizes[at]), int(at)) for at in np.argsort(-sizes, kind="stable")[:WORST_KEPT])
        flipped, choices = self.choices if self.flips is None else (self.flips, self.count)
        return Comparison(
            **{name: value for name, value in values.items() if name not in missing},
            flip_share=flipped / choices if choices and not self.shapes else None,
            nan_count=self.nan_count,
            inf_count=self.inf_count,
            worst_samples=tuple(Worst(at, finite_or_none(size)) for size, at in self.worst_samples),
            worst_channels=tuple(Worst(at, finite_or_none(size)) for size, at in channels),
            missing=missing,
        )


def total(parts: Iterable[Sums]) -> Sums:
    result = None
    for part in parts:
        result = part if result is None else result + part
    return Sums() if result is None else result


def joined(first: Any, second: Any) -> Any:
    """The sum of two things that merge, either of which may be None."""
    return second if first is None else first if second is None else first + second


def ratio_of_norms(error: float, power: float) -> float:
    return math.sqrt(error / power) if power > 0 else math.inf if error else 0.0


def finite_or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _correlation(product: float, first: float, second: float) -> float:
    if first <= 0 or second <= 0:
        return math.nan
    return max(-1.0, min(1.0, product / math.sqrt(first) / math.sqrt(second)))


def largest(entries: Iterable[tuple[float, int]], count: int = WORST_KEPT) -> tuple[tuple[float, int], ...]:
    return tuple(sorted((entry for entry in entries if entry[0] > 0), key=lambda e: (-e[0], e[1]))[:count])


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
        self.extremes = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)  # NaN if any is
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
        peak = max(map(abs, self.extremes))
        if self.values.dtype == np.float32 and self.values.size >= _SMALL and _SAFE_LOW < peak < _SAFE_HIGH:
            powers = _squares(self.rows).astype(np.float64)
            count, power = self.values.size, float(powers.sum())
            mean = _sum(self.rows) / count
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
                max_abs = max(max_abs, float(flat.max()))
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
            first_broken=min((s for s, bad in zip(self.samples, broken, strict=False) if bad), default=None),
            worst_samples=self._worst_samples(np.where(broken, np.inf, errors.sum(1)), powers.sum(1)),
            channels=np.stack([errors.sum(0), powers.sum(0)]),
        )

    def _worst_samples(self, errors: np.ndarray, powers: np.ndarray) -> tuple[tuple[float, int], ...]:
        return largest(zip(map(ratio_of_norms, errors.tolist(), powers.tolist()), self.samples, strict=False))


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
