"""A choice of samples from a source, in the batches that the model accepts."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from tracer.core.errors import InputError
from tracer.core.protocols import Arrays, Batch, InputSpec


class Store(Protocol):
    @property
    def count(self) -> int: ...

    @property
    def fixed_batch(self) -> int | None:
        """The only number of samples that can be fed at once, if there is one."""

    def read(self, rows: Sequence[int]) -> Arrays: ...


@dataclass(frozen=True)
class Adapted:
    """A store as another model takes it: in batches of another size, or with only these inputs and in their types."""

    store: Store
    fixed_batch: int | None
    specs: tuple[InputSpec, ...] | None = None

    @property
    def count(self) -> int:
        return self.store.count

    def read(self, rows: Sequence[int]) -> Arrays:
        feed = self.store.read(rows)
        return feed if self.specs is None else {one.name: np.asarray(feed[one.name], one.dtype) for one in self.specs}


@dataclass(frozen=True, eq=False)
class Dataset:
    """The `Data` of tracer.core.protocols. It can be pickled."""

    label: str
    store: Store
    positions: tuple[int, ...]  # where each sample stands in the source
    total: int | None  # the source's samples; None for a stream that was not read to its end
    paths: tuple[Path, ...] = ()  # the files and folders that it reads
    notes: tuple[str, ...] = ()  # what a report should say about the data

    def __len__(self) -> int:
        return len(self.positions)

    def split(self, samples: Sequence[int], batch_size: int) -> list[tuple[int, ...]]:
        """Groups `samples` in order. For a model with a fixed batch size, other samples fill the last group."""
        fixed = self.store.fixed_batch
        size, chosen = fixed or max(1, batch_size), [int(sample) for sample in samples]
        if fixed == len(self) and chosen:  # the first axis may be no batch at all, so its rows keep their order
            return [tuple(range(len(self)))]
        if fixed and len(chosen) % fixed:
            taken = set(chosen)
            others = (sample for sample in range(len(self)) if sample not in taken)
            chosen += itertools.islice(itertools.chain(others, range(len(self))), -len(chosen) % fixed)
        return [tuple(chosen[start : start + size]) for start in range(0, len(chosen), size)]

    def load(self, samples: tuple[int, ...]) -> Batch:
        if self.store.fixed_batch not in (None, len(samples)):
            raise ValueError(f"A batch of this data holds {self.store.fixed_batch} samples, not {len(samples)}.")
        return Batch(samples, self.store.read([self.positions[sample] for sample in samples]))

    def first_batch(self) -> Batch:
        """The smallest that the model takes."""
        return self.load(self.split([0], 1)[0])

    def subset(self, indices: Iterable[int]) -> "Dataset":
        """These samples, numbered from 0. With a fixed batch size it keeps whole batches, and a note says so."""
        positions = tuple(self.positions[index] for index in indices)
        size, count = self.store.fixed_batch or 1, len(positions)
        if count % size == 0:
            return replace(self, positions=positions)
        if count < size:
            note = f"The model takes batches of exactly {size}, so the {count} samples given are repeated to fill one."
            positions = tuple(itertools.islice(itertools.cycle(positions), size))
        else:
            note = (
                f"The model takes batches of exactly {size}, so the last {count % size} of {count} samples are unused."
            )
            positions = positions[: count - count % size]
        return replace(self, positions=positions, notes=(*self.notes, note))

    def first(self, samples: int | None) -> "Dataset":
        """The first `samples` samples, or all. With a fixed batch size the number is rounded up to whole batches."""
        check_sample_count(samples)
        size = self.store.fixed_batch or 1
        asked = min(samples or len(self), len(self))
        count = min(asked + -asked % size, len(self))
        chosen = self.subset(range(count))
        if asked < len(chosen) == count:
            note = f"The model takes batches of exactly {size}, so {count} samples are used, not {asked}."
            return replace(chosen, notes=(*chosen.notes, note))
        return chosen


def check_sample_count(samples: int | None) -> None:
    if samples is not None and samples < 1:
        raise InputError(f"The number of samples must be 1 or more, not {samples}. Leave it out to use all of them.")
