"""What a check asks when it is given no goal."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from reports.text import error
from tracer.commands.sweeping.bench import Pair
from tracer.metrics.goals import Goal
from tracer.metrics.outputs import GoldenOutputs, Scores
from tracer.metrics.scores import RowScores

REL_L2 = Goal("rel_l2", "<=", 0.05)
PCC = Goal("pcc", ">=", 0.99)
_SMALL_CHANNEL_LIMIT = 0.5
# Rounding leaves noise. An error that one gain and one offset explain this well is no rounding.
_EXPLAINED = 0.99
_FEWEST_VALUES = 8
_FLOAT_NOISE = 1e-5


@dataclass
class DefaultGoals:
    """Besides two goals, it looks for the faults that a pooled norm and PCC both miss."""

    _harm: Scores = field(default_factory=Scores)

    def watch(self, pairs: Iterable[Pair]) -> Iterator[Pair]:
        for samples, golden, got in pairs:
            self._harm += GoldenOutputs(golden, samples).judge(got)
            yield samples, golden, got

    def goals(self, scores: RowScores) -> tuple[Goal, ...]:
        return (REL_L2, PCC) if scores.having("pcc") else (REL_L2,)

    def faults(self, scores: RowScores) -> Iterator[str]:
        for name in scores.having("pcc"):
            if line := _fitted_line(scores.outputs[name].rows) if not scores.outputs[name].broken else None:
                yield f"{name} is FP32's times {line[0]:.4g}, plus {line[1]:.3g}: no rounding does that"
        for output in self._harm.figures():
            size = output.small_channel_rel_l2 or 0
            if size > _SMALL_CHANNEL_LIMIT and REL_L2.admits(output.rel_l2):
                yield f"{output.name} has a small channel ({output.small_channel}) that is off by rel-L2 {error(size)}"


def _fitted_line(rows: np.ndarray) -> tuple[float, float] | None:
    """The gain and the offset from golden to the run, if they are nearly all of its error."""
    count, total_error = rows["count"], rows["error"].sum()
    if count.sum() < _FEWEST_VALUES:
        return None
    means = count @ rows["mean_ref"] / count.sum(), count @ rows["mean"] / count.sum()
    reference, got = rows["mean_ref"] - means[0], rows["mean"] - means[1]
    spread = rows["spread_ref"].sum() + count @ reference**2
    product = rows["cospread"].sum() + count @ (reference * got)
    left = rows["spread"].sum() + count @ got**2 - product**2 / spread
    is_noise = total_error <= _FLOAT_NOISE**2 * (spread + count.sum() * means[0] ** 2)
    if is_noise or left > (1 - _EXPLAINED) * total_error:
        return None
    gain = float(product / spread)
    offset = float(means[1] - gain * means[0])
    return gain, offset if abs(offset) > 1e-3 * np.sqrt(total_error / count.sum()) else 0.0
