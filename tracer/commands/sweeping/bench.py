"""One FP32 model with its data, on which targets and recipes are tried."""

import inspect
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from emulators.recipes import Recipe
from reports.records.closeness import Stage
from reports.records.provenance import Provenance
from tracer.backends.onnx.files import ModelFile, Running, open_file
from tracer.backends.onnx.quantize import Builder, needs_calibration, read_recipe
from tracer.backends.onnx.quantize.builder import file_stem
from tracer.backends.onnx.reference import onnx_source
from tracer.backends.onnx.runtimes.sessions import OnnxRuntime
from tracer.commands.spelling import command_line, unlike
from tracer.core import environment
from tracer.core.errors import CannotRun, CannotWrite, InputError
from tracer.core.files import StrPath, require_file
from tracer.core.progress import Progress
from tracer.core.protocols import Arrays, Batch
from tracer.data import Dataset, labels_for, load_data
from tracer.inputs import is_device, is_module
from tracer.metrics.scores import Scorer
from tracer.metrics.user_metric import load_metric

BATCH_SIZE = 8
HIDDEN_OVERFLOW = (
    "This runtime computes most fp16 nodes in FP32, so it hides overflows that a GPU will show. A trace finds them."
)
_GOLDEN_BYTES_KEPT = 256 << 20
_NODE_IN_MESSAGE = re.compile(
    r"""[Nn]ame[: ]\s*'([^']+)'|In Node, \("([^"]+)"|[Nn]ode ?\(([^)]+)\)|[Nn]ode[: ]\s*'([^']+)'|Node:(\S+)"""
)

# The samples of a batch, FP32's outputs and the other run's.
Pair = tuple[tuple[int, ...], Arrays, Arrays]


@dataclass(frozen=True, kw_only=True)
class Given:
    """What a user gives, as paths or live objects."""

    model: Any
    data: Any
    labels: Any = None
    metric: Any = None
    calibration_data: Any = None
    samples: int | None = None
    batch_size: int | None = None
    custom_ops: Sequence[StrPath] = ()

    def __post_init__(self) -> None:
        if self.batch_size is not None and self.batch_size < 1:
            raise InputError(f"The batch size is {self.batch_size}. Give 1 or more.")

    def trace_command(self, **subject: Any) -> str | None:
        """The command that explains one row, if all that it needs has a path. `subject` is its keywords."""
        return self._command("trace", subject)

    def plan_command(self, goals: Sequence[str], **subject: Any) -> str | None:
        """The command that mends one row, likewise. A plan writes no ONNX model for a module."""
        if is_module(self.model):
            return None
        wishes = {"labels": self.labels, "metric": self.metric, "goal": goals, "batch_size": self.batch_size}
        return self._command("plan", subject, **wishes, output=unlike("fixed.onnx", [self.model, *subject.values()]))

    def _command(self, name: str, subject: Mapping[str, Any], **others: Any) -> str | None:
        is_calibrated = subject.get("target") is None and needs_calibration(read_recipe(subject["recipe"]))
        return command_line(
            name,
            self.model,
            **subject,
            data=self.data.label if isinstance(self.data, Dataset) and self.data.paths else self.data,
            calibration_data=self.calibration_data if is_calibrated else None,
            samples=self.samples,
            custom_ops=self.custom_ops,
            **others,
        )


class Failure(Exception):
    """A model did not build, load or run."""

    def __init__(self, stage: Stage, reason: object, node: str | None = None) -> None:
        super().__init__(str(reason).rstrip("."))
        self.stage = stage
        found = _NODE_IN_MESSAGE.search(str(reason))
        self.node = node or (found[found.lastindex or 0] if found else None)


class BrokenModel(InputError):
    """The FP32 model itself does not load."""


def is_onnx(target: Any) -> bool:
    return isinstance(target, str | os.PathLike | onnx.ModelProto) and not is_device(target) and not is_module(target)


def require_present(source: Any, what: str) -> None:
    """A path that leads nowhere is bad input. A file that is there and broken is a model that does not load."""
    if isinstance(source, str | os.PathLike) and not os.path.isfile(os.path.expanduser(source)):
        require_file(source, what)


def label_of(source: Any, what: str) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return source.__name__ if inspect.isroutine(source) else f"{what} in memory"


