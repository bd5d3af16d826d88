"""Which rows no other beats, and which one to take."""

from collections.abc import Sequence

from reports.records.sweep import TIMING_NOISE, SweepRow

_SAME_SIZE = 0.05


def unbeaten(rows: Sequence[SweepRow]) -> set[str]:
    """A row is beaten by one that is no larger, no slower and no less accurate, and better in one of these."""
    whole = [row for row in rows if _is_whole(row)]
    by_accuracy = all(row.accuracy is not None for row in whole)
    costs = {
        row.name: (_size(row), _latency(row), -(row.accuracy or 0) if by_accuracy else _error(row)) for row in whole
    }
    return {
        name
        for name, ours in costs.items()
        if not any(
            theirs != ours and all(a <= b for a, b in zip(theirs, ours, strict=True)) for theirs in costs.values()
        )
    }


def recommend(rows: Sequence[SweepRow]) -> str | None:
    """The fastest low-precision row that meets the goals. Among those as fast, the smallest, then the closest."""
    able = [row for row in rows if row.meets_goal and row.source != "model" and _is_whole(row)]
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
