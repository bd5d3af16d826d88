"""Fills in the state of each step, such as a key-value cache, by running the FP32 model through the steps."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tracer.backends.onnx.opening.file import OnnxFile
from tracer.backends.onnx.runtimes.sessions import OnnxRuntime, Session
from tracer.core.errors import CannotRun, InputError
from tracer.core.protocols import Arrays, InputSpec
from tracer.data import Dataset, load_data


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
    steps = load_data(data, [spec for spec in specs if spec.name not in state.values()], samples=samples)
    feeds: list[Arrays] = []
    carried: Arrays = {}
    try:
        session = OnnxRuntime().load(model.runnable, folder=model.folder)
        for group in steps.split(range(len(steps)), 1):
            feed = steps.load(group).feed
            feeds.append({**feed, **(carried or _first_state(session, specs, state, feed))})
            outputs = session.run(feeds[-1])
            carried = {name: outputs[source] for source, name in state.items()}
    except CannotRun as error:
        raise InputError(
            f"The FP32 model does not run step {max(len(feeds) - 1, 0)} with its state fed back: {error}. "
            "Check the pairs, and that the other inputs of each step, such as a mask, fit the state by then."
        ) from None
    return replace(load_data(feeds, specs), label=steps.label, paths=steps.paths, notes=steps.notes)


def _first_state(session: Session, specs: Sequence[InputSpec], state: Mapping[str, str], feed: Arrays) -> Arrays:
    """A free axis is the batch or a length, and the graph does not say which. The right guess runs and fits."""
    rows = next((len(value) for value in feed.values() if np.ndim(value)), 1)
    stateful = [spec for spec in specs if spec.name in state.values()]
    if unknown := [spec.name for spec in stateful if spec.shape is None]:
        raise InputError(f"The model does not give the rank of its input {unknown[0]!r}. Export it with shapes.")

    def zeros(is_last_empty: bool) -> dict[str, np.ndarray]:
        arrays = {}
        for spec in stateful:
            free = [axis for axis, size in enumerate(spec.shape or ()) if size is None]
            empty = free[-1:] if is_last_empty else []
            shape = [0 if axis in empty else size or rows for axis, size in enumerate(spec.shape or ())]
            arrays[spec.name] = np.zeros(shape, spec.dtype)
        return arrays

    try:
        steady = zeros(is_last_empty=False)
        outputs = session.run({**feed, **steady})
    except CannotRun:
        return zeros(is_last_empty=True)
    shapes = {
        name: np.where(np.equal(outputs[source].shape, steady[name].shape), steady[name].shape, 0)
        for source, name in state.items()
        if outputs[source].ndim == steady[name].ndim
    }
    return steady | {name: np.zeros(shape.astype(int), steady[name].dtype) for name, shape in shapes.items()}
