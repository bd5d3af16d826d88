"""The workers of a Dask cluster, behind the Workers protocol."""

import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from tracer.core.case import Case
from tracer.core.errors import InputError
from tracer.core.progress import Progress, silent
from tracer.execution.workers import Job, Result

_CONNECT_SECONDS = 10

# On a worker: the case of each run in progress. Sessions cannot be sent, so each worker opens the case itself.
_cases: dict[str, Case] = {}
_opening, _running = threading.Lock(), threading.Lock()


def _run(run: str, opener: Callable[[], Case], task: Callable[[Case, Job], Result], job: Job) -> Result:
    with _opening:
        if run not in _cases:
            try:
                _cases[run] = opener()
            except InputError as error:
                raise InputError(f"On a Dask worker: {error} Each worker needs the files at the same paths.") from None
        case = _cases[run]
    with nullcontext() if case.model.thread_safe else _running:
        return task(case, job)


def _forget(run: str) -> None:
    _cases.pop(run, None)


def _itself(opener: Callable[[], Case]) -> Callable[[], Case]:
    return opener


class Cluster:
    def __init__(self, client: Any, opener: Callable[[], Case], progress: Progress | None) -> None:
        self._client, self._progress = client, progress or silent
        self.run = uuid.uuid4().hex
        # As a task and not as scattered data, it can be made again when the worker that holds it dies.
        self._opener = client.submit(_itself, opener, key=f"tracer-case-{self.run}")
        self.count = max(1, sum(client.nthreads().values()))

    def map(self, stage: str, task: Callable[[Case, Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
        pending: deque[Any] = deque()
        for done in range(len(jobs)):
            self._progress(stage, done, len(jobs))
            for job in jobs[done + len(pending) : done + 2 * self.count]:
                pending.append(self._client.submit(_Call(self.run, task, job), self._opener, pure=False))
            yield pending.popleft().result()


class _Call:
    """Dask looks into a task's arguments, and rebuilds the dataclasses and dicts that it finds. Not into this."""

    def __init__(self, run: str, task: Callable[[Case, Any], Any], job: Any) -> None:
        self.run, self.task, self.job = run, task, job

    def __call__(self, opener: Callable[[], Case]) -> Any:
        return _run(self.run, opener, self.task, self.job)


@contextmanager
def on_cluster(scheduler: Any, opener: Callable[[], Case], progress: Progress | None) -> Iterator[Cluster]:
    """`scheduler` is an address or a Client. `opener` is sent to the workers."""
    try:
        import distributed
    except ImportError:
        raise InputError('A scheduler needs Dask. Install it with: pip install "dask[distributed]"') from None
    with ExitStack() as stack:
        client = scheduler
        if not isinstance(scheduler, distributed.Client):
            try:
                client = stack.enter_context(
                    distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
                )
            except (OSError, ValueError, TypeError) as error:
                raise InputError(
                    f"No Dask scheduler answers at {scheduler}: {error}. Give its address as tcp://host:port."
                ) from None
        try:
            client.wait_for_workers(1, timeout=_CONNECT_SECONDS)
        except TimeoutError:
            raise InputError("The Dask scheduler has no workers. Start some with `dask worker ADDRESS`.") from None
        cluster = Cluster(client, opener, progress)
        try:
            yield cluster
        except distributed.KilledWorker as error:
            raise InputError(
                f"Workers keep dying on one batch: {error}. Give them more memory, or lower --batch-size."
            ) from None
        finally:
            client.run(_forget, cluster.run, on_error="ignore")
