"""The kinds of report. A new kind is a frozen dataclass that inherits Report, its renderers, and a row here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rich.console import RenderableType

from reports.markdown.check import check_markdown
from reports.markdown.diff import diff_markdown
from reports.markdown.plan import plan_markdown
from reports.markdown.side_by_side import side_by_side_markdown
from reports.markdown.sweep import sweep_markdown
from reports.markdown.trace import trace_markdown
from reports.pages.check import check_page
from reports.pages.diff import diff_page
from reports.pages.plan import plan_page
from reports.pages.side_by_side import side_by_side_page
from reports.pages.sweep import sweep_page
from reports.pages.trace import trace_page
from reports.records.check import CheckReport
from reports.records.diff import DiffReport
from reports.records.plan import PlanReport
from reports.records.record import Report
from reports.records.side_by_side import SideBySideReport
from reports.records.sweep import SweepReport
from reports.records.trace import TraceReport
from reports.rows import Row, check_rows, diff_rows, plan_rows, side_by_side_rows, sweep_rows, trace_rows
from reports.terminal.check import check_screen
from reports.terminal.diff import diff_screen
from reports.terminal.plan import plan_screen
from reports.terminal.side_by_side import side_by_side_screen
from reports.terminal.sweep import sweep_screen
from reports.terminal.trace import trace_screen
from reports.view import View


@dataclass(frozen=True)
class Kind:
    name: str  # the JSON's "kind"
    record: type[Report]
    terminal: Callable[[Any, View], RenderableType]
    rows: Callable[[Any], list[Row]]
    markdown: Callable[[Any], str]
    page: Callable[[Any], str]


KINDS = (
    Kind("trace", TraceReport, trace_screen, trace_rows, trace_markdown, trace_page),
    Kind("diff", DiffReport, diff_screen, diff_rows, diff_markdown, diff_page),
    Kind(
        "side_by_side",
        SideBySideReport,
        side_by_side_screen,
        side_by_side_rows,
        side_by_side_markdown,
        side_by_side_page,
    ),
    Kind("plan", PlanReport, plan_screen, plan_rows, plan_markdown, plan_page),
    Kind("sweep", SweepReport, sweep_screen, sweep_rows, sweep_markdown, sweep_page),
    Kind("check", CheckReport, check_screen, check_rows, check_markdown, check_page),
)


def kind_of(report: Report) -> Kind:
    return next(kind for kind in KINDS if isinstance(report, kind.record))
