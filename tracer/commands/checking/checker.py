"""Judges pairs of a model and a target or recipe."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from reports.layouts.closeness import faults, goal_line
from reports.records.check import CheckResult, Status
from reports.records.trace import Finding
from tracer.analysis.tracing import Options, run_traces
from tracer.commands.closeness import evaluate, failure_fields, latency_result, require_whole_run
from tracer.commands.suggestions import command_line
from tracer.core.case import Case
from tracer.core.errors import BrokenModel, InputError
from tracer.core.progress import Progress, silent
from tracer.core.request import Request
from tracer.execution.candidates import Candidate
from tracer.execution.evaluator import BATCH_SIZE
from tracer.execution.timing import latencies
from tracer.execution.workers import Threads
from tracer.inputs import Opener, target_kind
from tracer.metrics.goals import Goal, require_means, split_latency
from tracer.metrics.scores import Scores
from tracer.metrics.verdict import default_faults, default_goals

_TRACED_SAMPLES = 32


@dataclass(frozen=True, kw_only=True)
class Check:
    """One low-precision form of a model, and what is asked of it."""

    name: str
    request: Request
    goals: Sequence[Goal] = ()  # none: the defaults
    known_limit: str | None = None
    strict_fp16: bool = True


class Checker(ExitStack):
    """Checks of one model share its golden outputs and its calibration."""

    def __init__(self, model_name: str, progress: Progress | None, explain: bool) -> None:
        super().__init__()
        self._model_name, self._progress, self._explain = model_name, progress, explain
        self._openers: dict[object, Opener] = {}

    def run_all(self, checks: Sequence[Check]) -> Iterator[CheckResult]:
        for check in checks:
            try:
                yield self.run(check)
            except InputError as error:
                yield CheckResult(model=self._model_name, name=check.name, status="ERROR", reasons=(str(error),))

    def run(self, check: Check) -> CheckResult:
        """Raises InputError where the check itself is at fault, and not a model."""
        started, request = time.perf_counter(), check.request
        require_means(check.goals, has_labels=request.labels is not None, has_metric=request.metric is not None)
        result = CheckResult(model=self._model_name, name=check.name, status="FAIL", known_limit=check.known_limit)
        try:
            result = self._judged(check, result)
        except BrokenModel as failure:
            result = replace(result, **failure_fields(failure))
            result = replace(result, reasons=tuple(faults(result)))
        return replace(result, seconds=time.perf_counter() - started)

    def _opener(self, request: Request) -> Opener:
        # A dump sets how the data is cut.
        key = request.device, request.target if target_kind(request.target) == "dump" else None
        if key not in self._openers:
            self._openers[key] = self.enter_context(Opener(request, progress=self._progress))
        return self._openers[key]

    def _judged(self, check: Check, result: CheckResult) -> CheckResult:
        opener = self._opener(check.request)
        opener.check([check.request], with_calibration=False)
        require_whole_run(check.request)
        opener.evaluator(opener.reference.data)
        candidate = opener.open(check.request)

        goals, latency_goal = split_latency(check.goals)

        def goals_for(scores: Scores) -> Sequence[Goal]:
            return goals or default_goals(scores)

        evaluation = evaluate(opener, candidate, check.name, goals_for, check.strict_fp16)
        scores = evaluation.scores
        result = replace(
            result,
            samples=len(candidate.data),
            notes=(*opener.notes, *candidate.notes, *evaluation.notes),
            not_checked=candidate.gaps,
            emulated=candidate.kind is None,
            runtime=candidate.runtime,
            **evaluation.fields(goals_for(scores)),
        )
        if latency_goal is not None:
            timed = latency_result(latency_goal, self._latency_ratio(opener, candidate))
            result = replace(result, goals=(*result.goals, timed))
        reasons = [*faults(result), *(goal_line(g) for g in result.goals if not g.met and not result.is_broken)]
        reasons += () if goals else default_faults(scores)
        if scores.golden_nan_count:
            reasons.append(f"FP32 itself gives {scores.golden_nan_count:,} NaN values")
        has_strays = bool(result.nan_count or result.inf_count or scores.golden_nan_count)
        result = replace(result, reasons=tuple(reasons), status=_status(bool(reasons), has_strays, check.known_limit))
        if result.status != "FAIL":
            return result
        finding, note = self._top_finding(opener, candidate, scores) if self._explain else (None, None)
        notes = (*result.notes, *filter(None, [note]))
        return replace(result, trace_command=command_line("trace", check.request), finding=finding, notes=notes)

    def _latency_ratio(self, opener: Opener, candidate: Candidate) -> float | None:
        if (runner := candidate.timed_runner()) is None:
            return None
        fp32 = opener.baseline(opener.request, in_onnx=candidate.kind == "onnx")
        batch = opener.timing_batch(candidate.data, fp32)
        _, latency = latencies([fp32.timed_runner(), runner], batch, self._progress or silent)
        return latency.ratio if latency else None

    def _top_finding(self, opener: Opener, candidate: Candidate, scores: Scores) -> tuple[Finding | None, str | None]:
        # A dump holds its samples by position, and a step needs those before it.
        is_cut = len(candidate.data) > _TRACED_SAMPLES and candidate.kind != "dump" and not opener.state
        try:
            case = opener.case(candidate)
            data = candidate.data.subset(_worst_samples(opener, case, scores)) if is_cut else candidate.data
            traced = replace(case, data=data), opener.provenance(candidate)
            options = Options(opener.request.batch_size)
            (report,) = run_traces([traced], options, partial(Threads, progress=self._progress))
        except Exception as error:  # the verdict stands without a finding, and the other checks must still run
            return None, f"It could not be traced: {error}"
        if not report.findings:
            return None, "A trace found no unit that stands out as the cause."
        note = f"The finding is from a trace of the {len(data)} samples with most error."
        return report.findings[0], note if is_cut else None


def _worst_samples(opener: Opener, case: Case, scores: Scores) -> list[int]:
    """Where samples share scales, each comes with its batch."""
    size = (opener.request.batch_size or BATCH_SIZE) if case.setup.depends_on_batch else 1
    batches = list(dict.fromkeys(sample // size for sample in scores.worst_first()))[: max(1, _TRACED_SAMPLES // size)]
    return sorted(sample for at in batches for sample in range(at * size, min((at + 1) * size, len(case.data))))


def _status(fails: bool, has_strays: bool, known_limit: str | None) -> Status:
    if known_limit is None or has_strays:
        return "FAIL" if fails else "PASS"
    return "XFAIL" if fails else "XPASS"
