"""Finds a cheap plan that meets the goals: grow until they hold, drop what is not needed, then trade.

Impact is taken with all else in FP32, so units that help only together each show the whole error, and come up side
by side. Every plan that is taken or refused was run.
"""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, combinations

from tracer.planning.costs import Costs
from tracer.planning.greedy_order import Estimates, greedy_order, with_fixes
from tracer.planning.groups import Fix, Plan
from tracer.planning.trials import Outcome

_UNEXPLAINED = 2  # how many times the estimate an error must be, to take the impacts again
_MOST_REMEASUREMENTS = 2
# To be sure of a rate of flips on few samples, it must lie far under the goal, and that can double a plan's cost.
# The whole margin is bought while a plan is cheap, and less of it as the plan nears the second of these costs.
_CHEAP, _EXPENSIVE = 0.15, 0.3
_PATIENCE = 32  # trades that fail in a row
_MOST_PAIRED, _MOST_SWAPPED = 8, 64
_NEAR = (0.2, 5)  # the shares of the budget that say something about plans around the aim
_CLOSE_ENOUGH = 0.1  # of the cost, between a plan that fails and one that holds
# How far over its aim the estimates may put a plan that is still worth a run, with runs to spare and without.
_WORTH_A_RUN, _WORTH_A_SCARCE_RUN = 3.0, 1.1


