"""Scales that AWQ or SmoothQuant has moved from one layer into its neighbour. Only the pair is the model's function.

Nothing here knows which layers are neighbours. The FP32 model runs with each writer's result scaled as the target
scales it, and that shows where the scale arrives, and whether the weight there undoes it.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from tracer.backends.torch.libraries.layer import StoredWeight
from tracer.backends.torch.model import TorchModel
from tracer.backends.torch.targets.weight_fit import WeightFit, gains
from tracer.backends.torch.targets.weight_uses import WeightUse
from tracer.core.errors import CannotRun
from tracer.core.long_logits import sampled
from tracer.core.protocols import Arrays, Batch, Step
from tracer.core.spool import Spool, Spooled

_SAME = 0.01  # the rel-L2 that a factor for each channel may leave unexplained
_UNMOVED = 1e-4
_WORTH_MOVING = 0.5  # of the rounding error; a clipped range shrinks a row by less
_MOST_ROUNDS = 4

_SpooledTaps = Mapping[str, Spooled]


@dataclass
class MovedScales:
    """By unit, for each channel of the last axis: the multiple of the model's values that the target holds."""

    inputs: dict[str, torch.Tensor] = field(default_factory=dict)
    outputs: dict[str, torch.Tensor] = field(default_factory=dict)
    between: set[str] = field(default_factory=set)  # units without weights that such values pass through
    unsound: set[str] = field(default_factory=set)  # units whose weight is not the model's even so


def find_moved_scales(
    model: TorchModel,
    batch: Batch,
    uses: Sequence[WeightUse],
    stored: Mapping[str, StoredWeight],
    with_vectors: Callable[[Step], Arrays | None],
) -> MovedScales:
    """`with_vectors` runs a unit such as a norm with the target's weights. It gives None where they are the model's."""
    weighted = {use.entry.unit.name for use in uses if use.is_in_leaf and use.entry.is_pure}
    golden, spool = dict[str, list[_SpooledTaps]](), Spool()
    vector_gains: dict[str, torch.Tensor] = {}

    def record(step: Step) -> None:
        name = step.unit.name
        sides = step.inputs if name in weighted else {}, step.outputs
        golden[name] = [{tap: spool.keep(values) for tap, values in side.items()} for side in sides]
        changed = with_vectors(step) if name in weighted else None
        if changed is not None and (found := _gains_between(step.outputs, changed)) is not None:
            vector_gains[name] = found

    outputs = model.golden(batch, record)
    linears = {use.entry.unit.name: use for use in uses if use.is_linear}
    refused: set[str] = set()
    for _ in range(_MOST_ROUNDS):
        run = _ScaledRun(golden, weighted, linears, stored, vector_gains, refused)
        try:
            if not _are_close(outputs, model.follow(batch, run.unit).outputs(), _SAME):
                run.spoilers |= run.writers_before(model.catalog.outputs.values())
        except CannotRun:
            run.spoilers |= run.found.outputs.keys()
        if not (more := run.spoilers | (run.doubted - run.undone)):
            break
        refused |= more
    return run.found


class _ScaledRun:
    def __init__(
        self,
        golden: Mapping[str, Sequence[_SpooledTaps]],
        weighted: Collection[str],
        linears: Mapping[str, WeightUse],
        stored: Mapping[str, StoredWeight],
        vector_gains: Mapping[str, torch.Tensor],
        refused: Collection[str],
    ) -> None:
        self._golden, self._weighted, self._linears, self._stored = golden, weighted, linears, stored
        self._vector_gains, self._refused = vector_gains, refused
        self._sources: dict[str, set[str]] = defaultdict(set)  # by tap: the writers whose scale it carries
        self.found = MovedScales()
        # Writers, by what became of their scale: a weight undid it, a weight did not, or no weight could.
        self.undone: set[str] = set()
        self.doubted: set[str] = set()
        self.spoilers: set[str] = set()

    def writers_before(self, taps: Collection[str]) -> set[str]:
        return set().union(*(self._sources[tap] for tap in taps))

    def unit(self, step: Step) -> Arrays:
        name, writers = step.unit.name, self.writers_before(step.unit.inputs)
        if name not in self._golden:
            return step.outputs
        inputs, outputs = ({tap: read() for tap, read in side.items()} for side in self._golden[name])
        if name not in self._weighted:
            if writers and not _are_close(outputs, step.outputs, _UNMOVED):
                self.found.between.add(name)
                self._sources.update(dict.fromkeys(outputs, writers))
            return step.outputs
        arriving = None
        if writers and not _are_close(inputs, step.inputs, _UNMOVED):
            arriving = _gains_between(inputs, step.inputs) if name in self._linears else None
            if arriving is None and (name in self._linears or not _are_close(inputs, step.inputs, _SAME)):
                self.spoilers |= writers
        leaving = self._vector_gains.get(name)
        if name in self._linears:
            leaving = self._linear(self._linears[name], inputs, arriving)
        if arriving is not None:
            self.found.inputs[name] = arriving
            (self.doubted if name in self.found.unsound else self.undone).update(writers)
        if leaving is None or name in self._refused:
            return outputs
        self.found.outputs[name] = leaving
        self._sources.update({tap: {name} for tap in outputs})
        return {tap: value * leaving.numpy() for tap, value in outputs.items()}

    def _linear(self, use: WeightUse, inputs: Arrays, arriving: torch.Tensor | None) -> torch.Tensor | None:
        """Judges its weight, and returns the scale of its rows."""
        name, form = use.entry.unit.name, self._stored.get(use.name)
        if form is None and arriving is None:
            return None
        form = form or StoredWeight.unchanged(use.tensor)
        factor = form.input_factor(arriving)
        fit, x = WeightFit.of(use, form).scaled(factor), next(map(_rows, inputs.values()), None)
        x = x if x is None or factor is None else x * factor
        x = None if x is None else x.to(fit.stored.device)
        rows = fit.row_gains()
        is_moved = float((rows - 1).square().mean().sqrt()) > max(_WORTH_MOVING * fit.nearest_error, _UNMOVED)
        if name not in self._refused and is_moved and bool((rows > 0).all()) and fit.scaled(None, rows).is_sound(x):
            return rows.cpu()
        if not fit.is_sound(x):
            self.found.unsound.add(name)
        return None


def _rows(values: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.array(values, np.float32)).reshape(-1, values.shape[-1] if values.ndim else 1)


def _are_close(expected: Arrays, got: Arrays, limit: float) -> bool:
    expected, got = ({name: sampled(one) for name, one in side.items()} for side in (expected, got))
    with np.errstate(all="ignore"):
        return all(
            np.array_equal(value, got[name]) or np.linalg.norm(got[name] - value) <= limit * np.linalg.norm(value)
            for name, value in expected.items()
            if value.dtype.kind == "f" and name in got and got[name].shape == value.shape
        )


def _gains_between(expected: Arrays, got: Arrays) -> torch.Tensor | None:
    """None unless both are one tensor, and a factor for each channel is all that tells them apart."""
    if len(expected) != 1 or len(got) != 1:
        return None
    ours, theirs = (_rows(next(iter(side.values()))) for side in (expected, got))
    if ours.shape != theirs.shape or len(ours) < 2:
        return None
    found = gains(ours, theirs)
    is_explained = bool((theirs / found - ours).norm() <= _SAME * ours.norm())
    return found if is_explained and bool((found != 0).all()) else None
