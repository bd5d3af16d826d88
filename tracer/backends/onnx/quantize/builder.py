"""From an FP32 model and a recipe to a file that ONNX Runtime runs."""

import gc
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from emulators.recipes import Recipe
from tracer.backends.onnx.opening.file import OnnxFile, OnnxSource, open_onnx
from tracer.backends.onnx.quantize.ranges import Ranges
from tracer.backends.onnx.quantize.recipes import obstacle
from tracer.backends.onnx.quantize.storing import save_lazy
from tracer.core.errors import InputError
from tracer.core.files import reporting_full_disk
from tracer.core.progress import Progress, silent
from tracer.data import Dataset

_BATCH_SIZE = 8
_MANY_VALUES = 2**22


class Builder:
    """Builds several recipes from one model, and measures no range twice."""

    def __init__(
        self,
        model: OnnxFile | OnnxSource,
        calibration: Dataset,
        batch_size: int | None = None,
        progress: Progress = silent,
    ) -> None:
        self._file = model if isinstance(model, OnnxFile) else open_onnx(model, "model")
        self._is_external = bool(self._file.weight_files)
        self._ranges = Ranges(calibration, batch_size or _BATCH_SIZE, progress, feeds_weights=self._is_external)
        self.omitted: dict[Path, tuple[str, ...]] = {}  # by built file: what stays in FP32 against its recipe

    def build(self, recipe: Recipe, path: Path) -> Path:
        if reason := obstacle(recipe):
            raise InputError(f"The recipe {recipe.name} cannot be built: {reason}. `tracer trace` can emulate it.")
        if self._write(recipe, path) > _MANY_VALUES:
            gc.collect()  # onnx-ir and the quantizers hold the model in reference cycles
        return path

    def _write(self, recipe: Recipe, path: Path) -> int:
        """Returns the number of values in the FP32 model's weights."""
        # onnx-ir is slow to import.
        from tracer.backends.onnx.graph.writing import weights_in
        from tracer.backends.onnx.quantize.converting import converted

        model = self._file.editable()
        size = sum(tensor.size for tensor in weights_in(model))
        with quiet_quantizers():
            model, self.omitted[path] = converted(model, recipe, self._ranges)
        with reporting_full_disk(f"the built model in {path.parent}"):
            save_lazy(model, path, apart=self._is_external)
        return size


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
