"""Opens a .tflite file as it was published: with no signature or several, and with old operator codes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from emulators.affine import Affine
from tracer.backends.litert import IDENTIFIER
from tracer.backends.litert.graph import DTYPES, OP_NAMES, LiteGraph, LiteTensor, Operator, format_of
from tracer.core.errors import BrokenModel, InputError
from tracer.core.files import StrPath, require_file
from tracer.core.native_output import silenced
from tracer.core.protocols import InputSpec

MOST_BYTES = 2**31  # what one flatbuffer holds
_USUAL_SIGNATURE = "serving_default"


@dataclass(frozen=True, eq=False)
class LiteFile:
    label: str
    content: bytes
    graph: LiteGraph
    signature: str | None = None
    other_signatures: tuple[str, ...] = ()  # those that do not run, where the user chose none

    @property
    def has_integer_ports(self) -> bool:
        return any(self.graph.tensors[name].grid for name in self.graph.inputs.values())

    @cached_property
    def inputs(self) -> list[InputSpec]:
        """A quantized input takes real numbers. The batch keeps its size, which few files can change."""
        specs = []
        for name, tensor in ((name, self.graph.tensors[tensor]) for name, tensor in self.graph.inputs.items()):
            declared = tensor.original.shapeSignature
            free = set() if declared is None else set(np.flatnonzero(declared < 0).tolist()) - {0}
            shape = tuple(None if axis in free else size for axis, size in enumerate(tensor.shape))
            specs.append(InputSpec(name, np.dtype(np.float32) if tensor.is_real else tensor.dtype, shape))
        return specs


def open_tflite(path: StrPath, what: str, signature: str | None = None) -> LiteFile:
    """`what` is "model" or "target". Raises BrokenModel for a file that is there and cannot be read."""
    file = require_file(path, what)
    if Path(file).stat().st_size >= MOST_BYTES:
        raise InputError(f"The {what} ({path}) has 2 GB or more, which is the limit for a .tflite file.")
    return read_tflite(Path(file).read_bytes(), str(path), what, signature)


def read_tflite(content: bytes, label: str, what: str, signature: str | None = None) -> LiteFile:
    if content[4:8] != IDENTIFIER:
        raise BrokenModel(f"The {what} ({label}) is no LiteRT model: it lacks the mark TFL3. Give a .tflite file.")
    try:
        with silenced():  # LiteRT verifies every offset, which the Python reader does not
            Interpreter(model_content=content)
        model = schema.ModelT.InitFromPackedBuf(content, 0)
        for buffer in model.buffers or ():
            if buffer.offset > 1:  # its bytes lie after the flatbuffer
                buffer.data, buffer.offset, buffer.size = (
                    np.frombuffer(content, np.uint8, buffer.size, buffer.offset),
                    0,
                    0,
                )
    except (ValueError, RuntimeError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise BrokenModel(
            f"The {what} ({label}) is damaged, cut short or too new for this LiteRT: {reason}. "
            "Copy or convert it again, or upgrade ai-edge-litert."
        ) from None
    signatures = {_text(one.signatureKey): one for one in model.signatureDefs or ()}
    if signature is not None and signature not in signatures and (len(signatures) > 1 or what == "model"):
        have = f"It has {', '.join(signatures)}." if signatures else "It has none, so leave --signature out."
        raise InputError(f"The {what} ({label}) has no signature {signature!r}. {have}")
    chosen = next((key for key in (signature, _USUAL_SIGNATURE, *signatures) if key in signatures), None)
    others = () if signature else tuple(key for key in signatures if key != chosen)
    return LiteFile(label, content, _graph(model, None if chosen is None else signatures[chosen]), chosen, others)


def _graph(model: Any, signature: Any) -> LiteGraph:
    subgraph = model.subgraphs[signature.subgraphIndex if signature else 0]
    names = _unique([_text(tensor.name) or f"tensor {at}" for at, tensor in enumerate(subgraph.tensors)])

    def named(indices: Any) -> tuple[str, ...]:
        return tuple(names[at] if at >= 0 else "" for at in (() if indices is None else indices))

    def ports(indices: Any, entries: Any) -> dict[str, str]:
        public = {entry.tensorIndex: _text(entry.name) for entry in entries or ()}
        return {public.get(at, names[at]): names[at] for at in (() if indices is None else indices)}

    operators = []
    for one in subgraph.operators or ():
        code = model.operatorCodes[one.opcodeIndex]
        # Old files have the code only in the deprecated field, and the new one then reads ADD.
        op = _text(code.customCode) or OP_NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)]
        operators.append(
            Operator(op, named(one.inputs), named(one.outputs), one, code.version, named(one.intermediates))
        )
    return LiteGraph(
        {name: _tensor(name, tensor, model, names) for name, tensor in zip(names, subgraph.tensors, strict=True)},
        operators,
        ports(subgraph.inputs, signature and signature.inputs),
        ports(subgraph.outputs, signature and signature.outputs),
        model,
    )


def _tensor(name: str, tensor: Any, model: Any, names: Sequence[str]) -> LiteTensor:
    content, given, dtype = model.buffers[tensor.buffer].data, tensor.quantization, DTYPES.get(tensor.type)
    shape, grid = () if tensor.shape is None else tuple(tensor.shape.tolist()), None
    if given and given.scale is not None and given.scale.any() and dtype is not None and "int" in dtype.name:
        zero_points = np.zeros(1, np.int64) if given.zeroPoint is None else given.zeroPoint
        if given.scale.size == 1:
            grid = Affine(format_of(dtype), given.scale.reshape(()), zero_points[:1].reshape(()))
        else:  # Some converters give a bias the axis of its weight.
            axis = given.quantizedDimension if len(shape) > 1 else 0
            grid = Affine(format_of(dtype), given.scale, np.broadcast_to(zero_points, given.scale.shape), axis)
    pointers = {field: getattr(given and given.details, field, -1) for field in ("scales", "zeroPoints")}
    others = {field: names[at] for field, at in pointers.items() if 0 <= at < len(names)}
    content = content if content is not None and len(content) else None
    return LiteTensor(name, tensor.type, shape, content, grid, tensor, others)


def _unique(names: Sequence[str]) -> list[str]:
    taken, counts, unique = set(names), Counter[str](), []
    for name in names:
        counts[name] += 1
        while counts[name] > 1 and f"{name}#{counts[name]}" in taken:
            counts[name] += 1
        unique.append(name if counts[name] == 1 else f"{name}#{counts[name]}")
    return unique


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")
