"""`tracer capture`."""

import sys
from typing import Annotated

import typer

import tracer
from tracer.cli import groups, options
from tracer.cli.streams import progress_bar


def capture(
    model: options.Model,
    *,
    output: Annotated[str, typer.Option("--output", "-o", metavar="DIR", help="A folder that is new or empty.")],
    inputs: groups.Inputs,
    recipe: Annotated[
        str | None, typer.Option("--recipe", metavar="RECIPE", help="Also save this recipe's emulation of each unit.")
    ] = None,
    device: options.Device = None,
) -> None:
    """Save each unit's FP32 inputs and outputs, for a device.

    Run them on another machine. The folder of outputs that comes back is a target of `tracer trace`.

    \b
    Example:
      tracer capture model.py:build --data inputs.npz --samples 4 --output taps
    """
    from reports.render.console import write_text
    from reports.text import count, printable
    from tracer.inputs import read_manifest

    with progress_bar() as progress:
        folder = groups.forward(tracer.capture, locals(), data=inputs.source(model), progress=progress)
    manifest = read_manifest(folder.expanduser())
    size = sum(file.stat().st_size for file in folder.expanduser().rglob("*.npy"))
    example = next(name for unit in manifest.units for name in unit.outputs.values())
    write_text(
        f"Saved {count(len(manifest.units), 'unit')} on {count(len(manifest.samples), 'sample')} in "
        f"{printable(output)} ({size / 1e6:,.1f} MB).\n"
        f"Save the device's results under the names in manifest.json, as in DUMP/0000/{example}. Then trace with\n"
        f"  --target DUMP --dump-mode teacher-forced{f' --samples {inputs.samples}' if inputs.samples else ''}\n",
        sys.stdout,
    )
