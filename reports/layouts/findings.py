"""Findings, wherever they are shown."""

from collections.abc import Sequence

from reports.document import Block, Card, Code, Column, Facts, Name, Span, Table, Units
from reports.layouts.parts import and_more, cell, folded, more
from reports.names import join_numbered
from reports.records.diff import FindingChange
from reports.records.trace import Finding, TraceReport
from reports.text import MEASURE_NAMES, error
from reports.view import View

_FINDINGS = 3
_PLACES = 3
_ONE_LINE = 60
_BREAKAGES = {"not_finite": "an output gets NaN or infinity", "shape_mismatch": "an output changes shape"}


def finding_tags(finding: Finding) -> list[str]:
    """The cause, who is to blame, and the impact."""
    tags = [finding.cause, "blame not known" if finding.blame == "unknown" else f"the {finding.blame} is to blame"]
    if finding.impact is not None:
        measure = "" if finding.impact_measure == "rel_l2" else f" ({MEASURE_NAMES[finding.impact_measure]})"
        tags.append(f"impact {error(finding.impact)}{measure}")
    elif finding.impact_missing in _BREAKAGES:
        tags.append(_BREAKAGES[finding.impact_missing])
    return tags


def places(finding: Finding | FindingChange, view: View) -> Units:
    """The finding's units. Where they are many, those that differ in one number are joined."""
    if view.is_page or len(", ".join(finding.units)) <= _ONE_LINE:
        return Units(finding.units)
    # Where an overflow arises must not vanish into a range of layers.
    apart = 1 if finding.cause == "overflow" else 0
    joined = join_numbered(finding.units[:apart]) + join_numbered(finding.units[apart:])
    shown = joined[: view.most(_PLACES)]
    left_out = sum(size for _, size in joined[len(shown) :])
    return Units([text for text, _ in shown], and_more(f"{left_out:,} more", view) if left_out else "")


def finding_facts(finding: Finding, view: View) -> Facts:
    where = places(finding, view) if finding.units else "not known"
    return Facts([("Where", where), ("Why", finding.evidence), ("Fix", Span(finding.advice, "good"))])


def finding_card(place: int, finding: Finding, view: View) -> Card:
    return Card(f"{place}. {finding.title}", [finding_facts(finding, view)], finding_tags(finding))


def finding_cards(findings: Sequence[Finding], view: View) -> list[Block]:
    cards = [finding_card(place, finding, view) for place, finding in enumerate(findings[: view.most(_FINDINGS)], 1)]
    return [*folded(cards, 5, "finding", view), more(len(findings) - len(cards), "finding", view)]


def fix_commands(findings: Sequence[Finding], view: View) -> list[Block]:
    """The command of each finding that is shown. One that several share is given once."""
    served: dict[str, list[int]] = {}
    limit = view.most(_FINDINGS) or len(findings)
    for place, finding in enumerate(findings, 1):
        if finding.command and (finding.command in served or place <= limit):
            served.setdefault(finding.command, []).append(place)
    commands = [Code([command], _fix_title(numbers, len(findings))) for command, numbers in served.items()]
    return folded(commands, 1, "command", view)


def _fix_title(numbers: Sequence[int], findings: int) -> str:
    if len(numbers) == findings:
        return "To fix it"
    return f"To fix finding{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers))}"


def overview(report: TraceReport, view: View) -> list[Block]:
    """A line for each of the first findings. Where their units' names have no room, ranks point into the ranking."""
    findings = report.findings[: view.most(8)]
    ranks = {unit.name: f"#{unit.rank}" for unit in report.units}

    def rest(finding: Finding, shown: int) -> str:
        return f" +{len(finding.units) - shown}" if len(finding.units) > shown else ""

    where = Column(
        "where",
        [
            (*(Name(name, unit=True) for name in one.units[:1]), rest(one, 1) if one.units else "not known")
            for one in findings
        ],
        words=True,
        units=[*ranks, *(name for one in findings for name in one.units[:1])],
        brief=[", ".join(ranks.get(n, n) for n in one.units[:_PLACES]) + rest(one, _PLACES) for one in findings],
    )
    columns = [
        Column("finding", [Span(f"{at}. {one.title}", "strong") for at, one in enumerate(findings, 1)], words=True),
        Column("blame", [Span(one.blame, "warn") for one in findings], words=True),
        Column("impact", [cell(one.impact, one.impact_missing) for one in findings]),
    ]
    return [Table([*columns, where]), more(len(report.findings) - len(findings), "finding", view)]
