"""The search on one low-precision model: what may change, what that costs, and the runs of each plan."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from reports.records.plan import Change
from tracer.analysis.causes.runtime import Runtime
from tracer.analysis.shape_probe import ShapeProbe, probe_shapes
from tracer.analysis.trials import TrialRunner
from tracer.core.case import Case
from tracer.core.errors import CannotRun, InputError
from tracer.core.progress import Progress
from tracer.core.protocols import Runner
from tracer.data import Dataset
from tracer.execution.state import fed_back
from tracer.execution.workers import Threads
from tracer.metrics.scores import Scores
from tracer.planning import explain
from tracer.planning.arguments import Wishes
from tracer.planning.backend import Delivery, Opened
from tracer.planning.costs import Costs, measure_sizes
from tracer.planning.estimates import Estimates
from tracer.planning.evidence import Evidence
from tracer.planning.groups import Fix, Layout, Plan, QuantizerGroup, with_fixes
from tracer.planning.pins import kept_by, matching_units
from tracer.planning.search import Search
from tracer.planning.trials import DataSplit, Outcome

# How many plans to run is worked out from the model's size and not from a clock, so that a plan can be repeated.
_EFFORT, _WORK_OF_A_VALUE, _WORK_OF_A_BYTE, _WORK_OF_A_UNIT = 1.5e11, 30, 100, 1e7
_FEWEST_RUNS, _FEW_RUNS, _MOST_RUNS = 10, 40, 300
_WRONG_FUSION = (
    'the target holds in strict fp16, as "before" shows, but fails in a default session, where the runtime\'s '
    "optimizer merges this unit with a neighbour"
)


class Repair:
    def __init__(
        self,
        opened: Opened,
        wishes: Wishes,
        split: DataSplit,
        as_it_is: Outcome,
        tick: Progress,
        latency_ratio: float | None = None,
    ) -> None:
        """`latency_ratio` is the model's time over FP32's, before any change."""
        self.opened, self._wishes, self._split, self._tick = opened, wishes, split, tick
        case, backend = self._case, self._backend = opened.case, opened.backend
        self._refused: dict[str, str] = {}
        self.layout = Layout(case.model.units, case.setup.points, backend.divisible)
        self._positions = {unit.name: at for at, unit in enumerate(case.model.units)}
        self._low = matching_units(case.model.units, wishes.keep_low, "--keep-low")
        self._pinned = self._pins()
        probe = case.data.split([0], 1)[0]
        (shape_probe,) = Threads(case, tick).map("First look", probe_shapes, [probe])
        is_timed = wishes.cost == "latency"
        batch = split.search[0] if is_timed else probe
        sizes = measure_sizes(case, batch, backend.weight_shapes, runs=3 if is_timed else 1)
        self.costs = Costs(self.layout, sizes, wishes.cost, latency_ratio)
        # The impacts get a case of their own, which holds no held-out sample at all.
        self._samples = [sample for batch in split.search for sample in batch]
        assert isinstance(case.data, Dataset)
        groups = [group for unit in self._positions if not backend.obstacle(unit) for group in self.layout.groups[unit]]
        batch_size = split.batch_size if wishes.batch_size or case.setup.depends_on_batch else shape_probe.batch_size
        self._groups, self._batch_size = groups, batch_size
        self._gather(self._runner_for(replace(case, data=case.data.subset(self._samples))), shape_probe)
        per_sample = self.costs.macs / len(batch) + _WORK_OF_A_VALUE * shape_probe.values_per_sample
        work = len(self._samples) * per_sample + _WORK_OF_A_BYTE * self.costs.bytes + _WORK_OF_A_UNIT * len(groups)
        runs = min(max(int(_EFFORT / max(work, 1)), _FEWEST_RUNS), _MOST_RUNS)
        self._is_expensive = runs < _FEW_RUNS and wishes.deadline is None
        runs = runs if wishes.deadline is None else _MOST_RUNS
        self.search = Search(self._pinned, self.costs, self._try_out, self._measure, runs, self._is_expensive)
        self.search.tried[frozenset()] = as_it_is

    def _runner_for(self, case: Case) -> TrialRunner:
        return TrialRunner(case, Threads(case, self._tick), self._batch_size)

    def _gather(self, runner: TrialRunner, shape_probe: ShapeProbe) -> None:
        """Prepares to measure impacts, on the runner's samples."""
        remedies, error = self._wishes.remedies, self._split.error
        self._evidence = Evidence(runner.case, self._runner_for, shape_probe, self._groups, remedies, error)

    @property
    def _impacts(self) -> dict[QuantizerGroup, float]:
        return self._evidence.impacts

    @property
    def can_shrink(self) -> bool:
        """Whether some fix saves bytes."""
        return any(w.size_bytes < layer.widths[0].size_bytes for layer in self._backend.layers for w in layer.widths)

    def _pins(self) -> Plan:
        kept = matching_units(self._case.model.units, self._wishes.keep, "--keep")
        if both := [unit for unit in kept if unit in self._low]:
            raise InputError(f"--keep and --keep-low both match {both[0]!r}. Make one of the patterns narrower.")
        fixes = self.layout.in_float(kept) + (kept_by(self._wishes.saved, self.layout) if self._wishes.saved else [])
        # A unit that has no rounding is in float already.
        fixes = [
            fix for fix in fixes if self.layout.points.get(fix.group.unit, True) or fix.group.unit in self._wishes.keep
        ]
        for unit in (fix.group.unit for fix in fixes):
            if (reason := self._backend.obstacle(unit)) and unit in self._wishes.keep:
                raise InputError(f"{unit} cannot be kept in float, as {reason}. Name the units around it.")
        return with_fixes(frozenset(), [fix for fix in fixes if not self._backend.obstacle(fix.group.unit)])

    def in_order(self, plan: Plan) -> list[Fix]:
        groups = self.layout.groups
        return sorted(plan, key=lambda fix: (self._positions[fix.group.unit], groups[fix.group.unit].index(fix.group)))

    def _fed_back(self, runner: Runner) -> Runner:
        return fed_back(runner, self._case.data, self._case.state)

    def _try_out(self, plan: Plan) -> Outcome:
        stage = f"Plan {len(self.search.tried)}: {len({fix.group.unit for fix in plan})} units"
        self._tick(stage, 0, 1)
        try:
            trial = self._backend.trial(self.layout, self.in_order(plan))
            may_give_up = self._is_expensive and self._wishes.budget is None
            outcome = self._split.try_out(stage, self._fed_back(trial.runner), may_give_up)
            outcome = self._split.confirmed(outcome, trial.as_users_run_it and self._fed_back(trial.as_users_run_it))
            return replace(outcome, size_bytes=trial.size_bytes)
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
                self._backend.trial(self.layout, half)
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

    def deliver(self, plan: Plan) -> Delivery:
        try:
            delivery = self._backend.deliver(self.layout, self.in_order(plan))
        except CannotRun as error:
            raise InputError(f"The changed model cannot be made: {error}. Pin that unit with --keep-low.") from None
        lenient = delivery.as_users_run_it and self._fed_back(delivery.as_users_run_it)
        return replace(delivery, runner=self._fed_back(delivery.runner), as_users_run_it=lenient)

    def changes(self, plan: Plan, with_reasons: bool) -> Sequence[Change]:
        culprits = {fix: self._culprit(fix) for fix in self.in_order(plan)}
        reasons = self._evidence.reasons(culprits.values()) if with_reasons and plan else {}
        if self.search.tried[frozenset()].is_optimizer_fault:
            reasons = dict.fromkeys(culprits.values(), (Runtime(), _WRONG_FUSION))
        return explain.changes(culprits, self._pinned, self.layout, self.costs, self._evidence.impacts, reasons)

    def _culprit(self, fix: Fix) -> QuantizerGroup:
        """The worst of the groups that a fix changes."""
        groups = self.layout.groups[fix.group.unit] if fix.is_operation_in_float else ()
        inputs = [group for group in groups if group.part == "input"]
        return max([fix.group, *inputs], key=lambda group: self._evidence.impacts.get(group, 0.0))

    def ending(self, stopped: str | None) -> explain.Ending:
        blocked = {unit: reason for unit in self._positions if (reason := self._backend.obstacle(unit))}
        remedies, impacts = self._wishes.remedies, self._impacts
        return explain.Ending(stopped, self._low, self._refused | blocked, remedies, impacts)
