"""The record of a trace."""

from dataclasses import dataclass, field, replace
from typing import Literal

from reports.records.examples import Example
from reports.records.measures import Comparison, Distribution, ImpactMeasure, Missing, OwnScore
from reports.records.measures import OutputReport as OutputReport
from reports.records.provenance import Provenance
from reports.records.record import Report
from reports.records.released import RUN, Blame, title_and_blame
from reports.records.tokens import Decoding, Generation, MassiveActivation, PositionKl, WorstToken
from reports.records.verdict import NextCommand, Verdict, hidden_fault, is_lost, task_error, worst_first

# Such as "overflow". Any name will do: a finding brings its own title and blame.
Cause = str


@dataclass(frozen=True, kw_only=True)
class PointReport:
    """One rounding point. Ranges and steps are those of the first batch."""

    tensor: str
    role: str
    format: str
    owned: bool  # False for a rounding that the unit meets but another unit is the reason for
    low: float | None = None  # the golden values
    high: float | None = None
    grid_low: float | None = None  # what the format can hold
    grid_high: float | None = None
    step_low: float | None = None  # the smallest and largest scale; None for floating point
    step_high: float | None = None
    dynamic: bool = False  # the grid is set anew for each batch
    # With this point alone rounded: the error of the tensor, and of the unit's result. Where it was measured, None
    # stands for one that is not finite.
    rel_l2: float | None = None
    unit_rel_l2: float | None = None
    error_samples: int = 0  # 0: not measured


class _FlatField(property):
    """A metric of one of a unit's or a block's comparisons; None where that comparison is."""

    def __init__(self, measure: str, metric: str) -> None:
        super().__init__(lambda row: getattr(found, metric) if (found := getattr(row, measure)) else None)
        self.measure, self.metric = measure, metric


@dataclass(frozen=True, kw_only=True)
class Measured:
    """The five measures. A comparison that is None was not measured, and `notes` says why."""

    name: str
    emulated: Comparison | None = None
    target: Comparison | None = None
    target_vs_emulated: Comparison | None = None
    cumulative: Comparison | None = None
    impact: float | None = None  # the error of the worst output when only this is rounded
    impact_measure: ImpactMeasure = "rel_l2"
    task_error: float | None = None  # the impact on the scale of the tolerance, where that is not the impact itself
    impact_missing: Missing | None = None
    impact_samples: int = 0  # 0 with an impact of 0: it changes nothing, so it was not run
    impact_estimated: bool = False  # from gradients, and not by a run
    impact_at: str | None = None  # the output, and its channel where that set the value
    rank: int  # 1 matters most
    notes: tuple[str, ...] = ()

    pcc_target = _FlatField("target", "pcc")
    pcc_emu = _FlatField("emulated", "pcc")
    rel_l2_target = _FlatField("target", "rel_l2")
    rel_l2_emu = _FlatField("emulated", "rel_l2")
    rel_l2_target_vs_emu = _FlatField("target_vs_emulated", "rel_l2")
    max_abs_target_vs_emu = _FlatField("target_vs_emulated", "max_abs")
    rel_l2_cumulative = _FlatField("cumulative", "rel_l2")

    @property
    def missing(self) -> dict[str, Missing]:
        """Why each flat field, or the impact, is None."""
        reasons: dict[str, Missing] = {}
        for flat, source in FLAT_FIELDS.items():
            if getattr(self, flat) is None:
                comparison = getattr(self, source.measure)
                reasons[flat] = comparison.why_missing(source.metric) if comparison else "not_measured"
        if self.impact is None:
            reasons["impact"] = self.impact_missing or "not_measured"
        return reasons

    def derived_fields(self) -> dict[str, object]:
        """What the JSON holds beside the stored fields."""
        return {**{flat: getattr(self, flat) for flat in FLAT_FIELDS}, "missing": self.missing}


FLAT_FIELDS = {name: one for name, one in vars(Measured).items() if isinstance(one, _FlatField)}


@dataclass(frozen=True, kw_only=True)
class UnitReport(Measured):
    op: str
    nodes: tuple[str, ...]
    tensors: tuple[str, ...]
    block: str | None = None
    kernels: tuple[str, ...] = ()  # what the runtime ran for it
    points: tuple[PointReport, ...] = ()
    values: Distribution | None = None
    channel_axis: int | None = None  # along which `worst_channels` count; None in an old file


@dataclass(frozen=True, kw_only=True)
class BlockReport(Measured):
    units: tuple[str, ...]
    samples: int


@dataclass(frozen=True, kw_only=True)
class Finding:
    units: tuple[str, ...]  # the one that matters most first; for an overflow, the place where it arises
    cause: Cause
    evidence: str
    remedy: str
    impact: float | None = None  # the largest of its units'; for `runtime` and `graph_mismatch`, of all together
    impact_missing: Missing | None = None
    impact_measure: ImpactMeasure = "rel_l2"
    task_error: float | None = None  # the impact on the scale of the tolerance, by which findings are ordered
    figures: dict[str, float] = field(default_factory=dict)  # the numbers in `evidence`, by name
    title: str = ""  # the cause in a few words, as a heading
    blame: Blame = "unknown"
    command: str | None = None  # the `tracer plan` command that would fix it, if a shell can name what was traced

    def __post_init__(self) -> None:
        if not self.title:
            title, blame = title_and_blame(self.cause)
            object.__setattr__(self, "title", title)
            if self.blame == "unknown":
                object.__setattr__(self, "blame", blame)

    @property
    def advice(self) -> str:
        """The remedy, without the command that ends it in an old report."""
        return self.remedy.partition(RUN)[0]


