"""A user's function that runs units on a device, behind the Target protocol."""

import inspect
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tracer.backends.device.calls import OpenStep
from tracer.backends.device.masks import with_golden_masks
from tracer.core.errors import CannotRun, InputError, Skipped
from tracer.core.files import describe_failure, is_function_reference, load_function
from tracer.core.protocols import Arrays, Step, Target

_LONGEST_REASON = 300


class CallbackTarget(Target):
    is_under_test = True

    def __init__(self, source: Any) -> None:
        self._lock = threading.Lock()  # a device seldom takes two calls at once
        is_reference = is_function_reference(source)
        self._function: Callable[..., Any] = load_function(source) if is_reference else source
        name = getattr(self._function, "__name__", type(self._function).__name__)
        self.label = os.fspath(source) if is_reference else f"the function {name}"
        self._file = Path(getattr(getattr(self._function, "__code__", None), "co_filename", ""))
        blocks = getattr(self._function, "tracer_blocks", ())
        self.blocks = tuple(blocks) if isinstance(blocks, list | tuple) else (blocks,)  # patterns; it takes these whole
        if not all(isinstance(pattern, str) for pattern in self.blocks):
            raise InputError(f'{name}.tracer_blocks is {blocks!r}. Give the paths of modules, such as ["*.mlp"].')
        try:
            inspect.signature(self._function).bind_partial(None, None)
        except TypeError:
            raise InputError(
                f"The target ({self.label}) does not take a unit and its arguments. "
                f"Write it as `def {name}(unit, *args, **kwargs)`."
            ) from None
        except ValueError:  # a built-in has no signature
            pass

    def run_unit(self, step: Step) -> Arrays:
        assert isinstance(step, OpenStep)
        try:
            with self._lock:
                taps = step.hand_to(self._function)
        except (Exception, SystemExit) as error:
            text = " ".join(describe_failure(error, self._file).split()).rstrip(".: ")
            raise CannotRun(f"the callback fails with {text[:_LONGEST_REASON]}") from None
        if taps is None:
            raise Skipped("the callback skips it")
        if not taps:
            raise CannotRun("the callback returns no tensor for it; to skip a unit, return NotImplemented")
        return with_golden_masks(step, taps)
