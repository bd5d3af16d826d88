"""Judges pairs of a model and a target or recipe."""

import os
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from emulators.recipes import Recipe
from reports.layouts.closeness import faults, goal_line
from reports.records.check import CheckResult, Status
from reports.records.trace import Finding
from tracer.backends.device.dumps import is_dump, is_free_running
from tracer.backends.onnx.files import open_file
from tracer.backends.onnx.quantize import is_buildable, needs_calibration, read_recipe
from tracer.backends.onnx.runtimes.providers import runtime_of
from tracer.backends.onnx.runtimes.sessions import OnnxRuntime
from tracer.commands.checking.defaults import DefaultGoals
from tracer.commands.sweeping.bench import (
    BATCH_SIZE,
    HIDDEN_OVERFLOW,
    Bench,
    BrokenModel,
    Failure,
    Given,
    Pair,
    is_onnx,
    require_present,
)
from tracer.commands.sweeping.judging import Judged, failure_fields, judge, require_accuracy
from tracer.commands.sweeping.traced import case_pairs
from tracer.commands.trace import trace
from tracer.core.errors import CannotRun, InputError
from tracer.core.progress import Progress
from tracer.data import Dataset, labels_for
from tracer.inputs import Request, is_module, open_case
from tracer.metrics.goals import Goal, require_means
from tracer.metrics.scores import Scorer
from tracer.metrics.user_metric import load_metric

_TRACED_SAMPLES = 32


@dataclass(frozen=True, kw_only=True)
class Check:
    """One low-precision form of a model, and what is asked of it."""

    name: str
    target: Any = None
    recipe: Any = None
    goals: Sequence[Goal] = ()  # none: the defaults
    known_limit: str | None = None
    dump_mode: str | None = None
    provider: str | None = None
    session_options: Mapping[str, Any] | None = None
    device: str | None = None

    @property
    def placement(self) -> dict[str, Any]:
        """Where and how the target runs, as `trace` takes it. Empty for a default session."""
        names = ("dump_mode", "provider", "session_options", "device")
        return {name: getattr(self, name) for name in names if getattr(self, name)}


@dataclass(frozen=True)
class _Run:
    pairs: Iterable[Pair]
    scorer: Scorer
    data: Dataset
    subject: dict[str, Any]  # the model, and its target or recipe, as `trace` takes them
    notes: Sequence[str]
    emulated: bool = False
    runtime: str = OnnxRuntime().label


