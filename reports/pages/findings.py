"""Findings on a page."""

from collections.abc import Mapping

from reports.pages.markup import Child, Markup, tag
from reports.pages.shell import commands, definitions, folded
from reports.records.trace import Finding, TraceReport
from reports.wording.trace import finding_tags, mending_commands, no_findings

_FINDINGS = 5
_PLACES = 8


def finding_cards(report: TraceReport, keys: Mapping[str, int], labels: Mapping[str, str]) -> Child:
    """A unit in `keys` opens its panel, and is called by its label."""
    cards = [_card(place, finding, keys, labels) for place, finding in enumerate(report.findings, 1)]
    return folded(cards, _FINDINGS, "finding") or tag("p", no_findings(report))


def mending(report: TraceReport) -> Child:
    return folded(commands(mending_commands(report.findings)), 1, "command")


def unit_link(name: str, key: int | None, label: str | None = None) -> Markup:
    if key is None:
        return tag("code", name)
    return tag("button", label or name, type="button", class_="name", data_key=key, title=name if label else None)


def _card(place: int, finding: Finding, keys: Mapping[str, int], labels: Mapping[str, str]) -> Markup:
    links = [(unit_link(name, keys.get(name), labels.get(name)), " ") for name in finding.units]
    where = tag("div", folded(links, _PLACES, "unit"), class_="places")
    return tag(
        "article",
        tag(
            "h3",
            f"{place}. {finding.title} ",
            (tag("span", text, class_="tag") for text in finding_tags(finding)),
        ),
        definitions([("Where", where), ("Why", finding.evidence), ("Fix", tag("span", finding.advice, class_="fix"))]),
        class_="card",
    )
