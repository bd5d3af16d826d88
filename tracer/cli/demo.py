"""`tracer demo`."""

import sys
from typing import Annotated

import typer

import tracer
from tracer.cli.streams import progress_bar, say_report

_START = """\
A small transformer that was trained to read handwritten digits, and its int8 form from ONNX Runtime's quantizer.
Every value below is measured now, on this machine.

$ tracer trace float.onnx --target int8.onnx --data inputs.npz

"""
_PLAN = """
$ tracer plan float.onnx --target int8.onnx --data inputs.npz --labels labels.npy \\
      {goals} --cost latency --output fixed.onnx

"""


def demo(
    keep: Annotated[
        str | None, typer.Option("--keep", metavar="DIR", help="Leave the models and the data in this folder.")
    ] = None,
) -> None:
    """Trace a small trained model that int8 breaks, and fix it. Works offline.

    \b
    Example:
      tracer demo --keep demo
    """
    from reports.render.console import write_text
    from reports.view import View

    with progress_bar() as progress:
        traced, planned = tracer.demo(keep, progress=progress)
    write_text(_START, sys.stdout)
    say_report(traced, View())
    write_text(_PLAN.format(goals=" ".join(f'--goal "{one.goal}"' for one in planned.search.goals)), sys.stdout)
    say_report(planned, View())
    if keep is None:
        write_text("\n`tracer demo --keep DIR` leaves these files in DIR, to try the commands on.\n", sys.stdout)
    if not planned.met:
        raise typer.Exit(1)
