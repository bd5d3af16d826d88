"""The pictures of a trace, which only a page shows."""

import math
from collections.abc import Sequence
from dataclasses import replace

from reports.document import Block, Chart, Details, Mark, Name, Paragraph, Series, Shape, Span, Value
from reports.layouts.parts import folded, impact_caption, metric_cell, quiet, section
from reports.layouts.ranking import impact_cell
from reports.names import shorten
from reports.records.trace import Measured, TraceReport, finding_numbers
from reports.text import MEASURE_NAMES, count, number
from reports.view import PAGE

_DEPTH = "unit, in execution order"
_DEPTH_SERIES: dict[str, Shape] = {"emulated": "ring", "target": "dot", "cumulative": "line"}
_BLOCKS = 15
_LABEL_WIDTH = 32
_JUMP = 3
_NO_BLOCK = "(in no block)"


def trace_charts(report: TraceReport) -> list[Block]:
    return [_impact_chart(report), _error_chart(report), _blocks(report)]


def _leaders(report: TraceReport) -> dict[str, str]:
    """A label for the first unit of each finding."""
    short, numbers = shorten((unit.name for unit in report.units), _LABEL_WIDTH), finding_numbers(report)
    firsts = (name for finding in report.findings for name in finding.units[:1] if name in short)
    return {name: f"{numbers[name]}: {short[name]}" for name in firsts}


def _impact_chart(report: TraceReport) -> Block:
    labels = {name: str(place) for name, place in finding_numbers(report).items()} | _leaders(report)
    marks = [
        Mark(place, impact.order, f"{unit.name}: {impact.text}", labels.get(unit.name, ""), unit.name)
        for place, unit in enumerate(report.units, 1)
        if (impact := impact_cell(unit)).order
    ]
    if not marks:
        return None
    level = (f"tolerance {number(report.tolerance)}", report.tolerance) if report.impact_measure == "rel_l2" else None
    return section(
        "Impact along the model",
        quiet(
            f"{impact_caption('unit', report.impact_measure)} Numbers refer to the findings. "
            "Click a unit for its details."
        ),
        Chart(
            [Series("impact", "stem", marks)],
            _DEPTH,
            f"impact ({MEASURE_NAMES[report.impact_measure]})",
            x_range=(1, len(report.units)),
            level=level,
        ),
    )


def _error_chart(report: TraceReport) -> Block:
    series, labels = [], _leaders(report)
    for measure, shape in _DEPTH_SERIES.items():
        marks = [
            Mark(place, error.order, f"{unit.name}: {measure} {error.text}", labels.get(unit.name, ""), unit.name)
            for place, unit in enumerate(report.units, 1)
            if (error := metric_cell(getattr(unit, measure), "rel_l2")).order
        ]
        if marks:
            series.append(Series(measure, shape, marks))
            labels = {}
        if marks and measure == "cumulative":
            series[-1] = Series(measure, shape, _with_first_jump(marks, report))
    if not series:
        return None
    return section(
        "Error along the model",
        quiet(
            "Emulated is what the format must cost and target what it does cost, both on FP32 inputs: a dot outside "
            "its ring points to the runtime or the graph. Cumulative is the error that builds up end to end. "
            "Errors of exactly 0 are left out."
        ),
        Chart(series, _DEPTH, "rel-L2", x_range=(1, len(report.units))),
    )


def _with_first_jump(marks: Sequence[Mark], report: TraceReport) -> list[Mark]:
    """Names the first unit at which the error passes half the tolerance, and is several times any before it."""
    before, found = 0.0, list(marks)
    for at, mark in enumerate(marks):
        if mark.y >= max(_JUMP * before, report.tolerance / 2) and mark.unit:
            short = shorten((unit.name for unit in report.units), _LABEL_WIDTH)[mark.unit]
            found[at] = replace(mark, label=f"first jump: {short}")
            break
        before = max(before, mark.y)
    return found


def _blocks(report: TraceReport) -> Block:
    """Measured blocks have an impact of their own. Other groups of units show their largest."""
    units = {unit.name: unit for unit in report.units}
    measured = {block.name: block for block in report.blocks}
    groups = {block.name: [units[name] for name in block.units if name in units] for block in report.blocks}
    for unit in report.units:
        if unit.block and unit.block not in measured:
            groups.setdefault(unit.block, []).append(unit)
    listed = {unit.name for members in groups.values() for unit in members}
    if groups and (others := [unit for unit in report.units if unit.name not in listed]):
        groups[_NO_BLOCK] = others
    leaders: dict[str, Measured] = {
        name: measured.get(name) or min(members, key=lambda unit: unit.rank) for name, members in groups.items()
    }
    sizes = [impact_cell(row).order or 0 for row in (*leaders.values(), *report.units)]
    longest = max((size for size in sizes if size < math.inf), default=0) or 1

    def bar(row: Measured) -> Value:
        return replace(impact := impact_cell(row), bar=(impact.order or 0) / longest)

    def block(name: str) -> Details:
        basis = f"as a whole on {count(measured[name].samples, 'sample')}" if name in measured else "its largest unit"
        summary = (bar(leaders[name]), Name(name), Span(f" {count(len(groups[name]), 'unit')}, {basis}", "quiet"))
        members = sorted(groups[name], key=lambda unit: unit.rank)
        return Details(summary, [Paragraph((bar(unit), Name(unit.name, unit=True))) for unit in members])

    blocks = [block(name) for name in sorted(leaders, key=lambda name: -(impact_cell(leaders[name]).order or 0))]
    return section("Impact by block", *folded(blocks, _BLOCKS, "block", PAGE))
