"""`tracer extract`."""

import sys
from typing import Annotated

import typer

import tracer
from tracer.cli import groups, options


def extract(
    model: options.Model,
    *,
    unit: Annotated[str, typer.Option("--unit", metavar="NAME", help="The unit, as a trace names it.")],
    output: Annotated[str, typer.Option("--output", "-o", metavar="DIR", help="A folder that is new or empty.")],
    target: Annotated[
        str | None, typer.Option("--target", metavar="FILE", help="The low-precision .onnx file.")
    ] = None,
    recipe: options.Recipe = None,
    inputs: groups.Inputs,
    sessions: groups.Sessions,
) -> None:
    """Save one unit with its worst sample, for a bug report.

    \b
    Example:
      tracer extract float.onnx --target int8.onnx --data inputs.npz --unit conv1 --output bug
    """
    from reports.render.console import write_text
    from reports.text import printable

    folder = groups.forward(tracer.extract, locals(), data=inputs.source(model))
    write_text(f"Wrote {printable(output)}\n\n{(folder / 'README.txt').read_text('utf-8')}", sys.stdout)
