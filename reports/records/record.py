"""What every kind of report can do."""

import html
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reports.kinds import Kind
    from reports.rows import Row


class Report:
    """The base of each record that is stored as a file. The renderers import the records, so they load late here."""

    def to_json(self) -> str:
        from reports.stored import to_json

        return to_json(self)

    def to_html(self) -> str:
        """A whole page that opens offline."""
        return self._kind().page(self)

    def to_markdown(self) -> str:
        return self._kind().markdown(self)

    def to_records(self) -> "list[Row]":
        """Flat rows, for `pandas.DataFrame(report.to_records())`."""
        return self._kind().rows(self)

    def to_csv(self) -> str:
        from reports.rows import to_csv

        return to_csv(self.to_records())

    def __str__(self) -> str:
        from reports.terminal.console import plain_text
        from reports.view import View

        return plain_text(self._kind().terminal(self, View()))

    # A notebook asks for each of these three, and shows the richest that it can.
    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_markdown_(self) -> str:
        return self.to_markdown()

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts" allow="clipboard-write *" style="width:100%;height:720px;border:0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.to_html())}"></iframe>'

    def _kind(self) -> "Kind":
        from reports.kinds import kind_of

        return kind_of(self)
