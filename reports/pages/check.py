"""A check as a page."""

from reports.pages.markup import Markup, tag
from reports.pages.shell import banner, bullet_section, code_block, definitions, page, section, table
from reports.records.check import CheckReport, CheckResult
from reports.wording.check import COMMANDS, LEVELS, check_notes, check_verdict, details, explained, result_grid
from reports.wording.closeness import made_from


def check_page(report: CheckReport) -> str:
    level, title, summary = check_verdict(report)
    headings, cells = result_grid(report)
    rows = [[(_status(r), " ", tag("code", r.title)), *row] for r, row in zip(report.results, cells, strict=True)]
    return page(
        f"{title}: {report.provenance.model}",
        banner(level, title, report.provenance.model, tag("p", summary), table(["", *headings], rows)),
        map(_details, explained(report)),
        bullet_section("Notes", check_notes(report)),
        section("Made from", definitions(made_from(report.provenance))),
    )


def _status(result: CheckResult) -> Markup:
    return tag("b", result.status, class_=LEVELS[result.status], style="color:var(--level)")


def _details(result: CheckResult) -> Markup:
    lines = (
        (label, code_block(text) if label in COMMANDS else tag("code", text) if label == "Where" else text)
        for label, text in details(result)
    )
    return tag("article", tag("h3", _status(result), " ", result.title), definitions(lines), class_="card")
