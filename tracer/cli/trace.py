"""`tracer trace`."""

from typing import Annotated

import typer

import tracer
from tracer.cli import groups, options
from tracer.cli.streams import progress_bar, shown_after
from tracer.core.errors import InputError


def trace(
    model: options.Model,
    *,
    target: Annotated[
        list[str] | None,
        typer.Option(
            "--target",
            metavar="TARGET",
            help="An .onnx or .gguf file, a quantized Hugging Face folder, a dump folder, or file.py:function for a "
            "module or a callback. Repeat it to compare several.",
        ),
    ] = None,
    recipe: Annotated[
        list[str] | None,
        typer.Option(
            "--recipe",
            metavar="RECIPE",
            help="In place of a target, how to quantize: a name from `tracer recipes`, or a TOML file. "
            "Repeat it to compare several.",
        ),
    ] = None,
    inputs: groups.Inputs,
    batch_size: options.BatchSize = None,
    exact: Annotated[bool, typer.Option("--exact", help="Measure every unit on all samples. Slow.")] = False,
    block: Annotated[
        list[str] | None,
        typer.Option(
            "--block",
            metavar="PATTERN",
            help="Measure each module or name prefix that matches as one block. Can be repeated.",
        ),
    ] = None,
    depth: Annotated[
        int | None,
        typer.Option("--depth", metavar="N", help="Measure each module or name prefix at this depth as one block."),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option("--tolerance", metavar="REL_L2", help="The output error that counts as noise (0.05 at 8 bits)."),
    ] = None,
    calibration_data: options.CalibrationData = None,
    emulate: Annotated[bool, typer.Option("--emulate", help="Only emulate the recipe, and build no target.")] = False,
    dump_mode: options.DumpMode = None,
    sessions: groups.Sessions,
    device: options.Device = None,
    meaning: groups.Meaning,
    scheduler: Annotated[
        str | None, typer.Option("--scheduler", metavar="ADDRESS", help="Spread the work over this Dask cluster.")
    ] = None,
    saving: groups.Saving,
    netron: options.Netron = None,
    showing: groups.Showing,
) -> None:
    """Find where accuracy is lost, and why.

    A sensitivity analysis: compares each unit (a node, fused group or module) in low precision with FP32, and ranks
    the units by their impact on the outputs.

    \b
    Examples:
      tracer trace float.onnx --target int8.onnx --data inputs.npz
      tracer trace float.onnx --recipe fp16 --data feeds/ --json report.json
      tracer trace model.py:build --target device.py:run --recipe bf16 --data inputs.npz
    """
    from tracer.inputs import is_capture

    view = showing.view(blocks=bool(block) or depth is not None)
    files = saving.checked(groups.sources(locals()), netron=netron, model=model)
    if netron is not None and max(len(target or ()), len(recipe or ())) > 1:
        raise InputError("--netron holds the metrics of one configuration. Give one --target or --recipe.")
    with progress_bar() as progress:
        report = groups.forward(
            tracer.trace,
            locals(),
            data=inputs.data if is_capture(model) else inputs.source(model),
            target=target[0] if target and len(target) == 1 else target or None,
            recipe=recipe[0] if recipe and len(recipe) == 1 else recipe or None,
            blocks=tuple(block or ()),
            progress=progress,
        )
    with shown_after(report, view):
        files.write(report)
