"""What a cause is, and what its tests take and give."""

import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from emulators.affine import DynamicAffine
from reports.records.released import Blame
from reports.records.trace import Finding
from tracer.analysis.causes.values import PointValues
from tracer.analysis.flips import Flips
from tracer.analysis.measure import Tally
from tracer.analysis.trials import Region
from tracer.core.protocols import Point, Target, Unit
from tracer.metrics.scores import Scores
from tracer.metrics.stats import finite_or_none


@dataclass(frozen=True)
class Symptom:
    evidence: str  # a clause, with no capital and no full stop
    kind: str = ""  # tells apart faults that share a cause, and picks the remedy
    figures: Mapping[str, float] = field(default_factory=dict)  # the numbers in the evidence
    region: Region | None = None  # it counts only if rounding these values alone causes most of the impact
    is_fallback: bool = False  # it counts only where nothing more definite is seen
    advice: str | None = None  # picks the remedy in place of `kind`, where that depends on the format
    is_whole_unit: bool = False  # the remedy is for all of the unit's roundings, and is tried so
    narrower: tuple[float, float] | None = None  # a range to try; it is advised only if it helps


@dataclass(frozen=True)
class Effect:
    """What the rounding at a point does. The errors are rel-L2."""

    point: Point
    local: float  # of the unit's result
    impact: float  # of the model's outputs
    scores: Scores  # of the outputs, with all that the unit loses
    flips: Flips | None = None
    scalar: tuple[str, float] | None = None  # a constant of one value, as written and as rounded
    readers: Collection[str] = ()  # the operators that soon read the unit's result
    is_state: bool = False  # the model gets the tensor back at its next step


@dataclass(frozen=True)
class Mismatch:
    """How the target differs from the emulation in one unit."""

    evidence: str  # whole sentences
    summary: str  # a clause, for a plan
    figures: Mapping[str, float] = field(default_factory=dict)
    group: Hashable = None  # units with the same make one finding
    remedy: str | None = None  # a known way round it, in place of the cause's


class Cause(Protocol):
    """It needs a name, a title, a remedy and one of the three tests. By subclassing, it may leave out the rest."""

    name: str
    title: str
    remedies: Mapping[str, str]  # by the symptom's kind; "" serves for any other
    titles: Mapping[str, str] = {}  # by kind, where one has its own
    blame: Blame = "format"
    is_everywhere: bool = False  # every unit has a little of it, so it takes the whole tolerance to be named
    scattered_kinds: Collection[str] = ()  # units with one of these make one finding, however far apart they are
    recalibrated_kinds: Collection[str] = ()  # their remedy is a new calibration, so that is what is tried
    carries_on: float = 0  # through so many units; a finding names only where it starts
    breaks_values: bool = False  # it makes infinities, so sizes say nothing, and all later units show it too
    spoils_unit: bool = False  # the unit's ranges are wrong as well, so all of its impact is this cause's

    def in_values(self, values: PointValues) -> Iterable[Symptom]:
        """The test on the values at a rounding point that matters."""
        return ()

    def in_effect(self, effect: Effect) -> Symptom | None:
        """The test on what follows from a rounding. Unless it is a fallback, it goes before those of the values."""
        return None

    def in_target(self, unit: Unit, tally: Tally) -> Mismatch | None:
        """The test on the target's own result in a unit."""
        return None

    def kind_for(self, kind: str, point: Point) -> str:
        """Returns the key of the remedy that advises nothing which the point has already, as "samples: dynamic"."""
        kind, encoding = kind if kind in self.remedies else "", point.rounder.encoding
        is_wide, is_dynamic = encoding.bits >= 16, encoding.scaling in ("dynamic", "block")
        traits = {
            "dynamic 16 bits": is_dynamic and is_wide,
            "16 bits": is_wide,
            "groups": bool(encoding.block_size),
            "per token": isinstance(point.rounder, DynamicAffine) and point.rounder.axis is not None,
            "dynamic": is_dynamic,
        }
        keys = (f"{kind}: {trait}" for trait, has in traits.items() if has)
        return next((key for key in keys if key in self.remedies), kind)

    def remedy(self, kind: str, target: Target | None) -> str:
        kind = kind if kind in self.remedies else ""
        return (target.remedies if target else {}).get((self.name, kind), self.remedies[kind])

    def finding(
        self,
        units: Sequence[str],
        evidence: str,
        remedy: str,
        scores: Scores | None,
        figures: Mapping[str, float],
        kind: str = "",
    ) -> Finding:
        """Without `scores`, the impact was not measured."""
        return Finding(
            units=tuple(units),
            cause=self.name,
            title=self.titles.get(kind, self.title),
            blame=self.blame,
            evidence=f"{evidence[:1].upper()}{evidence[1:]}",
            remedy=remedy,
            impact=None if scores is None else finite_or_none(scores.worst[0].value),
            impact_measure="rel_l2" if scores is None else scores.worst[0].measure,
            task_error=None if scores is None else finite_or_none(scores.size),
            impact_missing="not_measured" if scores is None else scores.missing,
            figures={name: float(value) for name, value in figures.items() if math.isfinite(value)},
        )
