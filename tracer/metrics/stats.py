"""Comparisons of tensors, as sums that merge: batch by batch, in any number of places."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from reports.records.measures import Comparison, Missing, Worst

WORST_KEPT = 8
_FEWEST_FOR_A_LINE = 8  # values

# What is kept of one sample of a tensor. The names are those of `Sums`.
_MEANS_AND_SPREADS = ("count", "mean", "mean_got", "spread", "spread_got", "cospread")
_COUNTS = ("count", "nan_count", "inf_count")
MOMENTS = np.dtype(
    [(name, np.float64) for name in (*_MEANS_AND_SPREADS, "error", "abs_error", "max_abs", "nan_count", "inf_count")]
)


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

    @staticmethod
    def pooled(rows: np.ndarray, **others: Any) -> "Sums":
        """Of samples that each have a row of MOMENTS."""
        counts = rows["count"]
        if len(rows) == 1 and counts[0]:  # The arithmetic below would take longer than a small tensor's sums do.
            own: dict[str, Any] = {name: float(rows[name][0]) for name in MOMENTS.names or ()}
            own.update({name: int(own[name]) for name in _COUNTS})
            return Sums(**own, **others)
        count = float(counts.sum())
        # About the first mean, so that a constant tensor has a spread of exactly zero.
        first = rows[counts.argmax()] if count else np.zeros((), rows.dtype)
        offsets, offsets_got = rows["mean"] - first["mean"], rows["mean_got"] - first["mean_got"]
        shift, shift_got = (float(counts @ side) / max(count, 1) for side in (offsets, offsets_got))
        offsets, offsets_got = offsets - shift, offsets_got - shift_got
        weighted = counts * offsets
        return Sums(
            count=int(count),
            mean=float(first["mean"]) + shift,
            mean_got=float(first["mean_got"]) + shift_got,
            spread=float(rows["spread"].sum() + weighted @ offsets),
            spread_got=float(rows["spread_got"].sum() + (counts * offsets_got) @ offsets_got),
            cospread=float(rows["cospread"].sum() + weighted @ offsets_got),
            error=float(rows["error"].sum()),
            abs_error=float(rows["abs_error"].sum()),
            max_abs=float(rows["max_abs"].max(initial=0)),
            nan_count=int(rows["nan_count"].sum()),
            inf_count=int(rows["inf_count"].sum()),
            **others,
        )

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

    @property
    def linear_share(self) -> float:
        """The share of the error that one gain and one offset explain."""
        if self.count < _FEWEST_FOR_A_LINE or self.spread <= 0 or not self.error:
            return 0.0
        return 1 - (self.spread_got - self.cospread**2 / self.spread) / self.error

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

    def metrics(self) -> dict[str, float]:
        """NaN for one that is undefined."""
        power_got = self.spread_got + self.count * self.mean_got**2
        dot = self.cospread + self.count * self.mean * self.mean_got
        rel_l2 = ratio_of_norms(self.error, self.power)
        return {
            "rel_l2": rel_l2,
            "pcc": _correlation(self.cospread, self.spread, self.spread_got),
            "cosine": _correlation(dot, self.power, power_got),
            "sqnr_db": -20 * math.log10(rel_l2) if 0 < rel_l2 < math.inf else math.inf,
            "gain": dot / self.power if self.power else math.nan,
            "max_abs": self.max_abs,
            "mean_abs": self.abs_error / max(self.count, 1),
        }

    def figures(self) -> Comparison:
        values = self.metrics()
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
            channels = largest_of(sizes, range(len(sizes)))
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


@dataclass(frozen=True)
class Rows:
    """A structured array that grows batch by batch. Its parts double in size, so no row is copied often."""

    parts: tuple[np.ndarray, ...] = ()

    def __add__(self, other: "Rows") -> "Rows":
        parts = [*self.parts, *other.parts]
        while len(parts) > 1 and len(parts[-2]) <= 2 * len(parts[-1]):
            parts[-2:] = [np.concatenate(parts[-2:])]
        return Rows(tuple(parts))

    @cached_property
    def array(self) -> np.ndarray:
        return np.concatenate(self.parts)


def powers_of(rows: np.ndarray) -> np.ndarray:
    """The squared norm of each sample's reference."""
    return rows["spread"] + rows["count"] * rows["mean"] ** 2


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


def _correlation(dot: float, first: float, second: float) -> float:
    if first <= 0 or second <= 0:
        return math.nan
    return max(-1.0, min(1.0, dot / math.sqrt(first) / math.sqrt(second)))


def largest(entries: Iterable[tuple[float, int]], count: int = WORST_KEPT) -> tuple[tuple[float, int], ...]:
    return tuple(sorted((entry for entry in entries if entry[0] > 0), key=lambda e: (-e[0], e[1]))[:count])


def largest_of(sizes: np.ndarray, labels: Sequence[int], count: int = WORST_KEPT) -> tuple[tuple[float, int], ...]:
    sizes = sizes[: len(labels)]
    return largest((float(sizes[at]), labels[at]) for at in np.argsort(-sizes, kind="stable")[:count])
