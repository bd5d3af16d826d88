"""An ONNX model as a file that runs in a session of the user's kind."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from tracer.backends.onnx.graph.noise import pin_noise
from tracer.backends.onnx.graph.reading import read_proto
from tracer.backends.onnx.opening.file import OnnxSource, open_onnx
from tracer.backends.onnx.quantize import storing
from tracer.backends.onnx.runtimes.crashes import refuse_fp16_crash
from tracer.backends.onnx.runtimes.default_sessions import default_session
from tracer.backends.onnx.runtimes.sessions import OnnxRuntime, reason_of
from tracer.core.errors import CannotRun
from tracer.core.protocols import Arrays, InputSpec

_FATAL_ONLY = 4


@dataclass(frozen=True)
class ModelFile:
    path: Path
    runnable: Path  # the same, or a copy whose random nodes give fixed noise
    weights: tuple[Path, ...]  # the files of its external ones
    inputs: tuple[InputSpec, ...]
    outputs: tuple[str, ...]
    writers: Mapping[str, str]  # the node that writes each tensor
    has_half: bool
    ops: Mapping[str, int]  # how many nodes of each kind

    @property
    def size_bytes(self) -> int:
        return sum(part.stat().st_size for part in (self.path, *self.weights) if part.is_file())

    @property
    def has_noise(self) -> bool:
        return self.runnable != self.path

    def refuse_crash(self, runtime: OnnxRuntime) -> None:
        """Raises CannotRun if loading it would take this process down."""
        if self.has_half:
            refuse_fp16_crash(self.runnable, self.ops, runtime)


def open_file(source: OnnxSource, what: str, scratch: Path) -> ModelFile:
    """`scratch` is an empty folder for this model alone."""
    file = open_onnx(source, what)
    path = file.path or scratch / "model.onnx"
    if file.path is None:
        storing.save_lazy(file.editable(), path, bool(file.weight_files))
        file = open_onnx(path, what)
    runnable = path
    if file.has_noise:
        storing.save_lazy(file.editable(), runnable := scratch / "pinned.onnx", bool(file.weight_files))
        pin_noise(pinned := read_proto(runnable, what))
        onnx.save(pinned, runnable)
    outputs = tuple(spec.name for spec in file.outputs)
    return ModelFile(path, runnable, file.weight_files, file.inputs, outputs, file.writers, file.has_half, file.ops)


class Running:
    """A model in a session, which takes and gives the names and types of the FP32 model `like`."""

    def __init__(self, file: ModelFile, like: ModelFile, options: ort.SessionOptions | None = None) -> None:
        self.session = default_session(file.runnable, OnnxRuntime(), options)
        self._specs, self._like = file.inputs, {spec.name: spec for spec in like.inputs}
        self._inputs = _paired([spec.name for spec in file.inputs], list(self._like))
        self._outputs = _paired(file.outputs, like.outputs)
        if lacking := [spec.name for spec in file.inputs if spec.name not in self._inputs]:
            raise CannotRun(f"it takes an input {lacking[0]!r} that the model lacks")
        if lacking := [name for name in like.outputs if name not in self._outputs.values()]:
            raise CannotRun(f"it lacks the model's output {lacking[0]!r}")
        self._quiet = ort.RunOptions()
        self._quiet.log_severity_level = _FATAL_ONLY

    def fit(self, feed: Arrays) -> dict[str, np.ndarray]:
        """A target may take fp16 for float32, or int32 for int64. Floats are never cut to integers."""
        fitted = {}
        for spec in self._specs:
            value = feed[self._inputs[spec.name]]
            with np.errstate(over="ignore"):
                is_alike = spec.dtype is not None and spec.dtype.kind == value.dtype.kind
                fitted[spec.name] = value.astype(spec.dtype, copy=False) if is_alike else value
        return fitted

    def run_fitted(self, feed: Arrays, options: ort.RunOptions | None = None) -> list[Any]:
        try:
            return self.session.run(list(self._outputs), feed, options or self._quiet)
        except Exception as error:
            raise CannotRun(reason_of(error)) from None

    def run(self, feed: Arrays) -> dict[str, Any]:
        results = [self.run_fitted(piece) for piece in self._pieces(self.fit(feed))]
        joined = results[0] if len(results) == 1 else map(_joined, zip(*results, strict=True))
        return dict(zip(self._outputs.values(), joined, strict=True))

    def _pieces(self, feed: Arrays) -> Iterator[Arrays]:
        """A target compiled for a batch of one takes the model's batches a row at a time."""
        cut = [
            spec.name
            for spec in self._specs
            if (spec.shape or ())[:1] == (1,) and (self._like[self._inputs[spec.name]].shape or ())[:1] == (None,)
        ]
        for row in range(len(feed[cut[0]]) if cut else 1):
            yield {name: value[row : row + 1] if name in cut else value for name, value in feed.items()}


def _joined(rows: Sequence[Any]) -> Any:
    try:
        return np.concatenate(rows)
    except ValueError:
        raise CannotRun("it takes a batch of one, and its outputs cannot be joined. Use --batch-size 1") from None


def _paired(theirs: Sequence[str], ours: Sequence[str]) -> dict[str, str]:
    """Our name for each of theirs: the same name, or else the same place."""
    left, spare = [name for name in theirs if name not in ours], [name for name in ours if name not in theirs]
    moved = dict(zip(left, spare, strict=True)) if len(left) == len(spare) else {}
    return {name: name for name in theirs if name in ours} | moved
