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

Timer = Callable[[Batch], Callable[[], object]]  # for a batch, the call whose time is the latency

MAX_BATCH = 65_536
_MOST_FEED_BYTES = 4 << 30
_TURN_SECONDS = 0.05  # a fast model runs many times in its turn, with warm caches as in service
_MOST_RUNS_A_TURN = 50
_PLENTY_OF_RUNS = 150
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 15
_STEADY, _PATIENCE = 1.5, 3  # Runs whose quartiles lie further apart than that factor get so many times the time.


@dataclass(frozen=True)
class Latency:
    batch_size: int
    ms: float  # the median
    quartiles_ms: tuple[float, float]
    runs: int
    spread: float  # half the interquartile range, as a share of the median
    ratio: float  # to the first model's
    ratio_range: tuple[float, float]  # with the spread of both


def timer_of(runner: Runner) -> Timer:
    return lambda batch: partial(runner, batch)


def latencies(
    timers: Sequence[Timer | None], batch: Batch, progress: Progress, seconds_each: float = 1.5
) -> list[Latency | CannotRun | None]:
    """A model without a timer gets None, and so do all that run if the first does not."""
    calls = {at: timer(batch) for at, timer in enumerate(timers) if timer is not None}
    stage = f"Timing at batch {len(batch.samples)}"
    timed = dict(zip(calls, time_calls(list(calls.values()), stage, progress, seconds_each), strict=True))

    def latency(runs: list[float] | CannotRun | None) -> Latency | CannotRun | None:
        if not isinstance(runs, list) or not isinstance(first := timed.get(0), list):
            return runs if isinstance(runs, CannotRun) else None
        (low, median, high), base = (np.quantile(one, [0.25, 0.5, 0.75]).tolist() for one in (runs, first))
        spread, ratio = (high - low) / 2 / median, median / base[1]
        doubt, quartiles = 1 + math.hypot(spread, (base[2] - base[0]) / 2 / base[1]), (1000 * low, 1000 * high)
        ratios = ratio / doubt, ratio * doubt
        return Latency(len(batch.samples), 1000 * median, quartiles, len(runs), spread, ratio, ratios)

    return [latency(timed.get(at)) for at in range(len(timers))]


def time_calls(
    calls: Sequence[Callable[[], object]], stage: str, progress: Progress = silent, seconds_each: float = 1.5
) -> list[list[float] | CannotRun]:
    """For each call, the seconds of its runs. Rounds past the fewest stop after `seconds_each` for each call."""
    runs: list[list[float] | CannotRun] = [[] for _ in calls]
    started, allowed = time.perf_counter(), seconds_each * len(calls)
    for done in range(1 + _MOST_ROUNDS):  # the first warms up
        progress(stage, done, 1 + _FEWEST_ROUNDS)
        for index in sorted(range(len(calls)), reverse=done % 2 == 1):
            if isinstance(so_far := runs[index], list):
                try:
                    seconds = _take_turn(calls[index])
                    so_far += seconds if done else []
                except CannotRun as error:
                    runs[index] = error
        timed = [seconds for seconds in runs if isinstance(seconds, list) and seconds]
        is_steady = all(np.quantile(seconds, 0.75) <= _STEADY * np.quantile(seconds, 0.25) for seconds in timed)
        is_plenty = is_steady and all(len(seconds) >= _PLENTY_OF_RUNS for seconds in timed)
        is_late = time.perf_counter() - started > allowed * (1 if is_steady else _PATIENCE)
        if done >= _FEWEST_ROUNDS and (is_plenty or is_late):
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
    data: Dataset, specs: Sequence[InputSpec], sizes: Sequence[int], is_asked: bool = True
) -> tuple[dict[int, Batch], list[str]]:
    """A batch of each size that the model allows, with samples repeated as needed, and notes on the others."""
    groups = data.split(range(min(len(data), 8)), 1)
    batch = data.load(groups[0])
    first = batch.feed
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
    if len(shapes) > 1 and not is_asked:
        note = "The feeds differ in shape, so only the first is timed. --latency-batch 8 times a batch of 8 copies."
        return {lengths.pop(): batch}, [note]
    rows = {size: np.arange(size) % max(lengths) for size in sizes}
    feeds = {size: {**first, **{name: first[name][rows[size]] for name in free}} for size in sizes}
    return {size: Batch(batch.samples, feed) for size, feed in feeds.items()}, notes
