"""Turns nodes into ONNX Runtime sessions."""

import os
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np
import onnx
import onnxruntime as ort

from tracer.backends.onnx.graph.graph import Node, nested_nodes
from tracer.backends.onnx.graph.ops import RUNTIME_DOMAINS, op_set
from tracer.backends.onnx.graph.weight_reader import release_pages
from tracer.backends.onnx.internals import drop_model_bytes
from tracer.backends.onnx.runtimes.fixed_shapes import Run, compiled_by_shape
from tracer.backends.onnx.runtimes.plug_ins import NO_ADAPTER_ADVICE
from tracer.backends.onnx.runtimes.probing import hides_fp16_overflow, require_a_node
from tracer.backends.onnx.runtimes.profiling import read_profile
from tracer.backends.onnx.runtimes.protocols import Loading, Placement, Runnable, Runtime, RuntimeOptions, Session
from tracer.backends.onnx.runtimes.providers import CPU as CPU
from tracer.backends.onnx.runtimes.providers import WEBGPU, Provider, find_provider, option_text
from tracer.core.errors import CannotRun, InputError
from tracer.core.files import StrPath, require_file, scratch_folder
from tracer.core.protocols import Arrays
from tracer.execution.profiles import Profile

_IR_VERSION = 10  # the first with 4-bit types
_FATAL_ONLY = 4
_LARGE_BYTES = 2**20
_CONVERSIONS = op_set("Cast DequantizeLinear QuantizeLinear Transpose")
_SHAPE_ARITHMETIC = op_set("Add Cast Ceil Concat Div Floor Identity Max Min Mul Reshape Slice Squeeze Sub Unsqueeze")
# The runtime's errors carry the node only in their text.
_NODE_IN_MESSAGE = re.compile(
    r"""[Nn]ame[: ]\s*'([^']+)'|In Node, \("([^"]+)"|[Nn]ode ?\(([^)]+)\)|[Nn]ode[: ]\s*'([^']+)'|Node:(\S+)"""
)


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
    sizes = _parts_of_sizes(nodes)
    model.graph.input.extend(_value_info(name, value, ranks, name in sizes) for name, value in examples.items())
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    for name in dict.fromkeys(name for node in nodes for name in node.reads):
        if name not in examples and name in constants:
            model.graph.initializer.append(onnx.numpy_helper.from_array(constants[name], name))
    return model


def advice_on_loading(domains: Iterable[str], dtypes: Iterable[np.dtype]) -> str:
    """For nodes of the FP32 model that do not load, which no data is to blame for."""
    if not RUNTIME_DOMAINS.issuperset(domains):
        return "Give the library that has its custom operators with --custom-ops."
    if narrow := next((dtype.name for dtype in dtypes if dtype.name.endswith("float16")), None):
        recipe = "fp16" if narrow == "float16" else "bf16"
        return f"The model is in {recipe}. Export it in FP32, and give that with --recipe {recipe}."
    return "Fix or export it again."


def type_of(value: Any) -> tuple[bool, np.dtype]:
    """Whether a value is a sequence, and its element type."""
    if isinstance(value, list):
        return True, value[0].dtype if value else np.dtype(np.float32)
    return False, value.dtype


def _parts_of_sizes(nodes: Sequence[Node]) -> set[str]:
    """What a Resize's sizes are put together from. Shape inference takes sizes of unknown length for none at all."""
    parts = {node.input(3) for node in nodes if node.op == "Resize"}
    for node in reversed(nodes):
        if node.op in _SHAPE_ARITHMETIC and not parts.isdisjoint(node.outputs):
            parts.update(node.inputs)
    return parts


def _value_info(name: str, value: Any, ranks: bool, is_size: bool) -> onnx.ValueInfoProto:
    is_sequence, dtype = type_of(value)
    code = onnx.TensorProto.STRING if dtype.kind in "OUS" else onnx.helper.np_dtype_to_tensor_dtype(dtype)
    if is_sequence:
        return onnx.helper.make_tensor_sequence_value_info(name, code, None)
    if ranks and is_size:
        return onnx.helper.make_tensor_value_info(name, code, value.shape)
    return onnx.helper.make_tensor_value_info(name, code, [None] * value.ndim if ranks else None)


