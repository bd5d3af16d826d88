"""The search on one low-precision model, with the runs of each plan."""

import math
from collections.abc import Iterator
from dataclasses import replace

from tracer.core.errors import CannotRun, InputError
from tracer.core.protocols import Runner
from tracer.execution.state import fed_back
from tracer.metrics.scores import Scores
from tracer.planning import explain
from tracer.planning.backend import WrittenModel
from tracer.planning.groups import Fix, Plan
from tracer.planning.search import Search
from tracer.planning.space import SearchSpace, Sensitivity
from tracer.planning.trials import Outcome

# How many plans to run is worked out from the model's size and not from a clock, so that a plan can be repeated.
_EFFORT, _WORK_OF_A_VALUE, _WORK_OF_A_BYTE, _WORK_OF_A_UNIT = 1.5e11, 30, 100, 1e7
_FEWEST_RUNS, _FEW_RUNS, _MOST_RUNS = 10, 40, 300


class Repair:
    def __init__(self, space: SearchSpace, sensitivity: Sensitivity, as_it_is: Outcome) -> None:
        self.space, self.sensitivity, self._split, self._backend = space, sensitivity, space.split, space.backend
        self._refused: dict[str, str] = {}
        per_sample = space.macs_per_sample + _WORK_OF_A_VALUE * space.shape_probe.values_per_sample
        work = (
            len(space.samples) * per_sample + _WORK_OF_A_BYTE * space.costs.bytes + _WORK_OF_A_UNIT * len(space.groups)
        )
        runs = min(max(int(_EFFORT / max(work, 1)), _FEWEST_RUNS), _MOST_RUNS)
        runs = runs if space.options.deadline is None else _MOST_RUNS
        self._is_expensive = runs < _FEW_RUNS
        self.search = Search(
            sensitivity.pinned, space.costs, self._try_out, sensitivity.measure, runs, self._is_expensive
        )
        self.search.tried[frozenset()] = as_it_is

    @property
    def can_shrink(self) -> bool:
        """Whether some fix saves bytes."""
        return any(w.size_bytes < layer.widths[0].size_bytes for layer in self._backend.layers for w in layer.widths)

    def _fed_back(self, runner: Runner) -> Runner:
        return fed_back(runner, self.space.case.data, self.space.case.state)

    def _try_out(self, plan: Plan) -> Outcome:
        stage = f"Plan {len(self.search.tried)}: {len({fix.group.unit for fix in plan})} units"
        self.space.tick(stage, 0, 1)
        try:
            trial = self._backend.trial(self.space.layout, self.space.in_order(plan))
            may_give_up = self._is_expensive and self.space.options.budget is None
            outcome = self._split.try_out(stage, self._fed_back(trial.runner), may_give_up)
            outcome = self._split.confirmed(outcome, trial.as_users_run_it and self._fed_back(trial.as_users_run_it))
            return replace(outcome, size_bytes=trial.size_bytes)
        except CannotRun as error:
            refused = frozenset(self._find_refused(self.space.in_order(plan - self.sensitivity.pinned), error))
            return Outcome(Scores(failure=str(error)), math.inf, math.inf, tuple(self.space.samples), refused=refused)

    def _find_refused(self, fixes: list[Fix], error: CannotRun) -> Iterator[Fix]:
        """Finds, by halving, the fixes that cannot be made. One of them would spoil every plan that holds it."""
        if len(fixes) == 1:
            self._refused[fixes[0].group.unit] = f"the model with it changed fails: {error}"
            yield fixes[0]
        for half in (fixes[: len(fixes) // 2], fixes[len(fixes) // 2 :]) if len(fixes) > 1 else ():
            self.space.tick("Finding what cannot be changed", 0, 1)
            try:
                self._backend.trial(self.space.layout, half)
            except CannotRun as again:
                yield from self._find_refused(half, again)

    def write(self, plan: Plan) -> WrittenModel:
        try:
            written = self._backend.write(self.space.layout, self.space.in_order(plan))
        except CannotRun as error:
            raise InputError(f"The changed model cannot be made: {error}. Pin that unit with --keep-low.") from None
        lenient = written.as_users_run_it and self._fed_back(written.as_users_run_it)
        return replace(written, runner=self._fed_back(written.runner), as_users_run_it=lenient)

    def ending(self, stopped: str | None) -> explain.Ending:
        blocked = {unit: reason for unit in self.space.layout.units if (reason := self._backend.obstacle(unit))}
        remedies, impacts = self.space.options.remedies, self.sensitivity.impacts
        return explain.Ending(stopped, self.space.low, self._refused | blocked, remedies, impacts)