class Checker:
    """Checks of one model share its golden outputs and its calibration."""

    def __init__(self, name: str, given: Given, scratch: Path, progress: Progress, explain: bool) -> None:
        self._name, self._given, self._scratch, self._progress, self._explain = name, given, scratch, progress, explain
        self._bench: Bench | None = None

    def run(self, check: Check) -> CheckResult:
        """Raises InputError where the check itself is at fault, and not a model."""
        started, given = time.perf_counter(), self._given
        require_means(check.goals, has_labels=given.labels is not None, has_metric=given.metric is not None)
        result = CheckResult(model=self._name, name=check.name, status="FAIL", known_limit=check.known_limit)
        try:
            result = self._judged(check, result)
        except Failure as failure:
            result = replace(result, **failure_fields(failure))
            result = replace(result, reasons=tuple(faults(result)))
        except BrokenModel as error:
            result = replace(result, error=str(error), error_stage="load", reasons=(str(error),))
        return replace(result, seconds=time.perf_counter() - started)

    def _judged(self, check: Check, result: CheckResult) -> CheckResult:
        recipe = None if check.recipe is None else read_recipe(check.recipe)
        run = self._on_files(check, recipe) if self._runs_on_files(check, recipe) else self._on_case(check, recipe)
        defaults = None if check.goals else DefaultGoals()
        judged = judge(defaults.watch(run.pairs) if defaults else run.pairs, run.scorer)
        require_accuracy(judged, run.scorer)
        goals = defaults.goals(judged.scores) if defaults else check.goals
        result = replace(
            result,
            samples=len(run.data),
            notes=tuple(run.notes),
            emulated=run.emulated,
            runtime=run.runtime,
            **judged.fields(goals),
        )
        reasons = [*faults(result), *(goal_line(g) for g in result.goals if not g.met and not result.is_broken)]
        reasons += defaults.faults(judged.scores) if defaults else ()
        if judged.golden_nan_count:
            reasons.append(f"FP32 itself gives {judged.golden_nan_count:,} NaN values")
        has_strays = bool(result.nan_count or result.inf_count or judged.golden_nan_count)
        result = replace(result, reasons=tuple(reasons), status=_status(bool(reasons), has_strays, check.known_limit))
        if result.status != "FAIL":
            return result
        command = self._given.trace_command(target=check.target, recipe=check.recipe, **check.placement)
        result = replace(result, trace_command=command)
        if not self._explain:
            return result
        finding, note = self._top_finding(run, judged)
        return replace(result, finding=finding, notes=(*result.notes, *filter(None, [note])))

    def _runs_on_files(self, check: Check, recipe: Recipe | None) -> bool:
        """Whether both sides are ONNX files. All else runs as it does in a trace."""
        if is_module(self._given.model) or check.placement:
            return False
        return is_onnx(check.target) if recipe is None else check.target is None and is_buildable(recipe)

    def _on_files(self, check: Check, recipe: Recipe | None) -> _Run:
        require_present(check.target, "target")
        bench = self._bench = self._bench or Bench(self._given, self._scratch, self._progress)
        bench.golden(bench.data.load(bench.groups[0]))  # a fault of the model or its data is not the target's
        file = bench.open_target(check.target) if recipe is None else bench.build(recipe)
        notes = [*bench.notes, recipe and bench.calibration_note(recipe), file.has_half and HIDDEN_OVERFLOW]
        subject = {"model": bench.model.path, "target": file.path}
        return _Run(
            bench.pairs(file, check.name), bench.scorer, bench.data, subject, [n for n in notes if isinstance(n, str)]
        )

    def _on_case(self, check: Check, recipe: Recipe | None) -> _Run:
        given = self._given
        if is_onnx(check.target) and recipe is None:
            self._require_loading(check)
        if is_dump(check.target) and not is_free_running(check.dump_mode):
            raise InputError(
                "A teacher-forced dump holds no result of the whole model to check. "
                "Give a free-running one, or examine this one with `tracer trace`."
            )
        calibration = given.calibration_data if recipe and check.target is None and needs_calibration(recipe) else None
        sides = {"model": given.model, "target": check.target, "recipe": recipe, "calibration_data": calibration}
        sides |= check.placement
        case, _ = open_case(Request(data=given.data, samples=given.samples, batch_size=given.batch_size, **sides))
        assert isinstance(case.data, Dataset)
        scorer = Scorer(
            None if given.labels is None else labels_for(case.data, given.labels), load_metric(given.metric)
        )
        pairs = case_pairs(case, given.batch_size or BATCH_SIZE, check.name, self._progress)
        return _Run(pairs, scorer, case.data, sides, case.setup.notes, case.setup.target is None, case.setup.runtime)

    def _require_loading(self, check: Check) -> None:
        require_present(check.target, "target")
        runtime = runtime_of(check.provider, check.session_options)
        try:
            file = open_file(check.target, "target", Path(tempfile.mkdtemp(dir=self._scratch)))
            file.refuse_crash(runtime)
            runtime.load(file.path)
        except (InputError, CannotRun) as error:
            raise Failure("load", error) from None

    def _top_finding(self, run: _Run, judged: Judged) -> tuple[Finding | None, str | None]:
        # A dump holds its samples by position, and a target that is built again must get the same ranges.
        is_cut = len(run.data) > _TRACED_SAMPLES and not is_dump(run.subject["target"])
        data = run.data.subset(_worst_samples(judged)) if is_cut else run.data
        subject = dict(run.subject)
        if is_cut and not run.emulated and subject["target"] is None and needs_calibration(subject["recipe"]):
            subject["calibration_data"] = (
                run.data if subject["calibration_data"] is None else subject["calibration_data"]
            )
        try:
            report = trace(data=data, progress=self._progress, **subject)
        except Exception as error:  # the verdict stands without a finding, and the other checks must still run
            return None, f"It could not be traced: {str(error).replace(f'{self._scratch}{os.sep}', '')}"
        if not report.findings:
            return None, "A trace found no unit that stands out as the cause."
        some = (
            f"The finding is from a trace of the {len(data)} samples with most error." if data is not run.data else None
        )
        return report.findings[0], some


def _worst_samples(judged: Judged) -> list[int]:
    scores = judged.scores
    badness = dict.fromkeys(scores.samples, 0.0)
    for output in scores.outputs.values():
        if len(output.rows) == len(scores.samples):
            sizes = output.rows["error"] / (output.total("error") or 1) + output.rows["nan"] + output.rows["inf"]
            for sample, size in zip(scores.samples, sizes, strict=True):
                badness[sample] += size
    return sorted(sorted(badness, key=lambda sample: -badness[sample])[:_TRACED_SAMPLES])


def _status(fails: bool, has_strays: bool, known_limit: str | None) -> Status:
    if known_limit is None or has_strays:
        return "FAIL" if fails else "PASS"
    return "XFAIL" if fails else "XPASS"
