"""The fallback: the values themselves are the answer."""

import numpy as np

from tracer.core.tasks import Task
from tracer.metrics import limits
from tracer.metrics.limits import Limit, guard, on_error
from tracer.metrics.probing import ProbedOutput
from tracer.metrics.tasks.reading import Clue, Likelihood, Reading, Settings

_LEAST_PCC = 0.99  # an offset hides any error from rel-L2
# Rounding leaves noise. An error that one gain and one offset explain this well is no rounding.
LINEAR_FAULT = Limit("linear_share", 0.99, 0.99, is_guard=True)


class Tensor(Reading):
    @classmethod
    def clue(cls, output: ProbedOutput) -> Clue:
        if output.values[0].dtype in (np.int8, np.uint8):
            return Clue(Likelihood.FALLBACK, "it holds 8-bit codes")
        return Clue(Likelihood.FALLBACK, "nothing marks it as the output of another task")

    @classmethod
    def fit(cls, output: ProbedOutput, settings: Settings) -> Task:
        return Task("tensor")

    @classmethod
    def limits(cls, task: Task, tolerance: float) -> list[Limit]:
        main, coarse = on_error("rel_l2", limits.TOLERANCE, tolerance), max(tolerance, limits.TOLERANCE)
        return [
            main,
            guard(on_error("sample_rel_l2", limits.TYPICAL_SAMPLE * limits.TOLERANCE, tolerance)),
            guard(on_error("worst_rel_l2", limits.WORST_SAMPLE * limits.TOLERANCE, tolerance)),
            guard(on_error("pcc", 1 - _LEAST_PCC, coarse, power=2)),
            LINEAR_FAULT,
            guard(on_error("channel_rel_l2", max(limits.SMALL_CHANNEL, tolerance), limits.TOLERANCE)),
        ]
