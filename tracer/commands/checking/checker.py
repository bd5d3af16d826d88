"""Judges pairs of a model and a target or recipe."""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from reports.layouts.closeness import faults, goal_line
from reports.records.check import CheckResult, Status
from reports.records.measures import OutputReport
from reports.records.trace import TraceReport
from reports.records.verdict import NextCommand, Verdict
from tracer.analysis.serving import with_serving
from tracer.analysis.tracing import TraceOptions, run_traces
from tracer.commands.closeness import closeness_fields, failure_fields, latency_result
from tracer.commands.resolving import Keywords, require_means_of, resolve
from tracer.commands.suggestions import (
    against_doubt,
    command_line,
    offered,
    other_recipes,
    plan_command,
    settling_commands,
)
from tracer.core.case import Case
from tracer.core.errors import BrokenModel, InputError
from tracer.core.progress import Progress
from tracer.core.request import Request
from tracer.execution.candidates import Candidate, timer_if_any
from tracer.execution.forecast import announce
from tracer.execution.judge import Judge, token_kl
from tracer.execution.workers import Threads
from tracer.metrics.goals import Goal, split_latency
from tracer.metrics.scores import Scores

_TRACED_SAMPLES = 32


@dataclass(frozen=True, kw_only=True)
class Check:
    """One low-precision form of a model, and what is asked of it."""

    name: str
    keywords: Keywords
    goals: Sequence[Goal] = ()  # none: the defaults
    known_limit: str | None = None
    shared: Collection[str] = ()  # the options that it has from its suite, and need not use


class Checker(ExitStack):
    """Checks of one model share its golden outputs and its calibration."""

    def __init__(self, model_name: str, progress: Progress | None, explain: bool) -> None:
        super().__init__()
        self._model_name, self._progress, self._explain = model_name, progress, explain
        self._judges: list[Judge] = []

    def run_all(self, checks: Sequence[Check]) -> Iterator[CheckResult]:
        for check in checks:
            try:
                yield self.run(check)
            except InputError as error:
                yield CheckResult(model=self._model_name, name=check.name, status="ERROR", reasons=(str(error),))

    def run(self, check: Check) -> CheckResult:
        """Raises InputError where the check itself is at fault, and not a model."""
        started, request = time.perf_counter(), resolve("check", check.keywords)
        require_means_of(request, check.goals)
        result = CheckResult(model=self._model_name, name=check.name, status="FAIL", known_limit=check.known_limit)
        judge = self._judge(request)
        try:
            result = self._judged(judge, check, request, result)
        except BrokenModel as failure:
            result = replace(result, next_commands=_after_failure(judge, request, check), **failure_fields(failure))
            result = replace(result, reasons=tuple(faults(result)))
        return replace(result, seconds=time.perf_counter() - started)

    def _judge(self, request: Request) -> Judge:
        """Checks with the same options share one, unless a device sets how the model and the data are cut."""

        def key(one: Request) -> object:
            device = one.target if one.target and one.target.kind.is_device else None
            return one.backend_options, one.strict_fp16, device

        judge = next((one for one in self._judges if key(one.request) == key(request)), None)
        if judge is None:
            self._judges.append(judge := self.enter_context(Judge(request, progress=self._progress)))
        return judge

    def _judged(self, judge: Judge, check: Check, request: Request, result: CheckResult) -> CheckResult:
        goals, latency_goal = split_latency(check.goals)
        judge.check([request], check.shared, is_whole=True)
        announce(judge.reference.forecast("check"))
        judge.evaluator(judge.reference.data)
        candidate = judge.maker(request).open(request)
        evaluation = judge.evaluate(candidate, check.name, goals)
        scores, assessment = evaluation.scores, evaluation.assessment
        result = replace(
            result,
            samples=len(candidate.data),
            positions=candidate.data.taken,
            notes=(*judge.notes, *candidate.notes, *evaluation.notes),
            not_checked=candidate.gaps,
            emulated=candidate.kind is None,
            runtime=candidate.runtime,
            **closeness_fields(evaluation, assessment.goals, request.confidence),
        )
        if latency_goal is not None:
            timed = latency_result(latency_goal, _ratio(judge, request, candidate))
            result = replace(result, goals=(*result.goals, timed))
        missed = [goal_line(one) for one in result.goals if not one.met and not result.is_broken]
        is_lost = assessment.verdict == "lost" or result.is_broken or bool(latency_goal and not result.goals[-1].met)
        reasons = [*faults(result), *(missed if check.goals else ()), *(() if result.is_broken else assessment.reasons)]
        has_strays = bool(result.nan_count or result.inf_count or scores.golden_nan_count)
        # A device can have a fault that these outputs do not show, and only a trace finds that.
        is_device = not goals and request.target is not None and request.target.kind.is_device
        wants_finding = is_lost and self._explain and (check.known_limit is None or has_strays)
        traced, note = self._trace(judge, candidate, scores) if is_device or wants_finding else (None, None)
        reasons += traced.faults if traced and not is_lost else ()
        verdict: Verdict = "lost" if is_lost or (traced and traced.faults) else assessment.verdict
        if is_device and traced is None and verdict == "ok":
            verdict, reasons = "incomplete", [str(note)]
        status = _status(verdict, has_strays, check.known_limit)
        result = replace(result, verdict=verdict, reasons=tuple(reasons), status=status)
        if verdict == "incomplete":
            result = replace(result, next_commands=_settling(judge, request, check, assessment.outputs, result))
        if status != "FAIL":
            return result
        finding, notes = next(iter(traced.findings if traced else ()), None), (*result.notes, *filter(None, [note]))
        if finding is not None:
            asked = list(map(str, check.goals))
            finding = replace(finding, command=plan_command(judge, request, candidate, finding.blame, goal=asked))
        return replace(result, trace_command=command_line(judge, "trace", request), finding=finding, notes=notes)

    def _trace(self, judge: Judge, candidate: Candidate, scores: Scores) -> tuple[TraceReport | None, str | None]:
        try:
            case = judge.case(candidate)
            # A recording holds its samples by position, and a step needs those before it.
            is_ordered = judge.state or (case.setup.target and case.setup.target.is_recording)
            is_cut = len(candidate.data) > _TRACED_SAMPLES and not is_ordered
            data = candidate.data.subset(_worst_samples(case, scores)) if is_cut else candidate.data
            traced = replace(case, data=data), replace(judge.provenance(candidate), positions=data.taken)
            (report,) = run_traces([traced], TraceOptions(), partial(Threads, progress=self._progress))
        except Exception as error:  # The verdict stands without a finding, and the other checks must still run.
            return None, f"It could not be traced: {error}"
        report = with_serving(report, candidate.faults, judge.decoding(candidate, token_kl(scores)))
        if not report.findings:
            return report, "A trace found no unit that stands out as the cause."
        return report, f"The finding is from a trace of the {len(data)} samples with most error." if is_cut else None


