"""Find where a model loses accuracy in low precision, whether the format or the runtime is to blame, and why."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tracer.core.errors import InputError

if TYPE_CHECKING:
    from tracer.commands.apply_plan import apply_plan
    from tracer.commands.capture import capture
    from tracer.commands.check import check
    from tracer.commands.demo import demo
    from tracer.commands.diff import diff
    from tracer.commands.extract import extract
    from tracer.commands.plan import plan
    from tracer.commands.show import show
    from tracer.commands.sweep import sweep
    from tracer.commands.trace import trace

__all__ = ["InputError", "apply_plan", "capture", "check", "demo", "diff", "extract", "plan", "show", "sweep", "trace"]

# ONNX Runtime's Linux wheel sends telemetry unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `tracer --help` does not wait for the runtimes.
    if name in __all__:
        return getattr(import_module(f"tracer.commands.{name}"), name)
    raise AttributeError(f"module 'tracer' has no attribute {name!r}")
