"""A sweep from start to end: each row is opened and scored, then all are timed together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from reports.records.sweep import Clip, SweepReport, SweepRow
from tracer.commands.closeness import closeness_fields, failure_fields, latency_result
from tracer.commands.suggestions import command_line, plan_command
from tracer.commands.sweeping import choosing
from tracer.commands.sweeping.audio import Recorder
from tracer.commands.sweeping.latency import with_latencies
from tracer.core import environment
from tracer.core.errors import BrokenModel
from tracer.core.files import file_stem
from tracer.core.request import Request, label_of
from tracer.core.writer import Writer
from tracer.execution.candidates import Candidate
from tracer.execution.judge import Evaluation, Judge
from tracer.metrics.goals import Goal
from tracer.metrics.verdict import Assessment


@dataclass(frozen=True)
class RowRequest:
    """One row to make."""

    name: str
    source: Literal["model", "recipe", "target"]
    request: Request
    stem: str = ""  # for its files


@dataclass(frozen=True, kw_only=True)
class Sweeper:
    judge: Judge
    writer: Writer
    goals: Sequence[Goal]  # on the outputs
    latency_goal: Goal | None
    latency_batches: Sequence[int] | None  # empty for the usual ones, and None to time nothing
    keep: Path | None
    recorder: Recorder | None

    def run(self, requests: Sequence[Request]) -> tuple[SweepReport, list[Callable[[], None]]]:
        """Returns the report, and the steps that save the models which are kept."""
        judge, entries = self.judge, _entries(self.judge.request, requests)
        baseline, evaluator, notes = judge.baseline(requests), judge.evaluator(judge.reference.data), list[str]()
        self._reserve(entries, baseline, list(map(evaluator.data.position, range(len(evaluator.data)))))
        made = [self._row(entries[0], notes, baseline), *(self._row(entry, notes) for entry in entries[1:])]
        rows, candidates = [row for row, _ in made], [candidate for _, candidate in made]
        if (asked := self.latency_batches) is not None:
            sizes = asked or judge.timed_sizes(list(filter(None, candidates)), is_survey=self.latency_goal is None)
            rows = with_latencies(rows, candidates, sizes, bool(asked or self.latency_goal), notes, judge.progress)
        if self.latency_goal is not None:
            rows = [_held_to_time(row, self.latency_goal) for row in rows]
        front, fp32_size = choosing.front(rows), baseline.size_bytes or 0
        rows = [
            replace(row, unbeaten=row.name in front, compression=fp32_size / row.size_bytes if row.size_bytes else None)
            for row in rows
        ]
        recipes = dict.fromkeys(one.recipe.name for one in requests if one.recipe is not None)
        report = SweepReport(
            samples=len(evaluator.data),
            batch_size=len(evaluator.batches(judge.batch_size())[0]),
            rows=tuple(rows),
            goals=tuple(str(goal) for goal in (*self.goals, self.latency_goal) if goal),
            recommended=choosing.recommend(rows),
            sample_rate=self.recorder.sample_rate if self.recorder else None,
            notes=tuple(dict.fromkeys([*judge.notes, *notes])),
            provenance=environment.provenance(
                model=judge.reference.label,
                data=evaluator.data.label,
                positions=judge.reference.data.taken,
                recipe="; ".join(recipes),
                runtime=baseline.runtime,
            ),
        )
        kept = (one.files for one in candidates if one and one.is_built)
        return report, [
            partial(self.writer.write, self.keep / model.name, model, sides) for model, *sides in kept if self.keep
        ]

    def _reserve(self, entries: Sequence[RowRequest], baseline: Candidate, positions: Sequence[int]) -> None:
        for entry in entries:
            names = [file.name for file in baseline.files if baseline.is_built]
            if entry.source != "model":
                names = list(self.judge.maker(entry.request).kept_files(entry.request, entry.stem))
            if self.keep and names:
                self.writer.reserve(
                    self.keep / names[0], "--keep", [self.keep / name for name in names[1:]], is_kept=True
                )
            if self.recorder:
                for sample in positions:
                    self.writer.reserve(self.recorder.path(sample, entry.stem), "--wav", is_kept=True)

    def _row(
        self, entry: RowRequest, notes: list[str], fp32: Candidate | None = None
    ) -> tuple[SweepRow, Candidate | None]:
        """Adds to `notes` what concerns the whole sweep."""
        judge, request = self.judge, entry.request
        clips: list[Clip] = []
        watch = partial(self.recorder.record, entry.stem, clips) if self.recorder else None
        row = SweepRow(name=entry.name, source=entry.source, meets_goal=False if self.goals else None)
        row = row if fp32 else replace(row, trace_command=command_line(judge, "trace", request))
        try:
            candidate = fp32 or judge.maker(request).open(request, entry.stem)
            row = replace(row, size_bytes=candidate.size_bytes, path=self._lasting_path(candidate))
            if fp32:
                evaluator = judge.evaluator(judge.reference.data)
                scores = evaluator.score("Running FP32", evaluator.golden, judge.batch_size(), watch)
                evaluation = Evaluation(scores, Assessment("ok", (), ()))
            else:
                evaluation = judge.evaluate(candidate, entry.name, self.goals, watch)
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
                *(f"Lost, since {fault}." for fault in candidate.faults),
                *(f"Not checked: {gap}" for gap in candidate.gaps),
            ),
            **closeness_fields(evaluation, self.goals),
        )
        is_met = all(goal.met for goal in row.goals) and not candidate.faults
        if not is_met and not fp32 and candidate.kind is not None:
            row = replace(row, plan_command=plan_command(judge, request, candidate, goal=list(map(str, self.goals))))
        return replace(row, meets_goal=is_met and not row.is_broken if self.goals else None), candidate

    def _lasting_path(self, candidate: Candidate) -> str | None:
        if not candidate.files or (candidate.is_built and self.keep is None):
            return None
        return str(self.keep / candidate.files[0].name if self.keep and candidate.is_built else candidate.files[0])


def _held_to_time(row: SweepRow, goal: Goal) -> SweepRow:
    """At every batch size that was timed."""
    timed = latency_result(goal, max(row.latency_ratio.values(), default=None))
    is_met = timed.met and row.meets_goal is not False and not row.is_broken
    return replace(row, goals=(*row.goals, timed), meets_goal=is_met)


def _entries(model: Request, requests: Sequence[Request]) -> list[RowRequest]:
    """No two share a name, nor a file's name in any letter case."""
    labels = {label_of(one.target, "target") for one in requests if one.target is not None}
    is_short = len({Path(label).name for label in labels}) == len(labels)
    has_recipes = len([one for one in requests if one.target is not None and one.recipe is not None]) > 1
    entries, stems = [RowRequest("fp32", "model", model)], set[str]()
    for request in requests:
        if request.target is None and request.recipe is not None:
            entries.append(RowRequest(request.recipe.name, "recipe", request))
        else:
            label = label_of(request.target, "target")
            held_to = f", held to {request.recipe.name}" if has_recipes and request.recipe else ""
            entries.append(RowRequest((Path(label).name if is_short else label) + held_to, "target", request))
    for index, entry in enumerate(entries):
        first = stem = file_stem(
            Path(entry.name).stem if entry.source == "target" and "," not in entry.name else entry.name
        )
        count = 1
        while stem.lower() in stems:
            count += 1
            stem = f"{first}-{count}"
        is_twin = any(other.name == entry.name for other in entries[:index])
        stems.add(stem.lower())
        entries[index] = replace(entry, name=f"{entry.name} ({count})" if is_twin else entry.name, stem=stem)
    return entries