@dataclass(frozen=True, kw_only=True)
class StepReport:
    """One step of a model with state, where the target lives with the state that it made itself."""

    step: int
    rel_l2: float | None = None  # at the worst output that is not state
    state_rel_l2: float | None = None  # at the worst one that is
    missing: Missing | None = None
    failure: str | None = None  # why the target stopped here


@dataclass(frozen=True)
class Unaligned:
    """Nodes that have no partner in the other graph, or that could not be compared."""

    side: Literal["model", "target"]
    nodes: tuple[str, ...]
    reason: str


@dataclass(frozen=True, kw_only=True)
class TraceReport(Report):
    samples: int
    unit_samples: int | None = None  # that the units' own errors were measured on; None in an old file, where it is all
    batch_size: int
    tolerance: float  # the output rel-L2 under which rounding counts as ordinary noise
    # "target": the target end to end. "traced": the target unit by unit. "emulated": no target ran.
    outputs_from: Literal["target", "traced", "emulated"]
    outputs: tuple[OutputReport, ...]
    # The target unit by unit, rounded strictly as its graph says. Present where that is not its result end to end.
    traced_outputs: tuple[OutputReport, ...] = ()
    is_strict: bool = False  # the runtime leaves roundings out, so `traced_outputs` must hold too
    is_estimated: bool = False  # the device ran each unit, but never the whole model
    findings: tuple[Finding, ...]  # worst first
    faults: tuple[str, ...] = ()  # clauses on what makes the target lost, whatever its outputs are
    # In execution order. Left out of the repr, which would be megabytes long.
    units: tuple[UnitReport, ...] = field(repr=False)
    blocks: tuple[BlockReport, ...] = field(default=(), repr=False)
    steps: tuple[StepReport, ...] = ()
    worst_tokens: tuple[WorstToken, ...] = ()
    is_text_private: bool = False  # no examples were asked for, so a saved form leaves out the text of those
    next_commands: tuple[NextCommand, ...] = ()  # where no finding has one
    own_scores: tuple[OwnScore, ...] = ()
    examples: tuple[Example, ...] = field(default=(), repr=False)  # only where they were asked for
    massive_activations: tuple[MassiveActivation, ...] = ()
    kl_by_position: tuple[PositionKl, ...] = ()
    decoding: Decoding | None = None  # None where no decode step was run
    generations: tuple[Generation, ...] = ()
    unaligned: tuple[Unaligned, ...] = ()
    notes: tuple[str, ...] = ()  # what a reader must know to trust the metrics
    warnings: tuple[str, ...] = ()  # risks that have not struck yet
    not_checked: tuple[str, ...] = ()  # what was not rounded, read or run as asked
    impact_measure: ImpactMeasure = "rel_l2"  # that of the worst output; a unit may be worst at another
    provenance: Provenance

    @property
    def judged_outputs(self) -> list[OutputReport]:
        """Those that could be compared, worst first."""
        return [output for output in worst_first(self.outputs, self.tolerance) if task_error(output) is not None]

    @property
    def open_outputs(self) -> list[OutputReport]:
        """Those whose verdict is incomplete end to end, or else in strict fp16."""
        strictly = self.traced_outputs if self.is_strict else ()
        whole, strict = (
            [one for one in side if one.verdict == "incomplete"] for side in (self.judged_outputs, strictly)
        )
        return whole or strict

    @property
    def hidden_fault(self) -> OutputReport | None:
        strictly = (one for one in self.traced_outputs if self.is_strict and is_lost(one, self.tolerance))
        holds = not any(is_lost(output, self.tolerance) for output in self.outputs)
        return hidden_fault(self.outputs, self.traced_outputs, self.tolerance) or (
            next(strictly, None) if holds else None
        )

    @property
    def dead_channel(self) -> OutputReport | None:
        """In a report from before there were criteria, a small channel counts only with a finding."""
        old = (output for output in self.outputs if output.task_error is None and self.findings)
        return next((output for output in old if (output.small_channel_rel_l2 or 0) > self.tolerance), None)

    @property
    def verdict(self) -> Verdict:
        judged = self.judged_outputs
        has_fault = self.faults or self.hidden_fault or self.dead_channel
        if has_fault or any(is_lost(output, self.tolerance) for output in judged):
            return "lost"
        return (
            "incomplete" if self.open_outputs or self.not_checked or not 0 < len(judged) == len(self.outputs) else "ok"
        )

    def for_saving(self) -> "TraceReport":
        tokens = (replace(token, context="", expected="", chosen="") for token in self.worst_tokens)
        texts = tuple(one.without_users_text() for one in self.generations)
        return replace(self, worst_tokens=tuple(tokens), generations=texts) if self.is_text_private else self

    def derived_fields(self) -> dict[str, object]:
        return {"verdict": self.verdict}


def finding_numbers(report: TraceReport) -> dict[str, int]:
    """For each unit in a finding, the number of its first one."""
    numbered = reversed(list(enumerate(report.findings, 1)))
    return {unit: place for place, finding in numbered for unit in finding.units}
