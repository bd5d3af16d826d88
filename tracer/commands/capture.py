"""`tracer.capture`."""

from pathlib import Path
from typing import Any

from tracer.backends.device.capturing import Capturer
from tracer.backends.device.devices import FP32
from tracer.backends.device.dumps import sample_folder
from tracer.backends.device.manifest import Manifest, write_manifest
from tracer.backends.onnx.quantize import read_recipe
from tracer.core import environment
from tracer.core.files import StrPath, atomic_folder, check_new_folder
from tracer.core.progress import Progress, silent
from tracer.inputs import Request, open_reference


def capture(
    model: Any,
    data: Any,
    output: StrPath,
    *,
    recipe: Any = None,
    samples: int | None = None,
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
        device: Where a PyTorch model runs: "cpu" or "cuda".
        progress: Called with a stage's name, the jobs that are done, and all of its jobs.

    Raises:
        InputError: Something given cannot be used. The message names the fix.
    """
    folder = check_new_folder(output, data)
    rules = None if recipe is None else read_recipe(recipe)
    reference = open_reference(Request(model, data, samples=samples, device=device), one_by_one=True)
    units, setup = reference.emulating(rules or FP32)
    with atomic_folder(folder) as temporary:
        capturer = Capturer(units, None if rules is None else setup.points, temporary)
        capturer.run(reference.data, progress or silent)
        manifest = Manifest(
            model=reference.label,
            data=reference.data.label,
            recipe=None if rules is None else rules.name,
            samples=tuple(map(sample_folder, range(len(reference.data)))),
            model_inputs=capturer.model_inputs,
            model_outputs=capturer.model_outputs,
            units=capturer.units,
            versions=environment.versions(),
        )
        write_manifest(manifest, temporary)
    return Path(output)
