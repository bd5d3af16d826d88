"""A whole plan: split the data, search on one part, write the result, and prove it on the other."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from emulators.recipes import Recipe
from reports.records.plan import CostKind, Footprint, PartResult, PlanReport, Remedy
from reports.records.provenance import Provenance
from tracer.analysis.shape_probe import probe_shapes
from tracer.analysis.tracing import usual_tolerance
from tracer.analysis.trials import TrialRunner, golden_outputs
from tracer.core.case import Case
from tracer.core.errors import CannotRun, InputError
from tracer.core.progress import Progress, silent
from tracer.core.protocols import Runner
from tracer.data import Dataset
from tracer.execution.evaluator import BATCH_SIZE, Evaluator
from tracer.execution.state import fed_back
from tracer.execution.workers import Threads
from tracer.metrics.goals import Goal
from tracer.metrics.outputs import Scorer
from tracer.metrics.scores import Scores
from tracer.metrics.verdict import default_goals
from tracer.planning import explain, proof
from tracer.planning.backend import Delivery, PlanBackend
from tracer.planning.costs import Costs, measure_sizes
from tracer.planning.evidence import Evidence
from tracer.planning.greedy_order import Estimates, with_fixes
from tracer.planning.groups import Fix, Layout, Plan, QuantizerGroup
from tracer.planning.pins import kept_by, matching_units
from tracer.planning.search import Search
from tracer.planning.trials import DataSplit, Outcome

# How many plans to run is worked out from the model's size and not from a clock, so that a plan can be repeated.
_EFFORT, _WORK_OF_A_VALUE, _WORK_OF_A_BYTE, _WORK_OF_A_UNIT = 1.5e11, 30, 100, 1e7
_FEWEST_RUNS, _FEW_RUNS, _MOST_RUNS = 12, 40, 300
_MOST_LOOKS = 3
_SAFER = 0.8  # of the budget used by a plan that missed on the held-out samples


@dataclass(frozen=True)
class Wishes:
    goals: Sequence[Goal]
    remedies: Sequence[Remedy] = ("float",)
    cost: CostKind = "macs"
    keep: Sequence[str] = ()
    keep_low: Sequence[str] = ()
    deadline: float | None = None  # on time.monotonic
    batch_size: int | None = None
    start: Recipe | None = None  # its own rules are pins


class _OutOfTime(Exception):
    pass


class Planner:
    def __init__(
        self, case: Case, backend: PlanBackend, wishes: Wishes, scorer: Scorer, progress: Progress | None = None
    ) -> None:
        self._case, self._backend, self._wishes = case, backend, wishes
        self._progress = progress or silent
        self._deadline: float | None = None
        self._refused: dict[str, str] = {}
        self._stopped: Literal["time_budget", "interrupted"] | None = None
        self.layout = Layout(case.model.units, case.setup.points, backend.divisible)
        self._positions = {unit.name: at for at, unit in enumerate(case.model.units)}
        self._low = matching_units(case.model.units, wishes.keep_low, "--keep-low")
        self._pinned = self._pins()

        workers = Threads(case, self._tick)
        self._probe = case.data.split([0], 1)[0]
        (shape_probe,) = workers.map("First look", probe_shapes, [self._probe])
        self._batch_size = wishes.batch_size or (BATCH_SIZE if case.setup.depends_on_batch else shape_probe.batch_size)
        self.costs = Costs(self.layout, measure_sizes(case, self._probe, backend.weight_shapes), wishes.cost)
        evaluator = Evaluator(case.data, partial(golden_outputs, case), scorer, self._tick, workers.count)
        baseline = self._runner(frozenset())
        goals = wishes.goals or self._default_goals(evaluator, baseline)
        self.bench = DataSplit(evaluator, goals, self._batch_size, baseline, case.setup.depends_on_batch)
        # The impacts get a case of their own, which holds no held-out sample at all.
        self._samples = [sample for batch in self.bench.search for sample in batch]
        assert isinstance(case.data, Dataset)
        spots = [spot for unit in self._positions if not backend.obstacle(unit) for spot in self.layout.groups[unit]]
        self._evidence = Evidence(
            replace(case, data=case.data.subset(self._samples)),
            lambda part: TrialRunner(part, Threads(part, self._tick), self._batch_size),
            shape_probe,
            spots,
            wishes.remedies,
            self.bench.error,
        )
        per_sample = self.costs.macs / len(self._probe) + _WORK_OF_A_VALUE * shape_probe.values_per_sample
        work = len(self._samples) * per_sample + _WORK_OF_A_BYTE * self.costs.bytes + _WORK_OF_A_UNIT * len(spots)
        runs = min(max(int(_EFFORT / max(work, 1)), _FEWEST_RUNS), _MOST_RUNS)
        self._runs = _MOST_RUNS if wishes.deadline is not None else runs
        self._is_expensive = runs < _FEW_RUNS
        self.search = Search(self._pinned, self.costs, self._try_out, self._runs, thrifty=self._is_expensive)
        self.search.tried[frozenset()] = self.bench.baseline()

    def _default_goals(self, evaluator: Evaluator, baseline: Runner) -> Sequence[Goal]:
        batches = evaluator.batches(self._batch_size)
        scores = sum(evaluator.each_batch("The target as it is", baseline, batches), Scores())
        if scores.failure or any(output.broken for output in scores.outputs.values()):
            scores = sum(evaluator.each_batch("FP32", evaluator.golden, batches[:1]), Scores())
        return default_goals(scores, usual_tolerance(self._case.setup), is_final=False)

    def _fed_back(self, runner: Runner) -> Runner:
        return fed_back(runner, self._case.data, self._case.state)

    def _pins(self) -> Plan:
        kept = matching_units(self._case.model.units, self._wishes.keep, "--keep")
        if both := [unit for unit in kept if unit in self._low]:
            raise InputError(f"--keep and --keep-low both match {both[0]!r}. Make one of the patterns narrower.")
        fixes = self.layout.in_float(kept) + (kept_by(self._wishes.start, self.layout) if self._wishes.start else [])
        # A unit that has no rounding is in float already.
        fixes = [
            fix for fix in fixes if self.layout.points.get(fix.group.unit, True) or fix.group.unit in self._wishes.keep
        ]
        for unit in (fix.group.unit for fix in fixes):
            if (reason := self._backend.obstacle(unit)) and unit in self._wishes.keep:
                raise InputError(f"{unit} cannot be kept in float, as {reason}. Name the units around it.")
        return with_fixes(frozenset(), [fix for fix in fixes if not self._backend.obstacle(fix.group.unit)])

    def _tick(self, stage: str, done: int, total: int) -> None:
        self._progress(stage, done, total)
        if self._deadline is not None and time.monotonic() > self._deadline:
            raise _OutOfTime

    def in_order(self, plan: Plan) -> list[Fix]:
        spots, covered = self.layout.groups, {fix.group.unit for fix in plan if fix.is_operation_in_float}
        fixes = (fix for fix in plan if fix.group.part != "input" or fix.group.unit not in covered)
        return sorted(fixes, key=lambda fix: (self._positions[fix.group.unit], spots[fix.group.unit].index(fix.group)))

    def _culprit(self, fix: Fix) -> QuantizerGroup:
        """The worst of the groups that a fix changes."""
        inputs = [
            spot for spot in self.layout.groups[fix.group.unit] if spot.part == "input" and fix.is_operation_in_float
        ]
        return max([fix.group, *inputs], key=lambda spot: self._evidence.impacts.get(spot, 0.0))

    def _runner(self, plan: Plan) -> Runner:
        return self._fed_back(self._backend.runner(self.layout, self.in_order(plan)))

    def _try_out(self, plan: Plan) -> Outcome:
        stage = f"Plan {len(self.search.tried)}: {len({fix.group.unit for fix in plan})} units"
        self._tick(stage, 0, 1)
        try:
            return self.bench.try_out(stage, self._runner(plan), self._is_expensive)
        except CannotRun as error:
            refused = frozenset(self._find_refused(self.in_order(plan - self._pinned), error))
            return Outcome(Scores(failure=str(error)), math.inf, math.inf, tuple(self._samples), refused=refused)

    def _find_refused(self, fixes: list[Fix], error: CannotRun) -> Iterator[Fix]:
        """By halves. One fix that cannot be made would spoil every longer plan."""
        if len(fixes) == 1:
            self._refused[fixes[0].group.unit] = f"the model with it changed fails: {error}"
            yield fixes[0]
        for half in (fixes[: len(fixes) // 2], fixes[len(fixes) // 2 :]) if len(fixes) > 1 else ():
            self._tick("Finding what cannot be changed", 0, 1)
            try:
                self._runner(frozenset(half))
            except CannotRun as again:
                yield from self._find_refused(half, again)

    def _measure(self, outcome: Outcome) -> tuple[list[Fix], Estimates] | None:
        places = {sample: at for at, sample in enumerate(self._samples)}
        found = self._evidence.measure([places[sample] for sample in outcome.worst_first])
        if found is None:
            return None
        pinned, low = {fix.group for fix in self._pinned}, set(self._low)
        allowed = [
            fix
            for fix in found[0]
            if fix.group not in pinned and low.isdisjoint({fix.group.unit, *self.costs.price(fix).in_float})
        ]
        return allowed, found[1]

    def _find(self) -> Plan:
        self._deadline = self._wishes.deadline
        try:
            self.search.find(self._measure)
        except _OutOfTime:
            self._stopped = "time_budget"
        except KeyboardInterrupt:
            self._stopped = "interrupted"
        self._deadline = None
        return self.search.best

    def _deliver(self, plan: Plan) -> Delivery:
        self._progress("Writing the model", 0, 1)
        try:
            delivery = self._backend.deliver(self.layout, self.in_order(plan))
        except CannotRun as error:
            raise InputError(f"The changed model cannot be made: {error}. Pin that unit with --keep-low.") from None
        lenient = delivery.as_users_run_it and self._fed_back(delivery.as_users_run_it)
        return replace(delivery, runner=self._fed_back(delivery.runner), as_users_run_it=lenient)

    def _safer(self, plan: Plan, holdout: PartResult) -> Plan | None:
        """The search learns one thing only from the held-out samples: that it must aim further inside the goal."""
        search = self.search
        is_fp32_enough = not explain.beyond_fp32(self.bench, holdout, self.bench.holdout, "held-out")
        if not (search.holds(plan) and search.budget_used(plan) > 0 and is_fp32_enough):
            return None
        aim, search.aim = search.aim, _SAFER * search.budget_used(plan)
        if (safer := self._find()) != plan and safer in search.tried and search.holds(safer):
            return safer
        search.aim = aim
        return None

    def _settle(self) -> tuple[Plan, Delivery, PartResult, int]:
        """The plan to hand over, its metrics on the held-out samples, and how many plans were tried on those."""
        bench, plan, looks = self.bench, self._find(), 0
        while True:
            delivery, looks = self._deliver(plan), looks + 1
            held_out = bench.score("Proof on held-out samples", delivery.runner, bench.holdout)
            holdout = proof.judge(bench, bench.holdout, held_out, looks)
            is_last = holdout.met is not False or looks == _MOST_LOOKS or self._stopped
            if is_last or (safer := self._safer(plan, holdout)) is None:
                return plan, delivery, holdout, looks
            plan = safer
            del delivery  # and its session, before the next is loaded

    def _batch_note(self) -> list[str]:
        asked, used = self._wishes.batch_size, len(self.bench.search[0])
        if asked is None or used >= min(asked, len(self._case.data)):
            return []
        return [f"Batches of {used} ran in place of {asked}, to split the data evenly. No scale depends on the batch."]

    def run(self, provenance: Provenance, output: str | None) -> PlanReport:
        bench = self.bench
        plan, delivery, holdout, looks = self._settle()
        searched = bench.score("Proof on the search's samples", delivery.runner, bench.search)
        search = proof.judge(bench, bench.search, searched, 1)
        misses = proof.misses_as_users_run_it(bench, delivery)
        met = bool(search.met) and holdout.met is not False and not misses

        fixes = self.in_order(plan)
        culprits = {fix: self._culprit(fix) for fix in fixes}
        reasons = {} if self._stopped else self._evidence.reasons(culprits.values())
        changes = explain.changes(culprits, self._pinned, self.layout, self.costs, self._evidence.impacts, reasons)
        self._progress("Timing", 0, 1)
        batch = self._case.data.load(bench.search[0])
        shares = (Footprint(float_mac_share=self.costs.float_mac_share(side)) for side in ((), plan))
        before, after = delivery.weigh(batch, *shares)
        blocked = {unit: reason for unit in self._positions if (reason := self._backend.obstacle(unit))}
        state = explain.Ending(
            self._stopped, self._low, self._refused | blocked, self._wishes.remedies, self._evidence.impacts
        )
        report = PlanReport(
            met=met,
            kept=tuple(dict.fromkeys(change.unit for change in changes)),
            float_mac_share=after.float_mac_share,
            search=search,
            holdout=holdout,
            holdout_looks=looks,
            judged=self._backend.judged,
            output=output,
            cost=self._wishes.cost,
            before=before,
            after=after,
            latency_batch=None if after.latency_ms is None else len(batch.samples),
            changes=changes,
            curve=explain.curve(self.search.tried, plan, self.costs, bench.goals, self.in_order),
            plans_tried=len(self.search.tried) - 1,
            stopped=self._stopped,
            obstacles=() if met else (*misses, *explain.obstacles(state, bench, search, holdout, self.layout, plan)),
            warnings=(*delivery.warnings, *proof.hidden_channels(searched)),
            notes=(*self._case.setup.notes, *delivery.notes, *self._batch_note()),
            not_checked=self._case.setup.not_checked,
            recipe=explain.recipe_text(delivery.recipe),
            settings=delivery.settings,
            provenance=provenance,
        )
        report = explain.in_measure(report, bench.task)
        delivery.publish()  # last, so that a run that is cut off leaves no model without its proof
        return report
