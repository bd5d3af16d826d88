"""A plan: what was kept in float or fixed in another way, and the proof that it works."""

from dataclasses import dataclass, field
from typing import Literal

from reports.records.measures import ImpactMeasure
from reports.records.provenance import Provenance
from reports.records.record import Report
from reports.records.trace import Cause
from reports.records.verdict import NextCommand

Remedy = Literal["float", "per_channel", "range", "16bit", "unsigned", "int8", "dynamic", "bits"]
Part = Literal["unit", "operation", "input", "output"]  # "operation" is a unit's weights, bias and kernel
CostKind = Literal["macs", "bytes", "latency"]


@dataclass(frozen=True, kw_only=True)
class Figure:
    """A goal's measure, at the output where it is worst."""

    value: float | None
    missing: str | None = None  # why there is no value
    output: str | None = None
    low: float | None = None  # one-sided bounds at the report's confidence; None for an end that samples cannot bound
    high: float | None = None


@dataclass(frozen=True, kw_only=True)
class GoalProgress:
    goal: str
    before: Figure
    after: Figure
    met: bool
    certain: bool  # the whole interval lies on one side of the limit
    floor: float | None = None  # of a default goal, which a pass must be shown to clear


@dataclass(frozen=True, kw_only=True)
class MetricResult:
    """One that no goal limits."""

    name: str
    before: Figure
    after: Figure


@dataclass(frozen=True, kw_only=True)
class PartResult:
    """The goals on one part of the data."""

    samples: int
    met: bool | None  # None where there were no samples to spare
    goals: tuple[GoalProgress, ...] = ()
    indices: tuple[int, ...] = ()  # which samples
    metrics: tuple[MetricResult, ...] = ()  # of the tasks, for a plan with a budget and no goal

    def derived_fields(self) -> dict[str, float | None]:
        """Each goal's value under its own text, for scripts."""
        return {one.goal: one.after.value for one in self.goals} | {one.name: one.after.value for one in self.metrics}


@dataclass(frozen=True, kw_only=True)
class Change:
    unit: str
    op: str
    nodes: tuple[str, ...]
    part: Part
    tensor: str | None = None
    remedy: Remedy
    format: str  # what the part is in now
    pinned: bool = False
    cause: Cause | None = None
    reason: str
    impact: float | None = None  # of the part as it was; infinite where it broke the outputs
    mac_share: float  # of the model's multiply-accumulates, that this change alone moves to float
    added_bytes: int  # estimated from the weights' sizes
    title: str = ""  # the cause in a few words
    impact_estimated: bool = False  # from gradients


@dataclass(frozen=True, kw_only=True)
class CurvePoint:
    """A plan that the search ran, and that no cheaper one beat."""

    cost: float
    float_mac_share: float
    added_bytes: int  # by the written file, where there is one
    error: float  # the largest of any output; infinite if one is broken
    figures: dict[str, float | None]  # by goal, on the search's samples
    samples: int
    kept: tuple[str, ...]
    chosen: bool = False


@dataclass(frozen=True, kw_only=True)
class Footprint:
    float_mac_share: float
    size_bytes: int | None = None  # None where no model is written
    latency_ms: float | None = None
    integer_kernels: int | None = None  # in the graph that the runtime really runs
    float_kernels: int | None = None  # its other MatMuls and Convs
    latency_spread: float | None = None  # half the interquartile range, as a share of the median


@dataclass(frozen=True, kw_only=True)
class Alternative:
    """A model that the plan could start from, before any change and on the search's samples."""

    name: str
    size_bytes: int | None = None
    latency_ratio: float | None = None
    figures: dict[str, float | None] = field(default_factory=dict)  # by goal
    error: float
    failure: str | None = None  # why it does not run
    is_repaired: bool = False
    chosen: bool = False


@dataclass(frozen=True, kw_only=True)
class ToolSettings:
    """The plan in another tool's terms."""

    tool: str
    code: str
    gaps: tuple[str, ...] = ()  # what of the plan that tool cannot do
    tried: bool = False  # whether a model was built with them and measured


@dataclass(frozen=True, kw_only=True)
class PlanReport(Report):
    met: bool
    kept: tuple[str, ...]  # every unit that is changed, in execution order
    float_mac_share: float
    search: PartResult
    holdout: PartResult
    holdout_looks: int = 1  # how many plans were tried on it, in a way that flatters the last
    confidence: float | None = None  # of each bound; None in an old report, whose intervals are two-sided at 95%
    doubts: tuple[str, ...] = ()  # why it is not met although no goal is missed: the evidence is too thin
    judged: str  # "default_session", "forced_rounding", "target", "emulated", or a word of the backend's
    judged_on: str = ""  # the same as a sentence, if the word is a backend's
    allocated_from: str | None = None  # where bits were allocated: "uniform", or the preset that it started from
    output: str | None = None
    cost: CostKind = "macs"
    before: Footprint  # the target or recipe that was given, and otherwise FP32
    after: Footprint
    fp32: Footprint | None = None
    latency_batch: int | None = None
    latency_ratio: float | None = None  # the written model over FP32, timed in turns
    latency_ratio_range: tuple[float, float] | None = None
    latency_goal: float | None = None
    budget_bytes: int | None = None
    start: str | None = None  # the recipe that the plan chose, where it did not start from what was given
    alternatives: tuple[Alternative, ...] = ()
    changes: tuple[Change, ...] = ()
    curve: tuple[CurvePoint, ...] = ()
    plans_tried: int = 0
    stopped: Literal["time_budget", "interrupted"] | None = None
    obstacles: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    recipe: str | None = field(default=None, repr=False)  # the plan as the text of a recipe file
    settings: ToolSettings | None = None
    other_settings: tuple[ToolSettings, ...] = ()
    impact_measure: ImpactMeasure = "rel_l2"  # of each change's impact, and of the curve's error
    not_checked: tuple[str, ...] = ()  # what was not rounded, read or run as asked
    next_commands: tuple[NextCommand, ...] = ()  # for a plan that is not met
    provenance: Provenance
