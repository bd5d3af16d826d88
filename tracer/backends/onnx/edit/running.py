"""Runs an edited model: as a user would, or with every rounding forced."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tracer.backends.onnx.align.lifted_runner import LiftedRunner, round_through
from tracer.backends.onnx.align.lifting import lift
from tracer.backends.onnx.golden.weights import WeightCache
from tracer.backends.onnx.graph.graph import Graph, guard_holds
from tracer.backends.onnx.runtimes.default_sessions import default_session
from tracer.backends.onnx.runtimes.sessions import OnnxRuntime, Session
from tracer.core.protocols import Arrays

Run = Callable[[Arrays], Arrays]

_FEWEST_TURNS, _MOST_TURNS, _TIMING_SECONDS = 3, 50, 0.5


def as_users_do(path: Path, runtime: OnnxRuntime) -> Run:
    session = default_session(path, runtime)
    return Session(session, tuple(output.name for output in session.get_outputs()), {}).run


def forced(graph: Graph) -> Run:
    """One node at a time on FP32 kernels, with each result rounded to the type that the graph gives it."""
    lifted = lift(graph, {spec.name for spec in graph.inputs if graph.is_float(spec.name)})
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
                values.update(runner.run_node(node, values, rounded=True))
            left.subtract(node.reads)
            for name in node.reads:
                if not left[name] and name not in kept:
                    values.pop(name, None)
        return {
            name: round_through(values[view.base], view.chain)
            if view.base in values
            else lifted.weights[view.base].decode()
            for name, view in views.items()
        }

    return run


def latencies(runs: Sequence[Callable[[], object]]) -> list[float]:
    """Medians in milliseconds. The models take turns, so that a change in the machine's load falls on each alike."""
    seconds: list[list[float]] = [[] for _ in runs]
    for turn in range(1 + _MOST_TURNS):  # the first warms up
        for run, taken in zip(runs, seconds, strict=True):
            start = time.perf_counter()
            run()
            taken.append(time.perf_counter() - start)
        if turn >= _FEWEST_TURNS and sum(map(sum, seconds)) > _TIMING_SECONDS:
            break
    return [1000 * statistics.median(taken[1:]) for taken in seconds]
