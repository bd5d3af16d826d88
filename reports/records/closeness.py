"""How close a whole run comes to FP32, as a sweep and a check both record it."""

from dataclasses import dataclass
from typing import Literal

from reports.records.measures import Criterion, Missing, OwnScore, TaskFigures, TaskKind
from reports.records.verdict import Verdict

FIGURES = ("rel_l2", "pcc", "cosine", "mean_abs", "max_abs", "agreement", "top5_agreement", "accuracy", "metric")
TASK_FIGURES = (
    "kl",
    "perplexity_ratio",
    "pooled_cosine",
    "matched",
    "neighbours",
    "best_kept",
    "label_f1",
    "r2",
    "wer",
    "mean_iou",
    "peaks_kept",
)
Stage = Literal["build", "load", "run"]


@dataclass(frozen=True, kw_only=True)
class Figures(TaskFigures):
    rel_l2: float | None = None
    pcc: float | None = None
    cosine: float | None = None
    mean_abs: float | None = None
    max_abs: float | None = None
    top5_agreement: float | None = None  # share whose five top classes hold FP32's first
    nan_count: int = 0
    inf_count: int = 0


@dataclass(frozen=True, kw_only=True)
class OutputFigures(Figures):
    name: str
    task: TaskKind = "tensor"
    criteria: tuple[Criterion, ...] = ()  # the default limits, where no goal was given


@dataclass(frozen=True, kw_only=True)
class GoalResult:
    goal: str
    met: bool
    value: float | None = None
    low: float | None = None  # one-sided bounds for all data like this, at the confidence asked for, or else 95%
    high: float | None = None
    confidence: float | None = None  # of those bounds; None in an older report
    output: str | None = None  # where the value is worst
    missing: str | None = None  # why there is no value


@dataclass(frozen=True, kw_only=True)
class Closeness(Figures):
    """Each metric is that of the output where it is worst."""

    name: str
    verdict: Verdict | None = None  # by the goals, or else by the default limits; None in an old report
    metric: float | None = None  # the user's
    own_scores: tuple[OwnScore, ...] = ()
    task_error: float | None = None  # of the worst output for its task, on the scale of rel-L2
    not_checked: tuple[str, ...] = ()  # what was not rounded or run as asked
    emulated: bool = False  # no runtime ran it
    reshaped: int = 0  # samples with an output of another shape than in FP32, which the metrics leave out
    reshaped_example: str | None = None
    outputs: tuple[OutputFigures, ...] = ()
    strict_outputs: tuple[OutputFigures, ...] = ()  # in strict fp16, where the runtime computes fp16 in FP32
    is_strict: bool = False  # all metrics are those of strict fp16, which is what fails
    goals: tuple[GoalResult, ...] = ()
    error: str | None = None  # why there are no metrics
    error_stage: Stage | None = None
    error_node: str | None = None
    trace_command: str | None = None

    @property
    def is_broken(self) -> bool:
        return bool(self.error or self.nan_count or self.inf_count or self.reshaped)

    @property
    def has_classes(self) -> bool:
        """Whether its agreement means something. A report from before there were tasks always showed it."""
        is_for_classes = self.accuracy is not None or any(one.task in ("classes", "tokens") for one in self.outputs)
        return self.agreement is not None and (is_for_classes or self.task_error is None)

    def why_missing(self, figure: str) -> Missing:
        if self.nan_count or self.inf_count:
            return "not_finite"
        if self.reshaped and self.max_abs is None:
            return "shape_mismatch"
        return "undefined" if self.max_abs is not None and figure in ("rel_l2", "pcc", "cosine") else "not_measured"

    def derived_fields(self) -> dict[str, object]:
        return {"missing": {figure: self.why_missing(figure) for figure in FIGURES if getattr(self, figure) is None}}
