"""Several traces as a page."""

from reports.pages.shell import bullet_section, definitions, page, remark, section, table
from reports.side_by_side import SideBySideReport
from reports.view import View
from reports.wording.side_by_side import (
    LEGEND,
    finding_lines,
    note_lines,
    shared_origin,
    summary_table,
    unit_table,
)


def side_by_side_page(report: SideBySideReport) -> str:
    return page(
        "Side by side",
        section("Side by side", table(*summary_table(report))),
        bullet_section("Findings", finding_lines(report)),
        section("Units", remark(LEGEND), table(*unit_table(report, View(top=None)))),
        bullet_section("Notes", note_lines(report)),
        section("Made from", definitions(shared_origin(report))),
    )
