"""The errors that the tracer raises on purpose."""


class InputError(ValueError):
    """A model, target, data set or option that cannot be used. The message names the cause and the fix."""


class CannotWrite(InputError):
    """A file could not be written. That is no fault of a model or a recipe, so it is never a verdict on one."""


class CannotRun(Exception):
    """A unit or a model did not run. The message is the reason, as a report shows it."""
