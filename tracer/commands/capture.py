"""`tracer.capture`."""

from pathlib import Path
from typing import Any

from tracer.core.files import StrPath, atomic_folder, check_new_folder
from tracer.core.progress import Progress, silent
from tracer.core.request import Request
from tracer.inputs import Opener, write_capture


def capture(
    model: Any,
    data: Any,
    output: StrPath,
    *,
    recipe: Any = None,
    samples: int | None = None,
    processor: StrPath | None = None,
    context: int | None = None,
    trust_remote_code: bool = False,
    device: str | None = None,
    progress: Progress | None = None,
) -> Path:
    """Saves each unit's golden inputs, weights and outputs as NumPy files with a manifest, and returns the folder.

    Args:
        model: The FP32 model, as for `trace`.
        data: Its inputs, as for `trace`.
        output: A folder that is new or empty.
        recipe: Also save this recipe's emulation of each unit, so that kernels can be judged without the model.
        samples: Use only the first so many samples.
        processor, context, trust_remote_code: As in `trace`.
        device: Where a PyTorch model runs: "cpu" or "cuda".
        progress: Called with a stage's name, the jobs that are done, and all of its jobs.

    Raises:
        InputError: Something given cannot be used. The message names the fix.
    """
    request = Request.of(locals() | {"emulate": True})
    folder = check_new_folder(output, data)
    with Opener(request, singly=True) as opener, atomic_folder(folder) as temporary:
        candidate = opener.open(request)
        write_capture(candidate.case, opener.provenance(candidate), recipe is not None, temporary, progress or silent)
    return Path(output)
