"""One unit's details in the words that every renderer uses."""

from reports.records.measures import Comparison, Distribution
from reports.records.trace import BlockReport, Measured, PointReport, TraceReport, UnitReport
from reports.text import MISSING_WORDS, count, error, figure, number
from reports.wording.trace import FIGURES, MEASURES, legend


def facts(report: TraceReport, row: UnitReport | BlockReport) -> list[tuple[str, str]]:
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
    size = MISSING_WORDS[row.impact_missing or "not_measured"] if row.impact is None else f"rel-L2 {error(row.impact)}"
    at = f" at {row.impact_at}" if row.impact_at else ""
    return size + at + (f", on {count(row.impact_samples, 'sample')}" if row.impact_samples else "")


def measures_of(row: Measured) -> dict[str, Comparison]:
    """Those that were measured, by heading."""
    return {heading: found for name, heading in MEASURES.items() if (found := getattr(row, name))}


def figure_table(row: Measured) -> tuple[list[str], list[list[str]], str]:
    """The headings and rows of a table of all figures, and a remark on those that are missing."""
    measures = measures_of(row)
    if not measures:
        return [], [], "Its error was not measured."
    rows = [[label, *(figure(found, name) for found in measures.values())] for name, label in FIGURES.items()]
    rows.append(["NaN", *(f"{found.nan_count:,}" for found in measures.values())])
    rows.append(["infinite", *(f"{found.inf_count:,}" for found in measures.values())])
    absent = [heading for heading in MEASURES.values() if heading not in measures]
    remarks = [
        legend(cell for cells in rows for cell in cells),
        f"Not measured: {', '.join(absent)}." if absent else "",
    ]
    return ["", *measures], rows, " ".join(filter(None, remarks))


def point_lines(point: PointReport) -> list[str]:
    kind = f"{point.role}, {point.format}" + ("" if point.owned else "; another unit is the reason for it")
    spans = {
        "values": _span(point.low, point.high),
        "grid": _span(point.grid_low, point.grid_high),
        "scale": _span(point.step_low, point.step_high),
    }
    known = " · ".join(f"{label} {span}" for label, span in spans.items() if span)
    return [kind, known] if known else [kind]


def value_summary(values: Distribution) -> str:
    return (
        f"shape {list(values.shape)} · range {_span(values.low, values.high)} · "
        f"mean {number(values.mean)} · std {number(values.std)}"
    )


def _span(low: float | None, high: float | None) -> str:
    if low is None or high is None:
        return ""
    return number(low) if low == high else f"{number(low)} to {number(high)}"
