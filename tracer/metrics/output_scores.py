"""One output of a run against golden: a few sums for each sample, which merge, and the measures that they give.

Keeping the samples apart gives each measure its interval.
"""

import math
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np

from reports.records.measures import ImpactMeasure, TaskKind
from tracer.core.tasks import Task
from tracer.metrics import limits
from tracer.metrics.channels import Channels
from tracer.metrics.decisions import DECISIONS
from tracer.metrics.distributions import DIVERGENCES
from tracer.metrics.losses import Losses, one_less
from tracer.metrics.stats import MOMENTS, Rows, Sums, largest_of, powers_of
from tracer.metrics.tasks import READINGS
from tracer.metrics.tasks.reading import CLASS_OVERLAP, worst_class

# "sample" is -1 in the one row of a batch whose output cannot be cut into samples.
_COLUMNS = (
    *("sample", "reshaped", *DECISIONS, "margin", *DIVERGENCES, "vectors", "cosine_distance"),
    *("answers", "changed", "loss", "weight"),
)
# The smooth losses that go as a squared error, with the column that counts what each is a mean over.
_SQUARED = {"kl": "distributions", "cosine_distance": "vectors"}
_OF_VALUES = ("rel_l2", "max_abs", "mean_abs", "linear_share")  # that every output has
_WORST = {"worst_kl": "kl", "worst_pooled_cosine": "cosine_distance"}
_MARGINS_KEPT = 4
_FEWEST_FOR_A_NORM = 4  # values; the norm of fewer is often near zero by chance

Picks = np.ndarray | slice


@cache
def row_type(kind: TaskKind) -> np.dtype:
    return np.dtype([*MOMENTS.descr, *((name, np.float64) for name in (*_COLUMNS, *READINGS[kind].columns))])


@dataclass(frozen=True)
class OutputError:
    """An output's smooth loss."""

    size: float  # on the scale of rel-L2, where the tolerance holds for every task
    value: float  # in its own measure
    measure: ImpactMeasure = "rel_l2"
    part: str = ""  # of the output, where that and not the whole sets the error


def size_at(value: float, task: Task) -> float:
    """Returns the size of a smooth loss in the task's own measure."""
    share = value / task.limit
    return limits.TOLERANCE * (math.sqrt(share) if task.measure in _SQUARED else share)


def value_at(size: float, task: Task) -> float:
    """Returns the smooth loss in the task's own measure that has this size."""
    return task.limit * (size / limits.TOLERANCE) ** (2 if task.measure in _SQUARED else 1)


