"""Find where a model loses accuracy in low precision, whether the format or the runtime is to blame, and why."""

import os
import sys
from importlib import import_module, util
from typing import TYPE_CHECKING, Any

for _name in ("reports", "emulators"):
    _spec, _root = util.find_spec(_name), os.path.dirname(__path__[0])
    if _spec and _spec.origin and os.path.realpath(_spec.origin) != os.path.realpath(f"{_root}/{_name}/__init__.py"):
        _clash = (
            f"{_spec.origin} hides precision-tracer's own package {_name!r}. Rename it, or run from another folder."
        )
        if sys.argv[:1] != ["-m"]:
            raise ImportError(_clash)
        print(f"Error: {_clash}", file=sys.stderr)
        sys.exit(2)

from tracer.core.errors import InputError  # noqa: E402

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
