"""Runs nodes one at a time on ONNX Runtime's own CPU kernels."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from tracer.backends.onnx.graph.graph import Node, subgraphs
from tracer.backends.onnx.runtimes.sessions import OnnxRuntime, Session, advice_on_loading, make_model, type_of
from tracer.core.errors import CannotRun

_MOST_AXES = 8


class Interpreter:
    """Weights are fed like any input, so one small session serves every node of a kind, exact or rounded."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets, self.opset = opsets, opsets.get("", 0)
        self._runtime = OnnxRuntime()
        self._sessions: dict[Hashable, tuple[Session, tuple[str, ...]]] = {}

    def run_node(self, node: Node, values: Mapping[str, Any]) -> dict[str, Any]:
        if node.is_merge:
            count = len(node.outputs)
            first = 1 if np.all(values[node.inputs[0]]) else 1 + count
            return {name: values[source] for name, source in zip(node.outputs, node.inputs[first:], strict=False)}
        arguments = [values[name] for name in node.inputs + node.captures if name]
        key = (
            node.op,
            node.domain,
            node.settings,
            tuple(map(bool, node.inputs)),
            tuple(map(bool, node.outputs)),
            tuple(map(type_of, arguments)),
        )
        # A Scan may need its inputs' shapes, and so may an operator that the runtime expands into others.
        shapes = tuple(value.shape for value in arguments if isinstance(value, np.ndarray))
        shaped = key, shapes, tuple(axes.tobytes() for axes in _captured_axes(node, values).values())
        if shaped in self._sessions:
            return self._run(node, arguments, shaped, fixed=True)
        try:
            return self._run(node, arguments, key, fixed=False)
        except CannotRun:
            with suppress(CannotRun):
                return self._run(node, arguments, shaped, fixed=True)
            raise

    def _run(self, node: Node, arguments: list[Any], key: Hashable, fixed: bool) -> dict[str, Any]:
        try:
            session, slots = self._sessions.get(key) or self._compile(node, arguments, fixed)
        except CannotRun as error:
            advice: str | None = advice_on_loading([node.domain], (type_of(value)[1] for value in arguments))
            raise CannotRun(f"node {node.name!r} ({node.op}) does not load: {error}", advice=advice) from None
        try:
            results = session.run({slot: value for slot, value in zip(slots, arguments, strict=True) if slot})
        except CannotRun as error:
            is_bf16 = node.attribute("to") == onnx.TensorProto.BFLOAT16  # the runtime cannot hand that to NumPy
            advice = advice_on_loading([], [np.dtype(ml_dtypes.bfloat16)]) if is_bf16 else None
            raise CannotRun(f"node {node.name!r} ({node.op}) fails: {error}", advice=advice) from None
        self._sessions[key] = session, slots
        return dict(zip(node.writes, results.values(), strict=True))

    def _compile(self, node: Node, arguments: list[Any], fixed: bool) -> tuple[Session, tuple[str, ...]]:
        plain = replace(
            node,
            name=node.op,
            inputs=tuple(name and f"input#{slot}" for slot, name in enumerate(node.inputs)),
            outputs=tuple(name and f"output#{slot}" for slot, name in enumerate(node.outputs)),
        )
        examples = dict(zip(plain.reads, arguments, strict=True))
        # A body is typed from its node's inputs, and has few enough twins that the rank can be fixed.
        has_body = any(subgraphs(node.attributes))
        axes = _captured_axes(node, examples) if fixed else {}
        examples = {name: value for name, value in examples.items() if name not in axes}
        model = make_model([plain], axes, examples, plain.writes, self._opsets, ranks=has_body)
        for given, value in zip(model.graph.input, examples.values(), strict=True):
            if fixed and isinstance(value, np.ndarray):
                given.type.CopyFrom(onnx.helper.make_tensor_type_proto(given.type.tensor_type.elem_type, value.shape))
        return self._runtime.load(model, optimize=False), tuple("" if name in axes else name for name in plain.reads)


def _captured_axes(node: Node, values: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Axes and shapes that a body takes from outside. Without their values, the ranks inside it are not known."""
    captured = {name: values[name] for name in node.captures}
    return {
        n: v for n, v in captured.items() if isinstance(v, np.ndarray) and v.dtype == np.int64 and v.size <= _MOST_AXES
    }
