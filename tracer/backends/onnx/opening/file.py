"""The one way to open an ONNX model. Opening reads the nodes and no large weight."""

import copy
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx
import onnx.inliner

from tracer.backends.onnx.graph.graph import Graph, name_nodes, nested_nodes, stored_tensors
from tracer.backends.onnx.graph.limits import check_limits
from tracer.backends.onnx.graph.noise import pin_noise, random_nodes
from tracer.backends.onnx.graph.reading import densify, is_placeholder, read_apart, split_apart
from tracer.backends.onnx.graph.structure import structure_of
from tracer.backends.onnx.graph.weight_reader import WeightReader
from tracer.backends.onnx.opening.flattening import flattened
from tracer.backends.onnx.opening.simplifying import simplified
from tracer.core.errors import InputError
from tracer.core.files import require_file
from tracer.core.protocols import InputSpec
from tracer.core.tasks import Structure
from tracer.metrics.declared import files_beside, read_declared

if TYPE_CHECKING:
    import onnx_ir as ir

OnnxSource = str | os.PathLike[str] | onnx.ModelProto

_READER_THREADS = 4


@dataclass(frozen=True, eq=False)
class OnnxFile:
    """In every view of it, functions are inlined and each node has a name of its own."""

    label: str
    path: Path | None  # None for a proto
    _what: str
    _proto: onnx.ModelProto = field(repr=False)  # with placeholders for large weights
    _weights: WeightReader
    _is_renamed: bool

    @property
    def folder(self) -> Path:
        """Where a runtime finds the external weights, if `runnable` is bytes."""
        return self._weights.folder

    @property
    def weight_files(self) -> tuple[Path, ...]:
        return self._weights.files

    @cached_property
    def inputs(self) -> tuple[InputSpec, ...]:
        weights = {tensor.name for tensor in self._proto.graph.initializer}
        return tuple(_spec(value) for value in self._proto.graph.input if value.name not in weights)

    @cached_property
    def outputs(self) -> tuple[InputSpec, ...]:
        return tuple(map(_spec, self._proto.graph.output))

    @cached_property
    def ops(self) -> Counter[str]:
        return Counter(node.op_type for node in nested_nodes(self._proto.graph.node))

    @property
    def domains(self) -> set[str]:
        return {node.domain for node in nested_nodes(self._proto.graph.node)}

    @property
    def declared_types(self) -> set[np.dtype]:
        """Of its inputs and weights."""
        stored = {tensor.data_type for tensor in stored_tensors(self._proto.graph)}
        inputs = {spec.dtype for spec in self.inputs if spec.dtype is not None}
        return inputs | {np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code)) for code in stored if code}

    @cached_property
    def writers(self) -> Mapping[str, str]:
        """The name of the node that writes each tensor."""
        return {name: node.name for node in nested_nodes(self._proto.graph.node) for name in node.output}

    @property
    def structure(self) -> Structure:
        metadata = {entry.key: entry.value for entry in self._proto.metadata_props}
        return replace(structure_of(self._proto.graph), declared=read_declared(files_beside(self.path), metadata))

    @cached_property
    def has_half(self) -> bool:
        """Whether a weight, an input or the result of a Cast is fp16."""
        casts = (node for node in nested_nodes(self._proto.graph.node) if node.op_type == "Cast")
        types = (attribute.i for node in casts for attribute in node.attribute if attribute.name == "to")
        return np.dtype(np.float16) in self.declared_types or onnx.TensorProto.FLOAT16 in types

    @property
    def has_noise(self) -> bool:
        """Whether it has random nodes. They give fixed noise in `runnable` and `graph`."""
        return bool(self.random_nodes)

    @cached_property
    def random_nodes(self) -> tuple[str, ...]:
        return tuple(node.name for node in random_nodes(self._proto.graph))

    @property
    def size_bytes(self) -> int:
        own = len(self._joined(copy.deepcopy(self._proto))) if self.path is None else self.path.stat().st_size
        return own + sum(file.stat().st_size for file in self.weight_files if file.is_file())

    @property
    def runnable(self) -> Path | bytes:
        """What a runtime is given. Bytes are made anew each time, so that no copy of the weights is held."""
        if self.path is not None and not self._is_renamed and not self.has_noise:
            return self.path
        with self._naming_the_file():
            return self._joined(self._pinned())

    def with_outputs(self, tensors: Iterable[str]) -> bytes:
        """The same as `runnable`, with these tensors of the main graph as further outputs."""
        with self._naming_the_file():
            proto = self._pinned()
            written = {name for node in proto.graph.node for name in node.output}
            proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in tensors if name in written)
            return self._joined(proto)

    @cached_property
    def graph(self) -> Graph:
        """The read-only view that runs node by node: Ifs inlined, constants folded, no-ops dropped."""
        with self._naming_the_file():
            proto = self._pinned()
            large = [tensor for tensor in proto.graph.initializer if is_placeholder(tensor)]
            with ThreadPoolExecutor(_READER_THREADS) as readers:
                _held = list(readers.map(self._weights.array, large))  # the reader shares what is still held
            return simplified(flattened(proto, self.inputs, self._weights, {}))

    def editable(self) -> "ir.Model":
        """A fresh copy that shares the weights. Its random nodes are still random."""
        from tracer.backends.onnx.graph.editable import editable  # onnx-ir is slow to import

        with self._naming_the_file():
            return editable(self._proto, self._weights)

    def _pinned(self) -> onnx.ModelProto:
        """A copy of its own."""
        proto = copy.deepcopy(self._proto)
        if self.has_noise:
            pin_noise(proto)
        return proto

    def _joined(self, proto: onnx.ModelProto) -> bytes:
        """Takes `proto` apart. Protobuf reads messages that follow one another as one."""
        tensors = list(proto.graph.initializer)
        proto.graph.ClearField("initializer")
        parts = [proto.SerializeToString()]
        for tensor in tensors:
            whole = self._weights.embedded(tensor) if is_placeholder(tensor) else tensor
            parts.append(onnx.ModelProto(graph=onnx.GraphProto(initializer=[whole])).SerializeToString())
        return b"".join(parts)

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"The {self._what} ({self.label}) {error}") from None


def open_onnx(source: OnnxSource, what: str) -> OnnxFile:
    """`what` names it in errors: "model" or "target". Raises InputError."""
    if isinstance(source, onnx.ModelProto):
        path, label = None, "an ONNX model in memory"
        proto, large = split_apart(source)
    else:
        path, label = require_file(source, what), os.fspath(source)
        proto, large = read_apart(path, what)
    subject = f"The {what} ({label})"
    check_limits(proto, subject)
    if proto.functions:
        proto = onnx.inliner.inline_local_functions(proto)
    densify(proto, subject)
    # The kernels that really run are looked up by node name.
    is_renamed = name_nodes(proto.graph)
    return OnnxFile(label, path, what, proto, WeightReader(proto, path, large), is_renamed)


def _spec(value: onnx.ValueInfoProto) -> InputSpec:
    tensor = value.type.tensor_type
    if not tensor.elem_type:
        return InputSpec(value.name)
    shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return InputSpec(value.name, dtype, shape if tensor.HasField("shape") else None)
