"""Options that several commands share. Paths stay strings, so that reports hold them as they were typed."""

from typing import Annotated

import typer

from tracer.core.errors import InputError

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="The FP32 model: an .onnx or .gguf file, file.py:function, a Hugging Face folder, or hf:NAME.",
        show_default=False,
    ),
]
Recipe = Annotated[
    str | None,
    typer.Option("--recipe", metavar="RECIPE", help="How to quantize: a name from `tracer recipes`, or a TOML file."),
]
CalibrationData = Annotated[
    str | None,
    typer.Option("--calibration-data", metavar="PATH", help="Inputs for static int8's ranges, in place of --data."),
]
BatchSize = Annotated[
    int | None, typer.Option("--batch-size", metavar="N", help="Samples in one run; dynamic scales depend on it.")
]
Device = Annotated[
    str | None, typer.Option("--device", metavar="DEVICE", help="Where a PyTorch model runs: cpu, cuda or cuda:N.")
]
DumpMode = Annotated[
    str | None,
    typer.Option(
        "--dump-mode",
        metavar="MODE",
        help="teacher-forced if each unit of a dump got FP32 inputs, or else free-running.",
    ),
]
StrictFp16 = Annotated[
    bool,
    typer.Option(
        "--strict-fp16/--no-strict-fp16",
        show_default=False,
        help="Round every fp16 node as a GPU does (default), or judge the model as this runtime runs it.",
    ),
]

Json = Annotated[str | None, typer.Option("--json", metavar="FILE", help="Save the whole report, for `tracer show`.")]
Html = Annotated[str | None, typer.Option("--html", metavar="FILE", help="Save a page that opens offline.")]
Markdown = Annotated[str | None, typer.Option("--markdown", metavar="FILE", help="Save a summary for a pull request.")]
Csv = Annotated[str | None, typer.Option("--csv", metavar="FILE", help="Save the rows for a spreadsheet.")]
Netron = Annotated[
    str | None, typer.Option("--netron", metavar="FILE", help="Save a copy of the model with each node's metrics.")
]

All = Annotated[bool, typer.Option("--all", help="Show every unit, finding and output.")]
Top = Annotated[int | None, typer.Option("--top", metavar="N", help="Show the N units with most impact (5).")]


def entries_of(texts: list[str] | None) -> dict[str, str]:
    entries: dict[str, str] = {}
    for key, _, value in (text.partition("=") for text in texts or ()):
        if entries.setdefault(key.strip(), value) != value:
            raise InputError(f"{key.strip()} is given twice, with different values. Keep one.")
    return entries
