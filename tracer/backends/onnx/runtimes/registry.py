"""The runtimes that --runtime can name."""

from tracer.backends.onnx.runtimes.openvino_runtime import OpenVino
from tracer.backends.onnx.runtimes.protocols import Runtime, RuntimeOptions
from tracer.backends.onnx.runtimes.sessions import OnnxRuntime
from tracer.core.errors import InputError

RUNTIMES: dict[str, type[Runtime]] = {runtime.name: runtime for runtime in (OnnxRuntime, OpenVino)}


def register_runtime(runtime: type[Runtime]) -> None:
    RUNTIMES[runtime.name] = runtime


def choose_runtime(name: str | None, options: RuntimeOptions) -> Runtime:
    chosen = (name or OnnxRuntime.name).strip().casefold()
    if chosen not in RUNTIMES:
        raise InputError(f"There is no runtime {name!r}. Give {' or '.join(f'--runtime {one}' for one in RUNTIMES)}.")
    return RUNTIMES[chosen].choose(options)
