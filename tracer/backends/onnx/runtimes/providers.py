"""The runtime, the execution provider and the session entries that a user asks for."""

from collections.abc import Mapping
from typing import Any

import onnxruntime as ort

from tracer.backends.onnx.runtimes.openvino_runtime import PRECISIONS, OpenVino
from tracer.backends.onnx.runtimes.protocols import Runtime
from tracer.backends.onnx.runtimes.sessions import CPU, OnnxRuntime
from tracer.core.errors import InputError


def choose_runtime(
    name: str | None, precision_hint: str | None, provider: str | None, entries: Mapping[str, Any] | None
) -> Runtime:
    chosen = (name or "onnxruntime").strip().casefold()
    if chosen not in ("onnxruntime", "openvino"):
        raise InputError(f"There is no runtime {name!r}. Give --runtime onnxruntime or --runtime openvino.")
    if chosen == "onnxruntime":
        if precision_hint is not None:
            raise InputError("--precision-hint is OpenVINO's. Add --runtime openvino, or leave it out.")
        return runtime_of(provider, entries)
    if provider is not None or entries:
        raise InputError("--provider and --session-option are ONNX Runtime's. Leave them out with --runtime openvino.")
    precision = (precision_hint or "f32").strip().casefold().replace("fp", "f")
    if precision not in PRECISIONS:
        raise InputError(f"--precision-hint is {precision_hint!r}. Give one of {', '.join(PRECISIONS)}.")
    return OpenVino(precision)


def runtime_of(provider: str | None, entries: Mapping[str, Any] | None) -> OnnxRuntime:
    """A provider may be named without "ExecutionProvider", in any letter case."""
    available = {_short(name): name for name in ort.get_available_providers()}
    if provider is not None and _short(provider) not in available:
        raise InputError(
            f"This ONNX Runtime has no provider {provider!r}. It has {', '.join(available.values())}. "
            "Install the package that brings yours, such as onnxruntime-gpu for CUDA."
        )
    config = {key.strip(): str(int(v) if isinstance(v, bool) else v).strip() for key, v in (entries or {}).items()}
    for key, value in config.items():
        # The runtime takes any key, and ignores those that it does not know.
        if "." not in key or not value or len(key) > 128 or len(value) > 2048:
            raise InputError(
                f"{key}={value} is not a session entry of ONNX Runtime. Write it as in session.x64quantprecision=1."
            )
    return OnnxRuntime(CPU if provider is None else available[_short(provider)], config)


def _short(name: str) -> str:
    return name.strip().casefold().removesuffix("executionprovider")
