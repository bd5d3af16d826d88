"""Where the batches of an analysis run."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol, TypeVar

from threadpoolctl import threadpool_limits

from tracer.core.case import Case
from tracer.core.progress import Progress, silent

Job = TypeVar("Job")
Result = TypeVar("Result")

_MOST_THREADS = 8  # each holds a batch's live tensors


class Workers(Protocol):
    @property
    def count(self) -> int: ...

    def map(self, stage: str, task: Callable[[Case, Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
        """Results in the order of the jobs. Tasks, jobs and results can be pickled; the case need not be."""


class Threads:
    """Batches side by side in this process. Kernels and NumPy both let go of the interpreter's lock."""

    def __init__(self, case: Case, progress: Progress | None = None) -> None:
        self._case = case
        self._progress = progress or silent
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self.count = min(cores, _MOST_THREADS) if case.model.thread_safe else 1

    def map(self, stage: str, task: Callable[[Case, Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
        if not jobs:
            return
        self._progress(stage, 0, len(jobs))
        with threadpool_limits(1, "blas"):
            results = self._in_parallel(task, jobs) if self.count > 1 else (task(self._case, job) for job in jobs)
            for done, result in enumerate(results, 1):
                self._progress(stage, done, len(jobs))
                yield result

    def _in_parallel(self, task: Callable[[Case, Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
        """Stays only a little ahead of the reader, so that results do not pile up."""
        pool = ThreadPoolExecutor(self.count)
        pending: deque[Future[Result]] = deque()
        try:
            for job in jobs:
                pending.append(pool.submit(task, self._case, job))
                if len(pending) > 2 * self.count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
