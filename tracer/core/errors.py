"""The errors that the tracer raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager

from emulators.options import RecipeError
from reports.errors import ReportError
from reports.records.closeness import Stage

CHECK_THE_DATA = "Check that the data is this model's."


class InputError(ValueError):
    """A model, target, data set or option that cannot be used. The message names the cause and the fix."""


class CannotWrite(InputError):
    """A file could not be written. That is no fault of a model or a recipe, so it is never a verdict on one."""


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
        super().__init__(message)
        self.stage = stage
        self.reason = str(reason or message).rstrip(".")  # without the advice
        self.node = reason.node if isinstance(reason, CannotRun) else None


def unusable_data(samples: tuple[int, ...], error: CannotRun) -> InputError:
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
