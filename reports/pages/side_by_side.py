"""Several traces as a page."""

from reports.pages.findings import finding_cards, mending
from reports.pages.markup import Markup, tag
from reports.pages.shell import (
    Cell,
    Column,
    banner,
    bullet_section,
    definitions,
    figure_cell,
    long_table,
    page,
    remark,
    section,
    table,
)
from reports.records.side_by_side import SideBySideReport
from reports.text import count
from reports.view import View
from reports.wording.side_by_side import LEGEND, letter, note_lines, shared_origin, summary_table, unit_table
from reports.wording.verdict import Level, verdict_of

_WORST_FIRST: tuple[Level, ...] = ("bad", "warn", "good")


def side_by_side_page(report: SideBySideReport) -> str:
    level = min((verdict_of(one.trace).level for one in report.configurations), key=_WORST_FIRST.index)
    title, model = (
        f"{count(len(report.configurations), 'configuration')} side by side",
        report.configurations[0].trace.provenance.model,
    )
    return page(
        f"{title}: {model}",
        banner(level, title, model, table(*summary_table(report), words=3)),
        (
            section(f"{letter(position)}: {one.name}", finding_cards(one.trace, {}, {}), mending(one.trace))
            for position, one in enumerate(report.configurations)
            if one.trace.findings
        ),
        section("Units", _units(report), remark(LEGEND)),
        bullet_section("Notes", note_lines(report)),
        section("Made from", definitions(shared_origin(report))),
    )


def _units(report: SideBySideReport) -> Markup:
    (noun, *headings), rows = unit_table(report, View(top=None))
    return long_table(
        [Column(noun, words=True), *map(Column, headings)],
        ([Cell(tag("code", name)), *map(figure_cell, cells)] for name, *cells in rows),
    )
