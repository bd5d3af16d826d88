"""The latency columns of a sweep, and why a row is slower than FP32."""

import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from reports.records.sweep import SweepRow
from tracer.core.errors import CannotRun
from tracer.core.progress import Progress
from tracer.core.protocols import Batch
from tracer.execution.candidates import Candidate
from tracer.execution.profiles import Profile, slow_kernels
from tracer.execution.timing import Latency, Timer, latencies, timing_batches

_LEAST_CORES = 0.85

Latencies = dict[int, Latency]  # by batch size


def with_latencies(
    rows: Sequence[SweepRow],
    candidates: Sequence[Candidate | None],
    sizes: Sequence[int],
    is_asked: bool,
    notes: list[str],
    progress: Progress,
) -> list[SweepRow]:
    """The first is FP32, and None stands for a row that did not run. Adds to `notes` what concerns all rows."""
    running = {index: candidate for index, candidate in enumerate(candidates) if candidate}
    batches, skipped = timing_batches(running[0].data, running[0].inputs, sizes, is_asked)
    wall, cpu = time.perf_counter(), time.process_time()
    times, reasons = _time_all(running, batches, progress)
    for candidate in running.values():
        candidate.release_memory()
    notes += skipped if times else []
    if times and time.process_time() - cpu < _LEAST_CORES * (time.perf_counter() - wall):
        notes.append("The machine was busy: the timing got less than one core. Take the latencies as rough.")

    @functools.cache
    def profiled(index: int, size: int) -> Profile:
        progress(f"Profiling {rows[index].name}", index, len(rows))
        return running[index].profile(batches[size])

    timed = list(rows)
    for index, candidate in running.items():
        if times[index] and candidate.runtime != running[0].runtime:
            reasons[index].append(f"It is timed on {candidate.runtime}, and FP32 on {running[0].runtime}.")
        row = replace(_with_latency(rows[index], times[index], times[0]), notes=(*rows[index].notes, *reasons[index]))
        if row.slower_at:
            kernels = slow_kernels(profiled(index, min(row.slower_at)), profiled(0, min(times[0])))
            row = replace(row, slow_kernels=kernels)
        timed[index] = row
    return timed


def _time_all(
    running: Mapping[int, Candidate], batches: Mapping[int, Batch], progress: Progress
) -> tuple[dict[int, Latencies], dict[int, list[str]]]:
    """Returns the latencies, and why a row lacks some. A batch size that FP32 cannot run is left out for all."""
    times: dict[int, Latencies] = defaultdict(dict)
    reasons: dict[int, list[str]] = defaultdict(list)
    timers: dict[int, Timer | None] = dict.fromkeys(running)
    for index, candidate in running.items():
        progress("Loading for timing", index, len(running))
        try:
            timers[index] = candidate.timer()
        except CannotRun as error:
            reasons[index].append(f"Not timed: {error}.")
    for size, batch in batches.items():
        for index, found in zip(timers, latencies(list(timers.values()), batch, progress), strict=True):
            if isinstance(found, CannotRun):
                reasons[index].append(f"Not timed at batch {size}: {found}.")
            elif found is not None:
                times[index][size] = found
    return times, reasons


def _with_latency(row: SweepRow, times: Latencies, fp32: Latencies) -> SweepRow:
    ratios = {size: one.ratio for size, one in times.items()}
    return replace(
        row,
        latency_ms={size: one.ms for size, one in times.items()},
        latency_quartiles_ms={size: one.quartiles_ms for size, one in times.items()},
        latency_runs={size: one.runs for size, one in times.items()},
        latency_ratio=ratios,
        relative_latency=statistics.geometric_mean(ratios.values()) if ratios and len(ratios) == len(fp32) else None,
    )
