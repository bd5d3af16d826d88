"""`tracer trace`, `plan`, `sweep` and `check`."""

import re
from typing import Annotated, Any

import typer

import tracer
from tracer.cli.options import argument, takes
from tracer.cli.streams import SHOWING, run_and_show, view_of
from tracer.core.errors import InputError
from tracer.core.options import COMMON, REPORT, RUNTIME, Option
from tracer.core.request import listed

Model = Annotated[
    str,
    argument("MODEL", "The FP32 model: .onnx, .gguf, .tflite, file.py:function, a Hugging Face folder, or hf:NAME."),
]
DATA = Option(
    "PATH", "Inputs: an .npz, text (.txt, .jsonl, .csv), or a folder of arrays, images or audio.", str, COMMON
)
RECIPE = Option("RECIPE", "How to quantize: a name from `tracer recipes`, or a TOML file.", str, COMMON)
_GOAL = Option("GOAL", 'What must hold, such as "agreement>=0.97".', list, COMMON)
_TARGETS = "An .onnx, .gguf or .tflite file, a quantized Hugging Face folder, a dump folder, or file.py:function."


@takes(
    target=Option("TARGET", _TARGETS, list, COMMON),
    recipe=Option("RECIPE", f"In place of a target. {RECIPE.help}", list, COMMON),
    data=DATA,
    exact=Option("", "Measure every unit on all samples. Slow.", bool),
    block=Option("PATTERN", "Measure each module or name prefix that matches as one block.", list),
    examples=Option("N", "Show the N worst samples. Saved reports then hold their data.", int, REPORT),
    depth=Option("N", "Measure each module or name prefix at this depth as one block.", int),
    scheduler=Option("ADDRESS", "Spread the work over this Dask cluster.", str, RUNTIME),
    **SHOWING,
)
def trace(model: Model, **options: Any) -> None:
    """Find where accuracy is lost, and why.

    A sensitivity analysis: compares each unit (a node, fused group or module) in low precision with FP32, and ranks
    the units by their impact on the outputs.

    \b
    Examples:
      tracer trace float.onnx --target int8.onnx --data inputs.npz
      tracer trace float.onnx --recipe fp16 --data feeds/ --json report.json
      tracer trace model.py:build --target device.py:run --recipe bf16 --data inputs.npz
    """
    view = view_of(options, blocks="block" in options or "depth" in options)
    run_and_show(tracer.trace, view, model, blocks=options.pop("block", ()), **options)


@takes(
    target=Option("TARGET", "The model to fix: an .onnx or .tflite file, or a callback.", str, COMMON),
    recipe=RECIPE,
    data=DATA,
    goal=_GOAL,
    output=Option("PATH", "An .onnx, .gguf, .tflite or .toml file, or a checkpoint folder.", str, COMMON),
    cost=Option("KIND", "What to minimize: latency (the default for integers), bytes, or macs in float.", str, COMMON),
    budget=Option("SIZE", "Find the least loss within a size, such as 130MB or 4.5bit.", str, COMMON),
    remedies=Option(
        "LIST", "Fixes to use: all, or of float, per_channel, range, 16bit, unsigned, int8, dynamic.", list
    ),
    keep=Option("PATTERN", "Put these units in float.", list),
    keep_low=Option("PATTERN", "Leave these units in low precision.", list),
    time_budget=Option("TIME", "Take about this long at most, in all, such as 90 (seconds) or 10m."),
    save_recipe=Option("FILE", "Save the plan as a recipe too."),
    all=Option("", "Show every change, the cheaper plans, and settings.", bool, REPORT),
)
def plan(model: Model, **options: Any) -> None:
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
    if "output" not in options:
        raise InputError("There is nowhere to write the result. Give --output fixed.onnx, or for PyTorch plan.toml.")
    raise typer.Exit(not run_and_show(tracer.plan, view_of(options), model, options.pop("data", None), **options).met)


@takes(
    target=Option("TARGET", _TARGETS, list, COMMON),
    recipe=Option("RECIPE", "Such as int8:per=tensor. 'default' adds the default recipes.", list, COMMON),
    data=DATA,
    goal=_GOAL,
    latency_batch=Option("N,N", "The batch sizes to time (1,64).", list),
    latency=Option("", "Time nothing.", bool, flag="--no-latency"),
    keep=Option("DIR", "Save the models that are built."),
    wav=Option("DIR", "Save each row's audio beside FP32's."),
    sample_rate=Option("HZ", "The audio's sample rate, for --wav.", int),
    all=Option("", "Show every slow kernel, and each sample's audio.", bool, REPORT),
)
def sweep(model: Model, **options: Any) -> None:
    """Compare recipes and targets for size, speed and accuracy.

    Exits with status 1 if there is a goal, and no low-precision model meets it.

    \b
    Examples:
      tracer sweep float.onnx --data inputs.npz --labels labels.npy --goal "accuracy_drop<=0.01"
      tracer sweep float.onnx --data feeds/ --recipe int8:ops=Conv --recipe fp16 --keep models/
    """
    words = [word for text in listed(options.pop("latency_batch", None)) for word in re.split(r"[\s,;]+", text.strip())]
    if wrong := [word for word in words if not re.fullmatch(r"[0-9]{1,9}", word)]:
        raise InputError(f"--latency-batch cannot use {wrong[0]!r}. Give whole numbers, as in --latency-batch 1,8.")
    options["latency_batches"] = list(map(int, words))
    raise typer.Exit(not run_and_show(tracer.sweep, view_of(options), model, options.pop("data", None), **options).met)


@takes(
    target=Option("TARGET", _TARGETS, str, COMMON),
    recipe=RECIPE,
    data=DATA,
    goal=_GOAL,
    allow_incomplete=Option("", "Exit with 0 if nothing failed, though the evidence does not earn a pass.", bool),
    strict=Option("", "Fail if an xfail of a suite now passes.", bool),
    explain=Option("", "Do not trace a failure for its cause.", bool, flag="--no-trace"),
    all=Option("", "Show the goals of checks that pass, too.", bool, REPORT),
)
def check(model: Annotated[str, argument("MODEL", "The FP32 model, or a suite's .toml file.")], **options: Any) -> None:
    """Fail a build if a low-precision model misses its goals.

    Exit status: 0 passed, 1 a check failed or is incomplete, 2 bad input.

    \b
    Examples:
      tracer check float.onnx --target int8.onnx --data inputs.npz --goal "agreement>=0.99"
      tracer check suite.toml --junit results.xml
    """
    raise typer.Exit(run_and_show(tracer.check, view_of(options), model, **options).exit_status)
