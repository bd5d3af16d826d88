"""What a check asks when it is given no goal."""

import math
from collections.abc import Iterator

from reports.text import error
from tracer.metrics.goals import Goal
from tracer.metrics.scores import Scores
from tracer.metrics.stats import Sums

REL_L2 = Goal("rel_l2", "<=", 0.05)
PCC = Goal("pcc", ">=", 0.99)
_SMALL_CHANNEL_LIMIT = 0.5
# Rounding leaves noise. An error that one gain and one offset explain this well is no rounding.
_EXPLAINED = 0.99
_FEWEST_VALUES = 8
_FLOAT_NOISE = 1e-5


def default_goals(scores: Scores) -> tuple[Goal, ...]:
    return (REL_L2, PCC) if scores.having("pcc") else (REL_L2,)


def default_faults(scores: Scores) -> Iterator[str]:
    """Those that a pooled norm and PCC both miss."""
    for name, output in scores.outputs.items():
        if not output.broken and (line := _fitted_line(output.sums)):
            yield f"{name} is FP32's times {line[0]:.4g}, plus {line[1]:.3g}: no rounding does that"
        size, where = output.small_channel or (0, None)
        if size > _SMALL_CHANNEL_LIMIT and REL_L2.admits(output.sums.size):
            yield f"{name} has a small channel ({where}) that is off by rel-L2 {error(size)}"


def _fitted_line(sums: Sums) -> tuple[float, float] | None:
    """The gain and the offset from golden to the run, if they are nearly all of its error."""
    if sums.count < _FEWEST_VALUES or sums.spread <= 0 or sums.error <= _FLOAT_NOISE**2 * sums.power:
        return None
    if sums.spread_got - sums.cospread**2 / sums.spread > (1 - _EXPLAINED) * sums.error:
        return None
    gain = sums.cospread / sums.spread
    offset = sums.mean_got - gain * sums.mean
    return gain, offset if abs(offset) > 1e-3 * math.sqrt(sums.error / sums.count) else 0.0
