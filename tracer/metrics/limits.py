"""The form of a default limit, and the numbers that all tasks share. Each task's own limits are in its file."""

from dataclasses import dataclass, replace

from reports.measures import MEASURES

TOLERANCE = 0.05  # the rel-L2 of ordinary 8-bit noise; each task's limits are meant to be as bad
CONFIDENCE = 0.95  # of the one-sided bounds behind a default verdict
KL = 0.05  # nats; llama.cpp's Q4_K_M is at 0.03 on Llama-3-8B, and its Q2_K at 0.45
AGREEMENT, AGREEMENT_FLOOR = 0.97, 0.91  # good int8 classifiers have 0.965 to 0.985

# Multiples of the tolerance, for what a pooled error hides.
TYPICAL_SAMPLE = 2
WORST_SAMPLE = 10
SMALL_CHANNEL = 0.1  # a small channel always carries more of the noise; under this it counts as healthy

LOOSENESS = 4  # a reading that is not the likeliest may have so many times the error
_SQUARED_FLOOR = 1.5  # over the limit, for a mean of squared errors, which a few samples pin down well
_MOST_LOST = 0.9  # of a share, however loose its limit is made


@dataclass(frozen=True)
class Limit:
    """How far a measure may be from its value for FP32, which is 0 for an error and 1 for a share or a cosine."""

    measure: str
    allowed: float
    allowed_by_floor: float  # what a pass must be shown to stay within
    power: int = 1  # the measure grows as this power of the error
    is_guard: bool = False  # against what the main measures hide; it has no floor
    counts_answers: bool = False

    @property
    def limit(self) -> float:
        return self._value(self.allowed)

    @property
    def floor(self) -> float:
        return self._value(self.allowed_by_floor)

    def _value(self, distance: float) -> float:
        measure = MEASURES[self.measure]
        distance = float(f"{min(distance, _MOST_LOST) if self.counts_answers else distance:.3g}")
        return distance if measure.sign == "<=" else round(1 - distance, 12)

    def loosened(self, factor: float) -> "Limit":
        """Returns the limit for `factor` times the error."""
        growth = factor**self.power
        return replace(self, allowed=self.allowed * growth, allowed_by_floor=self.allowed_by_floor * growth)


def on_answers(measure: str, limit: float, floor: float, tolerance: float) -> Limit:
    """A finer format does not tighten it, since an answer near a tie changes with any noise."""
    allowed = (limit, floor) if MEASURES[measure].sign == "<=" else (1 - limit, 1 - floor)
    return Limit(measure, *allowed, counts_answers=True).loosened(max(1, tolerance / TOLERANCE))


def on_error(measure: str, allowed: float, tolerance: float, power: int = 1) -> Limit:
    """`allowed` holds at the usual tolerance."""
    return Limit(measure, allowed, allowed * _SQUARED_FLOOR ** (power / 2), power).loosened(tolerance / TOLERANCE)


def guard(limit: Limit) -> Limit:
    return replace(limit, allowed_by_floor=limit.allowed, is_guard=True)
