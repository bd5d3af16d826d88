"""Scores of outputs that a test made up."""

import numpy as np

from tracer.core.protocols import Batch
from tracer.core.tasks import Declared, Structure
from tracer.metrics.inferring import infer_tasks, read_tasks
from tracer.metrics.outputs import GoldenOutputs, Scorer
from tracer.metrics.scores import Scores
from tracer.metrics.verdict import assess


def scores(golden, got, labels=None, metric=None, samples=None):
    batch = Batch(tuple(samples or range(len(next(iter(golden.values()))))), {})
    scorer = Scorer(labels={} if labels is None else {None: labels}, metric=metric, for_any_goal=True)
    return GoldenOutputs(golden, batch, scorer).judge(got)


class Table:
    """Stored outputs as a model and its data."""

    def __init__(self, outputs, feed=None):
        self.outputs, self.count = outputs, len(next(iter(outputs.values())))
        self.feed = feed or {"x": np.zeros((self.count, 1), np.float32)}

    def __len__(self):
        return self.count

    def position(self, sample):
        return sample

    def split(self, samples, size):
        samples = list(samples)
        return [tuple(samples[at : at + size]) for at in range(0, len(samples), size)]

    def load(self, samples):
        return Batch(samples, {name: value[list(samples)] for name, value in self.feed.items()})

    def __call__(self, batch):
        return {name: value[list(batch.samples)] for name, value in self.outputs.items()}


def scores_by_task(golden, got, task=None, *, head="linear", declared=None, feed=None, spell=None, **scoring):
    """Infers the tasks, and scores batch by batch."""
    golden, got = (Table(side if isinstance(side, dict) else {"y": side}, feed) for side in (golden, got))
    structure = Structure(dict.fromkeys(golden.outputs, head), declared=declared or Declared())
    scorer = Scorer(infer_tasks(golden, golden, structure, read_tasks(task), None, spell), **scoring)
    batches = map(golden.load, golden.split(range(len(golden)), 16))
    return sum((GoldenOutputs(golden(batch), batch, scorer).judge(got(batch)) for batch in batches), Scores())


def judged(golden, got, task=None, **options):
    """Returns the report of the first output."""
    return assess(scores_by_task(golden, got, task, **options), 0.05).outputs[0]
