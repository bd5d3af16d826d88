"""What every kind of report can do."""

import html
from collections.abc import Callable
from typing import Any

Row = dict[str, str | float | None]

# By form, what writes it. The writers import the records, so the package's __init__ fills this in.
FORMS: dict[str, Callable[[Any], Any]] = {}


class Report:
    """The base of each record that is stored as a file."""

    def for_saving(self) -> "Report":
        """Returns the report without any of the user's data that was not asked for. Only a terminal shows that."""
        return self

    def to_json(self) -> str:
        return FORMS["json"](self)

    def to_html(self) -> str:
        """A whole page that opens offline."""
        return FORMS["html"](self)

    def to_markdown(self) -> str:
        return FORMS["markdown"](self)

    def to_records(self) -> list[Row]:
        """Flat rows, for `pandas.DataFrame(report.to_records())`."""
        return FORMS["rows"](self)

    def to_csv(self) -> str:
        return FORMS["csv"](self)

    def __str__(self) -> str:
        return FORMS["text"](self)

    # A notebook asks for each of these three, and shows the richest that it can.
    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_markdown_(self) -> str:
        return self.to_markdown()

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts" allow="clipboard-write *" style="width:100%;height:720px;border:0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.to_html())}"></iframe>'
