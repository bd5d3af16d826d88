"""Sessions as a user makes them, with the runtime's own optimizations and threads."""

from pathlib import Path

import onnxruntime as ort

from tracer.backends.onnx.runtimes.sessions import OnnxRuntime, reason_of
from tracer.core.errors import CannotRun

_STOP_SPINNING = "session.force_spinning_stop"


def default_options(runtime: OnnxRuntime) -> ort.SessionOptions:
    options = runtime.options()
    if _STOP_SPINNING not in runtime.config:
        # Threads that spin on after a run would take the cores of the next model's. This changes no result.
        options.add_session_config_entry(_STOP_SPINNING, "1")
    return options


def default_session(
    path: Path, runtime: OnnxRuntime, options: ort.SessionOptions | None = None
) -> ort.InferenceSession:
    """`options` are the default ones with something added. Raises CannotRun."""
    try:
        return ort.InferenceSession(
            path, options or default_options(runtime), [runtime.provider], enable_fallback=False
        )
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise CannotRun(reason_of(error).removeprefix(f"Load model from {path} failed:").strip()) from None
