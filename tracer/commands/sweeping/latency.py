"""The latency columns of a sweep, and why a row is slower than FP32."""

import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from reports.records.sweep import SweepRow
from tracer.core.errors import CannotRun
from tracer.core.progress import Progress
from tracer.core.protocols import Batch
from tracer.execution.candidates import Candidate
from tracer.execution.profiles import Profile, slow_kernels
from tracer.execution.timing import time_calls, timing_batches

_LEAST_CORES = 0.85

Seconds = dict[int, list[float]]  # by batch size


def with_latencies(
    rows: Sequence[SweepRow],
    candidates: Sequence[Candidate | None],
    sizes: Sequence[int],
    notes: list[str],
    progress: Progress,
) -> list[SweepRow]:
    """The first is FP32, and None stands for a row that did not run. Adds to `notes` what concerns all rows."""
    running = {index: candidate for index, candidate in enumerate(candidates) if candidate}
    batches, skipped = timing_batches(running[0].data, running[0].inputs, sizes)
    notes += skipped
    wall, cpu = time.perf_counter(), time.process_time()
    seconds, reasons = _time_all(running, batches, progress)
    if time.process_time() - cpu < _LEAST_CORES * (time.perf_counter() - wall):
        notes.append("The machine was busy: the timing got less than one core. Take the latencies as rough.")

    @functools.cache
    def profiled(index: int, size: int) -> Profile:
        progress(f"Profiling {rows[index].name}", index, len(rows))
        return running[index].profile(batches[size])

    timed = list(rows)
    for index, candidate in running.items():
        if seconds[index] and candidate.runtime != running[0].runtime:
            reasons[index].append(f"It is timed on {candidate.runtime}, and FP32 on {running[0].runtime}.")
        row = replace(
            _with_latency(rows[index], seconds[index], seconds[0]), notes=(*rows[index].notes, *reasons[index])
        )
        if row.slower_at:
            kernels = slow_kernels(profiled(index, min(row.slower_at)), profiled(0, min(seconds[0])))
            row = replace(row, slow_kernels=kernels)
        timed[index] = row
    return timed


def _time_all(
    running: Mapping[int, Candidate], batches: Mapping[int, Batch], progress: Progress
) -> tuple[dict[int, Seconds], dict[int, list[str]]]:
    """And why a row lacks a time. A batch size that FP32 cannot run is left out for all."""
    seconds: dict[int, Seconds] = defaultdict(dict)
    reasons: dict[int, list[str]] = defaultdict(list)
    with ExitStack() as stack:
        loaded = {}
        for index, candidate in running.items():
            progress("Loading for timing", index, len(running))
            try:
                if (call_for := stack.enter_context(candidate.timed())) is not None:
                    loaded[index] = call_for
            except CannotRun as error:
                reasons[index].append(f"Not timed, as it did not load beside the others: {error}.")
        for size, batch in batches.items():
            calls = [call_for(batch) for call_for in loaded.values()]
            runs = dict(zip(loaded, time_calls(calls, f"Timing at batch {size}", progress), strict=True))
            for index, run in runs.items():
                if isinstance(run, CannotRun):
                    reasons[index].append(f"Not timed at batch {size}: {run}.")
                elif isinstance(runs.get(0), list):
                    seconds[index][size] = run
    return seconds, reasons


def _with_latency(row: SweepRow, seconds: Seconds, fp32: Seconds) -> SweepRow:
    quartiles = {size: 1000 * np.quantile(runs, [0.25, 0.5, 0.75]) for size, runs in seconds.items()}
    ratios = {size: statistics.median(runs) / statistics.median(fp32[size]) for size, runs in seconds.items()}
    is_complete = bool(ratios) and len(ratios) == len(fp32)
    return replace(
        row,
        latency_ms={size: float(points[1]) for size, points in quartiles.items()},
        latency_quartiles_ms={size: (float(points[0]), float(points[2])) for size, points in quartiles.items()},
        latency_runs={size: len(runs) for size, runs in seconds.items()},
        latency_ratio=ratios,
        relative_latency=statistics.geometric_mean(ratios.values()) if is_complete else None,
    )
