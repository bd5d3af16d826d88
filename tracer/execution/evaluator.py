"""Runs whole models over the data and scores them against FP32. Sweeps, checks and plans all use this."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tracer.core.errors import BrokenModel, CannotRun, InputError, unusable_data
from tracer.core.progress import Progress, silent
from tracer.core.protocols import Arrays, Batch, Data, Runner
from tracer.core.spool import Spool, Spooled
from tracer.execution.workers import in_threads
from tracer.metrics.comparing import is_numeric
from tracer.metrics.outputs import GoldenOutputs, Scorer
from tracer.metrics.scores import Scores

Samples = tuple[int, ...]
BATCH_SIZE = 8
_MOST_BATCHES, _BULK_BYTES = 512, 2**16  # the second is of a batch's inputs and outputs
_MOST_KEPT_BYTES = 4 << 30  # past this, golden is run again


class Evaluator:
    def __init__(
        self, data: Data, golden: Runner, scorer: Scorer, progress: Progress = silent, threads: int = 1
    ) -> None:
        """More than one thread suits runners that keep to one each."""
        self.data, self.scorer, self._golden, self._progress, self._threads = data, scorer, golden, progress, threads
        self._spool, self._kept = Spool(), dict[Samples, dict[str, Spooled]]()

    def batches(self, batch_size: int | None) -> list[Samples]:
        return self.data.split(range(len(self.data)), batch_size or BATCH_SIZE)

    def bulk_batch_size(self, usual: int) -> int:
        """Where no result depends on the batch. For very many small samples, a batch costs more than its arithmetic."""
        if (wanted := len(self.data) // _MOST_BATCHES) <= usual:
            return usual
        batch = self.data.load(self.data.split([0], 1)[0])
        arrays = (*batch.feed.values(), *self.golden(batch).values())
        size = sum(array.nbytes for array in arrays if isinstance(array, np.ndarray)) / len(batch.samples)
        return max(usual, min(wanted, int(_BULK_BYTES / max(size, 1))))

    def golden(self, batch: Batch) -> Arrays:
        if kept := self._kept.get(batch.samples):
            return {name: read() for name, read in kept.items()}
        try:
            outputs = self._golden(batch)
        except CannotRun as error:
            raise unusable_data(batch.origins, error) from None
        if self._spool.size < _MOST_KEPT_BYTES and all(map(is_numeric, outputs.values())):
            written = {name: read for name, value in outputs.items() if (read := self._spool.write(value))}
            if len(written) == len(outputs):  # A full disk only costs time.
                self._kept[batch.samples] = written
        return outputs

    def each_batch(
        self,
        stage: str,
        runner: Runner,
        batches: Sequence[Samples],
        watch: Callable[[Batch, Arrays, Arrays], None] | None = None,
    ) -> Iterator[Scores]:
        """`watch` sees the golden outputs and the run's, which are dropped after that."""

        def score(samples: Samples) -> Scores:
            batch = self.data.load(samples)
            golden = self.golden(batch)
            judge = GoldenOutputs(golden, batch, self.scorer)
            try:
                got = runner(batch)
            except CannotRun as error:
                place = f"sample {self.data.position(samples[0])}" + (" or its batch" if len(samples) > 1 else "")
                return judge.judge(CannotRun(f"on {place}, {error}", error.node))
            if watch is not None:
                watch(batch, golden, got)
            return judge.judge(got)

        return in_threads(stage, score, batches, self._threads, self._progress)

    def score(
        self,
        stage: str,
        runner: Runner,
        batch_size: int | None = None,
        watch: Callable[[Batch, Arrays, Arrays], None] | None = None,
    ) -> Scores:
        """On all of the data. Raises BrokenModel at the first batch that does not run."""
        total = Scores()
        for scores in self.each_batch(stage, runner, self.batches(batch_size), watch):
            if scores.failure:
                raise BrokenModel(scores.failure, "run", CannotRun(scores.failure, scores.failed_node))
            total += scores
        if not total.outputs:
            raise InputError("No output of the model holds numbers to compare. Give a model with tensor outputs.")
        if self.scorer.labels and self.scorer.metric is None:
            total.require_accuracy()
        return total
