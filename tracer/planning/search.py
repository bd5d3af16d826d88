"""Finds a cheap plan that meets the goals. The knapsack proposes, and real runs confirm and correct its limit.

Impact is taken with all else in FP32, so units that help only together each show the whole error, and are fixed
together. Every plan that is taken or refused was run.
"""

import math
from collections.abc import Callable

from tracer.planning.costs import Costs
from tracer.planning.estimates import FixEstimates, Proposals
from tracer.planning.groups import Fix, Plan
from tracer.planning.trials import Outcome

Measure = Callable[[Outcome], tuple[list[Fix], FixEstimates] | None]

_CLOSE_ENOUGH = 1.05  # two costs, or two losses, that no run is spent to tell apart
_UNEXPLAINED = 2  # an error so many times its estimate is a fault in samples that the impacts were not taken on
_MOST_MEASUREMENTS = 3
_MOST_EXCHANGES = 16
_BROKEN_STEP = 8  # a broken output gives no factor by which the error must fall, so this one is tried


class Search:
    def __init__(
        self, pinned: Plan, costs: Costs, run: Callable[[Plan], Outcome], measure: Measure, runs: int, few_runs: bool
    ) -> None:
        """`measure` takes the impacts on the samples that are worst in an outcome, or finds nothing new to learn.

        `runs` limits the search for a cheaper plan. That for a first one goes on until one holds, or none can.
        With `few_runs` a run is expensive, and none is spent on a plan that differs from a known one in a single fix.
        """
        self.tried: dict[Plan, Outcome] = {}
        self.most_error = math.inf  # a plan with more does not hold, whatever its metrics
        self._pinned, self._costs, self._run, self._measure = pinned, costs, run, measure
        self._runs, self._last_run, self._few_runs = runs, runs, few_runs
        self._estimates, self._measurements = FixEstimates({}, {}), 0
        self._proposals = Proposals(pinned, [], self._estimates, costs)

    @property
    def _plans(self) -> list[Plan]:
        return [plan for plan, outcome in self.tried.items() if plan >= self._pinned and not outcome.refused]

    @property
    def _cheapest(self) -> Plan:
        """The cheapest plan that holds. Failing that, it is the cheapest of those that came about closest."""
        plans = self._plans or [self._pinned]
        if len(plans) == 1:
            return plans[0]
        least = min(self.tried[plan].error for plan in plans)
        closest = [plan for plan in plans if self.tried[plan].error <= _CLOSE_ENOUGH * least]
        return min(list(filter(self.holds, plans)) or closest, key=self._costs.of)

    @property
    def best(self) -> Plan:
        """The plan with the least loss among those that hold and cost nearly as little as the cheapest."""
        most = _CLOSE_ENOUGH * self._costs.of(cheapest := self._cheapest)
        near = [plan for plan in self._plans if self.holds(plan) and self._costs.of(plan) <= most]
        return min(near, key=lambda plan: self.tried[plan].error, default=cheapest)

    def outcome(self, plan: Plan) -> Outcome:
        if plan not in self.tried:
            outcome = self.tried[plan] = self._run(plan)
            if outcome.refused:
                self._propose_from([fix for fix in self._proposals.fixes if fix not in outcome.refused])
        return self.tried[plan]

    def holds(self, plan: Plan) -> bool:
        return self.budget_used(plan) <= 1

    def budget_used(self, plan: Plan) -> float:
        """Returns the plan's error as a multiple of what the goals and `most_error` allow."""
        outcome = self.outcome(plan)
        over = 0.0 if self.most_error == math.inf else outcome.error / max(self.most_error, 1e-30)
        return max(outcome.budget_used, over)

    def find(self) -> None:
        if self.holds(self._pinned):
            return
        self._last_run = len(self.tried) + self._runs
        if not self._measurements:
            self._learn_from(self._pinned)
        if self._find_one():
            self._close_in()
            self._drop_needless(self._cheapest)
            if self.most_error == math.inf or not self._few_runs:  # They would lead back to the plan that missed.
                self._exchange()

    def fill(self, most_bytes: int, can_shrink: bool = False) -> Plan:
        """The least loss within a size. The first plan is sized by estimate, and the written files correct that."""
        base = self.outcome(self._pinned).size_bytes
        assert base is not None
        spare = most_bytes - base
        if can_shrink or (spare > 0 and self.outcome(self._pinned).error > 0):
            self._learn_from(self._pinned)
            for _ in range(self._runs):
                known, plan = len(self.tried), self._proposals.within(spare)
                size = self.outcome(plan).size_bytes
                if size is not None and size > most_bytes:
                    spare = self._costs.added_bytes(plan - self._pinned) - (size - most_bytes)
                elif size is not None and (len(self.tried) == known or not self._learn_if_unexplained(plan)):
                    break
        return self.best_within(most_bytes)

    def best_within(self, most_bytes: int) -> Plan:
        fitting = [plan for plan in self._plans if (self.tried[plan].size_bytes or math.inf) <= most_bytes]
        return min(fitting, key=lambda plan: self.tried[plan].error, default=self._pinned)

    def _propose_from(self, fixes: list[Fix]) -> None:
        self._proposals = Proposals(self._pinned, fixes, self._estimates, self._costs)

    def _learn_from(self, plan: Plan) -> bool:
        self._measurements += 1
        if (found := self._measure(self.tried[plan])) is None:
            return False
        refused = {fix for outcome in self.tried.values() for fix in outcome.refused}
        self._estimates = found[1]
        self._propose_from([fix for fix in found[0] if fix not in refused])
        return True

    def _learn_if_unexplained(self, plan: Plan) -> bool:
        outcome, expected = self.tried[plan], math.sqrt(self._estimates.loss(plan))
        is_unexplained = not outcome.refused and outcome.error > _UNEXPLAINED * expected
        return is_unexplained and self._measurements < _MOST_MEASUREMENTS and self._learn_from(plan)

    def _loss_at_the_aim(self) -> float:
        """Scaled from the plan that came nearest to it."""
        plans = [plan for plan in self._plans if self._estimates.loss(plan) > 0 and self.budget_used(plan) > 0]
        if not plans:
            return 0.0
        plan = min(reversed(plans), key=lambda plan: abs(math.log(self.budget_used(plan))))
        factor = self.budget_used(plan)
        return self._estimates.loss(plan) / (factor if math.isfinite(factor) else _BROKEN_STEP) ** 2

    def _find_one(self) -> bool:
        """Lowers the limit, faster with each miss, until a plan holds or all is done that can be."""
        misses = 0
        while not any(map(self.holds, self._plans)):
            misses += 1
            least = min(map(self._estimates.loss, self._plans), default=0.0)
            plan = self._proposals.cheapest(min(self._loss_at_the_aim(), least / _CLOSE_ENOUGH ** (misses**2)))
            if plan is None or plan in self.tried:
                plan = self._proposals.cheapest(0)
            if plan is None or plan in self.tried:
                plan = self._proposals.everything
            if plan in self.tried:
                return False
            if not self.holds(plan) and self._learn_if_unexplained(plan):
                misses = 0
        return True

    @property
    def _has_runs(self) -> bool:
        return len(self.tried) < self._last_run

    def _close_in(self) -> None:
        """Between the largest loss that held and the smallest that did not."""
        loss, passed = self._estimates.loss, 0.0
        while self._has_runs and any(map(self.holds, self._plans)):
            low = max([passed, *(loss(plan) for plan in self._plans if self.holds(plan))])
            high = min((loss(plan) for plan in self._plans if loss(plan) > low and not self.holds(plan)), default=0.0)
            if high <= _CLOSE_ENOUGH * low:
                return
            limit, step = self._loss_at_the_aim(), math.sqrt(_CLOSE_ENOUGH)
            if not step * low < limit < high / step:
                limit = math.sqrt(low * high) if low else high / 4
            plan = self._proposals.cheapest(limit)
            if plan is None or plan in self.tried or not self._is_cheaper(plan):
                passed = limit
            else:
                self.outcome(plan)

    def _is_cheaper(self, plan: Plan) -> bool:
        return _CLOSE_ENOUGH * self._costs.of(plan) < self._costs.of(self._cheapest)

    def _expected_budget_used(self, plan: Plan, near: Plan) -> float:
        base = max(self._estimates.loss(near), self.tried[near].error ** 2, 1e-20)
        growth = self._estimates.loss(plan) - self._estimates.loss(near)
        return self.budget_used(near) * math.sqrt(max(1 + growth / base, 0))

    def _drop_needless(self, plan: Plan) -> None:
        """In bulk what was not seen to help, in halves if that fails. Then one by one, if runs are cheap."""
        own = [fix for fix in self._proposals.fixes if fix in plan]
        subsets = [[fix for fix in own if self._estimates.gain(fix) <= 0]]
        while subsets and self._has_runs:
            subset = subsets.pop()
            if subset and self.holds(plan - {*subset}):
                plan -= {*subset}
            elif len(subset) > 1:
                subsets += [subset[len(subset) // 2 :], subset[: len(subset) // 2]]
        # Drop each fix that the others make needless.
        for fix in sorted((fix for fix in own if fix in plan), key=lambda fix: self._costs.of(plan - {fix})):
            if not self._few_runs and self._has_runs and self.holds(plan - {fix}):
                plan -= {fix}

    def _exchange(self) -> None:
        """The estimates have errors of their own. So the cheaper plans that they like best get a run too.

        Those of one cost are nearly the same plan. Where runs are few, each cost gets only one.
        """
        ceiling = math.inf
        for _ in range(_MOST_EXCHANGES):
            best = self._cheapest
            plan = self._proposals.least_loss(min(ceiling, self._costs.of(best)) / _CLOSE_ENOUGH, self._plans)
            if plan is None or plan in self.tried or not self._has_runs:
                return
            if self._expected_budget_used(plan, best) > _UNEXPLAINED:
                return
            if self._few_runs:
                ceiling = self._costs.of(plan)
            if self.holds(plan):
                self._drop_needless(plan)
