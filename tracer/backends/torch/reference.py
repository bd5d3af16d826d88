"""A PyTorch module as the FP32 side of a case."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

from emulators.recipes import NAMED_RECIPES, Recipe
from tracer.backends.onnx.opening.file import OnnxFile
from tracer.backends.onnx.runtimes.protocols import Runtime
from tracer.backends.torch.cast_target import CastTarget
from tracer.backends.torch.casting import cast_dtype
from tracer.backends.torch.exports import fitted_to, with_export
from tracer.backends.torch.loading import LoadedModule
from tracer.backends.torch.model import TorchModel
from tracer.backends.torch.points import CastTypes, lay_points
from tracer.core.errors import CannotRun, InputError
from tracer.core.protocols import Model, Setup
from tracer.data import Dataset


class TorchReference:
    def __init__(self, source: LoadedModule, data: Dataset, batch_size: int | None) -> None:
        self.label, self.data, self._source = source.label, data, source
        self.model = TorchModel(source, data, batch_size)

    def names(self) -> list[tuple[str, str]]:
        """Each unit under every operation that a rule may know it by."""
        return [
            (entry.unit.name, op)
            for entry in self.model.catalog
            for op in (entry.unit.op, *(operation.op for operation in entry.operations))
        ]

    @cached_property
    def _own_types(self) -> CastTypes:
        """Where the module's code asks for FP32 shows only when it runs in another type."""
        try:
            return CastTarget(self.model, NAMED_RECIPES["bf16"], self.data).types
        except (CannotRun, InputError):
            return CastTypes()

    def emulating(self, recipe: Recipe) -> tuple[TorchModel, Setup]:
        is_blanket = any(rule.name == "*" and not rule.ops and not rule.units for rule in recipe.rules)
        points = lay_points(self.model.catalog, recipe, self._own_types if is_blanket else CastTypes())
        return self.model, Setup(points, None, recipe.name, "none: emulated only", notes=self.model.notes)

    def casting(self, recipe: Recipe) -> tuple[TorchModel, Setup] | str | None:
        """The really cast module as the target. Or why it does not run; None for a recipe that is no cast."""
        if cast_dtype(recipe) is None:
            return None
        try:
            target = CastTarget(self.model, recipe, self.data)
        except CannotRun as error:
            return f"The module does not run when it is cast, so {recipe.name} is only emulated: {error}."
        points = lay_points(self.model.catalog, None, target.types)
        runtime = f"torch {torch.__version__}, {self._device_name}"
        return self.model, Setup(
            points, target, recipe.name, runtime, notes=self.model.notes, target_source=target.module
        )

    @property
    def _device_name(self) -> str:
        device = self._source.device
        return torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)

    def exported(self, folder: Path) -> tuple[Path, Dataset]:
        """The module as an ONNX file, and the data fitted to that."""
        from tracer.backends.torch.checked_export import export_model

        file, data, _ = export_model(self._source.module, self.data, None, folder)
        return file.path, data

    def against(self, target: OnnxFile, runtime: Runtime) -> tuple[Model, Setup]:
        self.data = fitted_to(self.data, target)
        model, setup = with_export(self.model, target, self.data.load(self.data.split([0], 1)[0]), runtime)
        return model, replace(setup, notes=(*self.model.notes, *setup.notes))
