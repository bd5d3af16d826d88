"""Goals, such as `agreement>=0.99`, and how a run stands against them."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

from reports.measures import LATENCY, MEASURES
from tracer.core.errors import InputError
from tracer.metrics.scores import Scores

_GOAL = re.compile(
    r"(?:(?P<output>.+):)?\s*(?P<measure>[a-z][a-z0-9_ -]*?)\s*(?P<sign><=|>=|≤|≥|<|>)\s*"
    r"(?P<limit>[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(?P<percent>%?)",
    re.IGNORECASE | re.ASCII,
)
_MOST_CHARACTERS = 1000
_EXAMPLE = 'Write it in quotes, like "agreement>=0.99", or for one output, like "logits:rel_l2<=0.05".'


@dataclass(frozen=True)
class Goal:
    measure: str
    sign: Literal["<=", ">="]
    limit: float
    output: str | None = None  # None: every output that has this measure

    def __str__(self) -> str:
        return f"{f'{self.output}:' if self.output else ''}{self.measure}{self.sign}{self.limit:.12g}"

    def admits(self, value: float | None) -> bool:
        if value is None:
            return False
        # 0.91 - 0.90 must count as a drop of 0.01.
        return math.isclose(value, self.limit, rel_tol=1e-12) or (value < self.limit) == (self.sign == "<=")


@dataclass(frozen=True)
class Standing:
    """A run's value for a goal, at the output where it is worst."""

    goal: Goal
    output: str | None
    value: float | None
    missing: str | None = None  # why there is no value

    @property
    def met(self) -> bool:
        return self.goal.admits(self.value)


def parse_goal(text: str) -> Goal:
    """`[OUTPUT:]MEASURE<=LIMIT` or `>=`. The limit itself always counts as met."""
    match = _GOAL.fullmatch(text.strip()) if isinstance(text, str) and len(text) <= _MOST_CHARACTERS else None
    if not match:
        raise InputError(f"Cannot read the goal {str(text)[:80]!r}. {_EXAMPLE}")
    measure = re.sub(r"[ -]", "_", match["measure"].lower())
    if measure not in (known := [name for name, one in MEASURES.items() if one.is_goal]):
        raise InputError(f"The goal {text!r} has no known measure. Choose from: {', '.join(known)}.")
    sign: Literal["<=", ">="] = "<=" if match["sign"][0] in "<≤" else ">="
    limit = float(match["limit"]) / (100 if match["percent"] else 1)
    if measure != "metric" and sign != (right := MEASURES[measure].sign):
        raise InputError(f"The goal {text!r} asks for a worse model. Write {measure}{right}{limit:g}.")
    if MEASURES[measure].range in ("share", "correlation") and limit > 1:
        raise InputError(f"The goal {text!r} is out of range: {measure} is at most 1. Write 0.97 or 97%, not 97.")
    if not math.isfinite(limit) or (limit < 0 and MEASURES[measure].range in ("error", "rate")):
        raise InputError(f"No model can be judged by the goal {text!r}. Give a finite limit of 0 or more.")
    return Goal(measure, sign, limit, match["output"] and match["output"].strip())


def parse_goals(goals: str | Goal | Iterable[str | Goal]) -> tuple[Goal, ...]:
    given = goals if isinstance(goals, Iterable) and not isinstance(goals, str) else [goals]
    return tuple(dict.fromkeys(goal if isinstance(goal, Goal) else parse_goal(goal) for goal in given))


def split_latency(goals: Collection[Goal]) -> tuple[tuple[Goal, ...], Goal | None]:
    """The goals on outputs, and the strictest on time."""
    timed = [goal for goal in goals if goal.measure == LATENCY]
    if named := [goal for goal in timed if goal.output]:
        raise InputError(f"Time is that of the whole model. Leave {named[0].output!r} out of the goal {named[0]}.")
    return tuple(goal for goal in goals if goal not in timed), min(timed, key=lambda goal: goal.limit, default=None)


def unbounded(measure: str) -> Goal:
    """One that any finite value meets. It still knows at which output the measure is worst."""
    return Goal(measure, "<=", math.inf) if MEASURES[measure].sign == "<=" else Goal(measure, ">=", -math.inf)


def require_means(goals: Iterable[Goal], *, has_labels: bool, has_metric: bool) -> None:
    """Fails before the work starts if a goal needs something that was not given."""
    for goal in goals:
        if goal.measure.startswith("accuracy") and not has_labels:
            raise InputError(f"The goal {goal} needs labels. Give --labels, or use agreement, which needs none.")
        if goal.measure.startswith("metric") and not has_metric:
            raise InputError(f"The goal {goal} needs your own metric. Give --metric file.py:function.")
        if goal.measure.startswith("metric") and goal.output:
            raise InputError(f"The metric sees all outputs at once. Leave {goal.output!r} out of the goal {goal}.")


def standing(goal: Goal, scores: Scores) -> Standing:
    """Raises InputError if the goal names an output that the model lacks, or fits none of its outputs."""
    if scores.failure:
        return Standing(goal, None, None, scores.failure)
    if goal.output is not None and goal.output not in scores.outputs:
        raise InputError(f"The goal {goal} names no output of the model. It has: {', '.join(scores.outputs)}.")
    # Whatever the measure, a NaN is never accurate.
    for name in scores.outputs if goal.output is None else [goal.output]:
        if reason := scores.outputs[name].broken:
            return Standing(goal, name, None, reason)
    values = {name: scores.metric(goal.measure, name) for name in judged_outputs(goal, scores)}
    for output, value in values.items():
        if not math.isfinite(value):
            return Standing(goal, output, None, f"{goal.measure} is undefined for these values")
    worst = (max if goal.sign == "<=" else min)(values, key=values.__getitem__)
    return Standing(goal, worst, values[worst])


def judged_outputs(goal: Goal, scores: Scores) -> list[str | None]:
    if goal.measure.startswith("metric"):
        return [None]
    names = [name for name in scores.having(goal.measure, goal.output is None) if goal.output in (None, name)]
    if names:
        return [*names]
    which = f"The output {goal.output!r} does not hold" if goal.output else "No output of the model holds"
    if goal.measure.startswith("accuracy"):
        raise InputError(
            f"{which} scores or classes that fit the labels, so {goal} cannot be judged. "
            "Give each sample's class as its index in the output, or your own --metric."
        )
    if task := MEASURES[goal.measure].task:
        also = ", from a causal model that gets two tokens or more" if task == "tokens" else ""
        raise InputError(f"{which} {task}{also}, so {goal} cannot be judged. If one does, say so with --task {task}.")
    wanted = "scores or classes" if goal.measure.endswith("agreement") else "numbers that vary"
    raise InputError(f"{which} {wanted}, so {goal} cannot be judged. Use another goal, such as max_abs<=0.01.")
