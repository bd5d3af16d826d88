"""A trace as a page."""

import math
from collections.abc import Mapping, Sequence

from reports.pages.charts import Mark, Series, Shape, bar, chart, linear_axis, log_axis
from reports.pages.findings import finding_cards, mending, unit_link
from reports.pages.markup import Child, Markup, tag
from reports.pages.shell import (
    Cell,
    Column,
    banner,
    bullet_section,
    definitions,
    folded,
    long_table,
    page,
    remark,
    section,
    table,
)
from reports.pages.unit import unit_details
from reports.records.trace import Measured, TraceReport, UnitReport
from reports.text import BROKEN, count, error_or_mark, figure, number
from reports.wording.names import shorten
from reports.wording.trace import (
    IMPACT,
    LOCAL_MEASURES,
    STEPS_TITLE,
    finding_numbers,
    gain_remark,
    impact_basis,
    legend,
    origin,
    output_table,
    pooling_remark,
    step_table,
    unaligned_line,
)
from reports.wording.verdict import severity, verdict_of

_DEPTH_SERIES: dict[str, Shape] = {"emulated": "ring", "target": "dot", "cumulative": "line"}
_UNIT_COLUMNS = (
    Column("rank", rising=True),
    Column("unit", words=True),
    Column("op", words=True),
    Column("order", rising=True),
    Column("impact"),
    Column("n"),
)
_OUTPUTS = 8
_BLOCKS = 15
_STEPS = 64
_NAME_WIDTH = 44


def trace_page(report: TraceReport) -> str:
    verdict, made = verdict_of(report), report.provenance
    subject = f"{made.model} → {made.target or made.recipe}"
    headings, rows, remarks = output_table(report, _OUTPUTS)
    keys = {unit.name: key for key, unit in enumerate(report.units)}
    labels = shorten(keys, _NAME_WIDTH)
    return page(
        f"{verdict.title}: {subject}",
        banner(
            verdict.level,
            verdict.title,
            subject,
            tag("p", verdict.summary),
            remark(verdict.source),
            tag("p", tag("b", verdict.hidden)) if verdict.hidden else None,
            table(headings, rows) if rows else None,
            map(remark, remarks),
            mending(report),
        ),
        section("Findings", finding_cards(report, keys, labels)),
        bullet_section("Warnings", report.warnings),
        (_impact_chart(report), _depth_chart(report), _blocks(report, keys), _units(report, labels))
        if report.units
        else None,
        section(STEPS_TITLE, table(*step_table(report, _STEPS))) if report.steps else None,
        bullet_section("Notes", report.notes),
        bullet_section("Not aligned", [unaligned_line(entry, None) for entry in report.unaligned]),
        section("Made from", definitions(origin(report))),
        tag("dialog", id="unit", aria_label="One unit"),
        scripts=["unit.js"],
        data=[unit_details(report, unit) for unit in report.units],
    )


def _impact_size(row: Measured) -> float | None:
    return math.inf if row.impact_missing in BROKEN else row.impact


def _impact_text(row: Measured) -> str:
    return error_or_mark(row.impact, row.impact_missing)


def _along_depth(report: TraceReport, series: Sequence[Series], title: str, level: tuple[str, float] | None) -> Markup:
    values = [mark.y for one in series for mark in one.marks] + ([level[1]] if level else [])
    depth = linear_axis("unit, in execution order", [1, len(report.units)], least_step=1)
    return chart(series, depth, log_axis(title, values), level=level)


def _impact_chart(report: TraceReport) -> Markup | None:
    found = finding_numbers(report)
    marks = [
        Mark(key + 1, size, f"{unit.name}: {_impact_text(unit)}", str(found.get(unit.name, "")), key)
        for key, unit in enumerate(report.units)
        if (size := _impact_size(unit))
    ]
    if not marks:
        return None
    level = (f"tolerance {number(report.tolerance)}", report.tolerance)
    return section(
        "Impact along the model",
        remark(f"{IMPACT.format(noun='unit')} Numbers refer to the findings. Click a unit for its details."),
        _along_depth(report, [Series("impact", "stem", marks)], "impact", level),
    )


