"""Results go to stdout; progress and errors go to stderr."""

import gc
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

from tracer.core.errors import InputError
from tracer.core.options import REPORT, Option
from tracer.core.progress import Progress

if TYPE_CHECKING:
    from reports.records.record import Report
    from reports.view import View

Record = TypeVar("Record", bound="Report")

SHOWING = {
    "all": Option("", "Show every unit, finding and output.", bool, REPORT),
    "top": Option("N", "Show the N units with most impact (5).", int, REPORT),
    "order": Option("impact|execution", "The order of the rows (impact).", str, REPORT),
    "blocks": Option("", "Show blocks in place of units.", bool, REPORT),
    "filter": Option("PATTERN", "Show units whose name, op, node or tensor matches; * is a wildcard.", str, REPORT),
}
# Work that ends sooner gets no bar.
_QUIET_SECONDS = 0.5
_LOG_SECONDS = 30  # between two lines of progress in a log


def view_of(options: dict[str, Any], blocks: bool = False) -> "View":
    """Takes the options that choose what the terminal shows out of `options`."""
    from reports.view import DEFAULT_TOP, View

    top, everything, order = options.pop("top", None), options.pop("all", False), options.pop("order", "impact").lower()
    if top is not None and everything:
        raise InputError("--all and --top contradict each other. Give one of them.")
    if top is not None and top < 1:
        raise InputError(f"--top is {top}. Give 1 or more.")
    if order not in ("impact", "execution"):
        raise InputError(f"There is no --order {order}. Give impact or execution.")
    rows, blocks = None if everything else top or DEFAULT_TOP, options.pop("blocks", False) or blocks
    return View(
        top=rows, order=order, blocks=blocks, pattern=options.pop("filter", None), unit=options.pop("unit", None)
    )


def say_report(report: "Report", view: "View") -> None:
    from reports.kinds import document_of
    from reports.render.console import write

    write(document_of(report, view), sys.stdout)


def run_and_show(command: Callable[..., Record], view: "View", *arguments: Any, **options: Any) -> Record:
    """The report is shown even if it cannot be saved, so that a full disk does not cost the result of a long run."""
    try:
        with _without_collecting_modules(), _showing_notices(), progress_bar() as progress:
            report = command(*arguments, **options, progress=progress)
    except InputError as error:
        if error.report is not None:
            say_report(error.report, view)
        raise
    say_report(report, view)
    return report


@contextmanager
def _without_collecting_modules() -> Iterator[None]:
    """What has been imported is no garbage, and each search of it would take a twentieth of a second."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if sys.stderr is not None:
            say(record.getMessage(), sys.stderr)


@contextmanager
def _showing_notices() -> Iterator[None]:
    log, handler = logging.getLogger("tracer"), _Notices()
    before, log.propagate = (log.level, log.propagate), False
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(before[0])
        log.propagate = before[1]


def say(message: str, stream: TextIO | None = None) -> None:
    from reports.render.console import write_text
    from reports.text import printable

    write_text("".join(f"{printable(line)}\n" for line in message.split("\n")), stream or sys.stdout)


def _log_lines() -> Progress:
    started = last = time.monotonic()

    def log(stage: str, done: int, total: int) -> None:
        nonlocal last
        if (now := time.monotonic()) - last >= _LOG_SECONDS:
            last, count = now, f", {done} of {total}" if total > 1 else ""
            say(f"[{now - started:.0f} s] {stage}{count}", sys.stderr)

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
