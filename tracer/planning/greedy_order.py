"""The order in which to apply fixes: most error removed for its cost first.

Errors of different groups are taken to be independent, so that their squares add. That only orders the plans; the
search runs them.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tracer.planning.costs import Costs
from tracer.planning.groups import Fix, Plan, QuantizerGroup

# Past this, one fault drowns all others and its size says nothing. A NaN still goes before any number.
_LARGEST, _BROKEN = 10.0, 100.0


@dataclass(frozen=True)
class Estimates:
    impacts: Mapping[QuantizerGroup, float]  # as the target has it
    leftovers: Mapping[Fix, float]  # the impact that a remedy leaves; float leaves none

    def left(self, group: QuantizerGroup, fix: Fix | None) -> float:
        """The squared error that a group adds under a fix."""
        size = self.impacts.get(group, 0.0) if fix is None else self.leftovers.get(fix, 0.0)
        return (_BROKEN if math.isinf(size) else min(size, _LARGEST)) ** 2

    def gain(self, fix: Fix) -> float:
        return self.left(fix.group, None) - self.left(fix.group, fix)

    def squared_error(self, plan: Plan) -> float:
        fixes = {fix.group: fix for fix in plan}
        covered = {fix.group.unit for fix in plan if fix.is_operation_in_float}
        groups = (group for group in self.impacts if group.part != "input" or group.unit not in covered)
        return math.fsum(self.left(group, fixes.get(group)) for group in groups)


def with_fixes(plan: Plan, fixes: Sequence[Fix]) -> Plan:
    return frozenset({fix.group: fix for fix in (*plan, *fixes)}.values())


def greedy_order(start: Plan, options: Sequence[Fix], estimates: Estimates, costs: Costs) -> Iterator[Fix]:
    """Fixes to add to `start` one after another, until all is in float that may be. A later one may replace an
    earlier one of the same group.
    """
    current = {fix.group: fix for fix in start}
    in_float, kept = set(costs.in_float(start)), {fix.group.unit for fix in start}
    sharers: dict[str, list[int]] = defaultdict(list)
    for index, fix in enumerate(options):
        for unit in {fix.group.unit, *costs.price(fix).in_float}:
            sharers[unit].append(index)

    def rank(index: int) -> tuple[float, float, int] | None:
        fix = options[index]
        held = current.get(fix.group)
        gain = estimates.left(fix.group, held) - estimates.left(fix.group, fix)
        if (held is not None and held.remedy == "float") or (gain <= 0 and fix.remedy != "float"):
            return None
        extra = costs.extra(fix, in_float, kept) - (costs.own(held) if held else 0)
        return -gain / max(extra, 1e-9), extra, index

    heap = [entry for index in range(len(options)) if (entry := rank(index))]
    heapq.heapify(heap)
    while heap:
        entry = heapq.heappop(heap)
        if entry != rank(entry[-1]):
            continue  # a newer entry stands for it
        fix = options[entry[-1]]
        yield fix
        changed = {fix.group.unit, *(costs.price(fix).in_float - in_float)}
        current[fix.group] = fix
        in_float |= costs.price(fix).in_float
        kept.add(fix.group.unit)
        for index in {index for unit in changed for index in sharers[unit]}:
            if fresh := rank(index):
                heapq.heappush(heap, fresh)
