"""The record of what changed between two traces."""

from dataclasses import dataclass
from typing import Literal

from reports.records.measures import ImpactMeasure, Missing, OutputReport
from reports.records.provenance import Provenance
from reports.records.record import Report
from reports.records.released import title_and_blame
from reports.records.trace import Cause
from reports.records.verdict import NextCommand

# Two FP32 runs can differ by this much, by the order of their sums alone.
NOISE = 1e-5

# "gone" and "new": only one of the reports has a value.
Direction = Literal["better", "worse", "same", "mended", "gone", "new"]
# "unreported": it is no longer a finding, but its units' impact was not seen to fall.
Fate = Literal["new", "remains", "partly_mended", "mended", "unreported"]


@dataclass(frozen=True, kw_only=True)
class MetricChange:
    """An output's error, or a unit's impact, in both reports."""

    name: str
    direction: Direction
    before: float | None = None
    before_missing: Missing | None = None
    after: float | None = None
    after_missing: Missing | None = None
    measure: Literal["rel_l2", "wer"] = "rel_l2"  # of an output; a text has no rel-L2


@dataclass(frozen=True, kw_only=True)
class FindingChange:
    fate: Fate
    cause: Cause
    units: tuple[str, ...]
    impact: float | None = None  # in the later report if it is new, else in the earlier one
    title: str = ""  # the finding's

    def __post_init__(self) -> None:
        if not self.title:
            object.__setattr__(self, "title", title_and_blame(self.cause)[0])


@dataclass(frozen=True, kw_only=True)
class DiffReport(Report):
    before: str
    after: str
    threshold: float
    regressions: tuple[str, ...]  # in words; none means that the comparison passes
    outputs: tuple[MetricChange, ...]
    findings: tuple[FindingChange, ...]
    units: tuple[MetricChange, ...]  # those that changed, the largest change first
    impact_measure: ImpactMeasure = "rel_l2"
    notes: tuple[str, ...] = ()
    samples: int = 0  # of the later trace; 0 in an older report
    after_output: OutputReport | None = None  # the worst of the later trace, for its criteria
    not_checked: tuple[str, ...] = ()  # by the later trace
    next_commands: tuple[NextCommand, ...] = ()
    before_provenance: Provenance | None = None
    after_provenance: Provenance | None = None

    @property
    def is_compared(self) -> bool:
        """Whether any output was measured in both traces."""
        return any(output.before_missing != "not_measured" for output in self.outputs)