def _settling(
    judge: Judge, request: Request, check: Check, outputs: Sequence[OutputReport], result: CheckResult
) -> tuple[NextCommand, ...]:
    """Returns the commands that would settle an incomplete check."""
    if found := settling_commands(judge, "check", request, outputs):
        return found
    if request.confidence is None or result.not_checked:
        return offered("To see what could not be checked", command_line(judge, "trace", request))
    goals = list(map(str, check.goals))
    title, flags = against_doubt(judge, request, goals, samples=None)
    return offered(title, command_line(judge, "check", request, **{"goal": goals} | flags))


def _after_failure(judge: Judge, request: Request, check: Check) -> tuple[NextCommand, ...]:
    """Returns the commands after a model that does not build, load or run, which a trace would only refuse."""
    try:
        again = command_line(judge, "check", request, goal=list(map(str, check.goals)))
    except InputError:  # The FP32 model's own backend does not open.
        return ()
    is_device = request.target is not None and request.target.kind.is_device
    others = () if is_device else other_recipes(judge, request, check.goals)
    return *offered("Once that is mended, to check it again", again), *others


def _ratio(judge: Judge, request: Request, candidate: Candidate) -> float | None:
    if (timer := timer_if_any(candidate)) is None:
        return None
    fp32 = judge.baseline([request])
    _, latency = judge.latencies(fp32, candidate, [timer_if_any(fp32), timer])
    return latency.ratio if latency else None


def _worst_samples(case: Case, scores: Scores) -> list[int]:
    """Where samples share scales, each comes with its batch."""
    size = (case.setup.depends_on_batch and case.batch_size) or 1
    batches = list(dict.fromkeys(sample // size for sample in scores.worst_first()))[: max(1, _TRACED_SAMPLES // size)]
    return sorted(sample for at in batches for sample in range(at * size, min((at + 1) * size, len(case.data))))


def _status(verdict: Verdict, has_strays: bool, known_limit: str | None) -> Status:
    if verdict == "lost":
        return "FAIL" if known_limit is None or has_strays else "XFAIL"
    return "INCOMPLETE" if verdict == "incomplete" else "PASS" if known_limit is None else "XPASS"