def _depth_chart(report: TraceReport) -> Markup | None:
    series = []
    for measure, shape in _DEPTH_SERIES.items():
        marks = [
            Mark(key + 1, size, f"{unit.name}: {measure} {figure(found, 'rel_l2')}", key=key)
            for key, unit in enumerate(report.units)
            if (found := getattr(unit, measure)) and (size := severity(found))
        ]
        if marks:
            series.append(Series(measure, shape, marks))
    if not series:
        return None
    return section(
        "Error along the model",
        remark(
            "Emulated is what the format must cost and target what it does cost, both on FP32 inputs: a dot outside "
            "its ring points to the runtime or the graph. Cumulative error builds up as the model runs freely. "
            "Errors of exactly 0 are left out."
        ),
        _along_depth(report, series, "rel-L2", None),
    )


def _blocks(report: TraceReport, keys: Mapping[str, int]) -> Markup | None:
    """Measured blocks have an impact of their own. Other groups of units show their largest."""
    units = {unit.name: unit for unit in report.units}
    measured = {block.name: block for block in report.blocks}
    groups = {block.name: [units[name] for name in block.units if name in units] for block in report.blocks}
    for unit in report.units:
        if unit.block and unit.block not in measured:
            groups.setdefault(unit.block, []).append(unit)
    leaders: dict[str, Measured] = {
        name: measured.get(name) or min(members, key=lambda unit: unit.rank) for name, members in groups.items()
    }
    if not leaders:
        return None
    sizes = [_impact_size(row) or 0 for row in (*leaders.values(), *report.units)]
    longest = max((size for size in sizes if size < math.inf), default=0) or 1

    def line(name: Child, row: Measured) -> tuple[Child, ...]:
        return (
            tag("span", name),
            bar((_impact_size(row) or 0) / longest),
            tag("span", _impact_text(row), class_="figure"),
        )

    def block(name: str) -> Markup:
        basis = f"as a whole on {count(measured[name].samples, 'sample')}" if name in measured else "its largest unit"
        label = (tag("code", name), " ", tag("small", f"{count(len(groups[name]), 'unit')}, {basis}"))
        members = sorted(groups[name], key=lambda unit: unit.rank)
        lines = (tag("div", line(unit_link(unit.name, keys[unit.name]), unit)) for unit in members)
        return tag("details", tag("summary", line(label, leaders[name])), lines, class_="block")

    blocks = [block(name) for name in sorted(leaders, key=lambda name: -(_impact_size(leaders[name]) or 0))]
    return section("Impact by block", folded(blocks, _BLOCKS, "block"))


def _units(report: TraceReport, labels: Mapping[str, str]) -> Markup:
    found = finding_numbers(report)
    columns = {
        Column(label, heading, rising=name == "pcc"): (measure, name)
        for measure, heading in (LOCAL_MEASURES | {"cumulative": "cumulative"}).items()
        if any(getattr(unit, measure) for unit in report.units)
        for name, label in (("rel_l2", "rel-L2"), ("pcc", "PCC"))[: 1 if measure == "cumulative" else 2]
    }
    rows = [
        [
            Cell(str(unit.rank), unit.rank),
            Cell((unit_link(unit.name, key, labels[unit.name]), _unit_tags(report, unit, found))),
            Cell(unit.op),
            Cell(str(key + 1), key),
            Cell(tag("b", _impact_text(unit)), _impact_size(unit)),
            Cell(str(unit.impact_samples), unit.impact_samples),
            *(_figure_cell(unit, measure, name) for measure, name in columns.values()),
        ]
        for key, unit in sorted(enumerate(report.units), key=lambda entry: entry[1].rank)
    ]
    marks = legend(cell.content for row in rows for cell in row[3:] if isinstance(cell.content, str))
    return section(
        "Units",
        long_table([*_UNIT_COLUMNS, *columns], rows),
        remark(f"{IMPACT.format(noun='unit')} {impact_basis(report.units, report.samples)} {marks}"),
        remark(pooling_remark(sorted(report.units, key=lambda unit: unit.rank), report.tolerance)),
    )


def _unit_tags(report: TraceReport, unit: UnitReport, found: Mapping[str, int]) -> list[Child]:
    cause = report.findings[found[unit.name] - 1].cause if unit.name in found else None
    return [(" ", tag("span", text, class_="tag")) for text in (cause, gain_remark(unit)) if text]


def _figure_cell(unit: UnitReport, measure: str, name: str) -> Cell:
    comparison = getattr(unit, measure)
    if comparison is None:
        return Cell(figure(None, name))
    return Cell(figure(comparison, name), severity(comparison) if name == "rel_l2" else getattr(comparison, name))
