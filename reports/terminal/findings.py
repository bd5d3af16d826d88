"""Findings on a terminal."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.text import Text

from reports.records.diff import FindingChange
from reports.records.trace import Finding, TraceReport
from reports.terminal.parts import indented, labelled, plain, table
from reports.text import count, error_or_mark
from reports.wording.names import shorten
from reports.wording.trace import finding_tags, places

_PLACES = 3
_FIGURES_WIDTH = 23  # blame, impact, the count of further units, and the gaps


@dataclass(frozen=True)
class _Names:
    """On one line if they fit, or else one a line."""

    names: Sequence[str]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        if (together := plain(", ".join(self.names), "cyan")).cell_len <= options.max_width:
            yield together
            return
        for label in shorten(self.names, options.max_width).values():
            yield plain(label, "cyan")


def place_lines(finding: Finding | FindingChange, in_full: bool) -> RenderableType:
    names, left_out = places(finding, None if in_full else _PLACES)
    return Group(_Names(names), *([plain(f"and {count(left_out, 'more unit')}", "dim")] if left_out else []))


def finding_block(place: int, finding: Finding, in_full: bool) -> RenderableType:
    details = labelled(
        [("Where", place_lines(finding, in_full)), ("Why", finding.evidence), ("Fix", plain(finding.advice, "green"))]
    )
    lead = f"{place}. "
    return Group(
        plain(f"{lead}{finding.title}", "bold"),
        indented(plain(" · ".join(finding_tags(finding)), "yellow"), len(lead)),
        indented(details, len(lead)),
    )


@dataclass(frozen=True)
class Overview:
    """A line for each of the first findings. Where their units' names have no room, ranks point into the ranking."""

    report: TraceReport
    limit: int | None

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        findings = self.report.findings[: self.limit]
        titles = [f"{place}. {finding.title}" for place, finding in enumerate(findings, 1)]
        wheres = self._wheres(findings, options.max_width - max(map(len, titles)) - _FIGURES_WIDTH)
        rows = (
            [
                plain(title, "bold"),
                plain(finding.blame, "yellow"),
                plain(error_or_mark(finding.impact, finding.impact_missing)),
                plain(where, "cyan"),
            ]
            for title, finding, where in zip(titles, findings, wheres, strict=True)
        )
        yield table(["finding", "blame", "impact", "where"], rows, words=4)
        if left_out := len(self.report.findings) - len(findings):
            yield plain(f"and {count(left_out, 'more finding')}", "dim")

    def _wheres(self, findings: Sequence[Finding], room: int) -> list[str]:
        ranks = {unit.name: f"#{unit.rank}" for unit in self.report.units}
        labels = shorten(ranks, room)
        if all(cell_len(labels.get(name, name)) <= room for finding in findings for name in finding.units[:1]):
            return [_first(finding.units, labels, 1) for finding in findings]
        return [_first(finding.units, ranks, _PLACES) for finding in findings]


def _first(units: Sequence[str], labels: Mapping[str, str], shown: int) -> str:
    more = f" +{len(units) - shown}" if len(units) > shown else ""
    return ", ".join(labels.get(name, name) for name in units[:shown]) + more
