"""A sweep from start to end: each row is built and judged, then all are timed together."""

import functools
import statistics
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from emulators.recipes import Recipe
from reports.records.sweep import Clip, SweepReport, SweepRow
from tracer.backends.onnx.files import ModelFile
from tracer.backends.onnx.profiling import Profile, profile, slow_kernels
from tracer.backends.onnx.quantize import is_buildable
from tracer.backends.onnx.quantize.builder import file_stem
from tracer.backends.onnx.quantize.storing import check_model_output
from tracer.commands.sweeping import choosing
from tracer.commands.sweeping.audio import Recorder
from tracer.commands.sweeping.bench import BATCH_SIZE, HIDDEN_OVERFLOW, Bench, Failure, Pair, label_of, provenance_of
from tracer.commands.sweeping.judging import failure_fields, judge, require_accuracy
from tracer.commands.sweeping.traced import case_pairs
from tracer.core.errors import InputError
from tracer.core.files import copy_model
from tracer.execution.timing import Timings, time_models, timing_feeds
from tracer.inputs import Request, open_case
from tracer.metrics.goals import Goal

FP32 = "fp32"
_LEAST_CORES = 0.85


@dataclass(frozen=True)
class Entry:
    """One row to make."""

    name: str
    kind: Literal["model", "recipe", "target"]
    source: Any  # as the user gave it
    recipe: Recipe | None = None
    stem: str = ""  # for its files


@dataclass(frozen=True, kw_only=True)
class Sweeper:
    bench: Bench
    goals: Sequence[Goal]
    latency_batches: Sequence[int] | None  # None: nothing is timed
    keep: Path | None
    recorder: Recorder | None
    inputs: Sequence[Any]  # paths that no output may replace

    def run(self, targets: Sequence[Any], recipes: Sequence[tuple[Any, Recipe]]) -> SweepReport:
        bench = self.bench
        entries = _entries(targets, recipes)
        for entry in entries:
            if self.keep and self._is_ours(entry):
                check_model_output(self.keep / f"{entry.stem}.onnx", self.inputs)
        made = [self._row(entry) for entry in entries]
        rows, notes = self._timed([row for row, _ in made], [file for _, file in made])
        front = choosing.unbeaten(rows)
        fp32_size = bench.model.size_bytes
        rows = [
            replace(row, unbeaten=row.name in front, compression=fp32_size / row.size_bytes if row.size_bytes else None)
            for row in rows
        ]
        notes += filter(None, (bench.calibration_note(recipe) for _, recipe in recipes))
        if any(file and file.has_half for _, file in made[1:]):
            notes.append(HIDDEN_OVERFLOW)
        return SweepReport(
            samples=len(bench.data),
            batch_size=len(bench.groups[0]),
            rows=tuple(rows),
            goals=tuple(map(str, self.goals)),
            recommended=choosing.recommend(rows),
            sample_rate=self.recorder.sample_rate if self.recorder else None,
            notes=tuple(dict.fromkeys([*bench.notes, *notes])),
            provenance=provenance_of(
                label_of(bench.given.model, "a model"), bench.data.label, "; ".join(r.name for _, r in recipes)
            ),
        )

    def _row(self, entry: Entry) -> tuple[SweepRow, ModelFile | None]:
        bench, file = self.bench, None
        clips: list[Clip] = []
        row = SweepRow(name=entry.name, source=entry.kind)
        if entry.kind != "model":
            row = replace(row, trace_command=bench.given.trace_command(**{entry.kind: entry.source}))
        try:
            if entry.recipe and not is_buildable(entry.recipe):
                row, pairs = self._emulated(row, entry.recipe)
            else:
                file = self._file(entry)
                row = replace(row, size_bytes=file.size_bytes, path=self._lasting_path(entry, file))
                pairs = bench.pairs(file, entry.name)
            judged = judge(self.recorder.record(pairs, entry.stem, clips) if self.recorder else pairs, bench.scorer)
        except Failure as failure:
            return replace(row, meets_goal=False if self.goals else None, **failure_fields(failure)), None
        if entry.kind == "model":
            require_accuracy(judged, bench.scorer)
            if judged.golden_nan_count:
                bench.notes.append(f"FP32 itself gives {judged.golden_nan_count:,} NaN values, which no figure counts.")
        row = replace(row, clips=tuple(clips), **judged.fields(self.goals))
        meets_goal = not row.is_broken and all(goal.met for goal in row.goals)
        if file and entry.kind != "model" and not all(goal.met for goal in row.goals):
            command = bench.given.plan_command(list(map(str, self.goals)), **{entry.kind: entry.source})
            row = replace(row, plan_command=command)
        return replace(row, meets_goal=meets_goal if self.goals else None), file

    def _file(self, entry: Entry) -> ModelFile:
        if entry.recipe:
            return self.bench.build(entry.recipe, entry.stem)
        return self.bench.model if entry.kind == "model" else self.bench.open_target(entry.source)

    def _is_ours(self, entry: Entry) -> bool:
        """Whether its file is made here, and not given."""
        return entry.recipe is not None or (entry.kind == "model" and self.bench.is_exported)

    def _lasting_path(self, entry: Entry, file: ModelFile) -> str | None:
        if self.keep and self._is_ours(entry):
            return str(copy_model(file.path, file.weights, self.keep))
        return None if self.bench.scratch in file.path.parents else str(file.path)

    def _emulated(self, row: SweepRow, recipe: Recipe) -> tuple[SweepRow, Iterable[Pair]]:
        bench = self.bench
        try:
            case, _ = open_case(Request(bench.model.path, bench.data, recipe=recipe))
        except InputError as error:
            raise Failure("build", error) from None
        pairs = case_pairs(case, bench.given.batch_size or BATCH_SIZE, row.name, bench.progress)
        return replace(row, emulated=True, notes=(recipe.notice,) if recipe.notice else ()), pairs

    def _timed(self, rows: list[SweepRow], files: list[ModelFile | None]) -> tuple[list[SweepRow], list[str]]:
        bench = self.bench
        if self.latency_batches is None:
            return rows, []
        feeds, notes = timing_feeds(bench.data, bench.model.inputs, self.latency_batches)
        running = {index: file for index, file in enumerate(files) if file}
        wall, cpu = time.perf_counter(), time.process_time()
        timings = time_models(list(running.values()), feeds, bench.progress)
        if time.process_time() - cpu < _LEAST_CORES * (time.perf_counter() - wall):
            notes.append("The machine was busy: the timing got less than one core. Take the latencies as rough.")

        @functools.cache
        def profiled(index: int, size: int) -> Profile:
            bench.progress(f"profiling {rows[index].name}", index, len(rows))
            return profile(running[index], bench.model, feeds[size], bench.new_folder())

        for index, timing in zip(running, timings, strict=True):
            row = rows[index] = _with_latency(rows[index], timing, timings[0])
            if row.slower_at:
                size = min(row.slower_at)
                rows[index] = replace(
                    row, slow_kernels=slow_kernels(profiled(index, size), profiled(0, min(timings[0].seconds)))
                )
        return rows, notes


