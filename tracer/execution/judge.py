"""The policies that every command shares: tasks, batch size, tolerance, strict fp16, what is timed, and the verdict."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from reports.records.verdict import Verdict, runtime_hides_fault
from tracer.core.case import Case
from tracer.core.decoding import DECODER_INPUT, Decoder
from tracer.core.errors import InputError
from tracer.core.progress import Progress
from tracer.core.protocols import Arrays, Batch, Runner
from tracer.core.request import Given, Request, labels_by_output
from tracer.core.tasks import Tasks
from tracer.data import Dataset, labels_for
from tracer.data.labels import as_classes
from tracer.execution.candidates import Candidate, golden_outputs
from tracer.execution.decoding import DecodeResult, check_decoding, not_decoded
from tracer.execution.evaluator import BATCH_SIZE, Evaluator
from tracer.execution.opener import Opener
from tracer.execution.short_sums import FEW_SAMPLES, hides_short_sums, judge_short_sums, with_short_sums
from tracer.execution.state import fed_back
from tracer.execution.timing import Latency, Timer, latencies, timing_batches
from tracer.execution.transcripts import Transcripts, judged_by_text, transcribe
from tracer.metrics import doubt, limits
from tracer.metrics.goals import Goal, standing
from tracer.metrics.inferring import infer_tasks, read_tasks
from tracer.metrics.outputs import Scorer
from tracer.metrics.scores import Scores
from tracer.metrics.user_metric import load_metric
from tracer.metrics.verdict import Assessment, assess

Entry = TypeVar("Entry")
Watch = Callable[[Batch, Arrays, Arrays], None]  # it sees a batch, its golden outputs and the run's

# The output rel-L2 that counts as ordinary noise with more than 8 significant bits, and where nothing is rounded.
_FINE_TOLERANCE, _EXACT_TOLERANCE = 0.01, 0.001
_MOST_OUTPUT_VALUES = 2**25  # in one batch; a language model's logits for eight samples can be gigabytes
_LARGE_BATCH = 64
_WIDENS = "This runtime computes most fp16 nodes in FP32, and so hides faults that a GPU shows."
_STRICT = (
    f"{_WIDENS} Where strict fp16, with every result and inner sum held in fp16, misses a goal or is much worse, "
    "its metrics are shown. --no-strict-fp16 judges a model only as this runtime runs it."
)
_HOLDS_STRICTLY = "fp16 was judged strictly too, with every node's result rounded as on a GPU."


@dataclass(frozen=True)
class Evaluation:
    """One candidate, run end to end and judged."""

    scores: Scores  # those that decide
    assessment: Assessment
    strict: Scores | None = None  # in strict fp16, where that was run too
    notes: tuple[str, ...] = ()


class Judge(Opener):
    """One model with its data, and the one place that decides how its candidates are run and judged."""

    def __init__(self, request: Request, targets: Sequence[Given] = (), progress: Progress | None = None) -> None:
        super().__init__(request, targets, progress)
        self._asked_tasks = read_tasks(request.task, request.pooling)
        self._tasks: Tasks | None = None
        self._label_notes: tuple[str, ...] = ()
        self._most_samples: int | None = None
        self._evaluators: dict[Dataset, Evaluator] = {}
        self._transcripts: WeakKeyDictionary[Candidate, Transcripts] = WeakKeyDictionary()
        self._decoded: WeakKeyDictionary[Candidate, DecodeResult] = WeakKeyDictionary()

    @property
    def notes(self) -> tuple[str, ...]:
        """The notes on the model and the data."""
        notes = (*self.reference.data.notes, *self.reference.notes, *self._label_notes)
        if self._tasks is None or (padding := self._tasks.padding) is None:
            return notes
        return (*notes, f"Positions that {padding.input} marks as padding are left out. --mask none counts them.")

    def tasks(self, golden: Runner | None = None) -> Tasks:
        """A caller that has a way to run the FP32 model offers it, which saves loading the model again."""
        if self._tasks is None:
            reference, mask = self.reference, self.request.mask
            golden = golden or reference.golden()
            self._tasks = infer_tasks(reference.data, golden, reference.structure(), self._asked_tasks, mask)
        return self._tasks

    def batch_size(self, golden: Runner | None = None, usual: int = BATCH_SIZE) -> int:
        """Returns the user's batch size, or else the usual one as far as the outputs of a batch stay small."""
        if self.request.batch_size is None and self._most_samples is None:
            batch = self.reference.data.first_batch()
            values = sum(map(np.size, (golden or self.reference.golden())(batch).values())) / len(batch.samples)
            self._most_samples = max(1, int(_MOST_OUTPUT_VALUES / max(values, 1)))
        return self.request.batch_size or min(usual, self._most_samples or 1)

    def tolerance(self, candidate: Candidate | None) -> float:
        """Returns the output rel-L2 that ordinary noise stays under, by the coarsest format in use."""
        if self.request.tolerance is not None or candidate is None:
            return self.request.tolerance or limits.TOLERANCE
        with suppress(InputError):  # A target that cannot be paired with the model has formats that are not known.
            if (bits := candidate.significant_bits) is not None and bits > 8:
                return _EXACT_TOLERANCE if bits == np.inf else _FINE_TOLERANCE
        return limits.TOLERANCE

    def scorer(self, data: Dataset) -> Scorer:
        given, tasks = None if self.reference.spell_answer else self.request.labels, self.tasks()
        is_by_output = isinstance(given, Mapping) and bool(given) and given.keys() <= tasks.outputs.keys()
        sources = given if is_by_output and isinstance(given, Mapping) else labels_by_output(given)
        if unknown := [name for name in sources if name is not None and name not in tasks.outputs]:
            raise InputError(
                f"--labels names {unknown[0]!r}, which is no output. The model has: {', '.join(tasks.outputs)}."
            )
        labels = {name: self._labels(data, name, source) for name, source in sources.items()}
        if given is None and data.has_labels and any(task.kind == "classes" for task in tasks.outputs.values()):
            try:
                labels = {None: self._labels(data, None, data.paths[0])}
            except InputError as error:  # Nobody asked for these labels, and the run can do without them.
                self._label_notes = (f"The data's own labels are not used. {error}",)
        return Scorer(tasks, labels, load_metric(self.request.metric), for_any_goal=True)

    def _labels(self, data: Dataset, output: str | None, source: object) -> np.ndarray:
        """Words stay words for a transcript, and for the user's metric if they name no classes."""
        labels = labels_for(data, source)
        tasks = {name: task for name, task in self.tasks().outputs.items() if output in (None, name) and task.is_judged}
        if labels.dtype.kind != "U" or any(task.kind == "transcript" for task in tasks.values()):
            return labels
        name = next((name for name, task in tasks.items() if task.kind == "classes"), next(iter(tasks)))
        try:
            shape = np.shape(self.reference.golden()(data.first_batch())[name]) or (0,)
            return as_classes(labels, tasks[name].names, shape[tasks[name].axis], source)
        except InputError:
            if self.request.metric is None:
                raise
            return labels

    def evaluator(self, data: Dataset) -> Evaluator:
        """A fault of the model or of its data shows here, so that it is never taken for a target's."""
        if data not in self._evaluators:
            evaluator = Evaluator(data, self.reference.golden(), self.scorer(data), self.progress)
            evaluator.golden(data.load(evaluator.batches(self.batch_size())[0]))
            self._evaluators[data] = evaluator
        return self._evaluators[data]

    def case(self, candidate: Candidate) -> Case:
        """Returns the candidate cut into units, with its tasks, its limits and every note."""
        case, golden = candidate.case, partial(golden_outputs, candidate.case)
        tasks = self.tasks(golden)
        notes = dict.fromkeys((*candidate.data.notes, *self.notes, *case.setup.notes, *candidate.notes))
        gaps = dict.fromkeys((*case.setup.not_checked, *candidate.not_checked))
        return replace(
            case,
            setup=replace(case.setup, notes=tuple(notes), not_checked=tuple(gaps)),
            tasks=tasks,
            state=self.state,
            tolerance=self.tolerance(candidate),
            batch_size=self.batch_size(golden) if case.setup.depends_on_batch else self.request.batch_size,
        )

    def scored_case(self, candidate: Candidate) -> Case:
        """Returns the case with the user's labels and metric, which fit only the whole of its data."""
        case, scorer = self.case(candidate), self.scorer(candidate.data)
        text = self.transcripts(candidate)
        return replace(case, labels=scorer.labels, metric=scorer.metric, text=text and text.scores)

    def case_to_plan(self, candidate: Candidate) -> Case:
        """Returns the case with fp16 accumulators where its runtime hides them, since a plan must hold with those."""
        case = self.case(candidate)
        return replace(case, setup=with_short_sums(case.setup)) if hides_short_sums(case.setup) else case

    def evaluate(
        self, candidate: Candidate, name: str, goals: Sequence[Goal], watch: Watch | None = None
    ) -> Evaluation:
        """The goals, or else the default limits, must hold on the runtime and in strict fp16. Raises BrokenModel."""
        found = self._in_strict_fp16(candidate, name, goals, watch)
        is_open = self.request.strict_fp16 and found.assessment.verdict != "lost"
        if (runner := candidate.short_sums_runner() if is_open else None) is None:
            return found
        evaluator, run = self.evaluator(candidate.data), fed_back(runner, candidate.data, self.state)

        def estimate(samples: Sequence[int]) -> Scores:
            batches = candidate.data.split(samples, self.batch_size())
            return sum(evaluator.each_batch(f"Running {name} with fp16 accumulators", run, batches), Scores())

        def is_lost(scores: Scores) -> bool:
            return self._assess(candidate, scores, goals).verdict == "lost"

        count = len(candidate.data)
        few = range(count if goals else min(count, FEW_SAMPLES))  # a goal may be far stricter than the tolerance
        sums = judge_short_sums(estimate, few, count, self.tolerance(candidate), is_lost)
        if sums.gaps:
            reasons = (*found.assessment.reasons, *(gap.removesuffix(".") for gap in sums.gaps))
            found = replace(found, assessment=replace(found.assessment, verdict="incomplete", reasons=reasons))
        return replace(found, notes=(*found.notes, *sums.warnings, *sums.gaps))

    def _in_strict_fp16(
        self, candidate: Candidate, name: str, goals: Sequence[Goal], watch: Watch | None
    ) -> Evaluation:
        evaluator = self.evaluator(candidate.data)

        def run(runner: Runner, stage: str, watch: Watch | None = None) -> tuple[Scores, Assessment]:
            scores = evaluator.score(stage, fed_back(runner, candidate.data, self.state), self.batch_size(), watch)
            scores = judged_by_text(scores, text.scores if (text := self.transcripts(candidate)) else None)
            return scores, self._assess(candidate, scores, goals)

        scores, assessment = run(candidate.runner(), f"Running {name}", watch)
        if (runner := candidate.strict_runner() if self.request.strict_fp16 else None) is None:
            notes: tuple[str, ...] = (f"{_WIDENS} Strict fp16 was not checked.",) if candidate.hides_fp16 else ()
            notes += tuple(filter(None, [self.decoding(candidate, token_kl(scores), goals).note]))
            return Evaluation(scores, assessment, notes=notes)
        strict, strictly = run(runner, f"Running {name} in strict fp16")
        is_hidden = runtime_hides_fault(scores.size, strict.size, _FINE_TOLERANCE)
        if is_hidden or _SEVERITY[strictly.verdict] > _SEVERITY[assessment.verdict]:
            return Evaluation(strict, strictly, strict, (_STRICT,))
        return Evaluation(scores, assessment, strict, (_HOLDS_STRICTLY,))

    def assess(self, scores: Scores, goals: Sequence[Goal], tolerance: float) -> Assessment:
        """Holds the scores to the goals, or else to the default limits, and with a confidence their bounds too."""
        if goals:
            found = Assessment("ok" if all(standing(goal, scores).met for goal in goals) else "lost", tuple(goals), ())
        else:
            found = assess(scores, tolerance)
        if self.request.confidence is None or found.verdict != "ok":
            return found
        bounded = (goal for goal in found.goals if not doubt.is_extreme(goal.measure))
        doubts = tuple(filter(None, (doubt.why_not_shown(goal, scores, self.request.confidence) for goal in bounded)))
        return replace(found, verdict="incomplete", reasons=doubts) if doubts else found

    def _assess(self, candidate: Candidate, scores: Scores, goals: Sequence[Goal]) -> Assessment:
        found = self.assess(scores, goals, limits.TOLERANCE if goals else self.tolerance(candidate))
        strays = [f"FP32 itself gives {scores.golden_nan_count:,} NaN values"] if scores.golden_nan_count else []
        decoded = self.decoding(candidate, token_kl(scores), goals)
        if faults := (*candidate.faults, *strays, *filter(None, [decoded.fault])):
            return replace(found, verdict="lost", reasons=(*found.reasons, *faults))
        return replace(found, verdict="incomplete") if found.verdict == "ok" and candidate.gaps else found

    def decoder(self, candidate: Candidate) -> Decoder | None:
        is_emulated = candidate.kind is None and not candidate.runs_whole and candidate.case.setup.target is None
        return self.reference.decoder(candidate.case.setup) if is_emulated else candidate.decoder

    def transcripts(self, candidate: Candidate) -> Transcripts | None:
        """Returns what the candidate writes by itself, if the model is judged by that. Raises BrokenModel."""
        if (spell := self.reference.spell_answer) is None or (decoder := self.decoder(candidate)) is None:
            return None
        if candidate not in self._transcripts:
            source = next(iter(labels_by_output(self.request.labels).values()), None)
            labels = None if source is None else labels_for(candidate.data, source)
            self._transcripts[candidate] = transcribe(decoder, candidate.data, spell, labels, self.progress)
        return self._transcripts[candidate]

    def decoding(self, candidate: Candidate, kl: float | None, goals: Sequence[Goal] = ()) -> DecodeResult:
        """Runs a language model's last tokens one by one, unless it is emulated. `kl` is that of prefill."""
        if kl is None or candidate.kind is None or DECODER_INPUT in (feed := candidate.data.first_batch().feed):
            return DecodeResult()
        model = self.reference.decoder()
        if model is None or candidate.decoder is None or "input_ids" not in feed:
            return not_decoded("the target has no cache that can be handed back to it")
        if candidate not in self._decoded:
            usual = limits.KL * (1 if goals else self.tolerance(candidate) / limits.TOLERANCE) ** 2
            # Goals on other measures accept prefill's KL, whatever it is.
            limit = next((goal.limit for goal in goals if goal.measure == "kl"), usual + kl if goals else usual)
            self.progress("Decoding", 0, 1)
            self._decoded[candidate] = check_decoding(model, candidate.decoder, candidate.data, limit, kl)
        return self._decoded[candidate]

    def baseline(self, requests: Sequence[Request]) -> Candidate:
        """Returns the FP32 model to weigh and time these against: on their own runtime, where it runs there."""
        found = (self.maker(request).baseline(request) for request in requests)
        return next(filter(None, found), None) or self.reference.as_candidate()

    def timed_sizes(self, candidates: Sequence[Candidate], is_survey: bool = False) -> list[int]:
        """Returns the batch sizes to time. A goal on latency has one in every command; a survey shows two ends."""
        if self.request.batch_size is None and any(one.is_timed_singly for one in candidates):
            return [1]
        large = self.batch_size(usual=_LARGE_BATCH) if self.request.batch_size is None else _LARGE_BATCH
        return sorted({1, large}) if is_survey else [self.batch_size()]

    def latencies(
        self, fp32: Candidate, like: Candidate, timers: Sequence[Timer | None], seconds_each: float = 1.0
    ) -> list[Latency | None]:
        """Returns the latency of each timer. The first is FP32's, and `like` is one of the candidates."""
        batches, _ = timing_batches(like.data, fp32.inputs, self.timed_sizes([like]))
        batch = next(iter(batches.values()), None) or like.data.first_batch()
        return [
            one if isinstance(one, Latency) else None for one in latencies(timers, batch, self.progress, seconds_each)
        ]


def token_kl(scores: Scores) -> float | None:
    """Returns the KL of a language model's logits."""
    outputs = (one for one in scores.outputs.values() if one.task.kind == "tokens" and not one.broken)
    return next((one.metric("kl") for one in outputs), None)


_SEVERITY: Mapping[Verdict, int] = {"ok": 0, "incomplete": 1, "lost": 2}


def unbeaten(entries: Sequence[Entry], costs: Callable[[Entry], Sequence[float]], slack: float = 1) -> list[Entry]:
    """Returns the Pareto front. The last cost is the error, and a lower one is worth `slack` times the others."""

    def beats(theirs: Sequence[float], ours: Sequence[float]) -> bool:
        allowed = [(slack if theirs[-1] < ours[-1] else 1) * cost for cost in ours[:-1]]
        return theirs != ours and all(a <= b for a, b in zip(theirs, (*allowed, ours[-1]), strict=True))

    return [one for one in entries if not any(beats(costs(other), costs(one)) for other in entries)]
