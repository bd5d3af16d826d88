"""The multiple-choice knapsack: one option for each group, where losses add up and so do costs."""

import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tracer.core.native_output import silenced

_GAP = 1e-3  # to the optimum; the losses themselves are known less well than this
_MOST_NODES = 5000  # of the solver's tree, and not a time, so that a plan can be repeated
_RESCALE = 1e-2  # a solution this far under the scale of the losses is solved again, or tolerances would decide it


@dataclass(frozen=True, eq=False)
class Item:
    group: Hashable
    loss: float
    cost: float
    shares: frozenset[Hashable] = frozenset()  # costs that are paid once, however many options need them
    implies: tuple["Item", ...] = ()  # options of other groups that come with it


Row = tuple[Mapping[int, float], float, float]  # coefficients by variable, and the least and the most of their sum


class Knapsack:
    def __init__(self, options: Sequence[Item], shared_costs: Mapping[Hashable, float] | None = None) -> None:
        self.options, self._places = options, {option: at for at, option in enumerate(options)}
        shared = {key: len(options) + at for at, key in enumerate(shared_costs or ())}
        self._losses = np.array([option.loss for option in options] + [0.0] * len(shared))
        self._costs = np.array([option.cost for option in options] + list((shared_costs or {}).values()), float)
        groups: dict[Hashable, dict[int, float]] = {}
        self._rows: list[Row] = []
        for at, option in enumerate(options):
            groups.setdefault(option.group, {})[at] = 1
            needs = [*sorted(shared[key] for key in option.shares), *(self._places[one] for one in option.implies)]
            self._rows += [({at: 1, other: -1}, -1, 0) for other in needs]
        self._rows += [(members, 1, 1) for members in groups.values()]
        self._cost_scale = float(self._costs.max(initial=0)) or 1.0

    def cheapest(self, most_loss: float) -> list[Item] | None:
        """None if no choice keeps to the limit. An option that passes it alone, as a NaN does, is out at once."""
        allowed = self._losses <= most_loss
        losses = np.where(allowed, self._losses, 0) / (most_loss or 1)
        return self._solve(self._costs / self._cost_scale, allowed, [(dict(enumerate(losses)), 0, 1)])

    def least_loss(self, most_cost: float, each_of: Iterable[Collection[Item]] = ()) -> list[Item] | None:
        """The choice holds at least one option of each set in `each_of`. None if there is no such choice."""
        rows: list[Row] = [(dict(enumerate(self._costs / self._cost_scale)), -math.inf, most_cost / self._cost_scale)]
        rows += [({self._places[option]: 1 for option in some}, 1, math.inf) for some in each_of]
        best, scale = None, float(self._losses.max(initial=0))
        while True:
            allowed = self._losses <= scale
            if (found := self._solve(np.where(allowed, self._losses, 0) / (scale or 1), allowed, rows)) is None:
                return best
            best, loss = found, math.fsum(option.loss for option in found)
            if not 0 < loss < _RESCALE * scale:
                return best
            scale = loss

    def _solve(self, objective: np.ndarray, allowed: np.ndarray, extra: Sequence[Row]) -> list[Item] | None:
        from scipy import optimize, sparse  # slow to import

        rows = [*self._rows, *extra]
        if not self.options:
            return [] if all(least <= 0 <= most for _, least, most in rows) else None
        entries = [(value, at, column) for at, row in enumerate(rows) for column, value in row[0].items()]
        values, lines, columns = zip(*entries, strict=True)
        matrix = sparse.csr_array((values, (lines, columns)), shape=(len(rows), len(objective)), dtype=float)
        with silenced():  # HiGHS prints some of its steps, whatever its options say.
            result = optimize.milp(
                objective,
                integrality=np.arange(len(objective)) < len(self.options),
                bounds=optimize.Bounds(0, allowed.astype(float)),
                constraints=optimize.LinearConstraint(matrix, [row[1] for row in rows], [row[2] for row in rows]),
                options={"mip_rel_gap": _GAP, "node_limit": _MOST_NODES, "presolve": False},
            )
        if result.x is None:
            return None
        return [option for option, taken in zip(self.options, result.x, strict=False) if taken > 0.5]
