"""All that a trace knows of one unit or block."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest

from reports.document import Block, Bullets, Facts, Fate, HistogramChart, Inline, Name, Paragraph, Table, Value
from reports.layouts.findings import finding_card, fix_commands
from reports.layouts.parts import bullets, cell, columns, legend, metric_cell, quiet, section, sentences
from reports.measures import MEASURES
from reports.records.measures import Bin, Comparison, Distribution, Worst
from reports.records.trace import BlockReport, Measured, PointReport, TraceReport, UnitReport
from reports.text import MEASURE_NAMES, MISSING_WORDS, count, error, number
from reports.view import View

_MEASURES = ("emulated", "target", "target_vs_emulated", "cumulative")
_METRICS = ("rel_l2", "pcc", "cosine", "sqnr_db", "gain", "max_abs", "mean_abs")


def unit_blocks(report: TraceReport, row: UnitReport | BlockReport, view: View) -> Iterator[Block]:
    """Lazy, since a trace's document has these for every unit and only a page draws them."""
    every = {name.replace("_", " "): getattr(row, name) for name in _MEASURES}
    measures = {heading: found for heading, found in every.items() if found}
    yield section(Name(row.name), Facts(_facts(report, row)))
    if isinstance(row, UnitReport):
        findings = {place: found for place, found in enumerate(report.findings, 1) if row.name in found.units}
        yield from (finding_card(place, finding, View()) for place, finding in findings.items())
        if not view.is_page:
            yield from fix_commands([*findings.values()][:1], view)
    yield section("Error", _errors(measures, [heading for heading in every if heading not in measures]), terse=True)
    if isinstance(row, UnitReport):
        yield _point_errors([point for point in row.points if point.error_samples])
        yield section("Rounding points, first batch", Bullets([*map(_point, row.points)]) if row.points else None)
        yield _values(row, row.values) if row.values else None
    channels = {name: found.worst_channels for name, found in measures.items()}
    yield _worst(f"Worst channels{_along(row)}", channels, view)
    yield _worst("Worst samples", {name: found.worst_samples for name, found in measures.items()}, view)
    yield bullets("Notes", row.notes, view)


def _along(row: UnitReport | BlockReport) -> str:
    if isinstance(row, BlockReport) or row.channel_axis is None:
        return ""
    return " on the last axis" if row.channel_axis == -1 else f" on axis {row.channel_axis}"


def _facts(report: TraceReport, row: UnitReport | BlockReport) -> list[tuple[str, str]]:
    if isinstance(row, BlockReport):
        rank = f"{row.rank} of {count(len(report.blocks), 'block')}"
        own = [("Units", ", ".join(row.units)), ("Samples", f"{row.samples:,}")]
    else:
        rank = f"{row.rank} of {count(len(report.units), 'unit')}"
        own = [
            ("Op", row.op),
            ("Nodes", "" if row.nodes == (row.name,) else ", ".join(row.nodes)),
            ("Tensors", ", ".join(row.tensors)),
            ("Block", row.block or ""),
            ("Kernels", ", ".join(row.kernels)),
        ]
    return [(label, text) for label, text in [("Rank", rank), ("Impact", _impact(row)), *own] if text]


def _impact(row: Measured) -> str:
    if row.impact == 0 and not row.impact_samples:
        return "0: it changes nothing, so it was not run"
    size = (
        MISSING_WORDS[row.impact_missing or "not_measured"]
        if row.impact is None
        else f"{MEASURE_NAMES[row.impact_measure]} {error(row.impact)}"
    )
    at = f" at {row.impact_at}" if row.impact_at else ""
    return size + at + (f", on {count(row.impact_samples, 'sample')}" if row.impact_samples else "")


def _errors(measures: Mapping[str, Comparison], absent: Sequence[str]) -> Block:
    if not measures:
        return quiet("Its error was not measured.")
    found = measures.values()
    # Without an order, since rows of different metrics cannot be sorted.
    rows: list[list[Inline]] = [
        [MEASURES[name].label, *(Value(metric_cell(one, name).text) for one in found)] for name in _METRICS
    ]
    rows.append(["NaN", *(f"{one.nan_count:,}" for one in found)])
    rows.append(["infinite", *(f"{one.inf_count:,}" for one in found)])
    table = columns(["", *measures], rows)
    return Table(table, sentences(legend(table), f"Not measured: {', '.join(absent)}." if absent else ""))


def _worst(title: str, by_measure: Mapping[str, Sequence[Worst]], view: View) -> Block:
    def cells(worst: Sequence[Worst]) -> Iterator[Value]:
        errors = [cell(entry.rel_l2, "not_finite") for entry in worst]
        sizes = [one.order if one.order is not None and one.order < math.inf else None for one in errors]
        longest = max(size or 0 for size in sizes) or 1
        for entry, found, size in zip(worst, errors, sizes, strict=True):
            yield Value(f"#{entry.index} {found.text}", bar=1 if size is None else size / longest)

    shown = {
        name: cells(worst[: view.most(5)])
        for name, worst in by_measure.items()
        if any(entry.rel_l2 != 0 for entry in worst)
    }
    rows = list(zip_longest(*shown.values(), fillvalue=Value("")))
    return section(f"{title} (index, rel-L2)", Table(columns(list(shown), rows, words=0))) if shown else None


def _point_errors(points: Sequence[PointReport]) -> Block:
    if not points:
        return None
    rows: list[list[Inline]] = [
        [
            Name(point.tensor),
            point.role,
            *(Value(cell(size, "not_finite").text) for size in (point.rel_l2, point.unit_rel_l2)),
        ]
        for point in points
    ]
    table = Table(columns(["tensor", "role", "of the tensor", "of the unit's result"], rows, words=2))
    return section(f"Error of each rounding point alone (rel-L2, {count(points[0].error_samples, 'sample')})", table)


def _point(point: PointReport) -> Inline:
    kind = f"{point.role}, {point.format}" + ("" if point.owned else "; counted with another unit")
    spans = {
        "values": _span(point.low, point.high),
        "representable": _span(point.grid_low, point.grid_high),
        "scale": _span(point.step_low, point.step_high),
    }
    return Name(point.tensor), " · ".join(["", kind, *(f"{label} {span}" for label, span in spans.items() if span)])


def _values(unit: UnitReport, values: Distribution) -> Block:
    summary = (
        f"shape {list(values.shape)} · range {_span(values.low, values.high)} · "
        f"mean {number(values.mean)} · std {number(values.std)}"
    )
    histogram = HistogramChart(values.bins)
    if point := _grid_point(unit):
        histogram = HistogramChart(values.bins, point.format, [on_grid(entry, values, point) for entry in values.bins])
    return section("FP32 values", Paragraph(summary), histogram)


def _grid_point(unit: UnitReport) -> PointReport | None:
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


def _span(low: float | None, high: float | None) -> str:
    if low is None or high is None:
        return ""
    return number(low) if low == high else f"{number(low)} to {number(high)}"