@dataclass(frozen=True)
class OutputScores:
    task: Task
    sums: Sums
    table: Rows
    channels: Channels = field(default_factory=Channels)
    is_one_decision: bool = False  # for each sample
    details: Rows = field(default_factory=Rows)  # whatever the task keeps for a measure over the whole data set
    rivals: tuple["OutputScores", ...] = ()  # the same output, read as each of the task's rivals
    _losses: dict[str, Losses | None] = field(default_factory=dict, init=False, compare=False, repr=False)

    def __add__(self, other: "OutputScores") -> "OutputScores":
        details, most = self.details, READINGS[self.task.kind].most_details
        if len({part.dtype for part in (*details.parts, *other.details.parts)}) > 1:
            details = Rows()  # the samples differ in width, so they cannot be compared with each other
        elif sum(map(len, details.parts)) < most:
            details += other.details
        return OutputScores(
            self.task,
            self.sums + other.sums,
            self.table + other.table,
            self.channels + other.channels,
            self.is_one_decision or other.is_one_decision,
            details,
            tuple(ours + theirs for ours, theirs in zip(self.rivals, other.rivals, strict=False)),
        )

    @property
    def rows(self) -> np.ndarray:
        return self.table.array

    @property
    def tokens(self) -> Rows:
        """A TOKEN for each position of a language model."""
        return self.details if self.task.kind == "tokens" else Rows()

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
        if task.measure != "rel_l2" and (
            self.total(_SQUARED.get(task.measure, "weight")) or task.measure == "unmatched"
        ):
            value = float(self.by_sample(task.measure, np.array([self._totals]))[0])
            # The error of the rows that match tells apart the many runs in which all do.
            return OutputError(
                size_at(value, task) + (min(pooled, 1) / 10 if task.measure == "unmatched" else 0), value, task.measure
            )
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

    @property
    def _totals(self) -> np.ndarray:
        totals = np.zeros((), self.rows.dtype)
        for name in ("loss", "weight", *_SQUARED, *_SQUARED.values()):
            totals[name] = self.total(name)
        return totals

    def by_sample(self, measure: str, rows: np.ndarray | None = None) -> np.ndarray:
        """Returns the rel-L2 or the task's smooth loss of each row."""
        rows = self.rows if rows is None else rows
        if measure in _SQUARED:
            return rows[measure] / np.maximum(rows[_SQUARED[measure]], 1)
        if measure != "rel_l2":
            shares = rows["loss"] / np.maximum(rows["weight"], 1e-300)
            return shares if measure in ("unmatched", "wer") else np.sqrt(shares)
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
        if self.task.measure not in ("rel_l2", *_SQUARED):  # most of such an output may be of no account
            sizes = rows["loss"]
        usable = np.isfinite(sizes) & (self.sums.flips is None)
        return largest_of(np.where(usable, sizes, 0), rows["sample"].astype(int).tolist(), _MARGINS_KEPT)

    def reading_for(self, measure: str) -> "OutputScores":
        """Returns the likeliest reading that has this measure, so that a goal such as `wer<=0.05` needs no --task."""
        return next((one for one in (self, *self.rivals) if one._can_have(measure)), self)

    def losses(self, measure: str) -> Losses | None:
        """Returns the measure as a mean over the rows, or None if it is no mean or not one of this task's."""
        if measure not in self._losses:
            details = self.details.array if self.details.parts else None
            with np.errstate(all="ignore"):
                own = READINGS[self.task.kind].losses(self.task, measure, self.rows, details)
                self._losses[measure] = own or self._shared_losses(measure, self.rows)
        return self._losses[measure]

    def _shared_losses(self, measure: str, rows: np.ndarray) -> Losses | None:
        match measure:
            case "agreement" | "top5_agreement":
                kept = rows["agreeing" if measure == "agreement" else "in_top5"]
                return Losses(rows["decisions"] - kept, rows["decisions"], one_less, "share")
            case "accuracy" | "golden_accuracy":
                right = rows["right" if measure == "accuracy" else "right_golden"]
                return Losses(rows["labelled"] - right, rows["labelled"], one_less, "share")
            case "accuracy_drop":
                return Losses(rows["right_golden"] - rows["right"], rows["labelled"], float, "difference")
            case "kl" | "cosine_distance":
                return Losses(rows[measure], rows[_SQUARED[measure]])
            case "pooled_cosine":
                return Losses(rows["cosine_distance"], rows["vectors"], one_less)
            case "perplexity_ratio":
                return Losses(rows["nll"] - rows["nll_golden"], rows["predicted"], np.exp, "number")
            case "rel_l2":
                return Losses(rows["error"], powers_of(rows), math.sqrt)
            case "sample_rel_l2":
                return Losses(self.by_sample("rel_l2") ** 2, np.ones(len(rows)), math.sqrt)
            case "mean_abs":
                return Losses(rows["abs_error"], rows["count"])
        return None

    def metric(self, measure: str, picks: Picks | None = None) -> float:
        """Over the samples that have FP32's shape. NaN where there is none."""
        rows = self.rows if picks is None else self.rows[picks]
        if self.sums.nan_count or self.sums.inf_count or rows["reshaped"].all():
            return math.nan
        with np.errstate(all="ignore"):
            return float(self.reading_for(measure)._metric(measure, picks))

    def _metric(self, measure: str, picks: Picks | None) -> float:
        rows = self.rows if picks is None else self.rows[picks]
        match measure:
            case _ if measure == READINGS[self.task.kind].main and not (rows["answers"] + rows["changed"]).any():
                return float(measure != "wer")  # neither run has an answer
            case "box_iou" | "box_extras_rel_l2" | "worst_class" if not self.has_own(measure):
                return float(measure != "box_extras_rel_l2")  # these samples hold nothing for the guard to miss
            case _ if measure != "rel_l2" and (losses := self.losses(measure)) is not None:
                return losses.over(slice(None) if picks is None else picks)
            case "worst_pooled_cosine":
                return 1 - self.by_sample("cosine_distance", rows).max()
            case "worst_kl" | "worst_rel_l2":
                return self.by_sample(measure.removeprefix("worst_"), rows).max()
            case "worst_class":
                return math.nan if self._worst_class is None else self._worst_class
            case "channel_rel_l2":
                return self.small_channel[0] if self.small_channel else 0.0
        if not self.sums.count and self.task.kind == "detections":
            return math.nan
        sums = self.sums if picks is None else Sums.pooled(rows)
        return sums.linear_share if measure == "linear_share" else sums.metrics().get(measure, math.nan)

    @cached_property
    def _worst_class(self) -> float | None:
        is_counted = self.details.parts and self.details.parts[0].dtype == CLASS_OVERLAP
        return worst_class(self.details.array) if is_counted else None

    def has(self, measure: str) -> bool:
        """Whether a goal can name it, even if these samples are too few to give it a value."""
        return self.reading_for(measure)._can_have(measure)

    def _can_have(self, measure: str) -> bool:
        return (self.task.is_judged and measure in READINGS[self.task.kind].measures) or self.has_own(measure)

    def has_own(self, measure: str) -> bool:
        """Whether these samples give it in this reading, and not only in one of its rivals."""
        if measure in _OF_VALUES or measure == READINGS[self.task.kind].main:
            return measure in _OF_VALUES or self.task.is_judged
        if measure in ("pcc", "cosine"):
            return (self.sums.spread if measure == "pcc" else self.sums.power) > 0
        if measure in ("sample_rel_l2", "worst_rel_l2", "channel_rel_l2"):
            return self.sums.flips is None and self.sums.power > 0
        if measure == "worst_class":
            return self._worst_class is not None
        losses = self.losses(_WORST.get(measure, measure))
        return losses is not None and bool(losses.weights.sum() > 0)
