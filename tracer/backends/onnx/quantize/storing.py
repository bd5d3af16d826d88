"""How a model that we made is written."""

from pathlib import Path
from typing import TYPE_CHECKING

import onnx

if TYPE_CHECKING:
    import onnx_ir as ir

_MOST_BYTES_IN_ONE_FILE = 2**31 - 2**27  # protobuf's limit, less room for the graph
_MOST_BYTES_KEPT_INSIDE = 256  # shape inference reads no external tensor


def weights_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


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
