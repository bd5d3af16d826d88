"""A choice of samples from a source, in the batches that the model accepts."""

import itertools
import math
import random
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from tracer.core.errors import InputError
from tracer.core.protocols import Arrays, Batch, InputSpec
from tracer.data.queries import SEGMENTS, are_shared, candidate_lists, holds_pairs, queries_in

_ROWS_AT_ONCE = 1024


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


@dataclass(frozen=True)
class Sampling:
    """Which of a source's samples to take. Data is often sorted by class or length, so they are spread over it."""

    count: int | None = None  # None takes all
    in_order: bool = False  # the first ones, as a dump or a state needs them
    besides: Collection[int] = frozenset()  # positions that are taken already
    earlier_count: int | None = None  # of the read that took those, since it decides how a long text is numbered
    by_query: bool = False  # lists of a query's candidates, since one alone has nothing to outrank

    def __post_init__(self) -> None:
        if self.count is not None and self.count < 1:
            raise InputError(
                f"The number of samples must be 1 or more, not {self.count}. Leave it out to use all of them."
            )

    def positions(
        self, total: int, batch: int | None = None, queries: Callable[[], Sequence[Hashable]] = tuple
    ) -> list[int]:
        """Returns one sample or list from each of some equal stretches, with the count rounded up to whole batches."""
        free = [at for at in range(total) if at not in self.besides] if self.besides else range(total)
        count = min(len(free) if self.count is None else self.count + -self.count % (batch or 1), len(free))
        if self.in_order or count == len(free):
            return list(free[:count])
        if not are_shared(known := queries() if self.by_query else ()):
            return [free[at] for at in _spread(count, len(free))]
        lists = candidate_lists(known, free)
        first = _spread(math.ceil(count * len(lists) / len(free)), len(lists))
        chosen = (sample for at in dict.fromkeys([*first, *range(len(lists))]) for sample in lists[at])
        return sorted(itertools.islice(chosen, count))


def _spread(count: int, total: int) -> list[int]:
    draw = random.Random(0).random  # Python promises the same numbers in every release.
    starts = [stretch * total // count for stretch in range(count + 1)]
    return [start + int(draw() * (end - start)) for start, end in itertools.pairwise(starts)]


@dataclass(frozen=True, eq=False)
class Dataset:
    """The `Data` of tracer.core.protocols. It can be pickled."""

    label: str
    store: Store
    positions: tuple[int, ...]  # each sample's row in the store
    total: int | None  # the source's samples; None for a stream that was not read to its end
    paths: tuple[Path, ...] = ()  # the files and folders that it reads
    notes: tuple[str, ...] = ()  # what a report should say about the data
    origins: Sequence[int] | None = None  # where each row stands in the source, if the store holds only some
    files: Sequence[Path] = ()  # of all the source's samples, where each is a file
    has_labels: bool = False  # its file has a column of them

    def position(self, sample: int) -> int:
        row = self.positions[sample]
        return row if self.origins is None else self.origins[row]

    @property
    def taken(self) -> tuple[int, ...] | None:
        """The samples' positions in the source, or None if they are its first."""
        found = tuple(map(self.position, range(len(self))))
        return None if found == tuple(range(len(self))) else found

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
        feed = self.store.read([self.positions[sample] for sample in samples])
        return Batch(samples, feed, tuple(map(self.position, samples)))

    def first_batch(self) -> Batch:
        """The smallest that the model takes."""
        return self.load(self.split([0], 1)[0])

    def queries(self) -> list[int]:
        """Returns each sample's query, or nothing unless the samples are pairs of texts."""
        try:
            return self._read_queries()
        except InputError:  # If that sample is chosen, its own check says which it is.
            return []

    def _read_queries(self) -> list[int]:
        if not holds_pairs(self.first_batch()):
            return []
        found: dict[int, int] = {}
        for samples in self.split(range(len(self)), _ROWS_AT_ONCE):
            feed = self.load(samples).feed
            found.update(zip(samples, queries_in(feed["input_ids"], feed[SEGMENTS]), strict=False))
        return [found[sample] for sample in range(len(self))]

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
        return self.take(Sampling(samples, in_order=True))

    def take(self, sampling: Sampling) -> "Dataset":
        """With a fixed batch size the number is rounded up to whole batches."""
        indices = sampling.positions(len(self), size := self.store.fixed_batch, self.queries)
        chosen = self.subset(indices)
        if sampling.count is not None and sampling.count < len(chosen) == len(indices):
            note = (
                f"The model takes batches of exactly {size}, so {len(chosen)} samples are used, not {sampling.count}."
            )
            return replace(chosen, notes=(*chosen.notes, note))
        return chosen

    def set_aside(
        self, count: int, is_ordered: bool = False, by_query: bool = False
    ) -> "tuple[Dataset, Dataset] | None":
        """Returns the rest, and about so many samples: the last, if order matters. None if nothing would be left."""
        aside = Sampling(count, is_ordered, by_query=by_query).positions(
            len(self), self.store.fixed_batch, self.queries
        )
        aside = [len(self) - 1 - index for index in reversed(aside)] if is_ordered else aside
        rest = sorted({*range(len(self))} - {*aside})
        return (self.subset(rest), self.subset(aside)) if rest else None
