"""Results go to stdout; progress and errors go to stderr."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tracer.core.progress import Progress

if TYPE_CHECKING:
    from reports.records.record import Report
    from reports.view import View

# Work that ends sooner gets no bar.
_QUIET_SECONDS = 0.5
_LOG_SECONDS = 30  # between two lines of progress in a log


def say_report(report: "Report", view: "View") -> None:
    from reports.kinds import document_of
    from reports.render.console import write

    write(document_of(report, view), sys.stdout)


@contextmanager
def shown_after(report: "Report", view: "View") -> Iterator[None]:
    """Also if the block fails: a full disk must not cost the result of a long run."""
    try:
        yield
    finally:
        say_report(report, view)


def say_error(message: str) -> None:
    from reports.render.console import write_text
    from reports.text import printable

    write_text("Error: " + "".join(f"{printable(line)}\n" for line in message.split("\n")), sys.stderr)


def _log_lines() -> Progress:
    from reports.render.console import write_text
    from reports.text import printable

    started = last = time.monotonic()

    def log(stage: str, done: int, total: int) -> None:
        nonlocal last
        if (now := time.monotonic()) - last >= _LOG_SECONDS:
            last, count = now, f", {done} of {total}" if total > 1 else ""
            write_text(f"[{now - started:.0f} s] {printable(stage)}{count}\n", sys.stderr)

    return log


@contextmanager
def progress_bar() -> Iterator[Progress | None]:
    """Yields a `progress(stage, done, total)` that any thread may call: a bar in a terminal, and lines in a log."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield None if sys.stderr is None else _log_lines()
        return
    import threading

    from rich.console import Console
    from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
    from rich.progress import Progress as Bar

    from reports.text import printable

    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    bar = Bar(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4, redirect_stdout=False)
    task = bar.add_task("loading", total=None)
    starter = threading.Timer(_QUIET_SECONDS, bar.start)
    starter.start()
    try:
        # One task that never finishes, so that its clock runs through all the stages.
        yield lambda stage, done, total: bar.update(
            task, description=printable(stage), total=1, completed=min(done / max(total, 1), 0.999)
        )
    finally:
        starter.cancel()
        starter.join()
        if bar.live.is_started:
            bar.stop()
