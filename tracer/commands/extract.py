"""`tracer.extract`."""

from pathlib import Path
from typing import Any

from tracer.commands.resolving import resolve, writer_for
from tracer.core.files import StrPath
from tracer.execution.opener import Opener


def extract(
    model: Any, data: Any, output: StrPath, *, unit: str, target: Any = None, recipe: Any = None, **options: Any
) -> Path:
    """Saves one unit as a stand-alone model, with its worst sample and the expected output, and returns the folder.

    Args:
        model: The FP32 model's file.
        data: Its inputs, as for `trace`.
        output: A folder that is new or empty.
        unit: The unit's name, one of its nodes or tensors, or the end of its name.
        target: The low-precision model's file. The other arguments are those of `trace`.

    Raises:
        InputError: Something given cannot be used. The message names the fix.
    """
    keywords = dict(options, model=model, data=data, target=target, recipe=recipe)
    request, writer = resolve("extract", keywords), writer_for(keywords)
    writer.reserve_folder(output, "--output")
    with Opener(request) as opener, writer.folder(output) as folder:
        opener.check([request])
        opener.maker(request).extract(request, unit, folder)
    return Path(output)
