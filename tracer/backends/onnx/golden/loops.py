"""Runs a Loop or Scan one iteration at a time, so that the units in its body can be rounded and measured."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tracer.backends.onnx.graph.graph import Node
from tracer.core.errors import CannotRun
from tracer.core.protocols import Arrays, Point, Step

RunBody = Callable[[Arrays], Arrays]

# Rounding can keep a Loop from ever meeting its condition. Past this many iterations, it is held to FP32's count.
_FREE_ITERATIONS, _MOST_TIMES_FP32 = 256, 4


def run_loop(node: Node, values: Mapping[str, Any], run: RunBody, exact: RunBody | None = None) -> Arrays | None:
    """The node's outputs, or None if it makes no iteration. `exact` runs a body that decides when to end, in FP32."""
    rows, limit = [], _FREE_ITERATIONS
    state: Sequence[Any] = ()
    for latest, row in _iterations(node, values, run):
        state = latest
        rows.append(row)
        if len(rows) == _FREE_ITERATIONS and exact is not None:
            limit = _MOST_TIMES_FP32 * sum(1 for _ in _iterations(node, values, exact))
        if len(rows) >= limit and exact is not None:
            raise CannotRun(f"{node.name!r} does not end after {len(rows)} iterations, far more than in FP32")
    if not rows:
        return None
    try:
        scanned = [
            np.stack(column[::-1] if is_reversed else column, axis)
            for column, (axis, is_reversed) in zip(zip(*rows, strict=True), _layouts(node, "output"), strict=False)
        ]
    except ValueError:
        raise CannotRun(f"the results of {node.name!r} change their shape between iterations") from None
    return {name: value for name, value in zip(node.outputs, (*state, *scanned), strict=False) if name}


def _layouts(node: Node, side: str) -> Iterator[tuple[int, int]]:
    """The axis and the direction of each tensor that is scanned."""
    settings = (node.attribute(f"scan_{side}_{name}", itertools.repeat(0)) for name in ("axes", "directions"))
    return zip(*settings, strict=False)


def _iterations(node: Node, values: Mapping[str, Any], run: RunBody) -> Iterator[tuple[list[Any], list[Any]]]:
    """The state after each iteration, and what it adds to the scanned outputs."""
    body = node.attribute("body")
    inputs, outputs = [value.name for value in body.input], [value.name for value in body.output]
    captured = {name: values[name] for name in node.captures}

    def once(*arguments: Any) -> list[Any]:
        results = run(captured | dict(zip(inputs, arguments, strict=True)))
        return [results[name] for name in outputs]

    given: list[Any] = [values[name] if name else None for name in node.inputs]
    if node.op == "Scan":
        held = len(given) - node.attribute("num_scan_inputs")
        state = given[:held]
        scanned = [
            np.moveaxis(value, axis, 0)[:: -1 if is_reversed else 1]
            for value, (axis, is_reversed) in zip(given[held:], _layouts(node, "input"), strict=False)
        ]
        for rows in zip(*scanned, strict=False):
            results = once(*state, *map(np.array, rows))
            state = results[:held]
            yield state, results[held:]
        return
    count, condition, *state = given
    goes_on = condition is None or bool(condition.all())
    # The body may declare either of the two as a vector of one value.
    shapes = [(1,) * len(value.type.tensor_type.shape.dim) for value in body.input[:2]]
    for index in itertools.count() if count is None else range(count.item()):
        if not goes_on:
            return
        again, *results = once(np.full(shapes[0], index, np.int64), np.full(shapes[1], True), *state)
        goes_on, state = bool(again.all()), results[: len(state)]
        yield state, results[len(state) :]


class IteratedStep:
    """A unit in a body, on all of its iterations. Each is computed by itself, and their tensors are joined."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.unit, self.samples, self._steps = steps[0].unit, steps[0].samples, steps

    def each(self, run: Callable[[Step], Arrays]) -> Arrays:
        return join_taps([run(step) for step in self._steps])

    @cached_property
    def inputs(self) -> Arrays:
        return self.each(lambda step: step.inputs)

    @cached_property
    def outputs(self) -> Arrays:
        return self.each(lambda step: step.outputs)

    def emulate(self, points: Sequence[Point]) -> Arrays:
        return self.each(lambda step: step.emulate(points))

    def exact(self, point: Point) -> np.ndarray:
        return _joined([step.exact(point) for step in self._steps[: 1 if point.is_constant else None]])

    def rounded(self, point: Point) -> np.ndarray:
        return _joined([step.rounded(point) for step in self._steps[: 1 if point.is_constant else None]])


def join_taps(iterations: Sequence[Arrays]) -> Arrays:
    names = dict.fromkeys(name for taps in iterations for name in taps)
    return {name: _joined([taps[name] for taps in iterations if name in taps]) for name in names}


def _joined(values: Sequence[Any]) -> Any:
    """Keeps the channels on their axis, and each sample's rows together. A sequence counts as it is at the end."""
    last = values[-1]
    if len(values) == 1 or not isinstance(last, np.ndarray):
        return last
    if any(value.shape != last.shape for value in values):
        width = last.shape[-1:] if all(value.shape[-1:] == last.shape[-1:] for value in values) and last.size else ()
        return np.concatenate([value.reshape(-1, *width) for value in values])
    if last.ndim < 2:
        return np.stack(values)
    return np.stack(values, 1).reshape(len(last) * len(values), *last.shape[1:])
