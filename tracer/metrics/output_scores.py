"""One output of a run against golden: a few sums for each sample, which merge, and the metrics that they give.

Keeping the samples apart lets any metric be worked out again on a resample, which gives its interval.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from reports.records.measures import ImpactMeasure
from tracer.core.tasks import Task
from tracer.metrics import limits
from tracer.metrics.channels import Channels
from tracer.metrics.decisions import DECISIONS
from tracer.metrics.distributions import DIVERGENCES
from tracer.metrics.stats import MOMENTS, Rows, Sums, largest_of, powers_of

# "sample" is -1 in the one row of a batch whose output cannot be cut into samples.
_COLUMNS = ("sample", "reshaped", *DECISIONS, *DIVERGENCES, "vectors", "cosine_distance", "matched", "detected")
OUTPUT_ROW = np.dtype([*MOMENTS.descr, *((name, np.float64) for name in _COLUMNS)])

# Metrics that are one column's sum over another's.
_RATIOS = {
    "agreement": ("agreeing", "decisions"),
    "top5_agreement": ("in_top5", "decisions"),
    "accuracy": ("right", "labelled"),
    "golden_accuracy": ("right_golden", "labelled"),
    "kl": ("kl", "distributions"),
    "cosine_distance": ("cosine_distance", "vectors"),
    "matched": ("matched", "detected"),
}
_NEEDS = {
    **{measure: whole for measure, (_, whole) in _RATIOS.items()},
    **{"accuracy_drop": "labelled", "perplexity_ratio": "predicted", "worst_kl": "distributions"},
    **dict.fromkeys(("pooled_cosine", "worst_pooled_cosine"), "vectors"),
}
_MARGINS_KEPT = 4
_FEWEST_FOR_A_NORM = 4  # values; the norm of fewer is often near zero by chance

Picks = np.ndarray | slice


@dataclass(frozen=True)
class OutputError:
    """How wrong an output is for its task."""

    size: float  # on the scale of rel-L2, where the tolerance holds for every task
    value: float  # in its own measure
    measure: ImpactMeasure = "rel_l2"
    part: str = ""  # of the output, where that and not the whole sets the error


def size_at(value: float, task: Task) -> float:
    """The size of a KL or a cosine distance."""
    return limits.TOLERANCE * math.sqrt(value / task.limit)


def value_at(size: float, task: Task) -> float:
    """The error in the task's own measure that has this size."""
    share = size / limits.TOLERANCE
    return limits.UNMATCHED * share if task.measure == "unmatched" else task.limit * share**2


