"""The errors that the tracer raises on purpose."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from emulators.options import RecipeError
from reports.errors import ReportError
from reports.records.closeness import Stage
from reports.records.record import Report

CHECK_THE_DATA = "Check that the data is this model's."
OUT_OF_MEMORY = "The machine ran out of memory. Give a smaller --batch-size or --context, or fewer --samples."
# Runtimes and libraries have errors of their own for these two, which only the text tells apart.
_NO_MEMORY = re.compile(
    r"bad_alloc|out of memory|(failed|unable) to allocate|can(not|'t) allocate memory|MemoryError", re.I
)
_NO_ROOM = re.compile(r"no space left on device|disk quota exceeded|file too large", re.I)


class InputError(ValueError):
    """A model, target, data set or option that cannot be used. The message names the cause and the fix."""

    report: Report | None = None  # the result, if the work was done and only a later step failed


class MachineFault(InputError):
    """A file could not be written, or memory ran out. That is never a verdict on a model or a recipe."""


class CannotRun(Exception):
    """A unit or a model did not run. The message is the reason, as a report shows it."""

    def __init__(self, reason: str, node: str | None = None, advice: str | None = None) -> None:
        super().__init__(reason)
        self.node = node  # where it stopped, if that is known
        self.advice = advice  # the way out, where the data is not to blame


class Skipped(CannotRun):
    """The target leaves this unit out on purpose."""


class BrokenModel(InputError):
    """A model does not build, load or run. That is bad input for a trace, and a failed row for a sweep or a check."""

    def __init__(self, message: str, stage: Stage = "load", reason: object = None) -> None:
        raise_if_exhausted(message)
        super().__init__(message)
        self.stage = stage
        self.reason = str(reason or message).rstrip(".")  # without the advice
        self.node = reason.node if isinstance(reason, CannotRun) else None


def raise_if_exhausted(reason: object) -> None:
    """A machine without memory or disk space says nothing about a model or its data."""
    if _NO_MEMORY.search(str(reason)):
        raise MachineFault(OUT_OF_MEMORY) from None
    if _NO_ROOM.search(str(reason)):
        raise MachineFault("Cannot write a temporary file: the disk is full. Make room, or set TMPDIR.") from None


def unusable_data(positions: Iterable[int], error: CannotRun) -> InputError:
    samples = tuple(positions)
    raise_if_exhausted(error)
    if error.advice is not None:
        return InputError(f"The model does not run: {error}. {error.advice}")
    if len(samples) == 1:
        return InputError(f"The FP32 model does not run on sample {samples[0]}: {error}. {CHECK_THE_DATA}")
    return InputError(
        f"The FP32 model does not run on the batch of samples {samples[0]} to {samples[-1]}: {error}. "
        "Check those samples, or pass --batch-size 1 if the model takes one at a time."
    )


@contextmanager
def as_input_errors() -> Iterator[None]:
    """Callers of the tracer have one error to catch, and `reports` and `emulators` cannot import it."""
    try:
        yield
    except (ReportError, RecipeError) as problem:
        raise InputError(str(problem)) from None