def provenance_of(model: str, data: str, recipe: str) -> Provenance:
    return Provenance(
        model=model,
        data=data,
        recipe=recipe,
        runtime=OnnxRuntime().label,
        cpu=environment.cpu(),
        versions=environment.versions(),
    )


@dataclass
class Bench:
    given: Given
    scratch: Path
    progress: Progress
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        given = self.given
        self.metric = load_metric(given.metric)
        self.is_exported = is_module(given.model)
        if not self.is_exported:
            require_present(onnx_source(given.model, "model"), "model")
            if label_of(given.model, "").lower().endswith((".py", ".pt", ".pth")):
                raise InputError(f"{given.model} is no ONNX model. Give a PyTorch model as file.py:function.")
            try:
                self.model = open_file(given.model, "model", self.new_folder())
            except InputError as error:
                raise BrokenModel(str(error)) from None
            self.data = load_data(given.data, self.model.inputs, samples=given.samples)
        else:
            from tracer.backends.torch.checked_export import export_model

            self.progress("exporting", 0, 1)
            self.model, self.data, note = export_model(given.model, given.data, given.samples, self.new_folder())
            self.notes.append(note)
        self.scorer = Scorer(None if given.labels is None else labels_for(self.data, given.labels), self.metric)
        self.groups = self.data.split(range(len(self.data)), given.batch_size or BATCH_SIZE)
        self.calibration = self.data
        if given.calibration_data is not None:
            self.calibration = load_data(given.calibration_data, self.model.inputs)
        self.notes += dict.fromkeys([*self.data.notes, *self.calibration.notes])
        if self.model.has_noise:
            self.notes.append("The model has random nodes. Every run got the same fixed noise in their place.")
        self._builder = Builder(self.model.path, self.calibration, given.batch_size, self.progress)
        self._golden: dict[tuple[int, ...], Arrays] = {}
        self._room = _GOLDEN_BYTES_KEPT

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    @cached_property
    def _running(self) -> Running:
        try:
            return Running(self.model, self.model)
        except CannotRun as error:
            label = label_of(self.given.model, "a model")
            raise BrokenModel(f"The model ({label}) does not load: {error}. Mend or export it again.") from None

    def golden(self, batch: Batch) -> Arrays:
        if batch.samples in self._golden:
            return self._golden[batch.samples]
        try:
            outputs = self._running.run(batch.feed)
        except CannotRun as error:
            raise InputError(
                f"The FP32 model does not run on {_place(batch)}: {error}. Check that the data is this model's"
                + (", or give --batch-size 1." if len(batch.samples) > 1 else ".")
            ) from None
        self._room -= sum(np.asarray(value).nbytes for value in outputs.values() if isinstance(value, np.ndarray))
        if self._room > 0:
            self._golden[batch.samples] = outputs
        return outputs

    def build(self, recipe: Recipe, stem: str | None = None) -> ModelFile:
        folder = self.new_folder()
        self.progress(f"building {recipe.name}", 0, 1)
        try:
            path = self._builder.build(recipe, folder / f"{stem or file_stem(recipe.name)}.onnx")
        except CannotWrite:
            raise
        except InputError as error:
            raise Failure("build", str(error).removeprefix(f"The recipe {recipe.name} cannot be built: ")) from None
        return open_file(path, "target", self.new_folder())

    def calibration_note(self, recipe: Recipe) -> str | None:
        if not needs_calibration(recipe) or self.calibration is not self.data:
            return None
        return "Static int8 was calibrated on the samples that judge it. --calibration-data keeps the two apart."

    def open_target(self, target: Any) -> ModelFile:
        try:
            return open_file(target, "target", self.new_folder())
        except InputError as error:
            raise Failure("load", error) from None

    def pairs(self, file: ModelFile, name: str) -> Iterator[Pair]:
        try:
            file.refuse_crash(OnnxRuntime())
            running = None if file is self.model else Running(file, self.model)
        except CannotRun as error:
            raise Failure("load", error) from None
        for done, group in enumerate(self.groups):
            self.progress(f"running {name}", done, len(self.groups))
            batch = self.data.load(group)
            golden = self.golden(batch)
            try:
                got = golden if running is None else running.run(batch.feed)
            except CannotRun as error:
                raise Failure("run", f"on {_place(batch)}, {error}") from None
            yield group, golden, got


def _place(batch: Batch) -> str:
    return f"sample {batch.samples[0]}" + (" or its batch" if len(batch.samples) > 1 else "")
