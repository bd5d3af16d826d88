"""A plan as Markdown."""

from reports.markdown.parts import bullets, code, code_block, document, prose, table
from reports.records.plan import PlanReport
from reports.text import count
from reports.wording import plan as words

_LIMIT = 40


def plan_markdown(report: PlanReport) -> str:
    _, title, summary = words.verdict(report)
    changes = words.by_impact(report.changes)
    rows = ([code(c.unit), *map(prose, [*words.change_cells(c), words.reason(c)])] for c in changes[:_LIMIT])
    parts = [
        f"## {title}",
        f"{code(report.provenance.model)} → {code(report.provenance.target or report.provenance.recipe)}",
        prose(summary),
        _table(words.goal_table(report), [0, 1]),
        prose(" ".join(words.remarks(report))),
        bullets("In the way", report.obstacles),
        _table(words.footprint_table(report), [0]),
    ]
    if changes:
        parts += ["### Changes", table([*words.CHANGE_HEADINGS, "why"], rows, words=[0, 1, 2, 6]), words.CHANGES]
        parts += [f"And {count(len(changes) - _LIMIT, 'more change')}."] * (len(changes) > _LIMIT)
    if len(report.curve) > 1:
        parts += ["### Error against cost", _table(words.curve_table(report), []), prose(words.CURVE)]
    if settings := report.settings:
        parts += ["### Settings", f"For {code(settings.tool)}:", code_block(settings.code.rstrip())]
        parts += [bullets("Where they differ", settings.gaps)]
    return document(*parts, bullets("Warnings", report.warnings), bullets("Notes", report.notes))


def _table(cells: words.Table, text_columns: list[int]) -> str:
    headings, rows = cells
    return table([*map(prose, headings)], ([*map(prose, row)] for row in rows), text_columns)
