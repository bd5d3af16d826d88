"""Scores of outputs that a test made up."""

from tracer.core.protocols import Batch
from tracer.metrics.outputs import GoldenOutputs, Scorer


def scores(golden, got, labels=None, metric=None, samples=None):
    batch = Batch(tuple(samples or range(len(next(iter(golden.values()))))), {})
    scorer = Scorer(labels={} if labels is None else {None: labels}, metric=metric, for_any_goal=True)
    return GoldenOutputs(golden, batch, scorer).judge(got)
