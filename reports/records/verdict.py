"""Decides what a trace's outputs amount to. The sentences are in layouts/verdict.py."""

from collections.abc import Sequence
from dataclasses import dataclass

from reports.records.measures import OutputReport, severity
from reports.records.measures import Verdict as Verdict

# Rounding at every node moves a healthy result a little. This many times the error is a fault.
HIDDEN_FACTOR = 2


@dataclass(frozen=True)
class NextCommand:
    title: str
    line: str


def runtime_hides_fault(end_to_end: float, unit_by_unit: float, tolerance: float) -> bool:
    """Whether the outputs' errors show a runtime that computes in more bits than the graph asks for."""
    return unit_by_unit > max(tolerance, HIDDEN_FACTOR * end_to_end)


def task_error(output: OutputReport) -> float | None:
    """None where nothing is known. A report from before there were tasks has only the rel-L2."""
    return severity(output) if output.task_error is None else output.task_error


def is_lost(output: OutputReport, tolerance: float) -> bool:
    if output.verdict is not None:
        return output.verdict == "lost"
    if output.criteria:
        return not all(criterion.met for criterion in output.criteria)
    return (task_error(output) or 0) > tolerance


def worst_first(outputs: Sequence[OutputReport], tolerance: float) -> list[OutputReport]:
    return sorted(
        outputs,
        key=lambda output: (not is_lost(output, tolerance), output.verdict != "incomplete", -(task_error(output) or 0)),
    )


def hidden_fault(
    end_to_end: Sequence[OutputReport], unit_by_unit: Sequence[OutputReport], tolerance: float
) -> OutputReport | None:
    """The worst output of the run unit by unit whose fault the runtime hides end to end."""
    errors = {output.name: task_error(output) for output in end_to_end}
    for output in worst_first(unit_by_unit, tolerance):
        whole = errors.get(output.name)
        if whole is not None and is_lost(output, tolerance) and runtime_hides_fault(whole, task_error(output) or 0, 0):
            return output
    return None
