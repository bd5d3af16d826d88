"""Findings on a terminal."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.text import Text

from reports.diff import FindingChange
from reports.terminal.parts import indented, labelled, plain
from reports.text import count, printable
from reports.trace import RUN, Finding
from reports.wording.names import shorten
from reports.wording.trace import CAUSES, finding_tags, places

_PLACES = 3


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
    remedy, _, command = finding.remedy.partition(RUN)
    details = labelled(
        [("Where", place_lines(finding, in_full)), ("Why", finding.evidence), ("Fix", plain(remedy, "green"))]
    )
    lead = f"{place}. "
    return Group(
        plain(f"{lead}{CAUSES[finding.cause]}", "bold"),
        indented(plain(" · ".join(finding_tags(finding)), "yellow"), len(lead)),
        indented(details, len(lead)),
        *([Text(printable(f"   $ {command}"), "green", no_wrap=True, overflow="ignore")] if command else []),
    )
