"""Where the batches of an analysis run."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Protocol, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from tracer.core.case import Case
from tracer.core.progress import Progress, silent

Job = TypeVar("Job")
Result = TypeVar("Result")

_MOST_THREADS = 8  # each holds a batch's live tensors
_LARGEST_REUSED_BLOCK = 31 * 2**20  # glibc maps any block of 32 MiB or more by itself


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
        self.count = thread_count(case)
        # glibc hands freed memory back to the system once it has twice the largest block that was ever freed. With
        # taps of a megabyte, each unit would then have to fault its pages in again. This block is never touched.
        np.empty(_LARGEST_REUSED_BLOCK, np.uint8)

    def map(self, stage: str, task: Callable[[Case, Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
        return in_threads(stage, partial(task, self._case), jobs, self.count, self._progress)


def cores() -> int:
    return min(len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1, _MOST_THREADS)


def thread_count(case: Case) -> int:
    return cores() if case.model.thread_safe else 1


def in_threads(
    stage: str, task: Callable[[Job], Result], jobs: Sequence[Job], threads: int, progress: Progress
) -> Iterator[Result]:
    if not jobs:
        return
    progress(stage, 0, len(jobs))
    with _thread_pools(len(sys.modules)).limit(limits=1, user_api="blas"):
        for done, result in enumerate(_in_parallel(task, jobs, threads) if threads > 1 else map(task, jobs), 1):
            progress(stage, done, len(jobs))
            yield result


@lru_cache(1)
def _thread_pools(module_count: int) -> ThreadpoolController:
    """Searching the process for them takes longer than a short stage does, and only an import can add one."""
    return ThreadpoolController()


def _in_parallel(task: Callable[[Job], Result], jobs: Sequence[Job], threads: int) -> Iterator[Result]:
    """Stays only a little ahead of the reader, so that results do not pile up."""
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(task, job))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
