"""Fills in the state of each step, such as a key-value cache, by running the FP32 model through the steps."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tracer.backends.onnx.graph.graph import Graph
from tracer.backends.onnx.opening.file import OnnxFile
from tracer.backends.onnx.runtimes.sessions import OnnxRuntime, Session
from tracer.core.errors import CannotRun, InputError
from tracer.core.protocols import Arrays
from tracer.data import Dataset, Sampling, load_data

_WIDEST = 512  # of a free axis of the state that is neither its batch nor its length


def roll_out(
    model: OnnxFile, data: Any, patterns: Mapping[str, str], samples: int | None
) -> tuple[Dataset, dict[str, str]]:
    """The whole feed of each step, and the input that each output feeds."""
    state = _pair_state(model, patterns)
    return _with_golden_state(model, data, state, samples), state


def _pair_state(model: OnnxFile, patterns: Mapping[str, str]) -> dict[str, str]:
    """The input that each output feeds. What a * matches in an output's name takes the place of the input's *."""
    inputs = [spec.name for spec in model.graph.inputs]
    pairs: dict[str, str] = {}
    for source, destination in patterns.items():
        matcher = re.compile("(.*)".join(map(re.escape, source.strip().split("*", 1))))
        found = {
            name: destination.strip().replace("*", "".join(match.groups()))
            for name in model.graph.outputs
            if (match := matcher.fullmatch(name))
        }
        if not found or not set(found.values()) <= set(inputs):
            raise InputError(
                f"The state {source}={destination} does not pair an output with an input. Write it as OUTPUT=INPUT, "
                f"such as 'present.*=past.*'. The outputs are {', '.join(model.graph.outputs)}; "
                f"the inputs are {', '.join(inputs)}."
            )
        pairs |= found
    return pairs


def _with_golden_state(model: OnnxFile, data: Any, state: Mapping[str, str], samples: int | None) -> Dataset:
    """Each sample of `data` is one step. The state starts as zeros, and empty along any axis that grows."""
    specs = model.graph.inputs
    steps = load_data(
        data, [spec for spec in specs if spec.name not in state.values()], samples=Sampling(samples, in_order=True)
    )
    feeds: list[Arrays] = []
    carried: Arrays = {}
    try:
        session = OnnxRuntime().load(model.runnable, folder=model.folder)
        for group in steps.split(range(len(steps)), 1):
            feed = steps.load(group).feed
            feeds.append({**feed, **(carried or _first_state(session, model.graph, state, feed))})
            outputs = session.run(feeds[-1])
            carried = {name: outputs[source] for source, name in state.items()}
    except CannotRun as error:
        raise InputError(
            f"The FP32 model does not run step {max(len(feeds) - 1, 0)} with its state fed back: {error}. "
            "Check the pairs, and that the other inputs of each step, such as a mask, fit the state by then."
        ) from None
    return replace(load_data(feeds, specs), label=steps.label, paths=steps.paths, notes=steps.notes)


def _first_state(session: Session, graph: Graph, state: Mapping[str, str], feed: Arrays) -> Arrays:
    """A free axis is the batch, a length or a width, and the graph does not say which. The right guess runs."""
    rows = next((len(value) for value in feed.values() if np.ndim(value)), 1)
    stateful = [spec for spec in graph.inputs if spec.name in state.values()]
    if unknown := [spec.name for spec in stateful if spec.shape is None]:
        raise InputError(f"The model does not give the rank of its input {unknown[0]!r}. Export it with shapes.")

    def zeros(empty: int, width: int) -> dict[str, np.ndarray]:
        """`empty` counts the free axes from the last, which is 1. Of the others, the first is the batch."""
        arrays = {}
        for spec in stateful:
            shape = list(spec.shape or ())
            free = [axis for axis, size in enumerate(shape) if size is None]
            sizes = {free.pop(-empty): 0} if 0 < empty <= len(free) else {}
            sizes |= {axis: rows if axis == free[0] else width for axis in free}
            arrays[spec.name] = np.zeros([size or sizes[axis] for axis, size in enumerate(shape)], spec.dtype)
        return arrays

    # The width of a head divides an axis of some weight.
    axes = {size for weight in graph.constants.values() if weight.ndim > 1 for size in weight.shape}
    widths = [width for width in range(1, _WIDEST + 1) if any(size % width == 0 for size in axes)]
    most_free = max((spec.shape or ()).count(None) for spec in stateful)
    for width, empty in itertools.product((rows, *(widths if most_free > 1 else ())), range(most_free + 1)):
        guess = zeros(empty, width)
        try:
            outputs = session.run({**feed, **guess})
        except CannotRun:
            continue
        shapes = {
            name: np.where(np.equal(outputs[source].shape, guess[name].shape), guess[name].shape, 0)
            for source, name in state.items()
            if outputs[source].ndim == guess[name].ndim
        }
        return guess | {name: np.zeros(shape.astype(int), guess[name].dtype) for name, shape in shapes.items()}
    return zeros(1, rows)  # the step then fails, and says why
