"""`tracer show` and `diff`, which work on stored reports."""

from typing import Annotated, Any

import typer

import tracer
from tracer.cli.options import argument, takes
from tracer.cli.streams import SHOWING, say_report, view_of
from tracer.core.options import COMMON, Option


@takes(
    unit=Option("NAME", "One unit in full: its name, a part of that, a node or a tensor.", str, COMMON),
    model=Option("FILE", "For --netron: the FP32 model, if it has moved."),
    **SHOWING,
)
def show(report: Annotated[str, argument("REPORT", "A file written by --json.")], **options: Any) -> None:
    """Show a saved report, or one unit of it.

    \b
    Examples:
      tracer show report.json --all --order execution
      tracer show report.json --unit layer.4/attention/Add
      tracer show report.json --html report.html
    """
    view = view_of(options)
    say_report(tracer.show(report, **options), view)


@takes(
    threshold=Option("SHARE", "The share by which an output's error may grow (0.1).", float),
    all=SHOWING["all"],
    top=SHOWING["top"],
)
def diff(
    before: Annotated[str, argument("BEFORE", "The earlier trace, as written by --json.")],
    after: Annotated[str, argument("AFTER", "The later one.")],
    **options: Any,
) -> None:
    """Show what got better or worse between two traces.

    Exits with status 1 if an output's error grew past the threshold, or if there is a new finding and no output
    got better.

    \b
    Example:
      tracer diff before.json after.json --threshold 0.25
    """
    view = view_of(options)
    say_report(report := tracer.diff(before, after, **options), view)
    raise typer.Exit(bool(report.regressions))