def _run(session: ort.InferenceSession, names: Sequence[str], feed: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return dict(zip(names, session.run(names, feed, _QUIET), strict=True))
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise _failure(error) from None
    finally:
        if any(isinstance(value, np.ndarray) and value.nbytes >= _LARGE_BYTES for value in feed.values()):
            release_pages()


class _OnSharedDevice:
    """All WebGPU sessions share one device and its queue, which only one thread may use at a time."""

    def __init__(self, session: ort.InferenceSession) -> None:
        self._session, self._names = session, [output.name for output in session.get_outputs()]

    def __call__(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        with _ONE_AT_A_TIME:
            return _run(self._session, self._names, feed)

    def __del__(self) -> None:
        with _ONE_AT_A_TIME:
            del self._session


_ONE_AT_A_TIME = threading.RLock()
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
class OnnxRuntime(Runtime):
    """How sessions are made. There are hundreds, so they share an arena, and each has one thread."""

    name = "onnxruntime"
    provider: str = CPU
    config: Mapping[str, str] = field(default_factory=dict)
    provider_options: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def choose(cls, options: RuntimeOptions) -> Self:
        super().choose(RuntimeOptions(precision_hint=options.precision_hint))
        config, given = (
            _as_text(options.session_options, CPU),
            _as_text(options.provider_options, options.provider or CPU),
        )
        for key, value in given.items():
            if not key or not value:
                raise InputError(f"{key}={value} is no provider option. Write it as in --provider-option device_id=1.")
        for key, value in config.items():
            # The runtime takes any key, and ignores those that it does not know.
            if "." not in key or not value or len(key) > 128 or len(value) > 2048:
                raise InputError(
                    f"{key}={value} is not a session entry of ONNX Runtime. Write it as in session.x64quantprecision=1."
                )
        provider = find_provider(options.provider, given)
        if provider.name != CPU:
            _require_running(provider.name, tuple(provider.options.items()))
        return cls(provider.name, config, provider.options)

    @property
    def _provider(self) -> Provider:
        return Provider(self.provider, self.provider_options)

    @property
    def label(self) -> str:
        return f"onnxruntime {ort.__version__}, {self._provider.label}"

    @property
    def widens_fp16(self) -> bool:
        return self.provider == CPU or _widens_fp16(self.provider, tuple(self.provider_options.items()))

    @property
    def compiles(self) -> bool:
        return self._provider.compiles

    @property
    def is_simulated(self) -> bool:
        return self._provider.is_simulated

    def _options(self, model: Runnable, folder: Path | None = None, deployed: bool = False) -> ort.SessionOptions:
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        # Threads that spin on after a run would take the cores of the next model's. No result changes.
        entries = {"session.force_spinning_stop": "1", **self.config}
        if self.provider == CPU:
            entries.setdefault("session.use_env_allocators", "1")
        else:  # with the shared arena, WebGPU gives zeros for some models
            options.enable_cpu_mem_arena = False
            entries["session.record_ep_graph_assignment_info"] = "1"
        if folder is not None and not isinstance(model, Path):
            entries["session.model_external_initializers_file_folder_path"] = str(folder)
        for key, value in entries.items():
            options.add_session_config_entry(key, value)
        for library in _LIBRARIES:
            options.register_custom_ops_library(library)
        if not deployed:
            options.intra_op_num_threads = options.inter_op_num_threads = 1
            options.enable_mem_pattern = False
        return options

    def load(self, model: Runnable, **how: Unpack[Loading]) -> Session:
        return self._load_by_shape(model, how) if self.compiles else self._load(model, how)

    def _load_by_shape(self, model: Runnable, how: Loading) -> Session:
        """Such a provider cannot save its optimized graph. All that is known of a kernel is whose it is."""
        placement, kernels = Placement(self.provider), dict[str, str]()
        folder = model.parent if isinstance(model, Path) else how.get("folder")

        def compile_model(fixed: onnx.ModelProto) -> Run:
            try:
                session = self._load(fixed, {**how, "folder": folder, "inspect": False})
            except CannotRun as error:
                advice = "If it runs with --provider cpu, the model is valid: try another --provider-option or recipe."
                raise CannotRun(f"{self.provider} does not compile it: {error}", error.node, advice) from None
            placement.on_provider.update(session.placement.on_provider)
            placement.on_cpu.update(session.placement.on_cpu)
            for owner, nodes in ((self._provider.short_name, placement.on_provider), ("CPU", placement.on_cpu)):
                kernels.update({name: f"{owner} {op}" for name, op in nodes.items() if op not in _CONVERSIONS})
            return session.run

        return Session(compiled_by_shape(model, compile_model), kernels, placement)

    def _load(self, model: Runnable, how: Loading) -> Session:
        options = self._options(model, how.get("folder"), how.get("deployed", False))
        if not how.get("optimize", True):
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if not how.get("inspect"):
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
        options, values = self._options(model), list(map(ort.OrtValue.ortvalue_from_numpy, weights.values()))
        if weights:
            options.add_external_initializers(list(weights), values)
        return self._open(model, options, None)

    def output_types(self, model: onnx.ModelProto) -> dict[str, int]:
        """ONNX's code for the element type of each output that is a tensor. Raises CannotRun."""
        options = self._options(model)
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        codes = {f"tensor({name.lower()})": code for name, code in onnx.TensorProto.DataType.items()}
        outputs = self._session(model, options).get_outputs()
        return {output.name: codes[output.type] for output in outputs if output.type in codes}

    def profile(self, model: Runnable, folder: Path, feed: Arrays, names: Mapping[str, str]) -> Profile:
        if self.compiles:  # it would show one kernel
            return {}
        with scratch_folder() as scratch:
            options = self._options(model, folder, deployed=True)
            options.enable_profiling, options.profile_file_prefix = True, str(scratch / "profile")
            try:
                session = self._session(model, options)
                for _ in range(2):
                    _run(session, [output.name for output in session.get_outputs()], feed)
            except CannotRun:
                return {}
            return read_profile(Path(session.end_profiling()), names)

    def release_memory(self) -> None:
        """The shared arena outlives the sessions, and gives memory back only at the end of a run."""
        feed, options = {"x": np.zeros(1, np.float32)}, ort.RunOptions()
        model = make_model([Node("neg", "Neg", ("x",), ("y",))], {}, feed, ["y"], {"": 13})
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        with suppress(Exception):  # the program's own allocator may be no arena
            OnnxRuntime()._session(model, self._options(model)).run(None, feed, options)

    def _session(self, model: Runnable, options: ort.SessionOptions) -> ort.InferenceSession:
        release_pages()
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        try:
            providers = self._provider.add_to(options, one_thread=options.intra_op_num_threads == 1)
            session = ort.InferenceSession(source, options, providers, enable_fallback=False)
        except Exception as error:
            raise _failure(error) from None
        if self.provider not in session.get_providers():  # the runtime only logs that, and goes on
            raise CannotRun("ONNX Runtime put the CPU in its place")
        drop_model_bytes(session)
        return session

    def _open(self, model: Runnable, options: ort.SessionOptions, optimized: Path | None) -> Session:
        run: Run
        if self.provider == WEBGPU:
            with _ONE_AT_A_TIME:
                run = _OnSharedDevice(session := self._session(model, options))
        else:
            session = self._session(model, options)
            run = partial(_run, session, [output.name for output in session.get_outputs()])
        opened = Session(run, {} if optimized is None else _kernels(optimized))
        return opened if self.provider == CPU else replace(opened, placement=_placement(session, self.provider))


@cache
def _require_running(provider: str, options: tuple[tuple[str, str], ...]) -> None:
    try:
        require_a_node(OnnxRuntime(provider, {}, dict(options)))
    except CannotRun as error:
        advice = "Check its libraries, its device and any --provider-option, or leave --provider out to run on the CPU."
        adapter = f"{NO_ADAPTER_ADVICE} " if provider == WEBGPU else ""
        raise InputError(f"{provider} is installed but does not run: {error}. {adapter}{advice}") from None


@cache
def _widens_fp16(provider: str, options: tuple[tuple[str, str], ...]) -> bool:
    return hides_fp16_overflow(OnnxRuntime(provider, {}, dict(options)))


def _as_text(entries: Mapping[str, Any] | None, provider: str) -> dict[str, str]:
    return {key.strip(): option_text(provider, value) for key, value in (entries or {}).items()}


def _placement(session: ort.InferenceSession, provider: str) -> Placement:
    placement = Placement(provider)
    for subgraph in session.get_provider_graph_assignment_info():
        nodes = placement.on_cpu if subgraph.ep_name == CPU else placement.on_provider
        nodes.update({_given_name(node.name or node.op_type): node.op_type for node in subgraph.get_nodes()})
    return placement


def _failure(error: Exception) -> CannotRun:
    reason = re.sub(r"^Load model from .*? failed: ?", "", reason_of(error))
    found = _NODE_IN_MESSAGE.search(reason)
    return CannotRun(reason, found[found.lastindex or 0] if found else None)


def _kernels(optimized: Path) -> dict[str, str]:
    nodes = nested_nodes(onnx.load(optimized, load_external_data=False).graph.node)
    return {_given_name(node.name): node.op_type for node in nodes}


def _given_name(name: str) -> str:
    """Optimizers keep a node's name, or add a suffix."""
    return re.sub(r"(_token_\d+)+$", "", name)


def reason_of(error: Exception) -> str:
    """The runtime's message, without its status code and the places in its own source."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    text = re.sub(r"\S*/\S+\.(?:cc|h):\d+ .*?onnxruntime::\S+\(.*?\)(?: const)?(?: \[with .*?\])? ", "", text)
    return re.sub(r"\b\w+\.(?:cc|h):\d+ \S+ ", "", text).rstrip(". ")
