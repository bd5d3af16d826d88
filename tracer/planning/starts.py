"""The low-precision models that a plan may start from. Each is run once, and only the promising ones are repaired."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tracer.execution.candidates import Candidate
from tracer.execution.judge import unbeaten
from tracer.planning.backend import EditableTarget
from tracer.planning.trials import Outcome

SAME_TIME, SAME_SIZE = 1.08, 1.05  # two costs this close count as one; for time, it is the noise of a short measurement
_MOST_REPAIRS = 2


@dataclass(frozen=True)
class Start:
    name: str  # the recipe, or the user's target
    build: Callable[[], Candidate]  # raises BrokenModel
    open: Callable[[Candidate], EditableTarget]


@dataclass(eq=False)
class Screened:
    """A start as it is, on the search's samples."""

    start: Start
    candidate: Candidate | None = None
    outcome: Outcome | None = None
    failure: str | None = None
    latency_ratio: float | None = None

    @property
    def error(self) -> float:
        return math.inf if self.outcome is None else self.outcome.error

    @property
    def size_bytes(self) -> int | None:
        return None if self.candidate is None else self.candidate.size_bytes

    def cost(self, by_size: bool) -> float:
        return (self.size_bytes if by_size else self.latency_ratio) or math.inf


def promising(screened: Sequence[Screened], holds: Callable[[Outcome], bool], by_size: bool) -> list[Screened]:
    """The cheapest that holds as it is, and then those that are cheaper still, since a repair only adds cost."""
    ran = [one for one in screened if one.outcome is not None]
    holding = [one for one in ran if one.outcome is not None and holds(one.outcome)]
    first = _unbeaten(holding, by_size)[:1]
    ceiling = first[0].cost(by_size) / SAME_TIME if first else math.inf
    others = [one for one in _unbeaten(ran, by_size) if one not in holding and one.cost(by_size) <= ceiling]
    return [*first, *others[:_MOST_REPAIRS]]


def within_budget(screened: Sequence[Screened], most_bytes: int) -> list[Screened]:
    """Those that fit, most accurate first. Failing that, the smallest."""
    ranked = _unbeaten([one for one in screened if one.outcome is not None], by_size=True, slack=1)
    return [one for one in reversed(ranked) if one.cost(True) <= most_bytes][:_MOST_REPAIRS] or ranked[:1]


def _unbeaten(screened: Sequence[Screened], by_size: bool, slack: float = SAME_TIME) -> list[Screened]:
    """Returns the cheapest first, without those for which a more accurate one costs about the same."""
    front = unbeaten(screened, lambda one: (one.cost(by_size), one.error), slack)
    return sorted(front, key=lambda one: one.cost(by_size))
