"""Runs a file, or some operators cut out of it, on one of LiteRT's three sets of kernels."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from importlib import metadata
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tracer.backends.litert.graph import TYPES, LiteGraph, LiteTensor, Operator
from tracer.backends.litert.reading import LiteFile
from tracer.backends.litert.writing import serialize, with_constants
from tracer.core.errors import CannotRun, InputError
from tracer.core.native_output import silenced
from tracer.core.protocols import Arrays

XNNPACK = "xnnpack"
RESOLVERS = {
    XNNPACK: OpResolverType.BUILTIN,
    "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "reference": OpResolverType.BUILTIN_REF,
}


def read_kernels(given: str | None) -> str:
    if (name := (given or XNNPACK).strip().casefold()) not in RESOLVERS:
        raise InputError(f"--kernels is {given!r}. Give {', '.join(RESOLVERS)}.")
    return name


def runtime_label(kernels: str) -> str:
    return f"LiteRT {metadata.version('ai-edge-litert')}, {'XNNPACK' if kernels == XNNPACK else f'{kernels} kernels'}"


class LiteSession:
    """It is loaded at its first run, and keeps to one thread. It may be called from several."""

    def __init__(self, graph: LiteGraph, kernels: str = XNNPACK, file: LiteFile | None = None) -> None:
        """With `file`, the graph is that file's, whose own bytes then run."""
        self.graph, self._kernels, self._file = graph, kernels, file
        self._lock = threading.Lock()
        self._interpreter: Any = None
        self._shapes = {name: graph.tensors[tensor].shape for name, tensor in graph.inputs.items()}
        self._has_state = any(
            tensor.is_state for one in graph.operators for tensor in map(graph.tensors.__getitem__, one.reads)
        )

    @staticmethod
    def of(
        graph: LiteGraph,
        operators: Sequence[Operator],
        outputs: Iterable[str],
        kernels: str = XNNPACK,
    ) -> "LiteSession":
        """Some operators of a graph. Their inputs and outputs go by their tensors' names."""
        written = {name for operator in operators for name in operator.outputs}
        inputs = {name: name for one in operators for name in graph.computed_inputs(one) if name not in written}
        cut = replace(graph, operators=operators, inputs=inputs, outputs={one: one for one in outputs})
        return LiteSession(cut, kernels)

    def with_constants(self, values: Arrays) -> "LiteSession":
        """Returns a session of the same operators, with these values in place of constants of their type and shape."""
        other = LiteSession(self.graph, self._kernels)
        other._content = with_constants(self._content, values)
        return other

    @cached_property
    def _content(self) -> bytes:
        return serialize(self.graph, is_brief=True) if self._file is None else self._file.content

    @property
    def inputs(self) -> Iterable[str]:
        return self.graph.inputs

    def run(self, feed: Arrays, wanted: Iterable[str] | None = None) -> dict[str, np.ndarray]:
        """Takes each input and gives the wanted outputs, or else all, in their own types. Raises CannotRun."""
        with self._lock:
            return self._attempt(feed, wanted, copies=True)

    @contextmanager
    def lending(self, feed: Arrays) -> Iterator[Arrays]:
        """Gives the outputs where they lie in the interpreter's memory, which the next run writes over."""
        with self._lock:
            yield self._attempt(feed, None, copies=False)

    def _attempt(self, feed: Arrays, wanted: Iterable[str] | None, copies: bool) -> dict[str, np.ndarray]:
        try:
            self._invoke(feed)
            interpreter, at = self._interpreter, self._subgraph
            places = {name: self._outputs[name] for name in (self._outputs if wanted is None else wanted)}
            return {
                name: interpreter.tensor(interpreter, index, at)
                if not copies and self.graph.tensors[name].type == TYPES.FLOAT32 and self._is_filled(index)
                else interpreter.GetTensor(index, at)
                for name, index in places.items()
            }
        except (ValueError, RuntimeError) as error:
            self._interpreter = None
            raise CannotRun(" ".join(str(error).split()).rstrip(".") or "LiteRT gives no reason") from None

    def _is_filled(self, index: int) -> bool:
        """An empty tensor has no memory to lend."""
        return 0 not in self._interpreter.TensorSize(index, self._subgraph).tolist()

    def _invoke(self, feed: Arrays) -> None:
        shapes = {name: np.shape(feed[name]) for name in self._shapes}
        if self._interpreter is None or shapes != self._shapes or self._has_variables:
            self._load(shapes)
        interpreter, at = self._interpreter, self._subgraph
        if self._has_state:
            interpreter.ResetVariableTensors()
        for name, index in self._inputs.items():
            interpreter.SetTensor(index, feed[name], at)
        interpreter.Invoke(at)

    @property
    def _has_variables(self) -> bool:
        """Only a new interpreter forgets what the last sample left in them."""
        return self._file is not None and self.graph.has_variables

    def _load(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        _greet()
        graph, key = self.graph, None if self._file is None else self._file.signature
        self._owner = Interpreter(model_content=self._content, experimental_op_resolver_type=RESOLVERS[self._kernels])
        # Its public methods check every tensor in each call, which takes longer than a small operator does.
        self._interpreter = interpreter = self._owner._interpreter
        self._subgraph = at = 0 if key is None else interpreter.GetSubgraphIndexFromSignature(key)
        if self._file is None:
            inputs, outputs = interpreter.InputIndices(), interpreter.OutputIndices()
        else:
            places = {name: place for place, name in enumerate(graph.tensors)}
            inputs, outputs = ([places[name] for name in side.values()] for side in (graph.inputs, graph.outputs))
        self._inputs = dict(zip(graph.inputs, map(int, inputs), strict=True))
        self._outputs = dict(zip(graph.outputs, map(int, outputs), strict=True))
        for name, shape in shapes.items():
            if shape != graph.tensors[graph.inputs[name]].shape:
                interpreter.ResizeInputTensor(self._inputs[name], np.array(shape, np.int32), False, at)
        interpreter.AllocateTensors(at)
        self._shapes = dict(shapes)


@cache
def _greet() -> None:
    """LiteRT prints a line when it first uses XNNPACK."""
    tensors = {name: LiteTensor(name, TYPES.FLOAT32, (1,)) for name in "xy"}
    graph = LiteGraph(tensors, [Operator("RELU", ("x",), ("y",))], {"x": "x"}, {"y": "y"}, _NoModel)
    with silenced():
        Interpreter(model_content=serialize(graph)).allocate_tensors()


class _NoModel:
    metadata = None
