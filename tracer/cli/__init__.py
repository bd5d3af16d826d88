"""The command line. Each command imports its work only when it runs, so that --help answers at once."""

import os
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from reports.errors import ReportError
from tracer.cli import demo, folders, judging, recipes, stored
from tracer.cli.help import SectionedCommand
from tracer.cli.options import with_options
from tracer.cli.stopping import stopping_cleanly
from tracer.cli.streams import say
from tracer.core.errors import InputError, raise_if_exhausted
from tracer.core.files import reporting_full_disk


def build_app() -> typer.Typer:
    """It is built for each run, since a backend may have been registered after the import."""
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    commands = (judging.trace, judging.plan, judging.sweep, judging.check, folders.capture, folders.extract)
    for command in (*map(with_options, (*commands, stored.show, stored.diff)), recipes.recipes, demo.demo):
        app.command(cls=SectionedCommand)(command)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"precision-tracer {version('precision-tracer')}")
        raise typer.Exit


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
    # PyTorch then asks for huge pages, which makes widening a large weight six times quicker.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        try:
            with stopping_cleanly(), reporting_full_disk("the output, or a temporary file"):
                build_app()(args=arguments, prog_name="tracer")
        except Exception as problem:
            raise_if_exhausted("" if isinstance(problem, InputError) else repr(problem))
            raise
    except (InputError, ReportError) as problem:
        say(f"Error: {problem}", sys.stderr)
        sys.exit(2)
    except Exception as problem:
        if os.environ.get("TRACER_TRACEBACK"):
            traceback.print_exc()
        frames = traceback.extract_tb(problem.__traceback__)
        say(
            f"Error: This is a bug in precision-tracer, and no fault of your model or data: {type(problem).__name__}: "
            f"{problem} ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno}). "
            "Please report it, with the output of a run that has TRACER_TRACEBACK=1 set.",
            sys.stderr,
        )
        sys.exit(3)
    sys.exit(0)
