"""What a page's script shows of one unit. All figures are worked out and worded here; the script only draws."""

import math
from functools import lru_cache
from typing import Literal

from reports.records.measures import Bin, Distribution, Worst
from reports.records.trace import PointReport, TraceReport, UnitReport
from reports.text import error_or_mark, number, percent, printable
from reports.wording.unit import facts, figure_table, measures_of, point_lines, value_summary

Fate = Literal["held", "zero", "outside"]


def unit_details(report: TraceReport, unit: UnitReport) -> dict[str, object]:
    measures = measures_of(unit)
    return {
        "name": printable(unit.name),
        "facts": [[label, printable(text)] for label, text in facts(report, unit)],
        "figures": figure_table(unit),
        "points": [list(map(printable, (point.tensor, *point_lines(point)))) for point in unit.points],
        "values": _histogram(unit.values, grid_point(unit)) if unit.values else None,
        "channels": _bars({name: found.worst_channels for name, found in measures.items()}),
        "samples": _bars({name: found.worst_samples for name, found in measures.items()}),
        "notes": list(map(printable, unit.notes)),
    }


def grid_point(unit: UnitReport) -> PointReport | None:
    """The rounding point that the histogram's values meet, where there is no doubt which one that is."""
    own = [
        point
        for point in unit.points
        if point.role == "output" and point.tensor in unit.tensors and _lies_within(point, unit.values)
    ]
    return own[0] if len(own) == 1 else None


def _lies_within(point: PointReport, values: Distribution | None) -> bool:
    """Whether the point's first batch can be part of these values. A tensor further inside the unit seldom is."""
    if values is None or point.low is None or point.high is None:
        return values is not None
    slack = 1e-3 * (values.high - values.low)
    return values.low - slack <= point.low and point.high <= values.high + slack


def on_grid(entry: Bin, values: Distribution, point: PointReport) -> tuple[Fate, int | None]:
    """What the format does to a bin's values, and how many of its levels lie in the bin (None for floating point)."""
    low, high = max(entry.low, values.low), min(entry.high, values.high)
    grid_low = -math.inf if point.grid_low is None else point.grid_low
    grid_high = math.inf if point.grid_high is None else point.grid_high
    step, slack = point.step_low, (point.step_high or 0) / 2
    levels = None
    if step and math.isfinite((entry.high - entry.low) / step):
        # A bin holds its edge nearer to zero, and not the other.
        near, far = sorted((abs(entry.low), abs(entry.high)))
        last = (grid_high if entry.low >= 0 else -grid_low) / step
        levels = max(round(min(math.ceil(far / step) - 1, last)) - math.ceil(near / step) + 1, 0) if far else 1
    # A dynamic grid is set anew for each batch, so later batches do not clip on the first one's.
    if not point.dynamic and (low < grid_low - slack or high > grid_high + slack):
        return "outside", levels
    return "zero" if step and 0 < max(abs(low), abs(high)) <= step / 2 else "held", levels


def _histogram(values: Distribution, point: PointReport | None) -> dict[str, object]:
    total = sum(entry.count for entry in values.bins) or 1
    return {
        "summary": value_summary(values),
        "format": printable(point.format) if point else None,
        "bins": [
            [_edge(entry.low), _edge(entry.high), entry.count, percent(entry.count / total)]
            + (list(on_grid(entry, values, point)) if point else ["held", None])
            for entry in values.bins
        ],
    }


@lru_cache(maxsize=1024)
def _edge(value: float) -> str:
    """All histograms share their edges, and a large model has hundreds of thousands."""
    return number(value, 2)


def _bars(by_measure: dict[str, tuple[Worst, ...]]) -> dict[str, list[tuple[int, float, str]]]:
    """For each measure, the index, the bar's length and the figure."""
    bars = {}
    for name, worst in by_measure.items():
        sizes = [entry.rel_l2 if entry.rel_l2 is not None and math.isfinite(entry.rel_l2) else None for entry in worst]
        if any(size != 0 for size in sizes):
            longest = max(size or 0 for size in sizes) or 1
            bars[name] = [
                (entry.index, 1 if size is None else round(size / longest, 2), error_or_mark(size, "not_finite"))
                for entry, size in zip(worst, sizes, strict=True)
            ]
    return bars
