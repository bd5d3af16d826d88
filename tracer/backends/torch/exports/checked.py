"""A PyTorch module as an ONNX file that is known to compute the same."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from reports.text import error
from tracer.backends.onnx.align.boundary import pair_boundary
from tracer.backends.onnx.opening.file import OnnxFile, open_onnx
from tracer.backends.onnx.runtimes.sessions import OnnxRuntime
from tracer.backends.torch.binding import bind
from tracer.backends.torch.export import export_onnx
from tracer.backends.torch.loading import copy_of, own_tensors
from tracer.backends.torch.runner import Runner as ModuleRunner
from tracer.core.errors import CannotRun, InputError
from tracer.core.protocols import Arrays, Batch, Runner
from tracer.data import Dataset
from tracer.data.datasets import Adapted
from tracer.data.raw import Padded
from tracer.metrics.outputs import GoldenOutputs, Scorer

PARITY_BATCHES = (1, 2, 64)
_PARITY_LIMIT = 1e-3  # two FP32 runtimes stay far below this rel-L2
_EXPORT_IT = "Export it yourself, and give the ONNX file."


def export_model(module: nn.Module, raw: Dataset, folder: Path) -> tuple[OnnxFile, Dataset, str]:
    """The file, the data fitted to it, and a note on the export's parity."""
    if any(tensor.device.type != "cpu" for tensor in own_tensors(module)):
        module = copy_of(module).cpu()
    looked_at = len(raw) if raw.store.fixed_batch or isinstance(raw.store, Padded) else 1  # those may differ in shape
    shapes = {
        tuple(value.shape for value in feed.values()): feed
        for feed in (raw.load(group).feed for group in raw.split(range(looked_at), 1))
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
    wanted = {where: outputs for where, feed in feeds.items() if (outputs := _run(module, feed)) is not None}
    export_onnx(module, feeds["batch 2"] if "batch 2" in wanted else first, folder / "fp32.onnx", varying)
    file = open_onnx(folder / "fp32.onnx", "model")
    wanted = wanted or {"the first feed": _run(module, feeds.setdefault("the first feed", first)) or {}}
    try:
        session = OnnxRuntime().load(file.runnable, folder=file.folder, deployed=True)
    except CannotRun as problem:
        raise InputError(f"The module's ONNX export does not load: {problem}. {_EXPORT_IT}") from None
    running = partial(pair_boundary(file, file.inputs, file.outputs).run, session.run)
    if file.has_noise:
        parity = "Its parity with PyTorch cannot be checked, since it draws random numbers."
    else:
        worst = max(_distance(running, feeds[where], outputs, where) for where, outputs in wanted.items())
        parity = f"It matches PyTorch at {', '.join(wanted)}, within rel-L2 {error(worst)}."
    store = Adapted(raw.store, raw.store.fixed_batch, file.inputs)
    return file, replace(raw, store=store), f"The module was exported to ONNX. {parity}"


def _differing(ours: np.ndarray, theirs: np.ndarray) -> Iterator[int]:
    return (axis for axis, (a, b) in enumerate(zip(ours.shape, theirs.shape, strict=False)) if a != b)


def _batch_of(data: Dataset, first: Arrays, size: int) -> Arrays:
    if data.store.fixed_batch is None:
        return data.load(tuple(row % len(data) for row in range(size))).feed
    return {name: value[np.arange(size) % len(value)] if value.ndim else value for name, value in first.items()}


def _run(module: nn.Module, feed: Arrays) -> Arrays | None:
    """None where the module itself refuses the feed, as one with a fixed batch size does."""
    try:
        return ModuleRunner(module, bind(module, feed), torch.device("cpu")).outputs(Batch((0,), feed))
    except CannotRun:
        return None


def _distance(running: Runner, feed: Arrays, wanted: Arrays, where: str) -> float:
    try:
        scores = GoldenOutputs(wanted, Batch((0,), feed), Scorer()).judge(running(Batch((0,), feed)))
    except CannotRun as problem:
        raise InputError(f"The module's ONNX export does not run at {where}: {problem}. {_EXPORT_IT}") from None
    sizes = {name: scores.metric("rel_l2", name) for name in scores.outputs}
    for name, size in sizes.items():
        if math.isnan(size) or size > _PARITY_LIMIT:
            raise InputError(
                f"The module's ONNX export differs from PyTorch at {where}: its output {name!r} has "
                f"{scores.outputs[name].broken or f'a rel-L2 of {error(size)}'}. An export keeps only the branch that "
                f"its example took, so look for an `if` on a size or a value. {_EXPORT_IT}"
            )
    return max(sizes.values(), default=0.0)
