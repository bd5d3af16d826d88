"""`tracer capture` and `extract`, which write a folder for use elsewhere."""

import json
from typing import Any

import tracer
from tracer.cli.judging import DATA, RECIPE, Model
from tracer.cli.options import takes
from tracer.cli.streams import progress_bar, say
from tracer.core.errors import InputError
from tracer.core.options import COMMON, Option

_OUTPUT = Option("DIR", "A folder that is new or empty.", str, COMMON)


@takes(
    output=_OUTPUT, data=DATA, recipe=Option("RECIPE", "Also save this recipe's emulation of each unit.", str, COMMON)
)
def capture(model: Model, **options: Any) -> None:
    """Save each unit's FP32 inputs and outputs, for a device.

    Run them on another machine. The folder of outputs that comes back is a target of `tracer trace`.

    \b
    Example:
      tracer capture model.py:build --data inputs.npz --samples 4 --output taps
    """
    from reports.text import count

    _require(options, "output")
    with progress_bar() as progress:
        folder = tracer.capture(model, options.pop("data", None), **options, progress=progress).expanduser()
    manifest = json.loads((folder / "manifest.json").read_bytes())
    size = sum(file.stat().st_size for file in folder.rglob("*.npy"))
    example = next(name for unit in manifest["units"] for name in unit["outputs"].values())
    samples = f" --samples {options['samples']}" if "samples" in options else ""
    say(
        f"Saved {count(len(manifest['units']), 'unit')} on {count(len(manifest['samples']), 'sample')} in "
        f"{options['output']} ({size / 1e6:,.1f} MB).\n"
        f"Save the device's results under the names in manifest.json, as in DUMP/0000/{example}. Then trace with\n"
        f"  --target DUMP --dump-mode teacher-forced{samples}"
    )


@takes(
    unit=Option("NAME", "The unit, as a trace names it.", str, COMMON),
    output=_OUTPUT,
    target=Option("FILE", "The low-precision model's file.", str, COMMON),
    recipe=RECIPE,
    data=DATA,
)
def extract(model: Model, **options: Any) -> None:
    """Save one unit with its worst sample, for a bug report.

    \b
    Example:
      tracer extract float.onnx --target int8.onnx --data inputs.npz --unit conv1 --output bug
    """
    _require(options, "unit", "output")
    folder = tracer.extract(model, options.pop("data", None), **options).expanduser()
    say(f"Wrote {options['output']}\n\n{(folder / 'README.txt').read_text('utf-8').rstrip()}")


def _require(options: dict[str, Any], *names: str) -> None:
    for name in [name for name in names if name not in options]:
        raise InputError(f"--{name} is missing. Give it, as in the example of --help.")