def _entries(targets: Sequence[Any], recipes: Sequence[tuple[Any, Recipe]]) -> list[Entry]:
    """No two share a name, nor a file's name in any letter case."""
    labels = [label_of(target, "target") for target in targets]
    short = [Path(label).name for label in labels]
    labels = short if len(set(short)) == len(short) else labels
    entries = [
        Entry(FP32, "model", None),
        *(Entry(label, "target", target) for label, target in zip(labels, targets, strict=True)),
        *(Entry(recipe.name, "recipe", source, recipe) for source, recipe in recipes),
    ]
    stems: set[str] = set()
    for index, entry in enumerate(entries):
        first = stem = file_stem(entry.name.removesuffix(".onnx"))
        count = 1
        while stem.lower() in stems:
            count += 1
            stem = f"{first}-{count}"
        is_twin = any(other.name == entry.name for other in entries[:index])
        name = f"{entry.name} ({count})" if is_twin else entry.name
        stems.add(stem.lower())
        entries[index] = replace(entry, name=name, stem=stem)
    return entries


def _with_latency(row: SweepRow, timing: Timings, fp32: Timings) -> SweepRow:
    quartiles = {size: 1000 * np.quantile(runs, [0.25, 0.5, 0.75]) for size, runs in timing.seconds.items()}
    ratios = {
        size: statistics.median(runs) / statistics.median(fp32.seconds[size]) for size, runs in timing.seconds.items()
    }
    return replace(
        row,
        latency_ms={size: float(points[1]) for size, points in quartiles.items()},
        latency_quartiles_ms={size: (float(points[0]), float(points[2])) for size, points in quartiles.items()},
        latency_runs={size: len(runs) for size, runs in timing.seconds.items()},
        latency_ratio=ratios,
        relative_latency=statistics.geometric_mean(ratios.values())
        if ratios and len(ratios) == len(fp32.seconds)
        else None,
        notes=(*row.notes, *timing.notes),
    )
