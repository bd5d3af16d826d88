"""Latency: all models take turns, so that a change in the machine's load falls on each alike."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnxruntime as ort

from tracer.backends.onnx.files import ModelFile, Running
from tracer.backends.onnx.runtimes.default_sessions import default_options
from tracer.backends.onnx.runtimes.sessions import OnnxRuntime
from tracer.core.errors import CannotRun
from tracer.core.progress import Progress
from tracer.core.protocols import Arrays, InputSpec
from tracer.data import Dataset

DEFAULT_BATCHES = (1, 64)
MAX_BATCH = 65_536
_MOST_FEED_BYTES = 4 << 30
_TURN_SECONDS = 0.05  # a fast model runs many times in its turn, with warm caches as in service
_MOST_RUNS_A_TURN = 50
_PLENTY_OF_RUNS = 150
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 15
_SECONDS_A_MODEL = 1.5  # at each batch size; rounds past the fewest stop here


@dataclass
class Timings:
    seconds: dict[int, list[float]] = field(default_factory=dict)  # by batch size
    notes: list[str] = field(default_factory=list)


def timing_feeds(
    data: Dataset, specs: Sequence[InputSpec], asked: Sequence[int]
) -> tuple[dict[int, Arrays], list[str]]:
    """A feed for each batch size that the model allows, with samples repeated as needed, and notes on the others."""
    groups = data.split(range(min(len(data), 8)), 1)
    first = data.load(groups[0]).feed
    sizes = asked or DEFAULT_BATCHES
    sample_bytes = sum(value.nbytes for value in first.values())
    notes = [
        f"Batch {size} is not timed: its inputs pass 4 GiB." for size in sizes if size * sample_bytes > _MOST_FEED_BYTES
    ]
    sizes = [size for size in sizes if size * sample_bytes <= _MOST_FEED_BYTES]
    if data.store.fixed_batch is None:
        return {size: data.load(tuple(row % len(data) for row in range(size))).feed for size in sizes}, notes
    free = [spec.name for spec in specs if (spec.shape or ())[:1] == (None,)]
    lengths = {len(first[name]) for name in free}
    if len(lengths) != 1 or data.store.fixed_batch > 1:
        lead = max(first.values(), key=lambda value: value.size, default=np.empty(()))
        size = max(data.store.fixed_batch, 1 if lengths or not lead.ndim else len(lead))
        return {size: first}, [f"Latency is timed at batch {size} only, as the model's inputs have no free batch axis."]
    shapes = {tuple(value.shape for value in data.load(group).feed.values()) for group in groups}
    if len(shapes) > 1 and not asked:
        note = "The feeds differ in shape, so only the first is timed. --latency-batch 8 times a batch of 8 copies."
        return {lengths.pop(): first}, [note]
    rows = {size: np.arange(size) % max(lengths) for size in sizes}
    return {size: {**first, **{name: first[name][rows[size]] for name in free}} for size in sizes}, notes


def time_models(files: Sequence[ModelFile], feeds: Mapping[int, Arrays], progress: Progress) -> list[Timings]:
    """The first file is the FP32 model. A batch size that it cannot run is left out for all."""
    timings = [Timings() for _ in files]
    sessions: dict[int, Running] = {}
    for index, file in enumerate(files):
        progress("loading for timing", index, len(files))
        try:
            sessions[index] = Running(file, files[0], _sharing_memory())
        except CannotRun as error:
            timings[index].notes.append(f"Not timed, as it did not load beside the others: {error}.")
    for size, feed in feeds.items():
        runs = _take_rounds(sessions, feed, f"batch {size}", timings, progress)
        for index, seconds in runs.items():
            timings[index].seconds[size] = seconds
    if timings[0].seconds:
        _release_memory(sessions[0], feeds[min(timings[0].seconds)])
    return timings


def _take_rounds(
    sessions: Mapping[int, Running], feed: Arrays, where: str, timings: Sequence[Timings], progress: Progress
) -> dict[int, list[float]]:
    fitted = {index: running.fit(feed) for index, running in sessions.items()}
    runs: dict[int, list[float]] = {index: [] for index in sessions}
    deadline = time.perf_counter() + _SECONDS_A_MODEL * len(runs)
    for done in range(1 + _MOST_ROUNDS):  # the first warms up
        progress(f"timing at {where}", done, 1 + _FEWEST_ROUNDS)
        for index in sorted(runs, reverse=done % 2 == 1):
            if 0 not in runs:
                return {}
            try:
                seconds = _take_turn(sessions[index], fitted[index])
                runs[index] += seconds if done else []
            except CannotRun as error:
                timings[index].notes.append(f"Not timed at {where}: {error}.")
                del runs[index]
        is_plenty = all(len(seconds) >= _PLENTY_OF_RUNS for seconds in runs.values())
        if done >= _FEWEST_ROUNDS and (is_plenty or time.perf_counter() > deadline):
            break
    return runs if 0 in runs else {}


def _take_turn(running: Running, feed: Arrays) -> list[float]:
    seconds: list[float] = []
    while sum(seconds) < _TURN_SECONDS and len(seconds) <= _MOST_RUNS_A_TURN:
        start = time.perf_counter()
        running.run_fitted(feed)
        seconds.append(time.perf_counter() - start)
    return seconds[1:] or seconds


def _sharing_memory() -> ort.SessionOptions:
    """All use the arena of `onnx_frontend.sessions`, or a large batch's memory would be held many times."""
    options = default_options(OnnxRuntime())
    options.add_session_config_entry("session.use_env_allocators", "1")
    return options


def _release_memory(running: Running, feed: Arrays) -> None:
    """The shared arena outlives the sessions, and gives memory back only at the end of a run."""
    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    with contextlib.suppress(CannotRun):
        running.run_fitted(running.fit(feed), options)
