"""Every use of a private part of ONNX Runtime. Each is checked first, so that a change gives a clear error.

The public `quantize_static` and `quantize_dynamic` work on files, copy all weights up to three times, and take minutes
on thousands of nodes. So the quantizers behind them are called here, on a model in memory.
"""

import importlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import onnx
import onnxruntime as ort

from tracer.core.errors import InputError

OLDEST_SUPPORTED, NEWEST_TESTED = "1.24", "1.32"


def drop_model_bytes(session: ort.InferenceSession) -> None:
    """A session keeps them only to fall back to another provider, and they are as large as the weights."""
    _replace(session, "_model_bytes", None)


def quantize_qdq(model: onnx.ModelProto, **arguments: Any) -> onnx.ModelProto:
    """Takes `model` apart. Its tensors must have types. The arguments are those of QDQQuantizer."""
    from onnxruntime.quantization import QDQQuantizer  # slow to import

    graph = model.graph
    # It would rename an input that is an output too.
    inputs = {value.name for value in graph.input}
    passed_through = [(at, value) for at, value in enumerate(graph.output) if value.name in inputs]
    for at, _ in reversed(passed_through):
        del graph.output[at]
    _mark_as_typed(model)
    quantizer = QDQQuantizer(model, **arguments)
    _index_readers(_part(quantizer, "model"), graph)
    # It searches all initializers many times a node, and most of them are sizes and indices.
    places = [at for at, tensor in enumerate(graph.initializer) if tensor.data_type == onnx.TensorProto.INT64]
    integers = [graph.initializer.pop(at) for at in reversed(places)]
    quantizer.quantize_model()
    graph.initializer.extend(integers)
    for at, value in passed_through:
        graph.output.insert(at, value)
    return model


def quantize_integer_ops(model: onnx.ModelProto, **arguments: Any) -> onnx.ModelProto:
    """The same for dynamic int8, with the arguments of ONNXQuantizer. It takes no Gemm."""
    _mark_as_typed(model)
    # Static at first, only to skip a step for which it would copy all weights twice.
    quantizer = _imported("onnx_quantizer", "ONNXQuantizer")(model, static=True, **arguments)
    _replace(quantizer, "static", False)
    return quantizer.quantize_model()


def _mark_as_typed(model: onnx.ModelProto) -> None:
    """Or a quantizer would copy the model to disk and back, to infer its types."""
    _imported("quant_utils", "add_infer_metadata")(model)


def _index_readers(wrapper: Any, graph: onnx.GraphProto) -> None:
    """The quantizer would walk all nodes for each tensor that it rounds."""
    readers: Mapping[str, list[onnx.NodeProto]] = defaultdict(list)
    for node in graph.node:
        for name in set(node.input):
            readers[name].append(node)

    def replace_input(old_input_name: str, new_input_name: str) -> None:
        for node in readers[old_input_name]:
            node.input[:] = [new_input_name if name == old_input_name else name for name in node.input]

    _replace(wrapper, "replace_input_of_all_nodes", replace_input)


def _imported(module: str, name: str) -> Any:
    try:
        return _part(importlib.import_module(f"onnxruntime.quantization.{module}"), name)
    except ImportError:
        raise _missing(f"quantization.{module}") from None


def _part(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise _missing(name) from None


def _replace(owner: object, name: str, value: object) -> None:
    _part(owner, name)
    setattr(owner, name, value)


def _missing(part: str) -> InputError:
    return InputError(
        f"onnxruntime {ort.__version__} lacks {part}, an internal part that precision-tracer uses. It works with "
        f"{OLDEST_SUPPORTED} to {NEWEST_TESTED}. Install one of those: pip install 'onnxruntime=={NEWEST_TESTED}.*'"
    )
