"""ONNX Runtime's execution providers: what is known of each, and how one is found."""

import json
import platform
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module, metadata
from typing import Any

import onnxruntime as ort

from tracer.core.errors import InputError

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
OPENVINO, QNN = "OpenVINOExecutionProvider", "QNNExecutionProvider"
# By default OpenVINO also quantizes the activations that meet 8-bit or 4-bit weights, which no graph asks for.
NO_DYNAMIC_QUANTIZATION = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}

# The package with each provider. All of them install into the folder of the package onnxruntime.
_BUILDS = {
    "cuda": "onnxruntime-gpu",
    "tensorrt": "onnxruntime-gpu",
    "openvino": "onnxruntime-openvino",
    "dml": "onnxruntime-directml",
    "migraphx": "onnxruntime-migraphx",
}
# Without a chip to compile for, the x86 build takes the oldest HTP, on which some valid graphs do not compile.
_SNAPDRAGON_8_GEN_3 = "57"


@dataclass(frozen=True)
class Provider:
    name: str = CPU
    options: Mapping[str, str] = field(default_factory=dict)

    @property
    def short_name(self) -> str:
        return self.name.removesuffix("ExecutionProvider")

    @property
    def compiles(self) -> bool:
        """Whether it turns subgraphs into programs of its own, for fixed shapes. Most providers do."""
        return self.name not in (CPU, CUDA)

    @property
    def is_simulated(self) -> bool:
        return self.name == QNN and _is_x86()

    @property
    def label(self) -> str:
        shown = [f"{key}={value}" for key, value in self.options.items() if key not in ("backend_path", "load_config")]
        simulated = ["Qualcomm's x86 build, not a device"] if self.is_simulated else []
        return f"{self.name} ({', '.join(simulated + shown)})" if simulated or shown else self.name

    def add_to(self, options: ort.SessionOptions, one_thread: bool) -> list[Any] | None:
        """Gives the `providers` of an InferenceSession. A plug-in goes into the session's options instead."""
        given = ({"num_of_threads": "1"} if one_thread and self.name == OPENVINO else {}) | dict(self.options)
        devices = [] if self.name == CPU else [one for one in ort.get_ep_devices() if one.ep_name == self.name]
        plug_ins = [one for one in devices if "library_path" in one.ep_metadata]
        if not plug_ins:
            return [(self.name, given)]
        npus = [one for one in plug_ins if one.device.type == ort.OrtHardwareDeviceType.NPU]
        options.add_provider_for_devices((npus or plug_ins)[:1], given)
        return None


def find_provider(wanted: str | None, options: Mapping[str, str]) -> Provider:
    """It may be named without "ExecutionProvider", in any letter case."""
    short = _short(wanted or CPU)
    defaults = _register_qnn(options) if short == "qnn" else {}
    available = {_short(name): name for name in ort.get_available_providers()}
    if short not in available:
        raise InputError(
            f"This ONNX Runtime has no provider {wanted!r}. It has {', '.join(available.values())}. {_to_get(short)}"
        )
    name = available[short]
    if name == CPU and options:
        raise InputError("--provider-option is for another provider than the CPU's. Add --provider, or leave it out.")
    if name == CUDA:
        defaults = {"use_tf32": "0"}  # it would round the operands of every FP32 MatMul and Conv to 11 bits
    elif name == OPENVINO:
        defaults = {"device_type": "CPU"}
        if options.get("device_type", "CPU") == "CPU":
            defaults["load_config"] = json.dumps({"CPU": NO_DYNAMIC_QUANTIZATION})
    return Provider(name, defaults | dict(options))


def _register_qnn(options: Mapping[str, str]) -> dict[str, str]:
    """Gives its default options."""
    try:
        plug_in = import_module("onnxruntime_qnn")
    except ImportError:
        raise InputError("--provider qnn needs Qualcomm's plug-in. Install it: pip install onnxruntime-qnn") from None
    if QNN not in ort.get_available_providers():
        try:
            ort.register_execution_provider_library(QNN, plug_in.get_library_path())
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise InputError(
                f"onnxruntime-qnn does not load in onnxruntime {ort.__version__}: {error}. Upgrade both."
            ) from None
    defaults = {} if "backend_type" in options else {"backend_path": plug_in.get_qnn_htp_path()}
    return defaults | ({"soc_model": _SNAPDRAGON_8_GEN_3} if _is_x86() and "htp_arch" not in options else {})


def _to_get(short: str) -> str:
    if (build := _BUILDS.get(short)) is None:
        return "Install the package that brings yours, such as onnxruntime-gpu for CUDA."
    versions = {(one.name or "").lower().replace("_", "-"): one.version for one in metadata.distributions()}
    others = " ".join(sorted({"onnxruntime", *_BUILDS.values()} & versions.keys() - {build}))
    removal = f"pip uninstall -y {others} && " if others else ""
    if build not in versions:
        return f"Install the build that has it: {removal}pip install {build}"
    return (
        f"{build} is installed, but another build of ONNX Runtime has overwritten its files. Restore them: "
        f"{removal}pip install --force-reinstall --no-deps {build}=={versions[build]}"
    )


def _short(provider: str) -> str:
    return provider.strip().casefold().removesuffix("executionprovider")


def _is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")
