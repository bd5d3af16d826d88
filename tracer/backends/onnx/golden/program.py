"""A unit's nodes, run in FP32 with roundings between them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from emulators.inner_values import INSIDE, InnerRounder
from emulators.rounder import Rounder
from emulators.summing import Summing
from tracer.backends.onnx.golden.inner import inner_values, without_bias
from tracer.backends.onnx.graph.graph import Graph, Node, guard_holds
from tracer.backends.onnx.graph.ops import MATMULS_AND_CONVS, reduction_of
from tracer.backends.onnx.runtimes.interpreter import Interpreter
from tracer.core.errors import CannotRun
from tracer.core.protocols import Arrays, Point

SUM = " (sum)"  # after the output of a MatMul or Conv, the name of its accumulator


def round_through(value: Any, rounders: Iterable[Rounder]) -> Any:
    """Sequences, indices and masks pass as they are."""
    for rounder in rounders:
        if not isinstance(value, np.ndarray) or value.dtype.kind != "f" or not value.size:
            break
        if value.dtype == np.float32:
            value = rounder.round(value)
        else:  # a model in fp16 or float64 keeps its types
            with np.errstate(over="ignore"):
                value = rounder.round(value.astype(np.float32)).astype(value.dtype)
    return value


@dataclass(frozen=True, eq=False)
class Program:
    nodes: Sequence[Node]
    constants: Mapping[str, Callable[[], np.ndarray]]
    interpreter: Interpreter
    # By node name: what runs a Loop or Scan in place of the runtime, unless it gives None.
    loops: Mapping[str, Callable[[Arrays], Arrays | None]] = field(default_factory=dict)

    @staticmethod
    def over(graph: Graph, nodes: Sequence[Node], interpreter: Interpreter) -> "Program":
        """Some nodes of a graph, with the constants that they read."""
        names = (name for node in nodes for name in node.reads if name in graph.constants)
        return Program(nodes, {name: partial(graph.constants.__getitem__, name) for name in names}, interpreter)

    def run(
        self,
        given: Mapping[str, Any],
        roundings: Mapping[str, Sequence[Rounder]],
        summing: Summing | None = None,
        formats: Mapping[str, Rounder] | None = None,
    ) -> dict[str, Any]:
        """Every tensor of the program. `given` holds its inputs, and any constants that are to be replaced.

        MatMuls and Convs are computed by `summing`, which is told the `formats` of their operands. Those also name
        the kernels whose inner values are held in fp16.
        """
        values = {name: load() for name, load in self.constants.items() if name not in given}
        values.update({name: round_through(value, roundings.get(name, ())) for name, value in given.items()})
        for node in self.nodes:
            if guard_holds(node.guard, values):
                if summing is not None and node.op in MATMULS_AND_CONVS and values[node.inputs[0]].dtype == np.float32:
                    results: Arrays = {node.outputs[0]: self._summed(node, values, summing, formats or {})}
                elif node.name in self.loops:
                    results = self.loops[node.name](values) or self.interpreter.run_node(node, values)
                else:
                    results = self.interpreter.run_node(node, values)
                if formats and isinstance(rounder := formats.get(node.outputs[0] + INSIDE), InnerRounder):
                    result = rounder.applied(inner_values(node, values, self.interpreter), results[node.outputs[0]])
                    results = {**results, node.outputs[0]: result}
                for name, value in results.items():
                    values[name] = round_through(value, roundings.get(name, ()))
        return values

    def inner_extremes(self, values: Mapping[str, Any], point: Point) -> np.ndarray:
        """The values at a point inside a kernel, from every tensor of a run."""
        node = next(node for node in self.nodes if node.outputs[0] + INSIDE == point.tensor)
        if node.outputs[0] not in values:
            raise CannotRun("its branch was not taken")
        inner = inner_values(node, values, self.interpreter)
        return np.zeros(0, np.float32) if inner is None else inner.extremes()

    def _summed(
        self, node: Node, values: Mapping[str, Any], summing: Summing, formats: Mapping[str, Rounder]
    ) -> np.ndarray:
        x, w = node.inputs[:2]
        linear, reduction = without_bias(node, self.interpreter), reduction_of(node, values[w].ndim)
        total = summing.product(linear, values[x], values[w], reduction, (formats.get(x), formats.get(w)))
        if not node.input(2):
            return total
        bias = values[node.input(2)]
        if node.op == "Gemm":
            return total + np.float32(node.attribute("beta", 1.0)) * bias
        return total + bias.reshape(-1, *[1] * (total.ndim - 2))


@dataclass(frozen=True, eq=False, kw_only=True)
class TargetPoint(Point):
    """A point with no place in the FP32 nodes, such as a weight that a BatchNormalization was folded into.

    It is emulated on the target's own nodes, which were found to compute the same function.
    """

    program: Program
