"""Runs a lifted graph: what the target says that it computes, on FP32 kernels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from emulators.affine import Affine
from emulators.inner_values import InnerRounder
from emulators.rounder import Rounder
from tracer.backends.onnx.align.differences import is_rounding_of
from tracer.backends.onnx.align.lifted import Lifted
from tracer.backends.onnx.golden.inner import inner_values
from tracer.backends.onnx.golden.program import round_through
from tracer.backends.onnx.golden.weights import Weight, WeightCache
from tracer.backends.onnx.graph.graph import Node, guard_holds
from tracer.backends.onnx.runtimes.interpreter import Interpreter
from tracer.core.errors import CannotRun


def _clamped(value: Any, rounders: Iterable[Rounder]) -> Any:
    """A range that starts at zero may stand for a Relu, and one from 0 to 6 for a Relu6. They are no rounding."""
    for rounder in rounders:
        if isinstance(rounder, Affine) and rounder.axis is None and isinstance(value, np.ndarray):
            grid = rounder.grid(value)
            if grid.low == 0:
                value = np.clip(value, np.float32(0), np.float32(6 if abs(grid.high - 6) < grid.step else np.inf))
    return value


class LiftedRunner:
    def __init__(self, lifted: Lifted, cache: WeightCache) -> None:
        self.lifted = lifted
        self.cache = cache
        self._interpreter = Interpreter(lifted.graph.opsets)
        self._verdicts: dict[tuple[Weight, int], bool] = {}

    def holds(self, weight: Weight, exact: np.ndarray) -> bool:
        """Whether a weight of the target is this golden constant, rounded."""
        if (weight, id(exact)) not in self._verdicts:
            self._verdicts[weight, id(exact)] = is_rounding_of(self.cache.values(weight), weight.rounder, exact)
        return self._verdicts[weight, id(exact)]

    def run(self, nodes: Iterable[Node], values: Mapping[str, Any], rounded: bool) -> dict[str, Any]:
        """All that these nodes write. With `rounded` off, only the weights are the target's low-precision ones."""
        values = dict(values)
        for node in nodes:
            if guard_holds(node.guard, values):
                values.update(self.run_node(node, values, rounded))
        return values

    def run_node(self, node: Node, values: Mapping[str, Any], rounded: bool) -> dict[str, Any]:
        try:
            return self._interpreter.run_node(*self._call(node, values, rounded))
        except KeyError:  # of an If
            raise CannotRun(f"node {node.name!r} reads a tensor that was not computed") from None

    def run_strictly(self, node: Node, values: Mapping[str, Any], loses_precision: bool) -> dict[str, Any]:
        """Runs a node with its roundings, and with fp16 inside its kernel where a runtime is known to have that."""
        call = self._call(node, values, rounded=True)
        results = self._interpreter.run_node(*call)
        if (fact := self.lifted.fact_of(node)) is not None:
            rounder, name = InnerRounder(fact, loses_precision), node.outputs[0]
            results[name] = rounder.applied(inner_values(*call, self._interpreter), results[name])
        return results

    def leaves_inner_range(self, nodes: Sequence[Node], values: Mapping[str, Any]) -> bool:
        """Whether a value inside one of these kernels leaves fp16's range."""
        values = self.run(nodes[:-1], values, rounded=False)
        running = (node for node in nodes if self.lifted.fact_of(node) and guard_holds(node.guard, values))
        found = (inner_values(*self._call(node, values, rounded=False), self._interpreter) for node in running)
        return any(inner is not None and inner.leave_range for inner in found)

    def _call(self, node: Node, values: Mapping[str, Any], rounded: bool) -> tuple[Node, dict[str, Any]]:
        # One tensor may reach two inputs through different roundings, so each input gets a name of its own.
        slots = tuple(name and f"{slot}" for slot, name in enumerate(node.inputs))
        arguments = {}
        edges = zip(slots + node.captures, node.inputs + node.captures, self.lifted.chains[node], strict=True)
        for slot, name, chain in edges:
            if name in values:
                arguments[slot] = round_through(values[name], chain) if rounded else _clamped(values[name], chain)
            elif name in self.lifted.weights:
                arguments[slot] = self.cache.values(self.lifted.weights[name])
        for fault in self.lifted.misreadings.get(node, ()) if rounded else ():
            if fault.values is not None and (name := node.inputs[fault.slot]) in values:
                chain = self.lifted.chains[node][fault.slot]
                arguments[slots[fault.slot]] = fault.values(round_through(values[name], chain[:-1]))
        if not node.is_merge and not arguments.keys() >= set(filter(None, slots + node.captures)):
            raise CannotRun(f"node {node.name!r} reads a tensor that was not computed")
        return replace(node, inputs=slots), arguments
