"""The values at one rounding point, and the statistics of them that several causes read. Names play no part."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from emulators.rounder import Grid
from reports.text import number
from tracer.analysis import thresholds
from tracer.analysis.trials import in_region, splits_into_rows
from tracer.core.protocols import Point


def percent(share: float) -> str:
    if 0.0095 <= share <= 0.995 or share in (0, 1):
        return f"{share:.0%}"
    return f"{100 * share:.2g}%" if share < 0.5 else f"{100 * min(share, 0.9999):.4g}%"


def subject(point: Point) -> str:
    return "its output" if point.role == "output" else f"its {point.role} {point.tensor!r}"


def done_by(point: Point) -> str:
    """A sentence to end the evidence with, where the target has a node for this rounding."""
    return f". The rounding is done by {point.origin.words}" if point.origin else ""


def channel_peaks(magnitudes: np.ndarray, axis: int) -> np.ndarray:
    return magnitudes.max(tuple(other for other in range(magnitudes.ndim) if other != axis % magnitudes.ndim))


def telling_rows(point: Point, exact: np.ndarray) -> np.ndarray | None:
    """Of a matrix too large to look at whole: rows from all over it, and those that hold its extremes."""
    if not point.is_constant or not splits_into_rows(point.rounder, exact):
        return None
    spread = np.arange(0, len(exact), math.ceil(exact.size / thresholds.LOOKED_AT_VALUES))
    return np.union1d(spread, [exact.min(1).argmin(), exact.max(1).argmax()])


@dataclass(frozen=True)
class Excess:
    """The values beyond the range."""

    where: np.ndarray
    share: float
    furthest: float
    figures: dict[str, float]


@dataclass(frozen=True)
class SmallValues:
    """The values that are small beside the range that they share."""

    where: np.ndarray
    are_crushed: bool  # there are far more of them than in a bell curve
    flushed: float  # the share of all nonzero values that become 0
    extreme: float  # the largest value, with its sign
    mask_share: float  # of the values that look like a mask; 0 if there is none
    underfills: bool  # even the largest value is small beside the range
    fate: str  # what becomes of them, in words
    figures: dict[str, float]


@dataclass(frozen=True)
class LargeChannels:
    """Some channels set the range, and the others hold most of the small values."""

    share: float  # of the channels
    are_spiky: bool  # they are mostly small themselves, as where stray spikes land
    evidence: str
    figures: dict[str, float]


@dataclass(frozen=True)
class PointValues:
    point: Point
    exact: np.ndarray  # never empty
    rounded: np.ndarray
    channel_axis: int
    is_joined: bool  # the tensor is parts laid side by side
    is_magnified: bool  # the outputs suffer much more than this tensor's norm does
    peak: float | None = None  # the value furthest from 0 in all of the data, where that is known
    is_state: bool = False  # the model gets it back at its next step

    @property
    def subject(self) -> str:
        return subject(self.point)

    @cached_property
    def grid(self) -> Grid:
        return self.point.rounder.grid(self.exact)

    @cached_property
    def range(self) -> tuple[float, float]:
        return float(self.grid.low.min()), float(self.grid.high.max())

    @cached_property
    def has_broken_scale(self) -> bool:
        return self.grid.smallest_normal is None and not np.isfinite(self.grid.step).all()

    @property
    def has_even_steps(self) -> bool:
        return self.grid.smallest_normal is None and not self.has_broken_scale

    @property
    def is_dynamic(self) -> bool:
        return self.point.rounder.encoding.scaling in ("dynamic", "block")

    @property
    def has_widest_exponent(self) -> bool:
        """As bf16 has: no other float format reaches further."""
        return self.grid.smallest_normal is not None and self.range[1] > float(np.finfo(np.float32).max) / 2

    @cached_property
    def finite(self) -> np.ndarray:
        """With 0 for NaN and infinity."""
        return np.where(np.isfinite(self.exact), self.exact, 0)

    @cached_property
    def magnitudes(self) -> np.ndarray:
        return np.abs(self.finite)

    @cached_property
    def excess(self) -> Excess | None:
        # A format that takes its scale from the values may cut a block's largest one. That is its way of rounding.
        if self.has_broken_scale or self.is_dynamic:
            return None
        outside = in_region("out_of_range", self.exact, self.grid)
        if not outside.any():
            return None
        share, (low, high) = float(outside.mean()), self.range
        furthest = float(self.exact[outside][np.abs(self.exact[outside]).argmax()])
        figures = {"share_out_of_range": share, "furthest_value": furthest, "range_low": low, "range_high": high}
        return Excess(outside, share, furthest, figures)

    @property
    def is_calibrated(self) -> bool:
        """Whether the range was chosen for this tensor. That of an int32 bias follows from other scales."""
        encoding = self.point.rounder.encoding
        return encoding.scaling == "static" and not (self.point.role == "bias" and encoding.bits == 32)

    @cached_property
    def small(self) -> SmallValues | None:
        if not self.has_even_steps or self.point.rounder.significant_bits == 32:
            return None
        values, magnitudes, grid = self.finite, self.magnitudes, self.grid
        relative = magnitudes / np.asarray(grid.high / 2 - grid.low / 2, np.float32) / 2
        is_small = (relative < thresholds.SMALL) & (values != 0)
        if not is_small.any():
            return None
        nonzero = int(np.count_nonzero(values))
        tiny, small, modest, flushed = (
            int(np.count_nonzero(chosen & (values != 0))) / nonzero
            for chosen in (relative < thresholds.TINY, is_small, relative < thresholds.MODEST, self.rounded == 0)
        )
        has_gap = tiny > thresholds.GAP_TINY and tiny > thresholds.GAP_OF_MODEST * modest
        step, extreme = float(grid.step.max()), float(values.flat[magnitudes.argmax()])
        bulk = float(np.quantile(magnitudes[is_small][:: int(is_small.sum()) // 2**16 + 1], 0.9))
        levels = round(bulk / step) * (2 if values.min() < 0 < values.max() else 1) + 1
        fate = "all become 0" if bulk < step / 2 else f"get only about {levels} levels"
        return SmallValues(
            is_small,
            are_crushed=small >= thresholds.CRUSHED_SMALL or tiny >= thresholds.CRUSHED_TINY or has_gap,
            flushed=flushed,
            extreme=extreme,
            mask_share=self._mask_share(abs(extreme)) if has_gap and not self.is_joined else 0.0,
            underfills=abs(extreme) < thresholds.MODEST * (self.range[1] - self.range[0]),
            fate=f"the quantization step is {number(step)} ({self.point.label}), "
            f"so the {percent(small)} of the values that lie within about ±{number(bulk)} {fate}",
            figures={
                "largest_value": extreme,
                "step": step,
                "bulk_size": bulk,
                "levels": levels,
                "share_flushed": flushed,
            },
        )

    def _mask_share(self, peak: float) -> float:
        large = self.finite[self.magnitudes > peak / 2].astype(np.float64)
        are_many = large.size > max(1, thresholds.MASK_SHARE * self.finite.size)
        are_equal = large.std() < thresholds.MASK_SPREAD * abs(large.mean())
        return large.size / self.finite.size if are_many and are_equal else 0.0

    @cached_property
    def large_channels(self) -> LargeChannels | None:
        small, rank = self.small, self.exact.ndim
        if not small or small.mask_share or self.point.role == "weight" or not (small.are_crushed or self.is_magnified):
            return None
        if self.point.is_keys:  # Their large channels have a cause of their own.
            return None
        own_axis = [self.channel_axis % rank] if rank > max(1, self.channel_axis) else []
        axes = range(1, rank) if self.is_joined else own_axis
        return next(filter(None, (self._large_channels_on(axis, small) for axis in axes)), None)

    def _large_channels_on(self, axis: int, small: SmallValues) -> LargeChannels | None:
        peaks = channel_peaks(self.magnitudes, axis)
        is_large = peaks >= thresholds.LARGE_CHANNEL * peaks.max()
        is_little = ~is_large & (peaks > 0)
        counts = np.count_nonzero(small.where, tuple(other for other in range(self.exact.ndim) if other != axis))
        if (
            is_little.mean() < thresholds.SMALL_CHANNELS
            or counts[is_little].sum() < thresholds.IN_SMALL_CHANNELS * counts.sum()
            or np.median(peaks[is_large]) < thresholds.CHANNEL_GAP * np.median(peaks[is_little])
        ):
            return None
        indices = np.flatnonzero(is_large)
        listed = f"channel{'s' if len(indices) > 1 else ''} {', '.join(map(str, indices))}"
        evidence = (
            f"in {self.subject}, {listed if len(indices) <= 4 else f'{len(indices)} channels'} of the {len(peaks)} "
            f"on axis {axis} "
            f"{'reaches' if len(indices) == 1 else 'reach'} {number(peaks.max())}, "
            f"and no other exceeds {number(peaks[~is_large].max())}; {small.fate}"
        )
        are_spiky = counts[is_large].sum() >= thresholds.SPIKY * np.count_nonzero(self.finite.compress(is_large, axis))
        return LargeChannels(float(is_large.mean()), bool(are_spiky), evidence, small.figures)
