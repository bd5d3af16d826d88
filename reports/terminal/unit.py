"""All that a trace knows of one unit or block."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from reports.records.measures import Bin, Distribution, Worst
from reports.records.trace import BlockReport, Measured, PointReport, TraceReport, UnitReport
from reports.terminal.findings import finding_block
from reports.terminal.parts import bullets, commands, indented, labelled, plain, sections, table
from reports.text import error_or_mark, number, percent
from reports.wording.trace import mending_commands
from reports.wording.unit import facts, figure_table, measures_of, point_lines, value_summary

_BAR = 30
_HISTOGRAM_ROWS = 20
_WORST = 5


def unit_screen(report: TraceReport, row: UnitReport | BlockReport) -> RenderableType:
    measures = measures_of(row)
    unit = row if isinstance(row, UnitReport) else None
    findings = {place: found for place, found in enumerate(report.findings, 1) if unit and unit.name in found.units}
    return sections(
        Group(plain(row.name, "bold cyan"), labelled(facts(report, row))),
        *(finding_block(place, finding, False) for place, finding in findings.items()),
        commands(mending_commands([*findings.values()][:1])),
        _figures(row),
        _points(unit.points) if unit else None,
        _values(unit.values) if unit and unit.values else None,
        _worst("Worst channels", {name: found.worst_channels for name, found in measures.items()}),
        _worst("Worst samples", {name: found.worst_samples for name, found in measures.items()}),
        bullets("Notes", row.notes),
    )


def _figures(row: Measured) -> RenderableType:
    headings, rows, remark = figure_table(row)
    return Group(*([table(headings, rows)] if rows else []), *([plain(remark, "dim")] if remark else []))


def _points(points: Sequence[PointReport]) -> RenderableType | None:
    if not points:
        return None
    parts: list[RenderableType] = [Text.assemble(("Rounding points", "bold"), (" (first batch)", "dim"))]
    for point in points:
        parts += [plain(point.tensor, "cyan"), *(indented(plain(line)) for line in point_lines(point))]
    return Group(*parts)


def _values(values: Distribution) -> RenderableType:
    parts: list[RenderableType] = [plain("Golden values", "bold"), plain(value_summary(values))]
    bins = _fewer([entry for entry in values.bins if entry.count > 0])
    if bins:
        most, total = max(entry.count for entry in bins), sum(entry.count for entry in bins)
        grid = table(["from", "to", "share"], [], words=0)
        grid.add_column(no_wrap=True)
        for entry in bins:
            bar = "█" * round(_BAR * entry.count / most) or "▏"
            grid.add_row(number(entry.low), number(entry.high), percent(entry.count / total), plain(bar, "blue"))
        parts.append(grid)
    return Group(*parts)


def _fewer(bins: list[Bin]) -> list[Bin]:
    """Joins the thinnest neighbouring octaves. Zero, the two signs and far outliers stay apart."""
    while len(bins) > _HISTOGRAM_ROWS:
        touching = [
            index
            for index in range(len(bins) - 1)
            if bins[index].low * bins[index + 1].high > 0
            and (bins[index].high == bins[index + 1].low or abs(bins[index].high) < 1)
        ]
        if not touching:
            break
        index = min(touching, key=lambda index: bins[index].count + bins[index + 1].count)
        left, right = bins[index : index + 2]
        bins[index : index + 2] = [Bin(left.low, right.high, left.count + right.count)]
    return bins


def _worst(title: str, by_measure: dict[str, tuple[Worst, ...]]) -> RenderableType | None:
    entries = [
        (name, ", ".join(f"#{entry.index} {error_or_mark(entry.rel_l2, 'not_finite')}" for entry in worst[:_WORST]))
        for name, worst in by_measure.items()
        if any(entry.rel_l2 != 0 for entry in worst)
    ]
    return Group(Text.assemble((title, "bold"), (" (index, rel-L2)", "dim")), labelled(entries)) if entries else None
