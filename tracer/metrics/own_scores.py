"""FP32's and the target's own score against the labels, or by the user's metric."""

from reports.records.measures import OwnScore
from tracer.metrics.doubt import interval
from tracer.metrics.scores import Scores
from tracer.metrics.stats import finite_or_none


def own_scores(scores: Scores) -> tuple[OwnScore, ...]:
    found = []
    for measure, output in [*(("accuracy", name) for name in scores.having("accuracy")), ("metric", None)]:
        golden, value = (finite_or_none(scores.metric(one, output)) for one in (f"golden_{measure}", measure))
        if golden is not None or value is not None:
            low, high = interval(f"{measure}_drop", scores, output) or (None, None)
            found.append(
                OwnScore(measure=measure, output=output, golden=golden, value=value, drop_low=low, drop_high=high)
            )
    return tuple(found)
