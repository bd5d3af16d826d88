"""What findings are made from, and the words that all of them share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from reports.text import amount
from tracer.analysis.impact import Impact
from tracer.analysis.measure import Tally
from tracer.analysis.trials import Perturbation
from tracer.metrics.scores import Scores


@dataclass(frozen=True)
class Evidence:
    """What the measurements and the screening have found."""

    tallies: Mapping[str, Tally]
    perturbations: Mapping[str, Perturbation]
    impacts: Mapping[str, Impact]
    ranked: Sequence[str]
    total_error: float
    traced_error: float  # of the units run one after another, which is all that their roundings can explain
    tolerance: float
    is_cheap: bool  # a small model, on which no experiment need be spared
    batches: Sequence[tuple[int, ...]]  # that the tallies are of
    measured_error: float  # the total error on those


def effect(scores: Scores) -> str:
    error, where = scores.worst
    if scores.failure:
        return f"stops the model: {scores.failure}"
    output = f"the {where}" if where and where.partition(" ")[0] == "output" else f"output {where}"
    if math.isfinite(error.size):
        measure = "rel-L2 " if error.measure == "rel_l2" else ""
        return f"puts {output} off by {measure}{amount(error.value, error.measure)}"
    return f"changes the shape of {output}" if scores.missing == "shape_mismatch" else f"makes {output} NaN or infinite"
