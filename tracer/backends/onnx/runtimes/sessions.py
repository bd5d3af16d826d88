"""Turns nodes into ONNX Runtime sessions."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from tracer.backends.onnx.graph.graph import Node, nested_nodes
from tracer.backends.onnx.graph.weight_reader import release_pages
from tracer.backends.onnx.internals import drop_model_bytes
from tracer.core.errors import CannotRun, InputError
from tracer.core.files import StrPath, require_file, scratch_folder

CPU = "CPUExecutionProvider"
_IR_VERSION = 10  # the first with 4-bit types
_FATAL_ONLY = 4
_LARGE_BYTES = 2**20


def make_model(
    nodes: Sequence[Node],
    constants: Mapping[str, np.ndarray],
    examples: Mapping[str, Any],
    outputs: Iterable[str],
    opsets: Mapping[str, int],
    ranks: bool = True,
) -> onnx.ModelProto:
    """A model of these nodes, whose inputs have the types of `examples` and any size."""
    model = onnx.ModelProto(ir_version=_IR_VERSION)
    model.opset_import.extend(onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items())
    model.graph.name = "part"
    model.graph.node.extend(node.to_proto() for node in nodes)
    model.graph.input.extend(_value_info(name, value, ranks) for name, value in examples.items())
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    for name in dict.fromkeys(name for node in nodes for name in node.reads):
        if name not in examples and name in constants:
            model.graph.initializer.append(onnx.numpy_helper.from_array(constants[name], name))
    return model


def type_of(value: Any) -> tuple[bool, np.dtype]:
    """Whether a value is a sequence, and its element type."""
    if isinstance(value, list):
        return True, value[0].dtype if value else np.dtype(np.float32)
    return False, value.dtype


def _value_info(name: str, value: Any, ranks: bool) -> onnx.ValueInfoProto:
    is_sequence, dtype = type_of(value)
    code = onnx.TensorProto.STRING if dtype.kind in "OUS" else onnx.helper.np_dtype_to_tensor_dtype(dtype)
    if is_sequence:
        return onnx.helper.make_tensor_sequence_value_info(name, code, None)
    return onnx.helper.make_tensor_value_info(name, code, [None] * value.ndim if ranks else None)


@dataclass(frozen=True)
class Session:
    _session: ort.InferenceSession
    output_names: tuple[str, ...]
    kernels: Mapping[str, str]  # the operator that really runs for each node name, where that was asked for

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return dict(zip(self.output_names, self._session.run(self.output_names, feed, _QUIET), strict=True))
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise CannotRun(reason_of(error)) from None
        finally:
            if any(getattr(value, "nbytes", 0) >= _LARGE_BYTES for value in feed.values()):
                release_pages()


_QUIET = ort.RunOptions()
_QUIET.log_severity_level = _FATAL_ONLY

# Only sessions that ask for this arena get it. Without one, aligned blocks fragment the heap to twice its size.
with suppress(Exception):  # the program has registered one already
    ort.create_and_register_allocator(
        ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT),
        ort.OrtArenaCfg(
            {"arena_extend_strategy": 0, "max_power_of_two_extend_bytes": 64 * 2**20, "max_dead_bytes_per_chunk": 2**16}
        ),
    )


# A shared library stays loaded for the life of the process, so this list does too.
_LIBRARIES: dict[str, None] = {}


def use_custom_ops(paths: StrPath | Iterable[StrPath]) -> None:
    """Every later session can run these libraries' operators: the FP32 model needs them as much as the target."""
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        library = str(require_file(path, "custom operator library").resolve())
        try:
            ort.SessionOptions().register_custom_ops_library(library)
        except Exception as error:
            raise InputError(
                f"{path} does not load as a custom operator library: {reason_of(error)}. "
                "Give the shared library that exports RegisterCustomOps."
            ) from None
        _LIBRARIES[library] = None


@dataclass(frozen=True)
class OnnxRuntime:
    """How sessions are made. There are hundreds, so they share an arena, and each has one thread."""

    provider: str = CPU
    config: Mapping[str, str] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"onnxruntime {ort.__version__}, {self.provider}"

    def options(self) -> ort.SessionOptions:
        """What every session has, also one of a user's kind."""
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        for key, value in self.config.items():
            options.add_session_config_entry(key, value)
        for library in _LIBRARIES:
            options.register_custom_ops_library(library)
        return options

    def load(
        self,
        model: onnx.ModelProto | Path | bytes,
        optimize: bool = True,
        inspect: bool = False,
        folder: Path | None = None,
    ) -> Session:
        options = self._light_options()
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if folder is not None and not isinstance(model, Path):
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
        if not inspect:
            return self._open(model, options, None)
        with scratch_folder() as scratch:
            optimized = scratch / "optimized.onnx"
            options.optimized_model_filepath = str(optimized)
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
            try:
                return self._open(model, options, optimized)
            except CannotRun:
                for file in scratch.iterdir():  # on a full disk this fails too, and with the true reason
                    with file.open("ab") as stream:
                        stream.write(bytes(2**16))
                raise

    def load_with(self, model: onnx.ModelProto, weights: Mapping[str, np.ndarray]) -> Session:
        """Adds the weights to a model that lacks them. Through the proto they would be copied four times."""
        for name, array in weights.items():
            code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor = model.graph.initializer.add(name=name, data_type=code, dims=array.shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="memory")
        options, values = self._light_options(), list(map(ort.OrtValue.ortvalue_from_numpy, weights.values()))
        if weights:
            options.add_external_initializers(list(weights), values)
        return self._open(model, options, None)

    def _light_options(self) -> ort.SessionOptions:
        options = self.options()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.use_env_allocators", "1")
        return options

    def _open(
        self, model: onnx.ModelProto | Path | bytes, options: ort.SessionOptions, optimized: Path | None
    ) -> Session:
        release_pages()
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        try:
            session = ort.InferenceSession(source, options, [self.provider], enable_fallback=False)
        except Exception as error:
            raise CannotRun(reason_of(error)) from None
        drop_model_bytes(session)
        kernels = {} if optimized is None else _kernels(optimized)
        return Session(session, tuple(output.name for output in session.get_outputs()), kernels)


def _kernels(optimized: Path) -> dict[str, str]:
    """Optimizers keep a node's name, or add a suffix."""
    nodes = nested_nodes(onnx.load(optimized, load_external_data=False).graph.node)
    return {re.sub(r"(_token_\d+)+$", "", node.name): node.op_type for node in nodes}


def reason_of(error: Exception) -> str:
    """The runtime's message, without its status code and the places in its own source."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    text = re.sub(r"\S*/\S+\.(?:cc|h):\d+ .*?onnxruntime::\S+\(.*?\)(?: const)?(?: \[with .*?\])? ", "", text)
    return re.sub(r"\b\w+\.(?:cc|h):\d+ \S+ ", "", text).rstrip(". ")
