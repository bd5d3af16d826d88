"""The metrics that compare one tensor with its reference."""

import math
from dataclasses import dataclass, field
from typing import Literal

# Why a metric is None.
Missing = Literal["not_measured", "not_finite", "shape_mismatch", "undefined"]
BROKEN: tuple[Missing, ...] = ("not_finite", "shape_mismatch")


TaskKind = Literal[
    "classes",
    "multilabel",
    "regression",
    "ranking",
    "embedding",
    "tokens",
    "transcript",
    "segmentation",
    "detections",
    "keypoints",
    "tensor",
]
# The tasks' smooth losses. reports/text.py names them, and docs/tasks.md defines them.
ImpactMeasure = Literal[
    "rel_l2",
    "kl",
    "cosine_distance",
    "unmatched",
    "box_error",
    "label_error",
    "mask_error",
    "peak_error",
    "spread_error",
    "wer",
]
Verdict = Literal["ok", "lost", "incomplete"]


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
    met: bool  # False if it is shown to be missed
    floor: float | None = None  # that a pass must be shown to clear; None for a guard, which its value decides
    low: float | None = None  # one-sided 95% bounds
    high: float | None = None
    is_open: bool = False  # the samples show it neither to hold nor to be missed
    samples_needed: int | None = None  # in all, to settle that
    is_negligible: bool = False  # it holds on too few samples to count on, since the errors are negligible
    rankings: int | None = None  # that the samples make up, where the measure counts those and not the samples


@dataclass(frozen=True, kw_only=True)
class RivalReading:
    """Another task that fits an output, and under which its verdict is clearly another."""

    option: str  # such as "--task ranking"
    criterion: Criterion


@dataclass(frozen=True, kw_only=True)
class TaskFigures:
    """The measures that only some tasks have. reports/measures.py says what each is."""

    agreement: float | None = None  # share of decisions whose top class is FP32's
    kl: float | None = None  # in nats, from FP32's distribution
    perplexity_ratio: float | None = None
    pooled_cosine: float | None = None
    matched: float | None = None
    neighbours: float | None = None
    best_kept: float | None = None
    label_f1: float | None = None
    r2: float | None = None
    wer: float | None = None
    mean_iou: float | None = None
    peaks_kept: float | None = None
    accuracy: float | None = None  # against the labels


@dataclass(frozen=True, kw_only=True)
class OwnScore:
    """FP32's and the target's score against the labels, or by the user's metric."""

    measure: str  # "accuracy" or "metric"
    output: str | None
    golden: float | None
    value: float | None
    drop_low: float | None = None  # one-sided 95% bounds on FP32's score less the target's
    drop_high: float | None = None


@dataclass(frozen=True, kw_only=True)
class OutputReport(Comparison, TaskFigures):
    """One output of the model against golden. A metric that its task lacks is None."""

    name: str
    task: TaskKind = "tensor"
    task_reason: str = ""
    task_option: str = ""  # that chooses this reading
    verdict: Verdict | None = None  # None in an older report, where the criteria decide
    samples: int = 0
    criteria: tuple[Criterion, ...] = ()  # the main one first
    rivals: tuple[RivalReading, ...] = ()
    task_error: float | None = None  # the task's smooth loss, on the scale of the tolerance
    kl_p99: float | None = None  # of the tokens
    perplexity: float | None = None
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
