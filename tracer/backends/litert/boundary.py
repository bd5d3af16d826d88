"""Pairs a .tflite file's inputs and outputs with the model's, and converts between their types and layouts."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from tracer.backends.litert.pairing import distance
from tracer.backends.litert.reading import LiteFile
from tracer.backends.litert.sessions import LiteSession
from tracer.core.errors import BrokenModel, CannotRun, InputError
from tracer.core.protocols import Arrays, Batch, Runner

_SAME_MODEL = "Give a target that was converted from this model."
_MOST_PERMUTED = 4  # inputs whose order is tried, where neither names nor shapes tell them apart
_CLEARLY_CLOSER = 0.5


@dataclass(frozen=True)
class Link:
    partner: str  # the model's name for it
    is_channels_first: bool = False  # the model has the channels after the batch, and the file has them last


@dataclass(frozen=True)
class Ports:
    inputs: Mapping[str, Link]  # by the file's name
    outputs: Mapping[str, Link]

    @staticmethod
    def own(file: LiteFile) -> "Ports":
        return Ports(*({name: Link(name) for name in side} for side in (file.graph.inputs, file.graph.outputs)))

    def feed(self, file: LiteFile, batch: Batch) -> dict[str, np.ndarray]:
        """The file's inputs in its own types."""
        given = {name: batch.feed[link.partner] for name, link in self.inputs.items()}
        laid = {
            name: np.moveaxis(one, 1, -1) if self.inputs[name].is_channels_first else one for name, one in given.items()
        }
        return {
            name: np.require(file.graph.tensors[file.graph.inputs[name]].encoded(one), requirements="C")
            for name, one in laid.items()
        }

    def runner(self, file: LiteFile, session: LiteSession) -> Runner:
        def run(batch: Batch) -> Arrays:
            results, found = session.run(self.feed(file, batch)), {}
            for name, link in self.outputs.items():
                values = file.graph.tensors[file.graph.outputs[name]].decoded(results[name])
                found[link.partner] = np.moveaxis(values, -1, 1) if link.is_channels_first else values
            return found

        return run


def pair_ports(file: LiteFile, session: LiteSession, golden: Runner, probe: Batch) -> Ports:
    """By name, else by shape, else by which pairing gives the model's values. Raises BrokenModel."""
    expected, best, failure = golden(probe), None, None
    for inputs in _input_pairings(file, probe.feed):
        try:
            results = Ports(inputs, Ports.own(file).outputs).runner(file, session)(probe)
        except CannotRun as error:
            failure = failure or error
            continue
        outputs, size = _pair_outputs(results, expected)
        if best is None or size < _CLEARLY_CLOSER * best[1]:
            best = Ports(inputs, outputs), size
    if best is None:
        assert failure is not None
        advice = "If it has custom or Flex operators, convert it again with builtin ones, or try --kernels xnnpack."
        raise BrokenModel(f"The target ({file.label}) does not run: {failure}. {advice}", "load", failure)
    if not best[0].outputs:
        raise InputError(f"No output of the target ({file.label}) has the shape of one of the model's. {_SAME_MODEL}")
    return best[0]


def _input_pairings(file: LiteFile, feed: Arrays) -> list[dict[str, Link]]:
    """The likeliest comes first."""

    def link(spec_shape: tuple[int | None, ...], name: str) -> Link | None:
        for is_first in (False, True)[: 2 if feed[name].ndim > 2 else 1]:
            shape = np.moveaxis(feed[name], 1, -1).shape if is_first else feed[name].shape
            if len(shape) == len(spec_shape) and all(b in (a, None) for a, b in zip(shape, spec_shape, strict=True)):
                return Link(name, is_first)
        return None

    names = [spec.name for spec in file.inputs]
    if set(names) <= feed.keys():
        orders = [tuple(names)]
    else:
        orders = list(permutations(feed, len(names))) if len(feed) <= _MOST_PERMUTED else [tuple(feed)[: len(names)]]
    found = [
        {spec.name: link(spec.shape or (), name) for spec, name in zip(file.inputs, order, strict=False)}
        for order in orders
    ]
    fitting = [{name: one for name, one in links.items() if one} for links in found]
    if not (fitting := [links for links in fitting if len(links) == len(names)]):
        theirs = ", ".join(f"{spec.name} {list(spec.shape or ())}" for spec in file.inputs)
        ours = ", ".join(f"{name} {list(values.shape)}" for name, values in feed.items())
        raise InputError(f"The target ({file.label}) takes {theirs}, and the model takes {ours}. {_SAME_MODEL}")
    return fitting


def _pair_outputs(results: Arrays, expected: Arrays) -> tuple[dict[str, Link], float]:
    """Returns the links and the sum of their errors. Converters number outputs as they like, so values decide."""
    choices = sorted(
        (name != partner or is_first, size, name, partner, is_first)
        for name, values in results.items()
        for partner, golden in expected.items()
        for is_first in (False, True)[: 2 if values.ndim > 2 else 1]
        if isinstance(golden, np.ndarray)
        if (size := distance(np.moveaxis(values, -1, 1) if is_first else values, golden)) < np.inf
        or (name == partner and not is_first)
    )
    if any(is_named and size == np.inf for is_named, size in ((not one[0], one[1]) for one in choices)):
        choices.sort(key=lambda choice: (choice[1] == np.inf, *choice))  # a name in the other layout
    links, total = dict[str, Link](), 0.0
    for _, size, name, partner, is_first in choices:
        if name not in links and all(link.partner != partner for link in links.values()):
            links[name], total = Link(partner, is_first), total + size
    return links, total
