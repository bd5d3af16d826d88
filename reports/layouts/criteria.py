"""How an output stands against its task's limits, in sentences."""

import math
import re
from collections.abc import Sequence

from reports.measures import MEASURES
from reports.records.measures import Criterion, OutputReport, OwnScore
from reports.text import count, figure, number


def standing(criterion: Criterion) -> str:
    """Returns a phrase such as "has a top-1 agreement of 97% with FP32"."""
    measure = MEASURES[criterion.measure]
    if criterion.value is None:
        return f"has no {measure.label} that can be measured"
    return measure.standing.format(figure(criterion.value, criterion.measure))


def _level(value: float, measure: str) -> str:
    """A limit just under 1 keeps the digits that tell it from 1."""
    digits = 7 if 0.9999 < value < 1 else 4
    return f"{number(100 * value, digits)}%" if MEASURES[measure].range in ("share", "rate") else number(value, digits)


def is_borderline(criterion: Criterion) -> bool:
    """Whether its value misses the limit, but by less than the samples can show."""
    if criterion.value is None or not criterion.met or math.isclose(criterion.value, criterion.limit):
        return False
    return (criterion.value > criterion.limit) == (MEASURES[criterion.measure].sign == "<=")


def against_limit(criterion: Criterion) -> str:
    noun = "tolerance" if criterion.measure == "rel_l2" else "limit"
    limit, is_rising = _level(criterion.limit, criterion.measure), MEASURES[criterion.measure].sign == ">="
    if is_borderline(criterion):
        return f"which these samples cannot tell from the {noun} of {limit}"
    return (
        f"where at least {limit} is needed"
        if is_rising
        else f"{'within' if criterion.met else 'past'} the {noun} of {limit}"
    )


def shortfall(output: OutputReport) -> str:
    """Returns the first limit that the output misses, as a phrase that follows its name."""
    missed = next(criterion for criterion in output.criteria if not criterion.met)
    where = f" ({output.small_channel})" if missed.measure == "channel_rel_l2" else ""
    return f"{standing(missed)}{where}, {against_limit(missed)}"


def of_goal(
    goal: str, value: float | None, low: float | None, high: float | None, met: bool, floor: float | None = None
) -> Criterion:
    """Returns a goal such as "logits:kl<=0.05" as a criterion. It is open if its bounds lie on both sides of it."""
    name, limit = re.split("[<>]=", goal.rpartition(":")[2])
    is_open = low is not None and high is not None and low < float(limit) < high
    return Criterion(
        measure=name, value=value, limit=float(limit), met=met, floor=floor, low=low, high=high, is_open=is_open
    )


def ground(criterion: Criterion, samples: int, noun: str = "sample", confidence: float | None = None) -> str:
    """Returns the measure, its value and bounds, its limit and floor, and the samples."""
    measure, values = criterion.measure, (criterion.value, criterion.low, criterion.high)
    value, low, high = (None if one is None else figure(one, measure) for one in values)
    parts = [f"{MEASURES[measure].label} {value or 'not measured'}"]
    if low and high:
        parts[0] += f" ({100 * (confidence or 0.95):g}% bounds {low} and {high})"
    parts.append(f"limit {_level(criterion.limit, measure)}" if math.isfinite(criterion.limit) else "no limit")
    if criterion.floor is not None:
        parts.append(f"{'floor' if MEASURES[measure].sign == '>=' else 'ceiling'} {_level(criterion.floor, measure)}")
    text = f"{', '.join(parts)}, on {count(samples, noun)}"
    text += f" in {count(criterion.rankings, 'ranking')}" if criterion.rankings else ""
    return text + (", too few to count on, but every error is negligible" if criterion.is_negligible else "")


def deciding(criteria: Sequence[Criterion]) -> Criterion | None:
    """Returns the first that is missed, or else the first that is open, or else the main one."""
    return min(criteria, key=lambda one: (one.met, not one.is_open), default=None)


def own_score(score: OwnScore) -> str:
    def written(value: float | None) -> str:
        if value is None:
            return "none"
        return f"{value:.1%}" if score.measure == "accuracy" else number(value, 4)

    text = f"Accuracy of {score.output}" if score.measure == "accuracy" else "Your metric"
    text += f": {written(score.golden)} in FP32, and {written(score.value)} in the target"
    if score.golden is not None and score.value is not None:
        text += f". The drop is {written(score.golden - score.value)}"
        if score.drop_low is not None:
            text += f" (95% bounds {written(score.drop_low)} and {written(score.drop_high)})"
    return f"{text}."


def doubt_about(output: OutputReport) -> str:
    """Returns why an output's verdict is incomplete, and the one thing that would settle it."""
    if output.rivals:
        own = next((one for one in output.criteria if not one.met), output.criteria[0])
        others = "; ".join(
            f"with {one.option} it {standing(one.criterion)}, {against_limit(one.criterion)}" for one in output.rivals
        )
        return (
            f"Nothing says for sure what {output.name} is for, and the readings disagree: with {output.task_option} it "
            f"{standing(own)}, {against_limit(own)}; {others}. Give the one that is right."
        )
    unsettled = [criterion for criterion in output.criteria if criterion.is_open]
    first = max(unsettled, key=lambda criterion: criterion.samples_needed or 0)
    label = MEASURES[first.measure].label
    if first.low is None or first.high is None or first.floor is None:
        advice = "Give more samples"
        if output.task in ("detections", "multilabel", "segmentation", "keypoints"):
            advice = f"Give data in which the model finds something, or a lower threshold in {output.task_option}"
        return f"These samples hold too few answers of {output.name} to measure {label}. {advice}."
    worst = first.low if MEASURES[first.measure].sign == ">=" else first.high
    advice = "It lies too near the limit for more samples to settle; give your own --goal"
    if first.samples_needed is not None:
        advice = f"About {count(max(first.samples_needed - output.samples, 1), 'more sample')} should settle it"
    return (
        f"Too few samples: for {output.name}, {label} may be as bad as {figure(worst, first.measure)}, "
        f"and a pass must rule out {_level(first.floor, first.measure)}. {advice}."
    )
