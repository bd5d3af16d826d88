"""Latency: all models take turns, so that a change in the machine's load falls on each alike."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tracer.core.errors import CannotRun
from tracer.core.progress import Progress, silent
from tracer.core.protocols import Batch, InputSpec, Runner
from tracer.data import Dataset

DEFAULT_BATCHES = (1, 64)
MAX_BATCH = 65_536
_MOST_FEED_BYTES = 4 << 30
_TURN_SECONDS = 0.05  # a fast model runs many times in its turn, with warm caches as in service
_MOST_RUNS_A_TURN = 50
_PLENTY_OF_RUNS = 150
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 15


@dataclass(frozen=True)
class Latency:
    batch_size: int
    ms: float  # the median
    spread: float  # half the interquartile range, as a share of the median
    ratio: float  # to the first model's
    ratio_range: tuple[float, float]  # with the spread of both


def latencies(
    runners: Sequence[Runner | None], batch: Batch, progress: Progress, seconds_each: float = 1.0
) -> list[Latency | None]:
    """None for a model that is not given or does not run, and for all if the first does not."""
    given = {at: partial(runner, batch) for at, runner in enumerate(runners) if runner is not None}
    timed = dict(zip(given, time_calls(list(given.values()), "Timing", progress, seconds_each), strict=True))
    stats = {at: median_and_spread(runs) for at, runs in timed.items() if isinstance(runs, list)}

    def latency(median: float, spread: float) -> Latency:
        ratio, doubt = median / stats[0][0], 1 + math.hypot(spread, stats[0][1])
        return Latency(len(batch.samples), 1000 * median, spread, ratio, (ratio / doubt, ratio * doubt))

    return [latency(*stats[at]) if {0, at} <= stats.keys() else None for at in range(len(runners))]


def median_and_spread(seconds: Sequence[float]) -> tuple[float, float]:
    low, median, high = map(float, np.quantile(seconds, [0.25, 0.5, 0.75]))
    return median, (high - low) / 2 / median


def time_calls(
    calls: Sequence[Callable[[], object]], stage: str, progress: Progress = silent, seconds_each: float = 1.5
) -> list[list[float] | CannotRun]:
    """For each call, the seconds of its runs. Rounds past the fewest stop after `seconds_each` for each call."""
    runs: list[list[float] | CannotRun] = [[] for _ in calls]
    deadline = time.perf_counter() + seconds_each * len(calls)
    for done in range(1 + _MOST_ROUNDS):  # the first warms up
        progress(stage, done, 1 + _FEWEST_ROUNDS)
        for index in sorted(range(len(calls)), reverse=done % 2 == 1):
            if isinstance(so_far := runs[index], list):
                try:
                    seconds = _take_turn(calls[index])
                    so_far += seconds if done else []
                except CannotRun as error:
                    runs[index] = error
        is_plenty = all(len(seconds) >= _PLENTY_OF_RUNS for seconds in runs if isinstance(seconds, list))
        if done >= _FEWEST_ROUNDS and (is_plenty or time.perf_counter() > deadline):
            break
    return runs


def _take_turn(call: Callable[[], object]) -> list[float]:
    seconds: list[float] = []
    while sum(seconds) < _TURN_SECONDS and len(seconds) <= _MOST_RUNS_A_TURN:
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return seconds[1:] or seconds


def timing_batches(
    data: Dataset, specs: Sequence[InputSpec], asked: Sequence[int]
) -> tuple[dict[int, Batch], list[str]]:
    """A batch of each size that the model allows, with samples repeated as needed, and notes on the others."""
    groups = data.split(range(min(len(data), 8)), 1)
    batch = data.load(groups[0])
    first, sizes = batch.feed, asked or DEFAULT_BATCHES
    sample_bytes = sum(value.nbytes for value in first.values())
    notes = [
        f"Batch {size} is not timed: its inputs pass 4 GiB." for size in sizes if size * sample_bytes > _MOST_FEED_BYTES
    ]
    sizes = [size for size in sizes if size * sample_bytes <= _MOST_FEED_BYTES]
    if data.store.fixed_batch is None:
        return {size: data.load(tuple(row % len(data) for row in range(size))) for size in sizes}, notes
    free = [spec.name for spec in specs if (spec.shape or ())[:1] == (None,)]
    lengths = {len(first[name]) for name in free}
    if len(lengths) != 1 or data.store.fixed_batch > 1:
        lead = max(first.values(), key=lambda value: value.size, default=np.empty(()))
        size = max(data.store.fixed_batch, 1 if lengths or not lead.ndim else len(lead))
        return {size: batch}, [f"Latency is timed at batch {size} only, as the model's inputs have no free batch axis."]
    shapes = {tuple(value.shape for value in data.load(group).feed.values()) for group in groups}
    if len(shapes) > 1 and not asked:
        note = "The feeds differ in shape, so only the first is timed. --latency-batch 8 times a batch of 8 copies."
        return {lengths.pop(): batch}, [note]
    rows = {size: np.arange(size) % max(lengths) for size in sizes}
    feeds = {size: {**first, **{name: first[name][rows[size]] for name in free}} for size in sizes}
    return {size: Batch(batch.samples, feed) for size, feed in feeds.items()}, notes
