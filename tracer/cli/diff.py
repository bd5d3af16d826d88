"""`tracer diff`."""

from typing import Annotated

import typer

import tracer
from tracer.cli import groups, options
from tracer.cli.streams import say_report


def diff(
    before: Annotated[str, typer.Argument(metavar="BEFORE", help="The earlier trace, as written by --json.")],
    after: Annotated[str, typer.Argument(metavar="AFTER", help="The later one.")],
    threshold: Annotated[
        float | None,
        typer.Option("--threshold", metavar="SHARE", help="The share by which an output's error may grow (0.1)."),
    ] = None,
    *,
    saving: groups.Saving,
    everything: options.All = False,
    top: options.Top = None,
) -> None:
    """Show what got better or worse between two traces.

    Exits with status 1 if an output's error grew past the threshold, or if there is a new finding and no output
    got better.

    \b
    Example:
      tracer diff before.json after.json --threshold 0.25
    """
    view = groups.Showing(everything, top).view()
    files = saving.checked([before, after])
    report = tracer.diff(before, after, threshold=threshold)
    files.write(report)
    say_report(report, view)
    if report.regressions:
        raise typer.Exit(1)
