"""Runs nodes one at a time on ONNX Runtime's own CPU kernels."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tracer.backends.onnx.graph.graph import Node, subgraphs
from tracer.backends.onnx.runtimes.sessions import OnnxRuntime, Session, make_model, type_of
from tracer.core.errors import CannotRun


class Interpreter:
    """Weights are fed like any input, so one small session serves every node of a kind, exact or rounded."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets = opsets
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
        try:
            if key not in self._sessions:
                self._sessions[key] = self._compile(node, arguments)
            session, slots = self._sessions[key]
            results = session.run(dict(zip(slots, arguments, strict=True)))
        except CannotRun as error:
            raise CannotRun(f"node {node.name!r} ({node.op}) fails: {error}") from None
        return dict(zip(node.writes, results.values(), strict=True))

    def _compile(self, node: Node, arguments: list[Any]) -> tuple[Session, tuple[str, ...]]:
        plain = replace(
            node,
            name=node.op,
            inputs=tuple(name and f"input#{slot}" for slot, name in enumerate(node.inputs)),
            outputs=tuple(name and f"output#{slot}" for slot, name in enumerate(node.outputs)),
        )
        examples = dict(zip(plain.reads, arguments, strict=True))
        # A body is typed from its node's inputs, and has few enough twins that the rank can be fixed.
        has_body = any(subgraphs(node.attributes))
        model = make_model([plain], {}, examples, plain.writes, self._opsets, ranks=has_body)
        return self._runtime.load(model, optimize=False), plain.reads
