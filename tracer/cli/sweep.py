"""`tracer sweep`."""

import re
import sys
from dataclasses import replace
from typing import Annotated

import typer

import tracer
from tracer.cli import groups, options
from tracer.cli.streams import progress_bar, shown_after
from tracer.core.errors import InputError


def sweep(
    model: options.Model,
    *,
    target: Annotated[
        list[str] | None,
        typer.Option("--target", metavar="FILE", help="Any target of `tracer trace`. Can be repeated."),
    ] = None,
    recipe: Annotated[
        list[str] | None,
        typer.Option(
            "--recipe",
            metavar="RECIPE",
            help="Such as int8:per=tensor. Can be repeated. 'default' adds the default recipes.",
        ),
    ] = None,
    inputs: groups.Inputs,
    batch_size: options.BatchSize = None,
    calibration_data: options.CalibrationData = None,
    judging: groups.Judging,
    meaning: groups.Meaning,
    dump_mode: options.DumpMode = None,
    sessions: groups.Sessions,
    device: options.Device = None,
    strict_fp16: options.StrictFp16 = True,
    latency_batch: Annotated[
        list[str] | None, typer.Option("--latency-batch", metavar="N,N", help="The batch sizes to time (1,64).")
    ] = None,
    no_latency: Annotated[bool, typer.Option("--no-latency", help="Time nothing.")] = False,
    keep: Annotated[str | None, typer.Option("--keep", metavar="DIR", help="Save the models that are built.")] = None,
    wav: Annotated[
        str | None, typer.Option("--wav", metavar="DIR", help="Save each row's audio beside FP32's.")
    ] = None,
    sample_rate: Annotated[
        int | None, typer.Option("--sample-rate", metavar="HZ", help="Of the audio, for --wav.")
    ] = None,
    saving: groups.Saving,
    key: Annotated[
        str | None, typer.Option("--key", metavar="NAME", help="Merge into the --json file under this key.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Show every slow kernel, and each sample's audio.")] = False,
) -> None:
    """Compare recipes and targets for size, speed and accuracy.

    Exits with status 1 if there is a goal, and no low-precision model meets it.

    \b
    Examples:
      tracer sweep float.onnx --data inputs.npz --labels labels.npy --goal "accuracy_drop<=0.01"
      tracer sweep float.onnx --data feeds/ --recipe int8:ops=Conv --recipe fp16 --keep models/
    """
    from tracer.commands.sweeping.merging import check_merge, holds_other_things, merge_report

    files, json = saving.checked(groups.sources(locals())), saving.json
    if key is not None and json is None:
        raise InputError("--key says where in the JSON file the results go. Give --json too.")
    if json is not None and key is None and holds_other_things(json):
        key = "sweep"
        print('The JSON file holds other things, so the results go under its key "sweep".', file=sys.stderr)
    if json is not None and key is not None:
        check_merge(json, key)
    with progress_bar() as progress:
        report = groups.forward(
            tracer.sweep,
            locals(),
            data=inputs.source(model),
            latency=not no_latency,
            latency_batches=_sizes(latency_batch or []),
            progress=progress,
        )
    with shown_after(report, groups.Showing(everything).view()):
        (files if key is None else replace(files, json=None)).write(report)
        if json is not None and key is not None:
            merge_report(report, json, key)
    if not report.met:
        raise typer.Exit(1)


def _sizes(texts: list[str]) -> list[int]:
    words = [word for text in texts for word in re.split(r"[\s,;]+", text.strip())]
    if wrong := [word for word in words if not re.fullmatch(r"[0-9]{1,9}", word)]:
        raise InputError(f"--latency-batch cannot use {wrong[0]!r}. Give whole numbers, as in --latency-batch 1,8.")
    return [int(word) for word in words]
