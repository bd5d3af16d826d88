"""Which part of a report a reader asks for."""

import difflib
import fnmatch
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from reports.errors import ReportError
from reports.names import GAP
from reports.records.trace import BlockReport, Measured, TraceReport, UnitReport
from reports.text import count, printable

DEFAULT_TOP, _MARKDOWN_TOP = 5, 10
_SUGGESTIONS = 8


@dataclass(frozen=True, kw_only=True)
class View:
    top: int | None = DEFAULT_TOP  # None: every row, and no list cut short
    order: Literal["impact", "execution"] = "impact"
    blocks: bool = False
    pattern: str | None = None
    unit: str | None = None  # one unit in full, in place of the report
    form: Literal["terminal", "markdown", "page"] = "terminal"

    @property
    def is_page(self) -> bool:
        return self.form == "page"

    @property
    def is_brief(self) -> bool:
        """A terminal without --all."""
        return self.form == "terminal" and self.top is not None

    def most(self, terminal: int | None, markdown: int = _MARKDOWN_TOP, page: int | None = None) -> int | None:
        """How many entries a list may have in this form, or None for all."""
        return {"terminal": terminal if self.is_brief else None, "markdown": markdown, "page": page}[self.form]


PAGE = View(top=None, form="page")
# Cut short, since a comment on a pull request holds 65,536 characters.
MARKDOWN = View(top=_MARKDOWN_TOP, form="markdown")


def matching(report: TraceReport, view: View) -> list[Measured]:
    """The units or blocks that pass the view's filter, in execution order."""
    rows: Sequence[Measured] = report.blocks if view.blocks else report.units
    if view.pattern is None:
        return list(rows)
    found = _finder(view.pattern)
    return [row for row in rows if found(row.name) or any(map(found, other_names(row, with_op=True)))]


def leading(rows: Sequence[Measured], view: View) -> list[Measured]:
    """The rows with most impact, in the view's order."""
    ranked = sorted(range(len(rows)), key=lambda index: rows[index].rank)[: view.top]
    return [rows[index] for index in (ranked if view.order == "impact" else sorted(ranked))]


def find_unit(report: TraceReport, wanted: str) -> UnitReport | BlockReport:
    """The one unit or block with this name, node or tensor, or with it as a part of its name."""
    rows: list[UnitReport | BlockReport] = [*report.units, *report.blocks]
    found, ends = _finder(wanted), _finder(wanted, at_end=True)
    tests: list[Callable[[Measured], bool]] = [
        lambda row: wanted in (row.name, printable(row.name)),
        lambda row: wanted in other_names(row),
        lambda row: ends(row.name),
        lambda row: found(row.name),
        lambda row: any(map(found, other_names(row))),
    ]
    for index, test in enumerate(tests):
        hits = [row for row in rows if test(row)]
        if len(hits) == 1 or (hits and index == 0):
            return hits[0]
        if hits:
            names = [row.name for row in sorted(hits, key=lambda row: row.rank)]
            raise ReportError(f"{wanted!r} fits {count(len(hits), 'unit')}. Name one of them:{_listed(names)}")
    # By the name's end, since what users type leaves out the long prefix.
    tails = {row.name[-len(wanted) - 4 :].casefold(): row.name for row in reversed(rows)}
    close = [tails[tail] for tail in difflib.get_close_matches(wanted.casefold(), tails, n=3)]
    advice = f"The nearest are:{_listed(close)}" if close else "--all lists the units."
    raise ReportError(f"No unit, node or tensor is called {wanted!r}. {advice}")


def _finder(pattern: str, at_end: bool = False) -> Callable[[str], bool]:
    """Looks for a pattern in any letter case. Brackets are literal, since names hold them."""
    glob = "*" + pattern.replace("[", "[[]").replace(GAP, "*") + ("" if at_end else "*")
    expression = re.compile(fnmatch.translate(glob), re.IGNORECASE)
    return lambda name: expression.match(name) is not None


def other_names(row: Measured, with_op: bool = False) -> tuple[str, ...]:
    if not isinstance(row, UnitReport):
        return ()
    weights = (point.tensor for point in row.points if point.role in ("weight", "bias"))
    return (*row.nodes, *row.tensors, *weights, *([row.op] if with_op else []))


def _listed(names: Sequence[str]) -> str:
    more = f"\n  and {len(names) - _SUGGESTIONS} more; --filter lists them" if len(names) > _SUGGESTIONS else ""
    return "".join(f"\n  {printable(name)}" for name in names[:_SUGGESTIONS]) + more
