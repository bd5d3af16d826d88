"""`tracer check`."""

import os
from typing import Annotated

import typer

import tracer
from tracer.cli import groups, options
from tracer.cli.streams import progress_bar, shown_after
from tracer.core.errors import InputError


def check(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="The FP32 model, or a suite's .toml file.", show_default=False)
    ],
    *,
    target: Annotated[
        str | None,
        typer.Option("--target", metavar="TARGET", help="The low-precision model: any that `tracer trace` takes."),
    ] = None,
    recipe: options.Recipe = None,
    inputs: groups.Inputs,
    batch_size: options.BatchSize = None,
    calibration_data: options.CalibrationData = None,
    judging: groups.Judging,
    meaning: groups.Meaning,
    dump_mode: options.DumpMode = None,
    sessions: groups.Sessions,
    device: options.Device = None,
    strict_fp16: options.StrictFp16 = True,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail if something was not checked, or an xfail now passes.")
    ] = False,
    no_trace: Annotated[bool, typer.Option("--no-trace", help="Do not trace a failure for its cause.")] = False,
    junit: Annotated[str | None, typer.Option("--junit", metavar="FILE", help="Save JUnit XML, for CI.")] = None,
    saving: groups.Saving,
    everything: Annotated[bool, typer.Option("--all", help="Show the goals of checks that pass, too.")] = False,
) -> None:
    """Fail a build if a low-precision model misses its goals.

    Exit status: 0 passed, 1 a check failed, 2 bad input.

    \b
    Examples:
      tracer check float.onnx --target int8.onnx --data inputs.npz --goal "agreement>=0.99"
      tracer check suite.toml --junit results.xml
    """
    from tracer.commands.checking.suites import is_suite, read_suite
    from tracer.core.files import check_output, write_text

    sources = groups.sources(locals())
    if is_suite(model):
        if inputs.random or inputs.shape or inputs.seed is not None:
            raise InputError(f"A suite names its own data. Leave out --random, --shape and --seed with {model}.")
        sources += read_suite(model).paths
    files = saving.checked(sources)
    if junit is not None:
        if os.path.realpath(junit) in (os.path.realpath(path) for path in vars(saving).values() if path):
            raise InputError(f"--junit and another option both name {junit}. Give each a file of its own.")
        check_output(junit, sources)
    with progress_bar() as progress:
        data = inputs.data if is_suite(model) else inputs.source(model)
        report = groups.forward(tracer.check, locals(), data=data, explain=not no_trace, progress=progress)
    with shown_after(report, groups.Showing(everything).view()):
        files.write(report)
        if junit is not None:
            write_text(junit, report.to_junit())
    raise typer.Exit(report.exit_status)
