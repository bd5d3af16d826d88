"""A whole run's metrics and faults, as sweeps and checks both give them."""

from collections.abc import Iterator, Sequence

from reports.document import Column
from reports.layouts.criteria import deciding, ground, of_goal
from reports.layouts.parts import cell, metric_column
from reports.measures import LATENCY
from reports.records.closeness import Closeness, GoalResult
from reports.records.measures import Criterion
from reports.text import count, not_finite_values, number

_STAGES = {"build": "It cannot be built", "load": "It does not load", "run": "It does not run"}


def metric_columns(runs: Sequence[Closeness], metrics: Sequence[str], optional: Sequence[str] = ()) -> list[Column]:
    return [
        metric_column(
            name, [cell(getattr(run, name), run.why_missing(name), name) for run in runs], optional=name in optional
        )
        for name in metrics
    ]


def faults(run: Closeness) -> Iterator[str]:
    """What is wrong with a run, whatever its goals."""
    if run.error:
        node = f" (node {run.error_node})" if run.error_node and f"'{run.error_node}'" not in run.error else ""
        yield f"{_STAGES[run.error_stage or 'run']}{node}: {run.error}"
    if strays := not_finite_values(run.nan_count, run.inf_count):
        yield f"Its outputs hold {strays}"
    if run.reshaped:
        yield (
            f"An output differs from FP32's in length or shape for {count(run.reshaped, 'sample')}, "
            f"which no metric counts ({run.reshaped_example})"
        )


def grounds(run: Closeness, samples: int) -> list[str]:
    """Returns what the verdict rests on, the deciding line first: each output's default limit, or else each goal."""
    if run.error:
        return [f"no outputs on any sample, so no limit was checked ({_STAGES[run.error_stage or 'run'].lower()})"]
    if run.is_broken:
        strays = not_finite_values(run.nan_count, run.inf_count)
        broken = strays or f"another shape in {count(run.reshaped, 'sample')}"
        return [f"{broken}, limit 0, on {count(samples, 'sample')}"]
    found: list[tuple[str | None, Criterion, float | None]]
    found = [(one.name, main, None) for one in run.outputs if (main := deciding(one.criteria))]
    found = found or [
        (goal.output, of_goal(goal.goal, goal.value, goal.low, goal.high, goal.met), goal.confidence)
        for goal in run.goals
        if not goal.goal.startswith(LATENCY)
    ]
    found.sort(key=lambda entry: (entry[1].met, not entry[1].is_open))
    return [f"{f'{name}: ' if name else ''}{ground(one, samples, confidence=level)}" for name, one, level in found]


def goal_line(result: GoalResult) -> str:
    if result.value is None:
        return f"{result.goal} is not met: {result.missing}"
    # Enough digits to show that a near miss is not the limit itself.
    texts = (number(result.value, digits) for digits in (4, 6, 12))
    value = next((text for text in texts if result.met or not result.goal.endswith(f"={text}")), str(result.value))
    at = f" at {result.output}" if result.output else ""
    if result.low is not None and result.high is not None and result.low < result.high:
        value += f" ({number(result.low, 3)} to {number(result.high, 3)})"
    return f"{result.goal} is {'met' if result.met else 'not met'}: {value}{at}"
