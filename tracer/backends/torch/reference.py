"""A PyTorch module as the FP32 side of a comparison."""

from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import nn

from emulators.recipes import NAMED_RECIPES, Recipe
from tracer.analysis.blocks import scope_matches
from tracer.backends.onnx.align.boundary import Boundary
from tracer.backends.onnx.candidate import OnnxCandidate
from tracer.backends.onnx.opening.file import OnnxFile
from tracer.backends.onnx.reference import OnnxReference, Reference
from tracer.backends.onnx.runtimes.protocols import Runtime
from tracer.backends.onnx.runtimes.sessions import OnnxRuntime
from tracer.backends.torch.binding import bind, unused_arrays
from tracer.backends.torch.cast_target import CastTarget
from tracer.backends.torch.casting import cast_dtype
from tracer.backends.torch.exports import export_boundary, fitted_to, with_export
from tracer.backends.torch.exports.checked import export_model
from tracer.backends.torch.heads import structure_of
from tracer.backends.torch.loading import LoadedModule, own_tensors
from tracer.backends.torch.model import TorchModel
from tracer.backends.torch.points import CastTypes, is_blanket, lay_points, unrounded_products
from tracer.backends.torch.runner import Runner as ModuleRunner
from tracer.core.case import Case
from tracer.core.errors import CannotRun, InputError
from tracer.core.protocols import Model, Runner, Setup
from tracer.core.tasks import Structure
from tracer.data import Dataset
from tracer.execution.candidates import Candidate

_AUTOCAST = "The module's own torch.autocast was switched off, so that golden is FP32 and only the recipe rounds."


class TorchReference(Reference):
    kind = "module"

    def __init__(
        self, source: LoadedModule, data: Dataset, batch_size: int | None, blocks: Collection[str] = ()
    ) -> None:
        self.label, self.data, self._source, self._batch_size = source.label, data, source, batch_size
        feed = data.first_batch().feed
        self._runner = ModuleRunner(source.module, bind(source.module, feed), source.device, blocks)
        self.notes = (*source.notes, *unused_arrays(source.module, feed, self._runner.binding))
        self._export: tuple[OnnxFile, Dataset] | None = None

    @cached_property
    def model(self) -> TorchModel:
        return TorchModel(self._source, self._runner, self.data, self._batch_size)

    def with_blocks(self, patterns: Sequence[str]) -> "TorchReference":
        # A list of modules is never called.
        modules = self._runner.layout.modules.items()
        paths = [path for path, part in modules if path and not isinstance(part, nn.ModuleList | nn.ModuleDict)]
        for pattern in patterns:
            if not any(scope_matches(path, pattern) for path in paths):
                raise InputError(
                    f"The callback asks for the blocks {pattern!r}, and no module matches. "
                    f"Name modules by their paths, such as: {', '.join(paths[:6])}."
                )
        blocks = {path for path in paths if any(scope_matches(path, pattern) for pattern in patterns)}
        return TorchReference(self._source, self.data, self._batch_size, blocks)

    @property
    def _run_notes(self) -> tuple[str, ...]:
        return (_AUTOCAST,) if self._runner.has_autocast else ()

    def golden(self) -> Runner:
        if self._export is not None and self._export[0].has_noise:  # only the export's noise can be shared
            export = OnnxReference(*self._export)
            return export.with_onnx(export.file, OnnxRuntime()).runner()
        return self._runner.outputs

    def structure(self) -> Structure:
        return structure_of(self._runner, self.data.first_batch())

    def names(self) -> list[tuple[str, str]]:
        """Each unit under every operation that a rule may know it by."""
        return [
            (entry.unit.name, op)
            for entry in self.model.catalog
            for op in (
                entry.unit.op,
                *(operation.op for operation in entry.operations),
                *("matmul" for operation in entry.operations if operation.inner),
            )
        ]

    @cached_property
    def _own_types(self) -> CastTypes:
        """Where the module's code asks for FP32 shows only when it runs in another type."""
        try:
            return CastTarget(self.model, NAMED_RECIPES["bf16"], self.data).types
        except (CannotRun, InputError):
            return CastTypes()

    def emulating(self, recipe: Recipe) -> tuple[TorchModel, Setup]:
        types = self._own_types if any(map(is_blanket, recipe.rules)) else CastTypes()
        points = lay_points(self.model.catalog, recipe, types)
        missed = unrounded_products(self.model.catalog, recipe)
        setup = Setup(points, None, recipe.name, "none: emulated only", notes=self._run_notes, not_checked=missed)
        return self.model, setup

    def is_cast(self, recipe: Recipe) -> bool:
        return cast_dtype(recipe) is not None

    def natively(self, recipe: Recipe | None) -> Candidate:
        device = self._source.device
        runtime = (
            f"torch {torch.__version__}, {torch.cuda.get_device_name(device) if device.type == 'cuda' else device}"
        )
        target = None if recipe is None else CastTarget(self.model, recipe, self.data)
        name = "fp32" if recipe is None else recipe.name

        def open_case() -> Case:
            points = lay_points(self.model.catalog, None, CastTypes() if target is None else target.types)
            return Case(self.model, Setup(points, target, name, runtime, notes=self._run_notes), self.data)

        return Candidate(
            kind="module",
            label=f"the module cast to {name}",
            runtime=runtime,
            data=self.data,
            open_case=open_case,
            size_bytes=_size(self._source.module if target is None else target.module),
            whole=self._runner.outputs if target is None else target.run_end_to_end,
        )

    def in_onnx(self, folder: Path) -> tuple[OnnxFile, Dataset]:
        if self._export is None:
            file, data, note = export_model(self._source.module, self.data, folder)
            self._export, self.notes = (file, data), (note, *self.notes)
        return self._export

    def data_for(self, target: OnnxFile) -> Dataset:
        return fitted_to(self.data, target)

    def boundary(self, target: OnnxFile, runtime: Runtime, data: Dataset) -> Boundary:
        return export_boundary(self._runner, target, data.first_batch(), runtime)

    def align(self, target: OnnxCandidate) -> tuple[Model, Setup]:
        return with_export(self.model, target.file, target.boundary, target.data.first_batch(), target.runs_on)


def _size(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in own_tensors(module))
