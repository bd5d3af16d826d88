"""Stretches of the FP32 graph compiled whole, with the runtime's fusions, to resume quickly."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate, groupby
from typing import Any

import numpy as np

from tracer.backends.onnx.golden.parts import Part
from tracer.backends.onnx.graph import ops
from tracer.backends.onnx.graph.graph import Graph, Node, free_inputs
from tracer.backends.onnx.runtimes.sessions import OnnxRuntime, Session, make_model
from tracer.core.errors import CannotRun

_SEGMENTS = 16
_FEWEST_UNITS, _MOST_UNITS = 4, 32
_MOST_BODY_UNITS = 128
_LARGE = 2**14  # values in a weight
_MOST_WEIGHT_BYTES = 2**30  # a session holds its own copy of its weights


class Segment:
    def __init__(self, graph: Graph, parts: Sequence[Part], start: int, expiring: Sequence[Sequence[str]]) -> None:
        self.start, self.stop = start, start + len(parts)
        self._graph = graph
        self._nodes = [node for part in parts for node in part.nodes]
        self._inputs = free_inputs(self._nodes, graph.constants)
        # Tables gain nothing from being compiled in, and are often the largest weights.
        tables = (node.inputs[0] for node in self._nodes if node.op == "Gather")
        self._tables = {name: graph.constants[name] for name in tables if name in graph.constants}
        self._expired = {name for names in expiring[self.start : self.stop] for name in names}
        self._outputs = [name for part in parts for name in part.unit.outputs if name not in self._expired]
        self._sessions: dict[tuple[int, ...], Session] = {}
        self._lock = threading.Lock()

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The taps that are alive after it."""
        alive = {name: value for name, value in values.items() if name not in self._expired}
        if not self._outputs:
            return alive
        feed = self._feed(values)
        return alive | self._session(feed).run(feed)

    def prepare(self, taps: Mapping[str, Any]) -> None:
        with suppress(CannotRun):  # it is reported when the segment runs
            if self._outputs:
                self._session(self._feed(taps))

    def _feed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        if missing := [name for name in self._inputs if name not in values]:
            raise CannotRun(f"{missing[0]!r} was not computed")
        return {name: values[name] for name in self._inputs} | self._tables

    def _session(self, feed: Mapping[str, Any]) -> Session:
        ranks = tuple(value.ndim if isinstance(value, np.ndarray) else -1 for value in feed.values())
        with self._lock:
            if ranks not in self._sessions:
                graph = self._graph
                read = {name for node in self._nodes for name in node.reads if name not in feed}
                constants = {name: graph.constants[name] for name in read if name in graph.constants}
                large = {name: a for name, a in constants.items() if a.dtype == np.float32 and a.size >= _LARGE}
                small = {name: array for name, array in constants.items() if name not in large}
                model = make_model(self._nodes, small, feed, self._outputs, graph.opsets)
                self._sessions[ranks] = OnnxRuntime().load_with(model, large)
            return self._sessions[ranks]


class RowSegment(Segment):
    """Nodes that treat each row alone, and then a Gather of the first or last row, as a classifier takes its token.

    The other rows are never read, so they are left out.
    """

    def _feed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        feed, gather = super()._feed(values), self._nodes[-1]
        rank = max(np.ndim(values[name]) for name in self._inputs)
        if gather.attribute("axis", 0) not in (-2, rank - 2):
            return feed
        row = slice(0, 1) if self._graph.constants[gather.inputs[1]] == 0 else slice(-1, None)
        return {name: value[..., row, :].copy() if value.ndim > 1 else value for name, value in feed.items()}


def plan_segments(graph: Graph, parts: Sequence[Part], expiring: Sequence[Sequence[str]]) -> list[Segment]:
    """Cuts where the fewest float taps are alive, which is between layers. Branches of an If are left out."""
    if graph.weight_bytes > _MOST_WEIGHT_BYTES:
        return []
    change = (
        sum(map(graph.is_float, part.unit.outputs)) - sum(map(graph.is_float, expired))
        for part, expired in zip(parts, expiring, strict=True)
    )
    alive = [0, *accumulate(change)]
    length = min(max(_FEWEST_UNITS, len(parts) // _SEGMENTS), _MOST_UNITS)
    stretches = [rows for at in range(len(parts)) if len(rows := _feeding_one_row(graph, parts, at)) >= _FEWEST_UNITS]
    segments: list[Segment] = [RowSegment(graph, parts[r.start : r.stop], r.start, expiring) for r in stretches]
    taken = {at for rows in stretches for at in rows}
    for is_free, run in groupby(range(len(parts)), lambda at: at not in taken and _is_plain(parts[at])):
        positions = list(run)
        start, end = positions[0], positions[-1] + 1
        while is_free and start < end:
            choices = range(start + length // 2, min(start + length * 3 // 2, end))
            stop = end if end - start < length * 3 // 2 else min(choices, key=alive.__getitem__)
            segments.append(Segment(graph, parts[start:stop], start, expiring))
            start = stop
    return sorted(segments, key=lambda segment: segment.start)


class Stretches:
    """For a small body, which runs once an iteration: any stretch of its units, compiled when it is first asked for."""

    def __init__(self, graph: Graph, parts: Sequence[Part], expiring: Sequence[Sequence[str]]) -> None:
        self._segment = cache(lambda start, stop: Segment(graph, parts[start:stop], start, expiring))
        # Each unit may ask for all before it and all after it.
        is_small = len(parts) <= _MOST_BODY_UNITS and graph.weight_bytes * len(parts) <= _MOST_WEIGHT_BYTES // 4
        self._is_worth_it = is_small and all(map(_is_plain, parts))

    def between(self, start: int, stop: int) -> list[Segment]:
        return [self._segment(start, stop)] if self._is_worth_it and start < stop else []


def _is_plain(part: Part) -> bool:
    return not any(node.guard or node.is_merge for node in part.nodes)


def _feeding_one_row(graph: Graph, parts: Sequence[Part], last: int) -> range:
    """The units that would make a RowSegment which ends with this one."""
    gather = parts[last].nodes[-1]
    index = graph.constants.get(gather.input(1))
    if gather.op != "Gather" or len(parts[last].nodes) > 1 or index is None or index.size != 1 or gather.guard:
        return range(0)
    start, inside = last, {gather}
    while start and index.item() in (0, -1) and _is_plain(parts[start - 1]):
        nodes = parts[start - 1].nodes
        inside.update(nodes)
        written = [name for node in nodes for name in node.writes]
        if not all(_treats_rows_alone(graph, node) for node in nodes) or any(
            name in graph.outputs.values() or not inside.issuperset(graph.readers(name)) for name in written
        ):
            break
        start -= 1
    return range(start, last + 1)


def _treats_rows_alone(graph: Graph, node: Node) -> bool:
    ranks = {slot: graph.constants[name].ndim for slot, name in enumerate(node.inputs) if name in graph.constants}
    if node.op == "MatMul":
        return ranks == {1: 2}
    if node.op == "ReduceMean":
        axes = node.attribute("axes", graph.constants.get(node.input(1), np.empty(0)))
        return np.array_equal(axes, [-1]) and node.attribute("keepdims", 1) == 1
    is_by_row = node.op in ops.ELEMENTWISE or (node.op == "LayerNormalization" and node.attribute("axis", -1) == -1)
    return is_by_row and not node.domain and graph.is_float(node.writes[0]) and max(ranks.values(), default=0) <= 1
