"""How a model that we made is written, and what it must not replace."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import onnx

from tracer.backends.onnx.opening.file import open_onnx
from tracer.core.errors import InputError
from tracer.core.files import StrPath, check_output

if TYPE_CHECKING:
    import onnx_ir as ir

_MOST_BYTES_IN_ONE_FILE = 2**31 - 2**27  # protobuf's limit, less room for the graph
_MOST_BYTES_KEPT_INSIDE = 256  # shape inference reads no external tensor
_NO_MODELS = (".npz", ".npy", ".safetensors", ".pt")  # and large, so not worth a look


def weights_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def check_model_output(path: Path, inputs: Sequence[StrPath]) -> None:
    """Neither a model written to `path` nor its weights may replace an input, or an input's weights."""
    taken = [file for file in (path, weights_file(path)) if file.exists()]
    inputs = [*inputs, *weights_of(inputs)] if taken else inputs
    for file in (path, weights_file(path)):
        check_output(file, inputs)


def weights_of(inputs: Iterable[StrPath]) -> Iterator[Path]:
    """The external files of those inputs that are ONNX models."""
    for given in inputs:
        if (file := Path(given).expanduser()).suffix.lower() not in _NO_MODELS and file.is_file():
            with suppress(InputError):  # whoever reads it says what is wrong
                yield from open_onnx(file, "model").weight_files


def save_lazy(model: "ir.Model", path: Path, apart: bool) -> list[Path]:
    """Takes `model` apart. Returns the file of its weights, if they are to be `apart` or too large for one file."""
    import onnx_ir as ir  # slow to import

    from tracer.backends.onnx.graph.editable import to_proto

    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    for value in values:
        if not value.is_graph_input() and not value.is_graph_output():
            value.type = value.shape = None  # or each would be described twice in the file
    apart = apart or sum(value.const_value.nbytes for value in values if value.const_value) > _MOST_BYTES_IN_ONE_FILE
    if apart:
        name = weights_file(path).name
        ir.external_data.unload_from_model(model, path.parent, name, size_threshold_bytes=_MOST_BYTES_KEPT_INSIDE)
    onnx.save(to_proto(model), path, "protobuf")
    return [weights_file(path)] if apart else []
