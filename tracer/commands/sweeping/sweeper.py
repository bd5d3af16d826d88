"""A sweep from start to end: each row is opened and scored, then all are timed together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from reports.records.sweep import Clip, SweepReport, SweepRow
from tracer.commands.closeness import Evaluation, evaluate, failure_fields, latency_result
from tracer.commands.suggestions import command_line, plan_command
from tracer.commands.sweeping import choosing
from tracer.commands.sweeping.audio import Recorder
from tracer.commands.sweeping.latency import with_latencies
from tracer.core import environment
from tracer.core.errors import BrokenModel
from tracer.core.files import copy_model
from tracer.core.progress import Progress
from tracer.core.request import Request, label_of
from tracer.execution.candidates import Candidate
from tracer.inputs import Opener, check_model_output, file_stem, read_recipe, target_kind
from tracer.metrics.goals import Goal


@dataclass(frozen=True)
class Entry:
    """One row to make."""

    name: str
    source: Literal["model", "recipe", "target"]
    request: Request
    stem: str = ""  # for its files


@dataclass(frozen=True, kw_only=True)
class Sweeper:
    opener: Opener
    goals: Sequence[Goal]  # on the outputs
    latency_goal: Goal | None
    latency_batches: Sequence[int] | None  # None: nothing is timed
    keep: Path | None
    recorder: Recorder | None
    strict_fp16: bool
    progress: Progress

    def run(self, requests: Sequence[Request]) -> SweepReport:
        opener, entries = self.opener, _entries(self.opener.request, requests)
        built = [entry for entry in entries[1:] if opener.is_built(entry.request)]
        for entry in (*entries[: opener.reference.kind != "onnx"], *built) if self.keep else ():
            check_model_output(Path(self.keep or "", f"{entry.stem}.onnx"), opener.request.paths)
        # FP32 is weighed and timed as ONNX wherever a row could be deployed so.
        in_onnx = self.keep is not None or any(
            target_kind(one.target) == "onnx" or opener.is_built(replace(one, runtime="onnxruntime"))
            for one in requests
        )
        baseline = opener.baseline(opener.request, in_onnx)
        evaluator, notes = opener.evaluator(opener.reference.data), list[str]()
        made = [self._row(entries[0], notes, baseline), *(self._row(entry, notes) for entry in entries[1:])]
        rows = [row for row, _ in made]
        if self.latency_batches is not None:
            candidates = [candidate for _, candidate in made]
            rows = with_latencies(rows, candidates, self.latency_batches, notes, self.progress)
        if self.latency_goal is not None:
            rows = [_held_to_time(row, self.latency_goal) for row in rows]
        front, fp32_size = choosing.unbeaten(rows), baseline.size_bytes or 0
        rows = [
            replace(row, unbeaten=row.name in front, compression=fp32_size / row.size_bytes if row.size_bytes else None)
            for row in rows
        ]
        recipes = dict.fromkeys(read_recipe(one.recipe).name for one in requests if one.recipe is not None)
        return SweepReport(
            samples=len(evaluator.data),
            batch_size=len(evaluator.batches(opener.request.batch_size)[0]),
            rows=tuple(rows),
            goals=tuple(str(goal) for goal in (*self.goals, self.latency_goal) if goal),
            recommended=choosing.recommend(rows),
            sample_rate=self.recorder.sample_rate if self.recorder else None,
            notes=tuple(dict.fromkeys([*opener.notes, *notes])),
            provenance=environment.provenance(
                model=opener.reference.label,
                data=evaluator.data.label,
                recipe="; ".join(recipes),
                runtime=baseline.runtime,
            ),
        )

    def _row(self, entry: Entry, notes: list[str], fp32: Candidate | None = None) -> tuple[SweepRow, Candidate | None]:
        """Adds to `notes` what concerns the whole sweep."""
        opener, request = self.opener, entry.request
        clips: list[Clip] = []
        watch = partial(self.recorder.record, entry.stem, clips) if self.recorder else None
        row = SweepRow(name=entry.name, source=entry.source, meets_goal=False if self.goals else None)
        row = row if fp32 else replace(row, trace_command=command_line("trace", request))
        try:
            candidate = fp32 or opener.open(request, entry.stem)
            row = replace(row, size_bytes=candidate.size_bytes, path=self._lasting_path(candidate))
            if fp32:
                evaluator = opener.evaluator(opener.reference.data)
                evaluation = Evaluation(evaluator.score("Running FP32", evaluator.golden, request.batch_size, watch))
            else:
                evaluation = evaluate(opener, candidate, entry.name, lambda _: self.goals, self.strict_fp16, watch)
        except BrokenModel as failure:
            return replace(row, **failure_fields(failure)), None
        if nan_count := evaluation.scores.golden_nan_count:
            notes.append(f"FP32 itself gives {nan_count:,} NaN values, which no metric counts.")
        notes += candidate.notes if candidate.is_built else ()
        row = replace(
            row,
            emulated=candidate.kind is None,
            not_checked=candidate.gaps,
            clips=tuple(clips),
            notes=(
                *(() if candidate.is_built else candidate.notes),
                *evaluation.notes,
                *(f"Not checked: {gap}" for gap in candidate.gaps),
            ),
            **evaluation.fields(self.goals),
        )
        is_met = all(goal.met for goal in row.goals)
        if not is_met and not fp32 and candidate.kind is not None:
            judging = {"labels": request.labels, "metric": request.metric}
            row = replace(row, plan_command=plan_command(request, candidate, list(map(str, self.goals)), **judging))
        return replace(row, meets_goal=is_met and not row.is_broken if self.goals else None), candidate

    def _lasting_path(self, candidate: Candidate) -> str | None:
        if not candidate.files or (candidate.is_built and self.keep is None):
            return None
        model, *weights = candidate.files
        return str(copy_model(model, weights, self.keep) if self.keep and candidate.is_built else model)


def _held_to_time(row: SweepRow, goal: Goal) -> SweepRow:
    """At every batch size that was timed."""
    timed = latency_result(goal, max(row.latency_ratio.values(), default=None))
    is_met = timed.met and row.meets_goal is not False and not row.is_broken
    return replace(row, goals=(*row.goals, timed), meets_goal=is_met)


def _entries(model: Request, requests: Sequence[Request]) -> list[Entry]:
    """No two share a name, nor a file's name in any letter case."""
    labels = {label_of(one.target, "target") for one in requests if one.target is not None}
    is_short = len({Path(label).name for label in labels}) == len(labels)
    has_recipes = len([one for one in requests if one.target is not None and one.recipe is not None]) > 1
    entries, stems = [Entry("fp32", "model", model)], set[str]()
    for request in requests:
        if request.target is None:
            entries.append(Entry(read_recipe(request.recipe).name, "recipe", request))
        else:
            label = label_of(request.target, "target")
            held_to = f", held to {read_recipe(request.recipe).name}" if has_recipes and request.recipe else ""
            entries.append(Entry((Path(label).name if is_short else label) + held_to, "target", request))
    for index, entry in enumerate(entries):
        first = stem = file_stem(entry.name.removesuffix(".onnx"))
        count = 1
        while stem.lower() in stems:
            count += 1
            stem = f"{first}-{count}"
        is_twin = any(other.name == entry.name for other in entries[:index])
        stems.add(stem.lower())
        entries[index] = replace(entry, name=f"{entry.name} ({count})" if is_twin else entry.name, stem=stem)
    return entries
