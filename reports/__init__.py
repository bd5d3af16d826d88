"""Results: frozen records, their JSON and their forms for people. Runs no model.

The names in `__all__` are public, with their fields and the fields of the records inside them. The modules are not.

`records` hold the data. `layouts` turn a record into a `document`, which `render` draws on a terminal, as a page or as
Markdown. `stored` is the JSON, `rows` the flat tables, and `kinds` joins each record to its layout and its rows.
"""

from reports.junit import to_junit
from reports.kinds import document_of, kind_of
from reports.records.check import CheckReport
from reports.records.diff import DiffReport
from reports.records.plan import PlanReport
from reports.records.record import FORMS, Report
from reports.records.side_by_side import SideBySideReport
from reports.records.sweep import SweepReport
from reports.records.trace import TraceReport
from reports.render.console import plain_text
from reports.render.markdown import to_markdown
from reports.render.page import to_html
from reports.rows import to_csv
from reports.stored import to_json
from reports.view import MARKDOWN, PAGE, View

__all__ = ["CheckReport", "DiffReport", "PlanReport", "Report", "SideBySideReport", "SweepReport", "TraceReport"]

FORMS.update(
    json=to_json,
    junit=to_junit,
    rows=lambda report: kind_of(report).rows(report),
    csv=lambda report: to_csv(report.to_records()),
    text=lambda report: plain_text(document_of(report, View())),
    markdown=lambda report: to_markdown(document_of(report.for_saving(), MARKDOWN)),
    html=lambda report: to_html(document_of(report.for_saving(), PAGE)),
)
