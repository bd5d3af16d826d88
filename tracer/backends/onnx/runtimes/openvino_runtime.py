"""OpenVINO's CPU device, behind the Runtime protocol."""

import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from typing import Any, Self, Unpack

import numpy as np
import onnx

from tracer.backends.onnx.runtimes.protocols import Loading, Runnable, Runtime, RuntimeOptions, Session
from tracer.backends.onnx.runtimes.providers import NO_DYNAMIC_QUANTIZATION
from tracer.core.errors import CannotRun, InputError

PRECISIONS = ("f32", "bf16", "f16")
_CONVERTER = "openvino.tools.ovc"
_MOVES_DATA = ("Input", "Output", "Const", "Reorder", "Convert")


@cache
def _core() -> Any:
    """Importing OpenVINO imports its model converter, which sends telemetry. So the converter is kept out."""
    is_ours = _CONVERTER not in sys.modules
    if is_ours:
        sys.modules[_CONVERTER] = None  # type: ignore[assignment]
    try:
        return import_module("openvino").Core()
    except ImportError:
        raise InputError("--runtime openvino needs OpenVINO. Install it with: pip install openvino") from None
    finally:
        if is_ours:
            del sys.modules[_CONVERTER]


@dataclass(frozen=True)
class OpenVino(Runtime):
    # OpenVINO's own default is bf16 wherever the CPU has it, which would round where the graph does not.
    precision: str = "f32"
    name = "openvino"
    provider = "OpenVINO CPU"

    @classmethod
    def choose(cls, options: RuntimeOptions) -> Self:
        super().choose(replace(options, precision_hint=None))
        precision = (options.precision_hint or "f32").strip().casefold().replace("fp", "f")
        if precision not in PRECISIONS:
            raise InputError(f"--precision-hint is {options.precision_hint!r}. Give one of {', '.join(PRECISIONS)}.")
        return cls(precision)

    @property
    def widens_fp16(self) -> bool:
        return self.precision == "f32"

    @property
    def label(self) -> str:
        version = _core().get_versions("CPU")["CPU"].build_number.partition("-")[0]
        return f"openvino {version}, CPU, precision hint {self.precision}, dynamic quantization off"

    def load(self, model: Runnable, **how: Unpack[Loading]) -> Session:
        if not how.get("optimize", True):
            raise CannotRun("OpenVINO always optimizes a graph")
        if isinstance(model, bytes) and (folder := how.get("folder")) is not None:
            model = onnx.ModelProto.FromString(model)
            onnx.load_external_data_for_model(model, str(folder))
        try:
            read = _core().read_model(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model)
        except RuntimeError as error:
            raise CannotRun(_reason(error)) from None
        threads = {} if how.get("deployed") else {"INFERENCE_NUM_THREADS": 1}
        compiled = _Compiled(read, {"INFERENCE_PRECISION_HINT": self.precision, **NO_DYNAMIC_QUANTIZATION, **threads})
        return Session(compiled.run, compiled.kernels)


class _Compiled:
    """Compiled at the first run: OpenVINO picks its integer kernels only where it knows the channels."""

    def __init__(self, model: Any, settings: Mapping[str, Any]) -> None:
        self._model, self._settings = model, settings
        self._shapes: dict[str, list[int]] = {}
        self._compiled: Any = None
        self._lock = threading.Lock()
        self.kernels: dict[str, str] = {}

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        try:
            feed = {name: feed[name] for port in self._model.inputs for name in port.names & feed.keys()}
            request = self._fitting(feed).create_infer_request()
            results = request.infer(feed)
        except RuntimeError as error:
            raise CannotRun(_reason(error)) from None
        return {name: value for port, value in results.items() for name in port.names}

    def _fitting(self, feed: Mapping[str, Any]) -> Any:
        """An axis is fixed until it is seen to change."""
        with self._lock:
            shapes = {name: _either(self._shapes.get(name), np.shape(value)) for name, value in feed.items()}
            if self._compiled is None or shapes != self._shapes:
                model = self._model.clone()
                model.reshape({name: import_module("openvino").PartialShape(shape) for name, shape in shapes.items()})
                self._compiled, self._shapes = _core().compile_model(model, "CPU", self._settings), shapes
                self.kernels |= _kernels(self._compiled)
            return self._compiled


def _either(known: list[int] | None, shape: tuple[int, ...]) -> list[int]:
    if known is None or len(known) != len(shape):
        return list(shape)
    return [size if size == other else -1 for size, other in zip(known, shape, strict=True)]


def _kernels(compiled: Any) -> dict[str, str]:
    kernels: dict[str, str] = {}
    for node in compiled.get_runtime_model().get_ordered_ops():
        facts = node.get_rt_info()
        kind, precision, names = (
            facts[key].astype(str) for key in ("layerType", "runtimePrecision", "originalLayersNames")
        )
        if kind not in _MOVES_DATA and kind != "FakeQuantize":
            kernels |= {name.removesuffix("/WithoutBiases"): f"{kind} {precision}" for name in names.split(",")}
    return kernels


def _reason(error: Exception) -> str:
    lines = [line.strip(" -") for line in str(error).splitlines() if not line.startswith(("Exception from", "Check "))]
    return " ".join(filter(None, lines)).rstrip(".")
