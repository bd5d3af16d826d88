"""`tracer show`."""

from typing import Annotated

import typer

import tracer
from tracer.cli import groups, options
from tracer.cli.streams import say_report


def show(
    report: Annotated[str, typer.Argument(metavar="REPORT", help="A file written by --json.", show_default=False)],
    unit: Annotated[
        str | None,
        typer.Option("--unit", metavar="NAME", help="One unit in full: its name, a part of that, a node or a tensor."),
    ] = None,
    html: options.Html = None,
    markdown: options.Markdown = None,
    csv: options.Csv = None,
    netron: options.Netron = None,
    model: Annotated[
        str | None, typer.Option("--model", metavar="FILE", help="For --netron: the FP32 model, if it has moved.")
    ] = None,
    *,
    showing: groups.Showing,
) -> None:
    """Show a saved report, or one unit of it.

    \b
    Examples:
      tracer show report.json --all --order execution
      tracer show report.json --unit layer.4/attention/Add
      tracer show report.json --html report.html
    """
    view = showing.view(unit)
    say_report(groups.forward(tracer.show, locals()), view)
