"""What findings are made from, and the words that all of them share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from reports.records.trace import Cause, Finding
from tracer.analysis.impact import Impact
from tracer.analysis.measure import Tally
from tracer.analysis.trials import Perturbation
from tracer.metrics.outputs import Scores
from tracer.metrics.stats import finite_or_none

UNEXPLAINED = 3  # a whole target that is so many times worse than its units has a fault that none of them shows


@dataclass(frozen=True)
class Evidence:
    """What the measurements and the race have found."""

    tallies: Mapping[str, Tally]
    losses: Mapping[str, Perturbation]
    impacts: Mapping[str, Impact]
    ranked: Sequence[str]
    total_error: float
    traced_error: float  # of the units run one after another, which is all that their roundings can explain
    tolerance: float
    is_cheap: bool  # a small model, on which no experiment need be spared


def make_finding(
    units: Sequence[str], cause: Cause, evidence: str, fix: str, harm: Scores, figures: Mapping[str, float]
) -> Finding:
    return Finding(
        units=tuple(units),
        cause=cause,
        evidence=f"{evidence[0].upper()}{evidence[1:]}",
        remedy=fix,
        impact=finite_or_none(harm.size),
        impact_missing=harm.missing,
        figures={name: float(value) for name, value in figures.items() if math.isfinite(value)},
    )


def effect(harm: Scores) -> str:
    size, where = harm.worst
    if harm.failure:
        return f"stops the model: {harm.failure}"
    output = f"the {where}" if where and where.partition(" ")[0] == "output" else f"output {where}"
    if math.isfinite(size):
        return f"puts {output} off by {size:.2g}"
    return f"changes the shape of {output}" if harm.missing == "shape_mismatch" else f"makes {output} NaN or infinite"