@dataclass(frozen=True)
class OutputScores:
    task: Task
    sums: Sums
    table: Rows
    channels: Channels = field(default_factory=Channels)
    is_one_decision: bool = False  # for each sample
    tokens: Rows = field(default_factory=Rows)  # a TOKEN for each position, if that is its task

    def __add__(self, other: "OutputScores") -> "OutputScores":
        sums, table, channels = self.sums + other.sums, self.table + other.table, self.channels + other.channels
        is_one_decision = self.is_one_decision or other.is_one_decision
        return OutputScores(self.task, sums, table, channels, is_one_decision, self.tokens + other.tokens)

    @property
    def rows(self) -> np.ndarray:
        return self.table.array

    def total(self, column: str) -> float:
        return float(self.rows[column].sum())

    @property
    def mismatch(self) -> str | None:
        return self.sums.shapes and "shape {}, not {}".format(*self.sums.shapes)

    @property
    def broken(self) -> str | None:
        """Why this output meets no goal."""
        strays = ((self.sums.nan_count, "NaN"), (self.sums.inf_count, "infinite"))
        counts = [f"{count} {kind}" for count, kind in strays if count]
        return self.mismatch or (f"{' and '.join(counts)} values" if counts else None)

    @cached_property
    def small_channel(self) -> tuple[float, str] | None:
        return None if self.sums.is_broken else self.channels.worst_small()

    @cached_property
    def error(self) -> OutputError:
        task, pooled = self.task, self.sums.size
        if math.isinf(pooled) and (self.sums.is_broken or task.measure == "rel_l2"):
            return OutputError(pooled, pooled, task.measure)
        if not task.is_judged:
            return OutputError(0.0, 0.0)
        if task.measure == "unmatched":
            unmatched = 1 - self.metric("matched")
            # The error of the rows that match tells apart the many runs in which all do.
            return OutputError(
                limits.TOLERANCE * unmatched / limits.UNMATCHED + min(pooled, 1) / 10, unmatched, "unmatched"
            )
        if task.measure != "rel_l2" and self.has(task.measure):
            value = self.metric(task.measure)
            return OutputError(size_at(value, task), value, task.measure)
        errors = [OutputError(pooled, pooled)]
        if self.small_channel and (size := self.small_channel[0]) >= limits.SMALL_CHANNEL:
            errors.append(OutputError(size, size, part=self.small_channel[1]))
        if self.has("sample_rel_l2") and (size := self.metric("sample_rel_l2")) > limits.TYPICAL_SAMPLE * pooled:
            errors.append(OutputError(size, size, part="each sample by itself"))
        if task.kind == "classes" and task.is_guess and self.has("kl"):
            # Softmax ignores an offset, which may be most of the norm. The task's limit makes this the rest's rel-L2.
            size = limits.TOLERANCE * math.sqrt(self.metric("kl") / task.limit)
            if size > limits.TYPICAL_SAMPLE * pooled:
                errors.append(OutputError(size, size, part="without its offset"))
        return max(errors, key=lambda error: error.size)

    def by_sample(self, measure: str, rows: np.ndarray | None = None) -> np.ndarray:
        """A rel-L2, KL, cosine distance or unmatched share for each row."""
        rows = self.rows if rows is None else rows
        if measure == "unmatched":
            return (rows["detected"] - rows["matched"]) / np.maximum(rows["detected"], 1)
        if measure != "rel_l2":
            return rows[measure] / np.maximum(rows[_RATIOS[measure][1]], 1)
        counts = np.maximum(rows["count"], 1)
        powers = powers_of(rows) / counts
        # An output that is nearly zero for one sample has no scale of its own, and gets that of the quieter ones.
        usual = (
            np.quantile(powers[powers > 0], 0.25 if counts.min() >= _FEWEST_FOR_A_NORM else 0.5) if powers.any() else 0
        )
        return np.sqrt(rows["error"] / counts / np.maximum(powers, max(usual, 1e-300)))

    @property
    def worst_margins(self) -> tuple[tuple[float, int], ...]:
        """Samples with much error and a weak output. Such a one is near a decision, where every rounding tells most."""
        rows = self.rows[self.rows["sample"] >= 0]
        with np.errstate(all="ignore"):
            # rel-L2 over the output's own rms, which does not depend on the length of a sample
            sizes = np.sqrt(rows["error"] * rows["count"]) / powers_of(rows)
        usable = np.isfinite(sizes) & (self.sums.flips is None)
        return largest_of(np.where(usable, sizes, 0), rows["sample"].astype(int).tolist(), _MARGINS_KEPT)

    def metric(self, measure: str, picks: Picks | None = None) -> float:
        """Over the samples that have FP32's shape. NaN where there is none."""
        rows = self.rows if picks is None else self.rows[picks]
        if self.sums.nan_count or self.sums.inf_count or rows["reshaped"].all():
            return math.nan
        with np.errstate(all="ignore"):
            return float(self._metric(measure, rows, picks is None))

    def _metric(self, measure: str, rows: np.ndarray, is_all: bool) -> float:
        match measure:
            case "matched" if not rows["detected"].any():
                return 1.0
            case _ if measure in _RATIOS:
                return rows[_RATIOS[measure][0]].sum() / rows[_RATIOS[measure][1]].sum()
            case "accuracy_drop":
                return (rows["right_golden"].sum() - rows["right"].sum()) / rows["labelled"].sum()
            case "perplexity_ratio":
                return np.exp((rows["nll"].sum() - rows["nll_golden"].sum()) / rows["predicted"].sum())
            case "pooled_cosine":
                return 1 - self._metric("cosine_distance", rows, is_all)
            case "worst_pooled_cosine":
                return 1 - self.by_sample("cosine_distance", rows).max()
            case "worst_kl" | "worst_rel_l2":
                return self.by_sample(measure.removeprefix("worst_"), rows).max()
            case "sample_rel_l2":
                return np.sqrt(np.mean(self.by_sample("rel_l2", rows) ** 2))
            case "linear_share":
                return (self.sums if is_all else Sums.pooled(rows)).linear_share
            case "channel_rel_l2":
                return self.small_channel[0] if self.small_channel else 0.0
        if not self.sums.count and self.task.kind == "detections":
            return math.nan
        return (self.sums if is_all else Sums.pooled(rows)).metrics()[measure]

    def has(self, measure: str) -> bool:
        if measure in ("pcc", "cosine"):
            return (self.sums.spread if measure == "pcc" else self.sums.power) > 0
        if measure in ("sample_rel_l2", "worst_rel_l2", "channel_rel_l2"):
            return self.sums.flips is None and self.sums.power > 0
        if measure == "matched":
            return self.task.kind == "detections"
        return measure not in _NEEDS or self.total(_NEEDS[measure]) > 0
