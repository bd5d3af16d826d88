"""From an FP32 model and a recipe to a file that ONNX Runtime runs."""

import gc
import logging
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onnx import ModelProto, TensorProto

from emulators.recipes import Recipe
from tracer.backends.onnx.graph.file import OnnxSource
from tracer.backends.onnx.graph.graph import nested_nodes
from tracer.backends.onnx.graph.ops import is_quantizing
from tracer.backends.onnx.quantize import preparing, protos, storing
from tracer.backends.onnx.quantize.half import convert_to_half
from tracer.backends.onnx.quantize.ranges import Range, Wanted, measure_ranges
from tracer.backends.onnx.quantize.recipes import obstacle, settings_of
from tracer.backends.onnx.quantize.selecting import Selection, check_rules
from tracer.backends.onnx.quantize.weights import quantize_weights
from tracer.core.errors import CannotRun, InputError
from tracer.core.files import reporting_full_disk
from tracer.core.progress import Progress, silent
from tracer.data import Dataset

_BATCH_SIZE = 8
_MANY_VALUES = 2**22


def build_target(model: OnnxSource, recipe: Recipe, calibration: Dataset, folder: Path) -> Path:
    """Writes the model that `recipe` describes into `folder`, and nowhere else. Raises InputError."""
    return Builder(model, calibration).build(recipe, folder / f"{file_stem(recipe.name)}.onnx")


def file_stem(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.]+", "-", name).strip("-.")[:100] or "model"


class Builder:
    """Builds several recipes from one model, and measures no range twice."""

    def __init__(
        self,
        model: OnnxSource,
        calibration: Dataset,
        batch_size: int | None = None,
        progress: Progress = silent,
    ) -> None:
        self._model, self._calibration, self._batch_size = model, calibration, batch_size or _BATCH_SIZE
        self._progress = progress
        self._ranges: dict[Wanted, Range] = {}

    def build(self, recipe: Recipe, path: Path) -> Path:
        if reason := obstacle(recipe):
            raise InputError(f"The recipe {recipe.name} cannot be built: {reason}. `tracer trace` can emulate it.")
        if self._write(recipe, path) > _MANY_VALUES:
            gc.collect()  # the quantizers hold the model in reference cycles
        return path

    def _write(self, recipe: Recipe, path: Path) -> int:
        """Returns the number of values in the FP32 model's weights."""
        model = preparing.open_model(self._model)
        size = sum(math.prod(tensor.dims) for tensor in storing.tensors(model))
        check_rules(model, recipe)
        before, apart = _count_roundings(model), storing.has_external_weights(model)
        try:
            with quiet_quantizers():
                model = self._convert(model, recipe)
            protos.tidy(model)
        except InputError:
            raise
        except Exception as error:  # the quantizers raise every kind, and bare assertions
            reason = " ".join(str(error).split()).rstrip(".")
            reason = (
                reason
                if isinstance(error, CannotRun)
                else f"the quantizer failed with {type(error).__name__}: {reason}"
            )
            raise InputError(f"The recipe {recipe.name} cannot be built: {reason}.") from error
        if _count_roundings(model) == before:
            raise InputError(
                f"The recipe {recipe.name} changes nothing in this model: it has no FP32 node that the recipe takes. "
                "Check its ops, keep and min_weight_size, or choose another recipe."
            )
        with reporting_full_disk(f"the built model in {path.parent}"):
            storing.save(model, path, apart)
        return size

    def _convert(self, model: ModelProto, recipe: Recipe) -> ModelProto:
        settings = settings_of(recipe)
        selection = Selection(model, recipe, settings.min_weight_size)
        if settings.family == "fp16":
            return convert_to_half(model, selection)
        if settings.family.endswith("-weights"):
            return quantize_weights(model, selection)
        # ONNX Runtime's quantizers take a while to import.
        from tracer.backends.onnx.quantize.dynamic import quantize_dynamic
        from tracer.backends.onnx.quantize.static import quantize_static

        if settings.family == "int8-dynamic":
            return quantize_dynamic(model, selection)
        return quantize_static(model, selection, settings, self._ranges_of)

    def _ranges_of(self, model: ModelProto, wanted: list[Wanted]) -> dict[Wanted, Range]:
        if missing := [one for one in wanted if one not in self._ranges]:
            try:
                self._ranges |= measure_ranges(
                    model,
                    missing,
                    self._calibration,
                    self._batch_size,
                    lambda done, total: self._progress("calibrating", done, total),
                )
            except CannotRun as error:
                raise CannotRun(f"the model does not run on {self._calibration.label}: {error}") from None
        return {one: self._ranges[one] for one in wanted}


def _count_roundings(model: ModelProto) -> int:
    nodes = nested_nodes(model.graph.node)
    halves = sum(t.data_type == TensorProto.FLOAT16 for graph in protos.graphs(model.graph) for t in graph.initializer)
    return halves + sum(is_quantizing(n.op_type) or protos.attribute(n, "to") == TensorProto.FLOAT16 for n in nodes)


@contextmanager
def quiet_quantizers() -> Iterator[None]:
    """The quantizers log to the root logger, which would also give the user's program a handler."""
    root, idle, level = logging.getLogger(), logging.NullHandler(), logging.root.manager.disable
    root.addHandler(idle)
    logging.disable(max(level, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
        root.removeHandler(idle)
