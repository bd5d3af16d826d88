"""Which rows no other beats, and which one to take."""

from collections.abc import Sequence

from reports.records.sweep import TIMING_NOISE, SweepRow
from tracer.execution.judge import unbeaten

_SAME_SIZE = 0.05


def front(rows: Sequence[SweepRow]) -> set[str]:
    """Returns the rows that no other beats in size, time and accuracy at once."""
    whole = [row for row in rows if _is_whole(row)]
    by_accuracy = all(row.accuracy is not None for row in whole)
    best = unbeaten(
        whole, lambda row: (_size(row), _latency(row), -(row.accuracy or 0) if by_accuracy else _error(row))
    )
    return {row.name for row in best}


def recommend(rows: Sequence[SweepRow]) -> str | None:
    """Returns the fastest low-precision row that meets the goals. A tie goes to size, and then to error."""
    able = [row for row in rows if row.meets_goal and not row.not_checked and row.source != "model" and _is_whole(row)]
    if not able:
        return None
    fastest = min(map(_latency, able))
    able = [row for row in able if _latency(row) <= fastest * (1 + TIMING_NOISE)]
    smallest = min(map(_size, able))
    return min((row for row in able if _size(row) <= smallest * (1 + _SAME_SIZE)), key=_error).name


def _is_whole(row: SweepRow) -> bool:
    return not row.is_broken and not row.emulated


def _size(row: SweepRow) -> float:
    return row.size_bytes or float("inf")


def _latency(row: SweepRow) -> float:
    return row.relative_latency or float("inf")


def _error(row: SweepRow) -> float:
    return next((size for size in (row.task_error, row.rel_l2) if size is not None), float("inf"))
