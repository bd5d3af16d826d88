"""A .tflite file against the PyTorch module or ONNX model that it was converted from.

Its tensors are saved as a free-running dump, which pairs them with the source's by value, in either layout.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from tracer.backends import device
from tracer.backends.device.dumps import sample_folder
from tracer.backends.litert.boundary import Ports
from tracer.backends.litert.lifting import lift
from tracer.backends.litert.reading import LiteFile
from tracer.backends.litert.sessions import LiteSession, runtime_label
from tracer.core.case import Case
from tracer.core.errors import CannotRun, InputError
from tracer.core.recipes import read_recipe
from tracer.core.request import Given, Request
from tracer.execution.opener import FP32, Opener

_MOST_BYTES = 4 * 2**30  # of the saved tensors


def case_with_source(opener: Opener, request: Request, file: LiteFile, ports: Ports, kernels: str) -> Case:
    lifted = lift(file.graph)
    if any(tensor.grid for tensor in file.graph.tensors.values()):
        raise InputError(
            f"The target ({file.label}) is quantized, and its scales can be traced only against a float .tflite file. "
            "Trace the source against that file, and that file against this one. `tracer check` takes this pair."
        )
    folder = opener.new_folder()
    _save_tensors(
        opener,
        file,
        [name for name in lifted.graph.producers if file.graph.tensors[name].is_real],
        ports,
        kernels,
        folder,
    )
    recipe = read_recipe("fp16") if lifted.stored else FP32
    options = {**request.backend_options, "dump_mode": "free-running"}
    dumped = replace(request, target=Given(folder, device.DUMP), recipe=recipe, backend_options=options)
    case = opener.backend(device.DUMP).open(dumped).case
    note = f"The tensors of {file.label} were saved as a dump, and paired with the model's by their values."
    return replace(case, setup=replace(case.setup, runtime=runtime_label(kernels), notes=(note, *case.setup.notes)))


def _save_tensors(opener: Opener, file: LiteFile, names: list[str], ports: Ports, kernels: str, folder: Path) -> None:
    graph, data = file.graph, opener.reference.data
    session = LiteSession(replace(graph, outputs={name: name for name in names}), kernels)
    batches = data.split(range(len(data)), 1)
    for at, samples in enumerate(batches):
        opener.progress("Saving the target's tensors", at, len(batches))
        try:
            results = session.run(ports.feed(file, data.load(samples)))
        except CannotRun as error:
            raise InputError(
                f"The target ({file.label}) does not run on sample {data.position(samples[0])}: {error}."
            ) from None
        if (size := sum(values.nbytes for values in results.values())) * len(batches) > _MOST_BYTES:
            raise InputError(
                f"Its tensors would take over 4 GiB of disk. Give --samples {max(_MOST_BYTES // size, 1)}."
            )
        (place := folder / sample_folder(at)).mkdir()
        for position, values in enumerate(results.values()):  # a name of the converter's could mislead the pairing
            np.save(place / f"litert_{position:05d}.npy", values)
