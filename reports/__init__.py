"""Results: frozen records, their JSON and their renderers. Runs no model.

The names in `__all__` are public, with their fields and the fields of the records inside them. The modules are not.

The records lie at the top of the package. `wording` turns them into sentences and cells, which `terminal`, `pages`
and `markdown` lay out. `stored` is their JSON, `rows` their tables, and `kinds` joins each record to its forms.
"""

from reports.records.check import CheckReport
from reports.records.diff import DiffReport
from reports.records.plan import PlanReport
from reports.records.record import Report
from reports.records.side_by_side import SideBySideReport
from reports.records.sweep import SweepReport
from reports.records.trace import TraceReport

__all__ = ["CheckReport", "DiffReport", "PlanReport", "Report", "SideBySideReport", "SweepReport", "TraceReport"]
