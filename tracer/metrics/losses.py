"""A measure as a weighted mean of losses over independent samples, and the bounds on that mean."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

_FEWEST_UNBOUNDED = 4  # samples, where nothing limits how bad the next one may be
_RUINED = 5 / 6  # of its many answers, that a ruined sample loses; it keeps the rest by chance


def one_less(loss: float) -> float:
    return 1 - loss


@dataclass(frozen=True)
class Losses:
    """The measure is `value(sums.sum() / weights.sum())`. Both arrays have an entry for each sample."""

    sums: np.ndarray
    weights: np.ndarray
    value: Callable[[float], float] = float
    # A sample's loss is a share of its answers, an error of 0 or more, from 0 to 1, from -1 to 1, or any number.
    range: Literal["share", "error", "unit", "difference", "number"] = "error"
    dependence: float = 1.0  # multiplies the variance, where each loss depends on other samples too

    def over(self, picks: np.ndarray | slice = slice(None)) -> float:
        weight = float(self.weights[picks].sum())
        return self.value(float(self.sums[picks].sum()) / weight) if weight > 0 else math.nan

    def interval(self, confidence: float, growth: float = 1.0) -> tuple[float, float] | None:
        """Each end is a one-sided bound. With `growth`, they are those of so many times the samples, all like these.

        The samples are drawn again with random weights, together with one more that is worse (or, for the other
        end, better) than any seen. That is Gaffke's bound, and for answers that are kept or changed it is Clopper and
        Pearson's. A beta distribution with the same mean and variance stands in for the draws, and is exact there.
        """
        counted = (self.weights > 0) | (self.sums != 0)
        sums, weights = self.sums[counted], self.weights[counted]
        if not weights.sum() > 0 or not np.isfinite(sums).all():
            return None
        if self.range == "number" and len(sums) < _FEWEST_UNBOUNDED:
            return None
        mean = float(sums.sum() / weights.sum())
        losses = mean + (sums - mean * weights) / weights.mean()  # of equal weight, with the ratio's mean and variance
        best, worst = float(losses.min()), float(losses.max())
        # A text can have more errors than words, and once one has, nothing limits the next.
        most = math.inf if (sums > weights).any() else 1
        better, worse = {
            "share": (min(best, 0), max(worst, min(2 * worst, most))),
            "error": (min(best, best / 2), 2 * worst),
            "unit": (0, 1),
            "difference": (-1, 1),
            "number": (2 * best - mean, 2 * worst - mean),
        }[self.range]
        low = min(self._quantile(losses, better, 1 - confidence, growth), mean)
        high = max(self._quantile(losses, worse, confidence, growth), mean)
        if self.range == "share":
            # However many answers a sample holds, this share of samples could be ruined without one being seen.
            unseen = 1 - (1 - confidence) ** (1 / (growth * len(losses)))
            high = min(max(high, unseen, mean + unseen * (_RUINED - mean)), most)
        ends = self.value(max(low, 0) if self.range in ("share", "error") else low), self.value(high)
        return min(ends), max(ends)

    def _quantile(self, losses: np.ndarray, added: float, level: float, growth: float) -> float:
        start, end = min(float(losses.min()), added), max(float(losses.max()), added)
        if not end > start:
            return start
        from scipy.special import betaincinv  # a tenth of a second, which a command that fails early need not pay

        scaled, extra, count = (
            (losses - start) / (end - start),
            (added - start) / (end - start),
            growth * len(losses) + 1,
        )
        mean = (growth * scaled.sum() + extra) / count
        variance = (growth * np.sum((scaled - mean) ** 2) + (extra - mean) ** 2) / (count * (count + 1))
        concentration = max(mean * (1 - mean) / (self.dependence * variance) - 1, 0.01)
        return start + (end - start) * float(betaincinv(mean * concentration, (1 - mean) * concentration, level))
