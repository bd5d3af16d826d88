"""A plan as a page."""

from reports.pages.charts import Mark, Series, chart, linear_axis, log_axis
from reports.pages.markup import Child, tag
from reports.pages.shell import (
    Cell,
    Column,
    banner,
    bullet_section,
    code_block,
    definitions,
    long_table,
    page,
    remark,
    section,
    table,
)
from reports.records.plan import Change, CurvePoint, PlanReport
from reports.text import count
from reports.wording import plan as words
from reports.wording.names import GAP, shorten
from reports.wording.trace import origin

_NAME_WIDTH = 36
_COLUMNS = (
    *(Column(heading, words=at < 3) for at, heading in enumerate(words.CHANGE_HEADINGS)),
    Column("why", words=True),
)


def plan_page(report: PlanReport) -> str:
    level, title, summary = words.verdict(report)
    subject = f"{report.provenance.model} → {report.provenance.target or report.provenance.recipe}"
    labels = shorten((change.unit for change in report.changes), _NAME_WIDTH)
    changes = long_table(_COLUMNS, (_cells(change, labels[change.unit]) for change in words.by_impact(report.changes)))
    settings = report.settings
    return page(
        f"{title}: {subject}",
        banner(
            level,
            title,
            subject,
            tag("p", summary),
            table(*words.goal_table(report), words=2),
            map(remark, words.remarks(report)),
        ),
        bullet_section("In the way", report.obstacles),
        bullet_section("Warnings", report.warnings),
        section("Before and after", table(*words.footprint_table(report))),
        _curve(report) if len(report.curve) > 1 else None,
        section("Changes", changes, remark(words.CHANGES)) if report.changes else None,
        section("Recipe", code_block(report.recipe)) if report.recipe else None,
        section("Settings", remark(f"For {settings.tool}"), code_block(settings.code), map(remark, settings.gaps))
        if settings
        else None,
        bullet_section("Notes", report.notes),
        section("Made from", definitions(origin(report))),
    )


def _cells(change: Change, label: str) -> list[Cell]:
    orders = [None, None, change.impact, change.mac_share, change.added_bytes]
    figures = map(Cell, words.change_cells(change), orders)
    return [Cell(tag("code", label, title=change.unit if GAP in label else None)), *figures, Cell(words.reason(change))]


def _curve(report: PlanReport) -> Child:
    def mark(point: CurvePoint) -> Mark:
        names = ", ".join(point.kept[:12]) + (", …" if len(point.kept) > 12 else "")
        return Mark(100 * point.cost, point.error, names or "the target as it is", count(len(point.kept), "unit"))

    marks = [mark(point) for point in report.curve]
    chosen = [Mark(100 * point.cost, point.error) for point in report.curve if point.chosen]
    # The chosen plan may cost more than its error needs, for a margin on other data.
    cheapest = [Mark(one.x, one.y) for one in marks if not any(o.x < one.x and o.y <= one.y for o in marks)]
    main = "multiply-accumulates in float" if report.cost == "macs" else "bytes added"
    picture = chart(
        [
            Series("plans that were run", "dot", marks),
            Series("chosen", "ring", chosen),
            Series("the cheapest for its error", "line", cheapest),
        ],
        linear_axis(f"cost, in % of the FP32 model: mainly {main}", [0, 1.07 * marks[-1].x]),
        log_axis("rel-L2", [one.y for one in marks]),
    )
    return section("Error against cost", picture, table(*words.curve_table(report)), remark(words.CURVE))
