"""An ONNX model as the FP32 side of a case."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from emulators.recipes import Recipe
from tracer.backends.onnx.align.aligning import with_recipe, with_target
from tracer.backends.onnx.golden.model import OnnxModel
from tracer.backends.onnx.golden.recipe_points import recipe_points
from tracer.backends.onnx.opening.file import OnnxFile, OnnxSource
from tracer.backends.onnx.runtimes.protocols import Runtime
from tracer.core.errors import InputError
from tracer.core.protocols import Setup
from tracer.data import Dataset


def onnx_source(source: Any, what: str) -> OnnxSource:
    if isinstance(source, str | os.PathLike | onnx.ModelProto):
        return source
    other = "a torch.nn.Module" if what == "model" else "a dump folder or a callback"
    raise InputError(
        f"The {what} is a {type(source).__name__}. Give the path of an .onnx file, an onnx.ModelProto, or {other}."
    )


class OnnxReference:
    def __init__(self, given: OnnxSource, source: OnnxFile, data: Dataset) -> None:
        self.label, self.data, self._given, self._source = source.label, data, given, source
        self._node_by_node: tuple[OnnxModel, Setup] | None = None

    def names(self) -> list[tuple[str, str]]:
        graph = self._source.graph
        idle = (node for nodes in graph.passed_on.values() for node in nodes)
        return [(node.name, node.op) for node in (*graph.nodes, *idle)]

    def emulating(self, recipe: Recipe) -> tuple[OnnxModel, Setup]:
        """Every recipe gets the same model, so that they can share a golden run."""
        if self._node_by_node is None:
            self._node_by_node = with_recipe(self._source, recipe)
            return self._node_by_node
        model, setup = self._node_by_node
        return model, replace(setup, points=recipe_points(model.graph, model.parts, recipe), recipe=recipe.name)

    def casting(self, recipe: Recipe) -> None:
        return None

    def exported(self, folder: Path) -> tuple[OnnxSource, Dataset]:
        return self._given, self.data

    def against(self, target: OnnxFile, runtime: Runtime) -> tuple[OnnxModel, Setup]:
        return with_target(self._source, target, self.data.load(self.data.split([0], 1)[0]), runtime)
