"""The command line. One module a command; each imports its work only when it runs, so that --help answers at once."""

import os
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from reports.errors import ReportError
from tracer.cli import capture, check, demo, diff, extract, plan, recipes, show, sweep, trace
from tracer.cli.groups import with_groups
from tracer.cli.help import SectionedCommand
from tracer.cli.stopping import stopping_cleanly
from tracer.cli.streams import say_error
from tracer.core.errors import InputError
from tracer.core.files import reporting_full_disk

COMMANDS = (
    trace.trace,
    plan.plan,
    sweep.sweep,
    check.check,
    capture.capture,
    extract.extract,
    show.show,
    diff.diff,
    recipes.recipes,
    demo.demo,
)

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in COMMANDS:
    app.command(cls=SectionedCommand)(with_groups(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"precision-tracer {version('precision-tracer')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Find where a quantized or fp16 model loses accuracy and why, and write a mixed-precision model that keeps it.

    \b
    Examples:
      tracer trace float.onnx --target int8.onnx --data inputs.npz
      tracer plan float.onnx --data inputs.npz --output best.onnx

    Exit status: 0 done, 1 a goal is not met or a report got worse, 2 bad input, 3 a bug of ours.
    """


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    try:
        with stopping_cleanly(), reporting_full_disk("the output, or a temporary file"):
            app(args=arguments, prog_name="tracer")
    except (InputError, ReportError) as problem:
        say_error(str(problem))
        sys.exit(2)
    except MemoryError:
        say_error("The machine ran out of memory. Give a smaller --batch-size, or fewer --samples.")
        sys.exit(2)
    except Exception as problem:
        if os.environ.get("TRACER_TRACEBACK"):
            traceback.print_exc()
        frames = traceback.extract_tb(problem.__traceback__)
        say_error(
            f"This is a bug in precision-tracer, and no fault of your model or data: {type(problem).__name__}: "
            f"{problem} ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno}). "
            "Please report it, with the output of a run that has TRACER_TRACEBACK=1 set."
        )
        sys.exit(3)
    sys.exit(0)
