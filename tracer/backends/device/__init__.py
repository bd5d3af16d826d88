"""The user's own device: a callback that runs its units, a dump of its results, and captures to make dumps from."""

import os
from typing import Any

from tracer.core.files import is_function_reference
from tracer.core.options import RUNTIME, Option
from tracer.core.request import Side, SourceKind

MANIFEST = "manifest.json"


def _is_callback(source: Any, side: Side) -> bool:
    return side == "target" and (is_function_reference(source) or callable(source))


def _is_dump(source: Any, side: Side) -> bool:
    path = os.path.expanduser(source) if side == "target" and isinstance(source, str | os.PathLike) else ""
    return os.path.isdir(path) or path.lower().endswith(".npz")


def _is_capture(source: Any, side: Side) -> bool:
    is_path = side == "model" and isinstance(source, str | os.PathLike)
    return is_path and os.path.isfile(os.path.join(os.path.expanduser(source), MANIFEST))


_DUMP_MODE = Option(
    *("MODE", "teacher-forced if each unit of a dump got FP32 inputs, or else free-running.", str, RUNTIME),
    commands=("trace", "sweep", "check"),
    misuse="describes a dump, and no --target is a folder",
)
_MODULE = "tracer.backends.device.backend"
CALLBACK = SourceKind("callback", _is_callback, f"{_MODULE}:CallbackBackend", is_device=True)
DUMP = SourceKind("dump", _is_dump, f"{_MODULE}:DumpBackend", {"dump_mode": _DUMP_MODE}, is_device=True, is_stored=True)
CAPTURE = SourceKind("capture", _is_capture, f"{_MODULE}:CaptureBackend", is_device=True, is_stored=True)
