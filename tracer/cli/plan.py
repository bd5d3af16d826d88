"""`tracer plan`."""

from typing import Annotated

import typer

import tracer
from tracer.cli import groups, options
from tracer.cli.streams import progress_bar, shown_after
from tracer.core.errors import InputError


def plan(
    model: options.Model,
    *,
    target: Annotated[
        str | None, typer.Option("--target", metavar="TARGET", help="The model to fix: an .onnx file, or a callback.")
    ] = None,
    recipe: options.Recipe = None,
    inputs: groups.Inputs,
    judging: groups.Judging,
    meaning: groups.Meaning,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="PATH", help="An .onnx, .gguf or .toml file, or a checkpoint folder."),
    ] = None,
    cost: Annotated[
        str | None,
        typer.Option(
            "--cost",
            metavar="KIND",
            help="What to minimize: latency (default), bytes, or macs in float (default with a target or recipe).",
        ),
    ] = None,
    budget: Annotated[
        str | None,
        typer.Option("--budget", metavar="SIZE", help="Find the least loss within a size, such as 130MB or 4.5bit."),
    ] = None,
    bits: Annotated[
        str | None, typer.Option("--bits", metavar="LIST", help="The widths that a PyTorch layer may get (4,8,16).")
    ] = None,
    imatrix: Annotated[
        str | None, typer.Option("--imatrix", metavar="FILE", help="An importance matrix, for a GGUF model.")
    ] = None,
    remedies: Annotated[
        list[str] | None,
        typer.Option(
            "--remedies",
            metavar="LIST",
            help="Fixes to use: all, or of float, per_channel, range, 16bit, unsigned, int8, dynamic.",
        ),
    ] = None,
    no_portable: Annotated[
        bool, typer.Option("--no-portable", help="Allow int8 weights whose accuracy needs a CPU with VNNI.")
    ] = False,
    keep: Annotated[
        list[str] | None, typer.Option("--keep", metavar="PATTERN", help="Put these units in float. Can be repeated.")
    ] = None,
    keep_low: Annotated[
        list[str] | None,
        typer.Option("--keep-low", metavar="PATTERN", help="Leave these units in low precision. Can be repeated."),
    ] = None,
    time_budget: Annotated[
        str | None,
        typer.Option("--time-budget", metavar="TIME", help="Search this long at most, such as 90 (seconds) or 10m."),
    ] = None,
    save_recipe: Annotated[
        str | None, typer.Option("--save-recipe", metavar="FILE", help="Save the plan as a recipe too.")
    ] = None,
    calibration_data: options.CalibrationData = None,
    batch_size: options.BatchSize = None,
    sessions: groups.Sessions,
    device: options.Device = None,
    saving: groups.Saving,
    everything: Annotated[
        bool, typer.Option("--all", help="Show every change, the cheaper plans, and settings.")
    ] = False,
) -> None:
    """Write the fastest or smallest model that meets your accuracy goal.

    Searches for a mixed-precision model on half of the data, writes it, and measures it on the other half.
    Ctrl-C ends the search and writes the best plan so far.

    \b
    Examples:
      tracer plan float.onnx --data inputs.npz --cost latency --output best.onnx
      tracer plan float.onnx --target int8.onnx --data inputs.npz --goal "agreement>=0.97" --output fixed.onnx
      tracer plan model.py:build --recipe fp16 --data inputs.npz --goal "rel_l2<=0.01" --output plan.toml
      tracer plan model-BF16.gguf --data text.txt --context 512 --budget 4.5bit --output better.gguf
    """
    if output is None:
        raise InputError("There is nowhere to write the result. Give --output fixed.onnx, or for PyTorch plan.toml.")
    files = saving.checked([*groups.sources(locals()), output, save_recipe, imatrix])
    with progress_bar() as progress:
        report = groups.forward(
            tracer.plan,
            locals(),
            data=inputs.source(model),
            goal=judging.goal or (),
            portable=not no_portable,
            progress=progress,
        )
    with shown_after(report, groups.Showing(everything).view()):
        files.write(report)
    if not report.met:
        raise typer.Exit(1)
