"""The kinds of report. A new kind is a frozen dataclass that inherits Report, its layout, its rows, and a line here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from reports import rows
from reports.document import Document
from reports.layouts import check, diff, plan, side_by_side, sweep, trace
from reports.records.check import CheckReport
from reports.records.diff import DiffReport
from reports.records.plan import PlanReport
from reports.records.record import Report, Row
from reports.records.side_by_side import SideBySideReport
from reports.records.sweep import SweepReport
from reports.records.trace import TraceReport
from reports.view import View


@dataclass(frozen=True)
class Kind:
    name: str  # the JSON's "kind"
    record: type[Report]
    layout: Callable[[Any, View], Document]
    rows: Callable[[Any], list[Row]]


KINDS = (
    Kind("trace", TraceReport, trace.layout, rows.trace_rows),
    Kind("diff", DiffReport, diff.layout, rows.diff_rows),
    Kind("side_by_side", SideBySideReport, side_by_side.layout, rows.side_by_side_rows),
    Kind("plan", PlanReport, plan.layout, rows.plan_rows),
    Kind("sweep", SweepReport, sweep.layout, rows.sweep_rows),
    Kind("check", CheckReport, check.layout, rows.check_rows),
)


def kind_of(report: Report) -> Kind:
    return next(kind for kind in KINDS if isinstance(report, kind.record))


def document_of(report: Report, view: View) -> Document:
    return kind_of(report).layout(report, view)
