"""The table of a trace's units or blocks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from reports.document import Block, Column, Inline, Name, Paragraph, Span, Table, Value
from reports.layouts.parts import (
    cell,
    impact_caption,
    legend,
    metric_cell,
    metric_column,
    section,
    sentences,
    with_lists,
)
from reports.records.measures import BROKEN, Comparison
from reports.records.trace import Measured, TraceReport, UnitReport, finding_numbers
from reports.text import MEASURE_NAMES, abridged, count, number
from reports.view import View, leading, matching, other_names

_LOCAL_MEASURES = {"emulated": "emulated", "target": "target", "target_vs_emulated": "target vs emu"}
_COLUMNS = (
    "With FP32 inputs to each unit, 'emulated' is the error of the format alone, and 'target vs emu' is what the "
    "runtime adds. Cumulative error, where shown, includes that of earlier units."
)


def ranking(report: TraceReport, view: View) -> Block:
    noun = "block" if view.blocks else "unit"
    candidates = matching(report, view)
    rows = leading(candidates, view)
    filtered = "" if view.pattern is None else f" matching '{view.pattern}'"
    if not rows:
        advice = " `tracer trace --block PATTERN` measures some." if view.blocks and not report.blocks else ""
        return Paragraph(f"This report has no {noun}s{filtered}.{advice}")
    # Without the model no impact can be measured.
    is_measured = any(unit.impact is not None or unit.impact_missing in BROKEN for unit in report.units)
    title, ranked_by = count(len(candidates), noun) + filtered, "by impact" if is_measured else "by error"
    if len(rows) < len(candidates):
        title = f"Top {len(rows):,} of {title} {ranked_by}{'' if view.order == 'impact' else ', in execution order'}"
    else:
        title += f" {ranked_by}" if view.order == "impact" else " in execution order"
    columns = list(_columns(report, rows, view))
    marks = legend(column for column in columns if not (column.optional and view.form == "terminal"))
    caption = sentences(
        impact_caption(noun, report.impact_measure),
        _other_measures(rows, report),
        _impact_basis(rows, report.samples),
        _COLUMNS if any(row.target_vs_emulated for row in rows) else "",
        "" if view.blocks else _unit_basis(report),
        _pooling(rows, report),
        marks,
    )
    keywords, remarks = [" ".join(other_names(row)) for row in rows], list(map(_gain_remark, rows))
    return section(title, Table(columns, with_lists(caption, view), remarks, keywords, long=True))


def _other_measures(rows: Sequence[Measured], report: TraceReport) -> str:
    others = [row for row in rows if row.impact and row.impact_measure != report.impact_measure]
    if not others:
        return ""
    ranks = abridged([str(row.rank) for row in others], 8)
    names = " or ".join(dict.fromkeys(MEASURE_NAMES[row.impact_measure] for row in others))
    return f"In rows {ranks} it is the {names} of another output."


def impact_cell(row: Measured) -> Value:
    found = cell(row.impact, row.impact_missing)
    if row.impact_estimated:
        return replace(found, text=f"~{found.text}")
    return replace(found, tone=found.tone or "strong")


def _columns(report: TraceReport, rows: Sequence[Measured], view: View) -> Iterator[Column]:
    found = {} if view.blocks else finding_numbers(report)

    def name(row: Measured) -> Inline:
        if row.name in found and view.is_page:
            return Name(row.name, unit=True), " ", Span(report.findings[found[row.name] - 1].cause, "tag")
        return Name(row.name, "strong" if row.name in found else "", unit=True)

    everyone = [row.name for row in (report.blocks if view.blocks else report.units)]
    yield Column("#", [Value(str(row.rank), row.rank) for row in rows], rising=True)
    yield Column("block" if view.blocks else "unit", [name(row) for row in rows], words=True, units=everyone)
    yield Column("impact", [impact_cell(row) for row in rows])
    if len({row.impact_samples for row in rows} - {0}) > 1:
        yield Column("n", [Value(str(row.impact_samples or ""), row.impact_samples) for row in rows])
    for measure, group in _LOCAL_MEASURES.items():
        if any(getattr(row, measure) for row in rows):
            for metric in ("rel_l2", "pcc"):
                yield metric_column(metric, [metric_cell(getattr(row, measure), metric) for row in rows], group)
    if any(row.cumulative for row in rows):
        cells = [metric_cell(row.cumulative, "rel_l2") for row in rows]
        yield metric_column("rel_l2", cells, "cumul." if view.form == "terminal" else "cumulative", optional=True)
    if view.is_page:
        order = {name: place for place, name in enumerate(everyone, 1)}
        yield Column("order", [Value(str(order[row.name]), order[row.name]) for row in rows], rising=True)
    elif any(row.name in found for row in rows):
        yield Column("finding", [str(found.get(row.name, "")) for row in rows], optional=True)
    if not view.blocks:
        yield Column("op", [row.op for row in rows if isinstance(row, UnitReport)], words=True, optional=True)


def telling_gain(comparison: Comparison | None) -> str | None:
    """The gain, where it is most of the error and PCC, which cannot see it, looks fine."""
    if comparison is None or comparison.gain is None or comparison.rel_l2 is None:
        return None
    offset = abs(comparison.gain - 1)
    looks_fine = (comparison.pcc or comparison.cosine or 0) >= 0.99
    return number(comparison.gain, 4) if looks_fine and offset >= max(0.005, 0.8 * comparison.rel_l2) else None


def _gain_remark(row: Measured) -> Inline:
    for measure, comparison in (("target", row.target), ("emulated", row.emulated)):
        if gain := telling_gain(comparison):
            return Span(f"{measure} gain {gain}: an error of scale, which PCC cannot see", "warn")
    return ""


def _pooling(rows: Sequence[Measured], report: TraceReport) -> str:
    """Explains rows with a large impact whose own metrics look perfect."""
    ranks = [
        str(row.rank)
        for row in rows
        if (row.task_error or row.impact or 0) > report.tolerance
        and (local := row.target or row.emulated)
        and local.rel_l2 is not None
        and local.rel_l2 < 0.01
        and any((channel.rel_l2 or 0) >= 0.5 for channel in local.worst_channels)
    ]
    where = f"rank{'s' if len(ranks) > 1 else ''} {', '.join(ranks)}"
    return f"At {where}, rel-L2 and PCC look fine but hide channels that are off by half or more." if ranks else ""


def _unit_basis(report: TraceReport) -> str:
    if report.unit_samples in (None, report.samples):
        return ""
    return (
        f"The units' own errors are from {report.unit_samples:,} samples, the worst at the outputs and some random "
        "ones; --exact takes all."
    )


def _impact_basis(rows: Sequence[Measured], samples: int) -> str:
    """On how many samples these rows' impact was measured."""
    if estimated := [row for row in rows if row.impact_estimated]:
        measured = _impact_basis([row for row in rows if not row.impact_estimated], samples)
        basis = count(estimated[0].impact_samples, "sample")
        return sentences(measured, f'"~": estimated from gradients on {basis}; --exact measures it.')
    sizes = sorted({row.impact_samples for row in rows if row.impact_samples})
    if not sizes:
        return ""
    if len(sizes) > 1:
        return f"It was measured on {sizes[0]:,} to {sizes[-1]:,} of the {samples:,} samples (n)."
    if sizes[0] == samples:
        return f"It was measured on {'all ' if samples > 1 else ''}{count(samples, 'sample')}."
    return f"It was measured on {sizes[0]:,} of the {samples:,} samples."
