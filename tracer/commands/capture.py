"""`tracer.capture`."""

from pathlib import Path
from typing import Any

from tracer.backends import CAPTURE
from tracer.commands.resolving import resolve, writer_for
from tracer.core.files import StrPath
from tracer.core.progress import Progress
from tracer.core.request import Given
from tracer.execution.opener import Opener


def capture(
    model: Any, data: Any, output: StrPath, *, recipe: Any = None, progress: Progress | None = None, **options: Any
) -> Path:
    """Saves each unit's golden inputs, weights and outputs as NumPy files with a manifest, and returns the folder.

    Args:
        model: The FP32 model, as for `trace`.
        data: Its inputs, as for `trace`.
        output: A folder that is new or empty.
        recipe: Also save this recipe's emulation of each unit, so that kernels can be judged without the model.
        progress: Called with a stage's name, the jobs that are done, and all of its jobs.
        options: The other flags of `tracer capture`, such as `samples`.

    Raises:
        InputError: Something given cannot be used. The message names the fix.
    """
    keywords = dict(options, model=model, data=data, recipe=recipe)
    request, writer = resolve("capture", keywords), writer_for(keywords)
    writer.reserve_folder(output, "--output")
    with Opener(request, [Given(output, CAPTURE)], progress) as opener, writer.folder(output) as folder:
        opener.check([])
        opener.reference.keep_taps_whole()
        candidate = opener.emulated(request.recipe)
        opener.backend(CAPTURE).save(candidate.case, opener.provenance(candidate), recipe is not None, folder)
    return Path(output)
