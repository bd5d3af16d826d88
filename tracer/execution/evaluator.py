"""Runs whole models over the data and scores them against FP32. Sweeps, checks and plans all use this."""

import contextlib
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tracer.core.errors import BrokenModel, CannotRun, InputError, unusable_data
from tracer.core.progress import Progress, silent
from tracer.core.protocols import Arrays, Batch, Data, Runner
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
        self._kept = _OutputFile()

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
        if (outputs := self._kept.read(batch.samples)) is None:
            try:
                outputs = self._golden(batch)
            except CannotRun as error:
                raise unusable_data(batch.origins, error) from None
            self._kept.write(batch.samples, outputs)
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


class _OutputFile:
    """Golden outputs by batch, in a temporary file, so that memory does not grow with the samples."""

    def __init__(self) -> None:
        self._places: dict[Samples, tuple[int, tuple[str, ...]]] = {}
        self._lock, self._end = threading.Lock(), 0
        with contextlib.suppress(OSError):  # without a place for it, nothing is kept
            self._end = _MOST_KEPT_BYTES
            self._file = tempfile.TemporaryFile(prefix="tracer-", buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._end = 0

    def write(self, samples: Samples, outputs: Arrays) -> None:
        with self._lock, contextlib.suppress(OSError):  # a full disk only costs time
            if self._end < _MOST_KEPT_BYTES and all(map(is_numeric, outputs.values())):
                start, self._end = self._file.seek(self._end), _MOST_KEPT_BYTES
                for value in outputs.values():
                    np.save(self._file, value, allow_pickle=False)
                self._places[samples], self._end = (start, tuple(outputs)), self._file.tell()

    def read(self, samples: Samples) -> Arrays | None:
        with self._lock:
            if samples not in self._places:
                return None
            start, names = self._places[samples]
            self._file.seek(start)
            return {name: np.load(self._file) for name in names}
