"""An ONNX model as the FP32 side of a comparison, and what any other model needs to take an ONNX target."""

import os
from abc import abstractmethod
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import onnx

from emulators.recipes import Recipe
from tracer.backends.onnx.align.aligning import node_by_node, with_target
from tracer.backends.onnx.align.boundary import Boundary, pair_boundary
from tracer.backends.onnx.candidate import OnnxCandidate
from tracer.backends.onnx.golden.model import OnnxModel
from tracer.backends.onnx.golden.recipe_points import recipe_setup, with_inner_points
from tracer.backends.onnx.opening.file import OnnxFile, open_onnx
from tracer.backends.onnx.runtimes.protocols import Runtime, Session
from tracer.backends.onnx.runtimes.sessions import OnnxRuntime, advice_on_loading
from tracer.core.case import Case
from tracer.core.errors import BrokenModel, CannotRun, InputError
from tracer.core.files import require_file
from tracer.core.protocols import Model, Runner, Setup, Shapes, Step
from tracer.core.tasks import Declared, Structure
from tracer.data import Dataset
from tracer.execution.backend import Reference
from tracer.execution.candidates import Candidate

_NOISE = "The model has random nodes. Every run, the target's too, got the same fixed noise in their place."


def open_model_file(source: Any, what: str) -> OnnxFile:
    """A path that leads nowhere is bad input. A file that is there and broken raises BrokenModel."""
    if not isinstance(source, str | os.PathLike | onnx.ModelProto):
        other = "a torch.nn.Module" if what == "model" else "a dump folder or a callback"
        raise InputError(
            f"The {what} is a {type(source).__name__}. Give the path of an .onnx file, an onnx.ModelProto, or {other}."
        )
    if not isinstance(source, onnx.ModelProto) and not os.path.isfile(os.path.expanduser(source)):
        require_file(source, what)
    try:
        return open_onnx(source, what)
    except InputError as error:
        raise BrokenModel(str(error)) from None


def constant_shapes(model: Model, step: Step) -> Shapes:
    assert isinstance(model, OnnxModel)
    holder = [one for one in model.with_bodies() if step.unit.name in one.positions][-1]
    graph, nodes = holder.graph, holder.parts[holder.positions[step.unit.name]].nodes
    if step.unit.name in holder.bodies:
        return []
    names = dict.fromkeys(name for node in nodes for name in node.reads)
    return [graph.constants[name].shape for name in names if name in graph.constants and graph.is_float(name)]


class ExportableReference(Reference):
    """An FP32 model that has an ONNX form, and so can take an ONNX target."""

    @abstractmethod
    def in_onnx(self, folder: Path) -> tuple[OnnxFile, Dataset]:
        """The model as ONNX, and the data fitted to that."""

    @abstractmethod
    def boundary(self, target: OnnxFile, runtime: Runtime, data: Dataset) -> Boundary: ...

    @abstractmethod
    def align(self, target: OnnxCandidate) -> tuple[Model, Setup]: ...

    def data_for(self, target: OnnxFile) -> Dataset:
        return self.data

    def with_onnx(self, target: OnnxFile, runtime: Runtime, names: OnnxFile | None = None) -> OnnxCandidate:
        def open_case() -> Case:
            return Case(*self.align(candidate), data)

        data = self.data_for(target)
        candidate = OnnxCandidate(
            kind="onnx",
            label=target.label,
            runtime=runtime.label,
            data=data,
            open_case=open_case,
            files=() if target.path is None else (target.path, *target.weight_files),
            size_bytes=target.size_bytes,
            inputs=target.inputs,
            hides_fp16=target.has_half and runtime.widens_fp16,
            file=target,
            runs_on=runtime,
            pair=partial(self.boundary, target, runtime, data),
            model=names or target,
        )
        return candidate


class OnnxReference(ExportableReference):
    declared: Declared | None = None  # by the files of the model that this is an export of

    def __init__(self, file: OnnxFile, data: Dataset, opens_loops: bool = True) -> None:
        """With `opens_loops`, an emulation has the units in the bodies of Loop and Scan."""
        self.label, self.data, self.file = file.label, data, file
        self.notes = (_NOISE,) if file.has_noise else ()
        self._opens_loops = opens_loops

    def golden(self) -> Runner:
        session = self._session
        return lambda batch: session.run(batch.feed)

    @cached_property
    def _session(self) -> Session:
        try:
            return OnnxRuntime().load(self.file.runnable, folder=self.file.folder, deployed=True)
        except CannotRun as error:
            advice = advice_on_loading(self.file.domains, self.file.declared_types)
            raise BrokenModel(f"The model ({self.label}) does not load: {error}. {advice}") from None

    def structure(self) -> Structure:
        return replace(self.file.structure, declared=self.declared or self.file.structure.declared)

    def count_weights(self) -> int:
        graph = self.file.graph
        return sum(graph.constants[name].size for name in graph.constants if graph.is_float(name))

    def weight_shapes(self, model: Model, step: Step) -> Shapes:
        return constant_shapes(model, step)

    def as_candidate(self) -> Candidate:
        return self.with_onnx(self.file, OnnxRuntime())

    def names(self) -> list[tuple[str, str]]:
        graphs = [model.graph for model in self._node_by_node.with_bodies()]
        idle = (node for graph in graphs for nodes in graph.passed_on.values() for node in nodes)
        return [(node.name, node.op) for node in (*(node for graph in graphs for node in graph.nodes), *idle)]

    @cached_property
    def _node_by_node(self) -> OnnxModel:
        return node_by_node(self.file.graph, self._opens_loops)

    def emulating(self, recipe: Recipe) -> tuple[OnnxModel, Setup]:
        """Every recipe gets the same model, so that they can share a golden run."""
        return self._node_by_node, recipe_setup(self._node_by_node, recipe)

    def with_inner_points(self, model: Model, setup: Setup) -> Setup:
        return with_inner_points(self._node_by_node, setup)

    def in_onnx(self, folder: Path) -> tuple[OnnxFile, Dataset]:
        return self.file, self.data

    def boundary(self, target: OnnxFile, runtime: Runtime, data: Dataset) -> Boundary:
        return pair_boundary(target, self.file.inputs, self.file.outputs)

    def align(self, target: OnnxCandidate) -> tuple[OnnxModel, Setup]:
        return with_target(self.file, target.file, self.data.first_batch(), target.runs_on, target.opens_loops)

    def with_onnx(self, target: OnnxFile, runtime: Runtime, names: OnnxFile | None = None) -> OnnxCandidate:
        candidate = super().with_onnx(target, runtime, self.file)
        if target is self.file and runtime == OnnxRuntime():  # A second session would hold the weights again.
            candidate.loaded = lambda: self._session
        return candidate