class Search:
    def __init__(self, pinned: Plan, costs: Costs, run: Callable[[Plan], Outcome], runs: int, thrifty: bool) -> None:
        """`runs` limits the polishing. Growing goes on until a plan holds, or none can.

        With `thrifty`, a run is expensive, and the estimates decide which plans get one.
        """
        self._thrifty = thrifty
        self.tried: dict[Plan, Outcome] = {}
        self.aim = 1.0  # the share of the budget that counts as meeting the goals
        self._pinned, self._costs, self._run, self._runs = pinned, costs, run, runs
        self._options: list[Fix] = []
        self._estimates = Estimates({}, {})
        self._last_run = runs
        self._usual_budget_used = 0.0  # for each unit of error

    @property
    def best(self) -> Plan:
        """The cheapest that holds. Failing that, the cheapest of those that came about closest."""
        plans = [plan for plan in self.tried if plan >= self._pinned]
        if not plans:
            return self._pinned
        least = min(self.tried[plan].error for plan in plans)
        holding = [plan for plan in plans if self.budget_used(plan) <= self.aim]
        return min(holding or [plan for plan in plans if self.tried[plan].error <= 1.02 * least], key=self._costs.of)

    def holds(self, plan: Plan) -> bool:
        if plan not in self.tried:
            self.tried[plan] = self._run(plan)
        return self.budget_used(plan) <= self.aim

    def budget_used(self, plan: Plan) -> float:
        """Of many plans, some pass a count of flips by luck. So a plan also answers for what is usual at its error."""
        outcome = self.tried[plan]
        budget_used = max(outcome.budget_used, self._usual_budget_used * self._steady_error(plan))
        if not outcome.thin_budget_used < outcome.budget_used < math.inf:
            return budget_used
        expense = (self._costs.of(plan) - _CHEAP) / (_EXPENSIVE - _CHEAP)
        return budget_used * (outcome.thin_budget_used / outcome.budget_used) ** min(max(expense, 0), 1)

    def _steady_error(self, plan: Plan) -> float:
        measured, estimated = self.tried[plan].error, math.sqrt(self._estimates.squared_error(plan))
        if not math.isfinite(measured):
            return 0.0
        return math.sqrt(measured * min(max(estimated, measured / _UNEXPLAINED), measured * _UNEXPLAINED))

    def _learn_usual_budget_used(self) -> None:
        near = [
            plan
            for plan, outcome in self.tried.items()
            if outcome.is_count and _NEAR[0] < outcome.budget_used < _NEAR[1]
        ]
        ratios = [self.tried[plan].budget_used / error for plan in near if (error := self._steady_error(plan))]
        least = self._usual_budget_used if self.aim < 1 else 0.0  # a safer plan must not come from a milder yardstick
        self._usual_budget_used = max(statistics.fmean(ratios) if ratios else 0.0, least)

    def find(self, measure: Callable[[Outcome], tuple[list[Fix], Estimates] | None]) -> None:
        """`measure` takes the impacts on the samples that are worst in an outcome. None: nothing new to learn."""
        if self.holds(self._pinned):
            return
        self._last_run = len(self.tried) + self._runs // (2 if self._options else 1)
        puzzle = None if self._options else self.tried[self._pinned]
        for remeasurements in range(_MOST_REMEASUREMENTS + 2):
            found = measure(puzzle) if puzzle else None
            self._options, self._estimates = found or (self._options, self._estimates)
            may_stop = remeasurements < _MOST_REMEASUREMENTS and (puzzle is None or found is not None)
            if (puzzle := self._grow(may_stop)) is None:
                break
        self._grow(may_stop=False, learns=False)  # what was learnt last may have undone an earlier verdict
        if self.holds(self.best) and not (self._thrifty and self.aim < 1):  # it was polished too far once already
            self._prune(self.best)
            while self._has_runs and self._trade(self.best):
                pass

    @property
    def _has_runs(self) -> bool:
        return len(self.tried) < self._last_run

    def _grow(self, may_stop: bool, learns: bool = True) -> Outcome | None:
        """Closes in on the shortest start of the greedy order that holds. Stops at an error that the impacts do not
        explain, which is mostly a fault in samples that they were not taken on.
        """
        steps = list(greedy_order(self._pinned, self._options, self._estimates, self._costs))
        errors = self._errors_along(steps)
        failing, holding, latest = 0, len(steps) + 1, 0

        def plan(length: int) -> Plan:
            return with_fixes(self._pinned, steps[:length])

        if not learns:
            known = {length: self.holds(one) for length in range(len(steps) + 1) if (one := plan(length)) in self.tried}
            holding = min((length for length, holds in known.items() if holds), default=holding)
            failing = latest = max((length for length in known if length < holding), default=0)
        while holding - failing > 1:
            if holding <= len(steps) and self._thrifty:
                gap = 1 - self._costs.of(plan(failing)) / self._costs.of(plan(holding))
                if gap < _CLOSE_ENOUGH or len(self.tried) > self._last_run - self._runs // 2:
                    break
            budget_used = self.budget_used(plan(latest)) / self.aim
            wanted = errors[latest] / min(max(budget_used, 0.25), 8) ** 2
            guess = next((length for length, error in enumerate(errors) if error <= wanted), len(steps))
            # The estimates may be far off, so each guess must take a good bite out of what is left open.
            bite = max(1, (holding - failing) // 4 if holding <= len(steps) else failing // 3)
            latest = min(max(guess, failing + bite), holding - (bite if holding <= len(steps) else 1))
            if learns:
                self.holds(plan(latest))
                self._learn_usual_budget_used()
            if self.holds(plan(latest)):
                holding = latest
                continue
            failing, outcome = latest, self.tried[plan(latest)]
            if not outcome.refused.isdisjoint(self._options):
                self._options = [fix for fix in self._options if fix not in outcome.refused]
                return self._grow(may_stop, learns)
            if may_stop and outcome.error > _UNEXPLAINED * math.sqrt(errors[latest]):
                return outcome
        return None

    def _errors_along(self, steps: Sequence[Fix]) -> list[float]:
        held = {fix.group: fix for fix in self._pinned}
        gains = []
        for fix in steps:
            gains.append(self._estimates.left(fix.group, held.get(fix.group)) - self._estimates.left(fix.group, fix))
            held[fix.group] = fix
        # Summed from the small end, or the first gains would swallow the last.
        rest = self._estimates.squared_error(frozenset(held.values()))
        return list(accumulate(reversed(gains), initial=rest))[::-1]

    def _expected_budget_used(self, plan: Plan, near: Plan) -> float:
        outcome = self.tried[near]
        base = max(self._estimates.squared_error(near), outcome.error**2, 1e-20)
        growth = self._estimates.squared_error(plan) - self._estimates.squared_error(near)
        return self.budget_used(near) / self.aim * math.sqrt(max(1 + growth / base, 0))

    def _is_worth_a_run(self, plan: Plan, near: Plan) -> bool:
        limit = _WORTH_A_SCARCE_RUN if self._thrifty else _WORTH_A_RUN
        return plan in self.tried or (self._has_runs and self._expected_budget_used(plan, near) <= limit)

    def _in_order(self, plan: Plan) -> list[Fix]:
        """What may go, in an order that does not depend on hashing."""
        return [fix for fix in self._options if fix in plan]

    def _prune(self, plan: Plan) -> Plan:
        """First in bulk what the estimates call needless, in halves if that fails. Then one by one."""
        cost = self._costs.of(plan)
        least_useful = sorted(
            self._in_order(plan), key=lambda fix: self._estimates.gain(fix) / (cost - self._costs.of(plan - {fix}))
        )
        needless: list[Fix] = []
        for fix in least_useful:
            if self._expected_budget_used(plan - {*needless, fix}, plan) <= 1:
                needless.append(fix)
        subsets = [needless]
        while subsets and self._has_runs:
            subset = subsets.pop()
            if len(subset) > 1 and self.holds(plan - {*subset}):
                plan -= {*subset}
            elif len(subset) > 2:
                subsets += [subset[len(subset) // 2 :], subset[: len(subset) // 2]]
        for fix in sorted(self._in_order(plan), key=lambda fix: self._costs.of(plan - {fix})):
            # A large impact may not matter in this company, so with runs to spare each fix must earn its place.
            is_asked = not self._thrifty and self._has_runs
            if (is_asked or self._is_worth_a_run(plan - {fix}, plan)) and self.holds(plan - {fix}):
                plan -= {fix}
        return plan

    def _trade(self, plan: Plan) -> bool:
        """Tries to do with cheaper fixes in place of an expensive one. Tells whether that worked."""
        patience = len(self.tried) + _PATIENCE
        for other in self._trades(plan):
            if not self._has_runs or len(self.tried) >= patience:
                break
            if other not in self.tried and self._is_worth_a_run(other, plan) and self.holds(other):
                self._prune(other)
                return True
        return False

    def _trades(self, plan: Plan) -> Iterator[Plan]:
        ceiling = self._costs.of(plan) - 1e-9
        costliest = sorted(self._in_order(plan), key=lambda fix: self._costs.of(plan - {fix}))
        useful = [fix for fix in self._options if fix not in plan and self._estimates.gain(fix) > 0]
        subsets = [{fix} for fix in costliest] + [set(costliest[:count]) for count in range(2, len(costliest) + 1)]
        for subset in subsets:
            rest = other = plan - subset
            for fix in greedy_order(rest, useful, self._estimates, self._costs):
                if self._costs.of(longer := with_fixes(other, [fix])) < ceiling:
                    other = longer
            yield other
        if self._thrifty:
            return
        # Taking the best ratio first can leave a gap that only an exchange of one or two for one or two fills.
        subsets += map(set, combinations(costliest[:_MOST_PAIRED], 2))
        useful.sort(key=lambda fix: -self._estimates.gain(fix))
        extras = [*([fix] for fix in useful[:_MOST_SWAPPED]), *combinations(useful[:_MOST_PAIRED], 2)]
        swaps = (with_fixes(plan - subset, extra) for subset in subsets[:_MOST_SWAPPED] for extra in extras)
        yield from sorted((swap for swap in swaps if self._costs.of(swap) < ceiling), key=self._estimates.squared_error)
