"""What the measurements predict for any plan, and the plans that are best by that prediction.

Small errors of different groups are independent, so their squares add up, and so do KL divergences. That only
proposes plans; the search runs them.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tracer.planning.costs import Costs
from tracer.planning.groups import Fix, Plan, QuantizerGroup, with_fixes
from tracer.planning.knapsack import Item, Knapsack

# Past this, one fault drowns all others and its size says nothing. A NaN still goes before any number.
_LARGEST, _BROKEN = 10.0, 100.0
_NEGLIGIBLE = 1e-4  # of a plan's loss: a fix that removes less is not worth listing


@dataclass(frozen=True)
class FixEstimates:
    impacts: Mapping[QuantizerGroup, float]  # as the target has it
    leftovers: Mapping[Fix, float]  # the impact that a remedy leaves; float leaves none

    def left(self, group: QuantizerGroup, fix: Fix | None) -> float:
        """The squared error that a group adds under a fix."""
        size = self.impacts.get(group, 0.0) if fix is None else self.leftovers.get(fix, 0.0)
        return (_BROKEN if math.isinf(size) else min(size, _LARGEST)) ** 2

    def gain(self, fix: Fix) -> float:
        return self.left(fix.group, None) - self.left(fix.group, fix)

    def loss(self, plan: Plan) -> float:
        """The squared error to expect."""
        fixes = {fix.group: fix for fix in plan}
        covered = {fix.group.unit for fix in plan if fix.is_operation_in_float}
        groups = (group for group in self.impacts if group.part != "input" or group.unit not in covered)
        return math.fsum(self.left(group, fixes.get(group)) for group in groups)


class Proposals:
    """Plans that hold the pinned fixes, and any of the others."""

    def __init__(self, pinned: Plan, fixes: Sequence[Fix], estimates: FixEstimates, costs: Costs) -> None:
        self._pinned, self._estimates, self._costs = pinned, estimates, costs
        covered = {fix.group.unit for fix in pinned if fix.is_operation_in_float}
        self.fixes = [fix for fix in fixes if fix.group.part != "input" or fix.group.unit not in covered]
        self._useful = [fix for fix in self.fixes if estimates.gain(fix) > 0 or fix.added_bytes < 0]
        groups = {fix.group for fix in self._useful}
        others = {group: size for group, size in estimates.impacts.items() if group not in groups}
        self._fixed_loss = FixEstimates(others, estimates.leftovers).loss(pinned)

    def cheapest(self, most_loss: float) -> Plan | None:
        knapsack, fixes = self._by_cost
        return self._plan(knapsack.cheapest(max(most_loss - self._fixed_loss, 0)), fixes)

    def least_loss(self, most_cost: float, tried: Collection[Plan]) -> Plan | None:
        """One that is not among those tried."""
        knapsack, fixes = self._by_cost

        def others(plan: Plan) -> list[Item]:
            taken = {option.group: option for option, fix in fixes.items() if _has(plan, fix)}
            return [one for one in knapsack.options if taken.get(one.group) is not (one if one in fixes else None)]

        return self._plan(knapsack.least_loss(most_cost - self._costs.of(self._pinned), map(others, tried)), fixes)

    def within(self, added_bytes: float) -> Plan:
        """The least loss for so many bytes more than the pinned fixes take."""
        knapsack, fixes = self._knapsack(lambda fix: self._costs.price(fix).added_bytes, {})
        plan = self._plan(knapsack.least_loss(added_bytes), fixes) or self._pinned
        least = _NEGLIGIBLE * self._estimates.loss(plan)
        return self._pinned | {fix for fix in plan if self._estimates.gain(fix) > least or fix.added_bytes < 0}

    @property
    def everything(self) -> Plan:
        """The most that can be done, whether it was seen to help or not."""
        ranked = sorted(self.fixes, key=lambda fix: (fix.remedy == "float", self._estimates.gain(fix)))
        return with_fixes(self._pinned, ranked)

    @cached_property
    def _by_cost(self) -> tuple[Knapsack, dict[Item, Fix]]:
        paid = {key for fix in self._pinned for key in self._costs.shares(fix)}
        shared = {key: cost for fix in self._useful for key, cost in self._costs.shares(fix).items() if key not in paid}
        return self._knapsack(self._costs.own, shared)

    def _knapsack(
        self, cost: Callable[[Fix], float], shared: Mapping[Hashable, float]
    ) -> tuple[Knapsack, dict[Item, Fix]]:
        left, fixes, inputs = self._estimates.left, dict[Item, Fix](), dict[str, list[Item]]()
        for fix in sorted(self._useful, key=lambda fix: fix.is_operation_in_float):
            unit, shares = fix.group.unit, frozenset(key for key in self._costs.shares(fix) if key in shared)
            implies = tuple(inputs.get(unit, ())) if fix.is_operation_in_float else ()
            fixes[option := Item(fix.group, left(fix.group, fix), cost(fix), shares, implies)] = fix
            if fix.group.part == "input" and fix.remedy == "float":
                inputs.setdefault(unit, []).append(option)
        as_it_is = [Item(group, left(group, None), 0) for group in dict.fromkeys(fix.group for fix in self._useful)]
        return Knapsack([*as_it_is, *fixes], shared), fixes

    def _plan(self, chosen: Iterable[Item] | None, fixes: Mapping[Item, Fix]) -> Plan | None:
        return None if chosen is None else with_fixes(self._pinned, [fixes[one] for one in chosen if one in fixes])


def _has(plan: Plan, fix: Fix) -> bool:
    is_input = fix.group.part == "input" and fix.remedy == "float"
    return fix in plan or (is_input and any(o.is_operation_in_float and o.group.unit == fix.group.unit for o in plan))
