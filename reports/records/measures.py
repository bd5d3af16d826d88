"""The metrics that compare one tensor with its reference."""

import math
from dataclasses import dataclass, field
from typing import Literal

# Why a metric is None.
Missing = Literal["not_measured", "not_finite", "shape_mismatch", "undefined"]
BROKEN: tuple[Missing, ...] = ("not_finite", "shape_mismatch")


TaskKind = Literal["classes", "tokens", "embedding", "detections", "tensor"]
# "cosine_distance" is one less the pooled cosine, and "unmatched" a share of the detected rows.
ImpactMeasure = Literal["rel_l2", "kl", "cosine_distance", "unmatched"]


@dataclass(frozen=True)
class Worst:
    """One sample or channel, with the rel-L2 of its values alone. None stands for an error that is not finite."""

    index: int
    rel_l2: float | None


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """A tensor against its reference, over all samples. `missing` gives the reason for each metric that is None."""

    rel_l2: float | None = None
    pcc: float | None = None
    cosine: float | None = None
    sqnr_db: float | None = None
    gain: float | None = None  # the least-squares factor from the reference to the tensor
    max_abs: float | None = None
    mean_abs: float | None = None
    flip_share: float | None = None  # only for indices and masks: the share of values that differ
    nan_count: int = 0  # of values that the reference does not share
    inf_count: int = 0
    worst_samples: tuple[Worst, ...] = ()  # worst first
    worst_channels: tuple[Worst, ...] = ()
    missing: dict[str, Missing] = field(default_factory=dict)

    def why_missing(self, figure: str) -> Missing:
        """The reason for a metric that is None."""
        return self.missing.get(figure, "not_measured")


@dataclass(frozen=True, kw_only=True)
class Criterion:
    """One thing that an output's task asks of it. `measure` is named as in a goal."""

    measure: str
    value: float | None
    limit: float
    met: bool


@dataclass(frozen=True, kw_only=True)
class OutputReport(Comparison):
    """One output of the model against golden. A metric that its task lacks is None."""

    name: str
    task: TaskKind = "tensor"
    task_reason: str = ""
    criteria: tuple[Criterion, ...] = ()  # the main one first
    task_error: float | None = None  # the task's error, on the scale of the tolerance
    agreement: float | None = None  # share of equal top-1 classes
    kl: float | None = None  # in nats, from FP32's distribution
    kl_p99: float | None = None  # of the tokens
    perplexity: float | None = None
    perplexity_ratio: float | None = None
    pooled_cosine: float | None = None
    matched: float | None = None  # share of the detected rows
    small_channel: str | None = None  # the worst of the channels too small to show in rel_l2, as "axis 1, index 4"
    small_channel_rel_l2: float | None = None


def severity(comparison: Comparison) -> float | None:
    """The rel-L2, with a NaN, an infinity or a changed shape above any number. None where nothing is known."""
    if comparison.nan_count or comparison.inf_count:
        return math.inf
    if comparison.rel_l2 is not None:
        return math.inf if math.isnan(comparison.rel_l2) else comparison.rel_l2
    # Against a reference of zeros rel-L2 is undefined, and any difference is unbounded.
    if comparison.why_missing("rel_l2") in BROKEN or comparison.max_abs:
        return math.inf
    return comparison.max_abs


@dataclass(frozen=True)
class Bin:
    low: float
    high: float
    count: int


@dataclass(frozen=True, kw_only=True)
class Distribution:
    """A golden tensor's finite values. The range is of all of them, the histogram of an even subsample."""

    shape: tuple[int, ...]  # in the first batch
    low: float
    high: float
    mean: float
    std: float
    bins: tuple[Bin, ...] = ()  # one an octave, rising; empty ones are left out, and exact zeros have (0, 0)
