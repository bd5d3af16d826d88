"""Pairs of texts that share their first text are the candidates of one query, and are ranked against each other."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from tracer.core.protocols import Batch

SEGMENTS = "token_type_ids"
CANDIDATES = 10  # among which the best is picked, as on a page of results


def holds_pairs(batch: Batch) -> bool:
    ids, segments = (np.asarray(batch.feed.get(name, ())) for name in ("input_ids", SEGMENTS))
    return ids.ndim == 2 and ids.shape == segments.shape and len(ids) == len(batch.samples) and bool(segments.any())


def queries_in(ids: np.ndarray, segments: np.ndarray) -> list[int]:
    """Returns a number for each row's query, which is all that comes before the second segment."""
    return [zlib.crc32(row[: own.argmax()].tobytes()) for row, own in zip(ids, segments, strict=True)]


def are_shared(queries: Sequence[Hashable]) -> bool:
    """Whether most samples have their query in common with another."""
    return 2 * sum(size for size in Counter(queries).values() if size > 1) >= len(queries) > 0


def candidate_lists(queries: Sequence[Hashable], samples: Iterable[int]) -> list[list[int]]:
    """Returns the samples in lists that must stay whole. A long query gives several, each from all over it."""
    by_query = defaultdict(list)
    for sample in samples:
        by_query[queries[sample]].append(sample)
    counts = ((own, max(len(own) // CANDIDATES, 1)) for own in by_query.values())
    return [own[first::count] for own, count in counts for first in range(count)]
