"""A PyTorch module as an ONNX file that is known to compute the same."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from reports.text import error
from tracer.backends.onnx.files import ModelFile, Running, open_file
from tracer.core.errors import CannotRun, InputError
from tracer.core.protocols import Arrays, InputSpec
from tracer.data import Dataset, load_data
from tracer.data.datasets import Store
from tracer.metrics.scores import Scorer

PARITY_BATCHES = (1, 2, 64)
_PARITY_LIMIT = 1e-3  # two FP32 runtimes stay far below this rel-L2
_EXPORT_IT = "Export it yourself, and give the ONNX file."


@dataclass(frozen=True)
class _Fitted:
    """A store of samples, with only the export's inputs and in their types."""

    store: Store
    specs: tuple[InputSpec, ...]

    @property
    def count(self) -> int:
        return self.store.count

    @property
    def fixed_batch(self) -> int | None:
        return self.store.fixed_batch

    def read(self, rows: Sequence[int]) -> Arrays:
        feed = self.store.read(rows)
        return {spec.name: np.asarray(feed[spec.name], spec.dtype) for spec in self.specs}


def export_model(source: Any, data: Any, samples: int | None, folder: Path) -> tuple[ModelFile, Dataset, str]:
    """The file, the data fitted to it, and a note on the export's parity."""
    try:
        from tracer.backends.torch.export import export_onnx
        from tracer.backends.torch.loading import load_module
    except ModuleNotFoundError as problem:
        raise InputError(
            f"A model that is no ONNX file needs {problem.name}. Run: pip install torch onnxscript"
        ) from None
    loaded, raw = load_module(source, "cpu"), load_data(data, (), samples=samples)
    shapes = {
        tuple(value.shape for value in feed.values()): feed
        for feed in (raw.load(group).feed for group in raw.split(range(len(raw) if raw.store.fixed_batch else 1), 1))
    }
    first, *others = shapes.values()
    varying = {
        (name, axis)
        for feed in others
        for name in first
        for axis in _differing(first[name], feed.get(name, first[name]))
    }
    feeds = {f"batch {size}": _batch_of(raw, first, size) for size in PARITY_BATCHES}
    feeds |= {"a feed of another shape": others[0]} if others else {}
    wanted = {where: outputs for where, feed in feeds.items() if (outputs := _run(loaded.module, feed)) is not None}
    export_onnx(loaded.module, feeds["batch 2"] if "batch 2" in wanted else first, folder / "fp32.onnx", varying)
    file = open_file(folder / "fp32.onnx", "model", folder)
    wanted = wanted or {"the first feed": _run(loaded.module, feeds.setdefault("the first feed", first)) or {}}
    try:
        running = Running(file, file)
    except CannotRun as problem:
        raise InputError(f"The module's ONNX export does not load: {problem}. {_EXPORT_IT}") from None
    if file.has_noise:
        parity = "Its parity with PyTorch cannot be checked, since it draws random numbers."
    else:
        worst = max(_distance(running, feeds[where], outputs, where) for where, outputs in wanted.items())
        parity = f"It matches PyTorch at {', '.join(wanted)}, within rel-L2 {error(worst)}."
    # Data that can be read only once is in `raw` by now.
    return file, replace(raw, store=_Fitted(raw.store, file.inputs)), f"The module was exported to ONNX. {parity}"


def _differing(ours: np.ndarray, theirs: np.ndarray) -> Iterator[int]:
    return (axis for axis, (a, b) in enumerate(zip(ours.shape, theirs.shape, strict=False)) if a != b)


def _batch_of(data: Dataset, first: Arrays, size: int) -> Arrays:
    if data.store.fixed_batch is None:
        return data.load(tuple(row % len(data) for row in range(size))).feed
    return {name: value[np.arange(size) % len(value)] if value.ndim else value for name, value in first.items()}


def _run(module: Any, feed: Arrays) -> Arrays | None:
    """None where the module itself refuses the feed, as one with a fixed batch size does."""
    import torch

    from tracer.backends.torch.binding import bind, output_arrays
    from tracer.backends.torch.state import inference, undone

    device = torch.device("cpu")
    arguments = bind(module, feed).arguments(feed, device)
    try:
        with undone(module, device), inference(list(module.modules()), device):
            return output_arrays(module(*arguments.args, **arguments.kwargs))
    except Exception:
        return None


def _distance(running: Running, feed: Arrays, wanted: Arrays, where: str) -> float:
    try:
        scores = Scorer().score((0,), wanted, running.run(feed))
    except CannotRun as problem:
        raise InputError(f"The module's ONNX export does not run at {where}: {problem}. {_EXPORT_IT}") from None
    sizes = {name: scores.figure("rel_l2", name) for name in scores.outputs}
    for name, size in sizes.items():
        if math.isnan(size) or size > _PARITY_LIMIT:
            raise InputError(
                f"The module's ONNX export differs from PyTorch at {where}: its output {name!r} has "
                f"{scores.outputs[name].broken or f'a rel-L2 of {error(size)}'}. An export keeps only the branch that "
                f"its example took, so look for an `if` on a size or a value. {_EXPORT_IT}"
            )
    return max(sizes.values(), default=0.0)
