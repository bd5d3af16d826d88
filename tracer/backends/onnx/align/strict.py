"""Strict fp16: runs a graph with every rounding that its types ask for, as a GPU does and a CPU runtime does not."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from tracer.backends.onnx.align.lifted_runner import LiftedRunner, round_through
from tracer.backends.onnx.align.lifting import lift
from tracer.backends.onnx.golden.weights import WeightCache
from tracer.backends.onnx.graph.graph import Graph, guard_holds
from tracer.core.protocols import Arrays


def strict_run(graph: Graph, loses_precision: bool = False, rounded: bool = True) -> Callable[[Arrays], Arrays] | None:
    """One node at a time on FP32 kernels. None if a node rounds inside, where that cannot be seen.

    The values inside kernels have fp16's range, and with `loses_precision` its precision too. Without
    `rounded`, no tensor is rounded at all.
    """
    lifted = lift(graph, {spec.name for spec in graph.inputs if graph.is_float(spec.name)})
    if lifted.opaque:
        return None
    runner = LiftedRunner(lifted, WeightCache(2 * graph.weight_bytes))  # as FP32
    nodes, views = lifted.graph.nodes, {name: lifted.output_view(name) for name in graph.outputs}
    kept = {view.base for view in views.values()} | {name for node in nodes for name, _ in node.guard}
    reads = Counter(name for node in nodes for name in node.reads)

    def run(feed: Arrays) -> Arrays:
        values = {
            name: value.astype(np.float32) if value.dtype == np.float16 else value for name, value in feed.items()
        }
        left = reads.copy()
        for node in nodes:
            if guard_holds(node.guard, values):
                values.update(
                    runner.run_strictly(node, values, loses_precision)
                    if rounded
                    else runner.run_node(node, values, False)
                )
            left.subtract(node.reads)
            for name in node.reads:
                if not left[name] and name not in kept:
                    values.pop(name, None)
        return {
            name: round_through(values[view.base], view.chain if rounded else ())
            if view.base in values
            else lifted.weights[view.base].decode()
            for name, view in views.items()
        }

    return run
