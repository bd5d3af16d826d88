"""One unit cut out of the real target, on the kernels that the whole target runs."""

import threading
from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy as np

from emulators.affine import Affine
from emulators.rounder import Rounder
from tracer.backends.onnx.align.lifted import CodeView
from tracer.backends.onnx.align.lifted_runner import LiftedRunner
from tracer.backends.onnx.align.placement import Counterpart
from tracer.backends.onnx.golden.program import Program
from tracer.backends.onnx.graph import ops
from tracer.backends.onnx.runtimes.interpreter import Interpreter
from tracer.backends.onnx.runtimes.protocols import Runtime, Session
from tracer.backends.onnx.runtimes.sessions import CPU, OnnxRuntime, make_model
from tracer.core.errors import CannotRun
from tracer.core.protocols import Arrays

_LARGE_BYTES = 2**20
_CONVERSIONS = frozenset(
    {
        "QuantizeLinear",
        "DequantizeLinear",
        "DynamicQuantizeLinear",
        "Cast",
        "Transpose",
        "ReorderInput",
        "ReorderOutput",
    }
)


class Cutout:
    """The cut keeps the QuantizeLinear before the unit and the DequantizeLinear after it, so that fusions still
    fire. It leaves out the Casts around fp16 nodes: given those, the CPU provider would skip the rounding.
    """

    def __init__(
        self,
        runner: LiftedRunner,
        counterpart: Counterpart,
        tensors: Mapping[CodeView, list[str]],
        runtime: Runtime,
        left_to_cpu: Container[str] = (),
    ) -> None:
        """`left_to_cpu` are the nodes that the provider does not take in the whole target, once that has run."""
        self._left_to_cpu = left_to_cpu
        lifted = runner.lifted
        self._lifted, self._real, self._runtime, self._cache = lifted, lifted.real, runtime, runner.cache
        self._exits = {
            min(tensors[CodeView(base, chain)], key=self._awkwardness): counterpart.outputs[base]
            for base, chain in counterpart.output_chains.items()
        }

        def is_entry(name: str) -> bool:
            view = lifted.views.get(name)
            return view is not None and view.base in counterpart.inputs and (name == view.base or self._is_fp16(name))

        self.nodes, entries = self._real.region(self._exits, is_entry)
        self.entries = {name: lifted.views[name].base for name in entries}
        self._taps = counterpart.inputs
        self._run: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None
        self._lock = threading.Lock()
        self._inspected: Session | None = None
        self.core = [node for node in self.nodes if node.op not in ("QuantizeLinear", "DequantizeLinear")]

    @property
    def is_plain(self) -> bool:
        """Whether it ran as one node on the CPU's own FP32 kernel, with nothing around it but integer roundings."""
        chains = (self._lifted.views[name].chain for node in self.nodes for name in (*node.reads, *node.writes))
        return (
            self._run is not None
            and self._inspected is None
            and self._runtime == OnnxRuntime()
            and len(self.core) == 1
            and all(isinstance(rounder, Affine) for chain in chains for rounder in chain)
        )

    @property
    def _is_left_to_cpu(self) -> bool:
        return bool(self.core) and all(node.name in self._left_to_cpu for node in self.core)

    def _is_fp16(self, name: str) -> bool:
        return self._real.dtypes.get(name) == np.float16 and len(self._lifted.views[name].chain) == 1

    def _awkwardness(self, name: str) -> int:
        return 0 if self._is_fp16(name) else 1 if self._real.is_float(name) else 2

    def feed(self, inputs: Arrays) -> dict[str, Any]:
        """Golden inputs, under the target's names and in its types."""
        if stray := [name for name, base in self.entries.items() if base not in self._taps]:
            raise CannotRun(f"the target computes it from {stray[0]!r}, which the model does not have")
        return self._encoded(
            {name: inputs[self._taps[base]] for name, base in self.entries.items() if self._taps[base] in inputs}
        )

    def as_exits(self, taps: Arrays) -> dict[str, Any]:
        return self._encoded({name: taps[tap] for name, tap in self._exits.items()})

    def _encoded(self, values: Arrays) -> dict[str, Any]:
        return {
            name: encode(value, self._real.dtypes.get(name), self._lifted.views[name].rounder)
            for name, value in values.items()
        }

    def prepare(self, inputs: Arrays, whole_kernels: Mapping[str, str], interpreter: Interpreter) -> dict[str, Any]:
        """Makes its session if there is none yet, and returns the feed for these golden inputs."""
        feed = self.feed(inputs)
        with self._lock:
            if self._run is None:
                self._run = self._compile(feed, whole_kernels, interpreter)
        return feed

    def run(self, inputs: Arrays, whole_kernels: Mapping[str, str], interpreter: Interpreter) -> Arrays:
        feed = self.prepare(inputs, whole_kernels, interpreter)
        assert self._run is not None
        results = self._run(feed)
        return {tap: decode(results[name], self._lifted.views[name].rounder) for name, tap in self._exits.items()}

    def _compile(
        self, feed: Mapping[str, Any], whole_kernels: Mapping[str, str], interpreter: Interpreter
    ) -> Callable[[Mapping[str, Any]], Mapping[str, Any]]:
        if self._is_left_to_cpu:  # alone, the provider might take it
            self._runtime = OnnxRuntime()
        is_low_precision = any(
            self._lifted.views.get(name, CodeView("")).chain for node in self.nodes for name in node.writes
        )
        is_ordinary = len(self.nodes) == 1 and not is_low_precision and not ops.is_quantizing(self.nodes[0].op)
        if any(node.is_merge for node in self.nodes) or (is_ordinary and self._runtime == OnnxRuntime()):
            program = Program.over(self._real, self.nodes, interpreter)
            return lambda feed: program.run(feed, {})
        if all(whole_kernels.get(node.name) == node.op and not ops.is_quantizing(node.op) for node in self.core):
            return self._compile_unfused(feed)
        model = make_model(self.nodes, self._real.constants, feed, self._exits, self._real.opsets)
        self._inspected = self._runtime.load(model, inspect=True)
        return self._inspected.run

    def _compile_unfused(self, feed: Mapping[str, Any]) -> Callable[[Mapping[str, Any]], Mapping[str, Any]]:
        """The whole target runs these nodes as they are. Alone, with fewer readers, they might get fused.

        On the CPU, weights that it would dequantize in every run are fed from the cache, which is bit-equal.
        Other large ones are fed too, so that the session holds no copy.
        """
        weights = {
            node.outputs[0]: weight
            for node in self.nodes
            if node.op == "DequantizeLinear"
            and node.inputs[0] in self._real.constants
            and self._runtime.provider == CPU
            if self._real.dtypes[node.outputs[0]] == np.float32 and node.outputs[0] not in self._exits
            if (weight := self._lifted.weights.get(self._lifted.views[node.outputs[0]].base)) is not None
        }

        nodes = [node for node in self.nodes if node.outputs[0] not in weights]
        constants = self._real.constants if self._runtime.provider == CPU else {}
        read = {name: constants[name] for node in nodes for name in node.reads if name in constants}
        large = {
            name: array for name, array in read.items() if array.nbytes >= _LARGE_BYTES and array.dtype.kind == "f"
        }

        def with_weights(feed: Mapping[str, Any]) -> dict[str, Any]:
            return {**feed, **large, **{name: self._cache.values(weight) for name, weight in weights.items()}}

        model = make_model(nodes, self._real.constants, with_weights(feed), self._exits, self._real.opsets)
        session = self._runtime.load(model, optimize=False)
        return lambda feed: session.run(with_weights(feed))

    @property
    def kernels(self) -> tuple[str, ...]:
        found = [op for op in self._inspected.kernels.values() if op not in _CONVERSIONS] if self._inspected else []
        return tuple(dict.fromkeys(found or [node.op for node in self.core]))

    def compare_kernels(self, whole_kernels: Mapping[str, str]) -> str | None:
        """A sentence, if the whole target runs these nodes on other kernels."""
        whole = {whole_kernels[node.name] for node in self.core if node.name in whole_kernels} - _CONVERSIONS
        # These two differ only in whether the input's quantization is shared with other readers.
        alike = {"DynamicQuantizeMatMul": "MatMulIntegerToFloat"}
        if self._is_left_to_cpu:
            return None
        if self._inspected is None or {alike.get(op, op) for op in whole} <= {alike.get(op, op) for op in self.kernels}:
            return None
        return f"Alone it runs as {', '.join(self.kernels)}; in the whole target as {', '.join(sorted(whole))}."


def encode(value: Any, dtype: np.dtype | None, rounder: Rounder | None) -> Any:
    """A golden value, as a tensor of the target holds it."""
    if not isinstance(value, np.ndarray) or dtype is None or value.dtype == dtype:
        return value
    if dtype.kind in "iu" and isinstance(rounder, Affine):
        value = rounder.quantize(value)
    with np.errstate(over="ignore"):
        return np.asarray(value).astype(dtype) if rounder is not None or dtype.kind == value.dtype.kind else value


def decode(value: Any, rounder: Rounder | None) -> Any:
    if rounder is None or not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind in "iu" and isinstance(rounder, Affine):
        return rounder.dequantize(value)
    return value.astype(np.float32, copy=False) if value.dtype.kind == "f" else value
