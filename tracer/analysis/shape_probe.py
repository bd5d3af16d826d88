"""A first look at one batch, which sizes the rest of the work."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tracer.core.case import Case
from tracer.core.errors import CannotRun, unusable_data
from tracer.core.long_logits import LongLogits
from tracer.core.protocols import Step

_BATCH_VALUES = 128_000_000  # in all taps of a batch; larger batches fall out of the cache and gain nothing
_TAP_VALUES = 2**16  # but in a very deep model the average tap gets so many, or each call would be all overhead
_LARGEST_BATCH = 4096


@dataclass(frozen=True)
class ShapeProbe:
    samples: int
    shapes: Mapping[str, tuple[int, ...]]  # by tap

    @property
    def values_per_sample(self) -> int:
        return max(1, sum(map(math.prod, self.shapes.values())) // self.samples)

    @property
    def batch_size(self) -> int:
        values = max(_BATCH_VALUES, _TAP_VALUES * len(self.shapes))
        return 2 ** int(math.log2(min(max(values / self.values_per_sample, 1), _LARGEST_BATCH)))

    def sample_axis(self, tap: str, shape: tuple[int, ...], samples: int) -> int | None:
        """The axis that grows with the batch. Not every tensor has one, and it is not always the first."""
        seen = self.shapes.get(tap)
        if seen is None or len(seen) != len(shape) or samples == self.samples:
            return 0 if shape[:1] == (samples,) else None
        return next((axis for axis, size in enumerate(shape) if size * self.samples == seen[axis] * samples), None)


def probe_shapes(case: Case, samples: tuple[int, ...]) -> ShapeProbe:
    shapes = {}

    def visit(step: Step) -> None:
        shapes.update(
            {name: value.shape for name, value in step.outputs.items() if isinstance(value, np.ndarray | LongLogits)}
        )

    try:
        case.model.golden(case.data.load(samples), visit)
    except CannotRun as error:
        raise unusable_data(map(case.data.position, samples), error) from None
    return ShapeProbe(len(samples), shapes)
