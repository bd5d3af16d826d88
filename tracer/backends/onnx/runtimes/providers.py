"""ONNX Runtime's execution providers: what is known of each, and how one is found."""

import json
import platform
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

import onnxruntime as ort

from tracer.backends.onnx.runtimes import plug_ins
from tracer.core.errors import InputError
from tracer.core.native_output import silenced

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
OPENVINO, QNN = "OpenVINOExecutionProvider", "QNNExecutionProvider"
TENSORRT, WEBGPU = "TensorrtExecutionProvider", "WebGpuExecutionProvider"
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
_NO_TF32 = {"use_tf32": "0"}  # it would round the operands of every FP32 MatMul and Conv to 11 bits
# These providers refuse "1" and "0" for a switch.
_SPELL_OUT_SWITCHES, _SWITCHES = ("tensorrt", "dml"), {"1": "True", "0": "False"}
_OTHER_TENSORRT_SWITCHES = (
    "trt_detailed_build_log",
    "trt_dump_ep_context_model",
    "trt_dump_subgraphs",
    "trt_engine_hw_compatible",
    "trt_force_sequential_engine_build",
    "trt_force_timing_cache",
    "trt_int8_use_native_calibration_table",
    "trt_layer_norm_fp32_fallback",
)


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
        return self.name not in (CPU, CUDA, WEBGPU)

    @property
    def is_simulated(self) -> bool:
        return self._stand_in is not None

    @property
    def _stand_in(self) -> str | None:
        """What runs in place of the provider's device."""
        if self.name == QNN and _is_x86():
            return "Qualcomm's x86 build, not a device"
        return "software adapter, not a GPU" if self.name == WEBGPU and plug_ins.has_software_adapter(WEBGPU) else None

    @property
    def label(self) -> str:
        shown = [f"{key}={value}" for key, value in self.options.items() if key not in ("backend_path", "load_config")]
        simulated = [] if self._stand_in is None else [self._stand_in]
        return f"{self.name} ({', '.join(simulated + shown)})" if simulated or shown else self.name

    def add_to(self, options: ort.SessionOptions, one_thread: bool) -> list[Any] | None:
        """Gives the `providers` of an InferenceSession. A plug-in goes into the session's options instead."""
        given = ({"num_of_threads": "1"} if one_thread and self.name == OPENVINO else {}) | dict(self.options)
        devices = [] if self.name == CPU else [one for one in ort.get_ep_devices() if one.ep_name == self.name]
        if plugged_in := [one for one in devices if "library_path" in one.ep_metadata]:
            npus = [one for one in plugged_in if one.device.type == ort.OrtHardwareDeviceType.NPU]
            options.add_provider_for_devices((npus or plugged_in)[:1], given)
            return None
        if self.name == TENSORRT:  # it leaves to CUDA the nodes that it does not take
            return [(TENSORRT, given), (CUDA, _NO_TF32 | {key: given[key] for key in given.keys() & {"device_id"}})]
        return [(self.name, given)]


def _available() -> dict[str, str]:
    """Returns the providers by their short names. Older releases list a plug-in only among the devices."""
    names = (*ort.get_available_providers(), *(one.ep_name for one in ort.get_ep_devices()))
    return {_short(name): name for name in names}


def find_provider(wanted: str | None, options: Mapping[str, str]) -> Provider:
    """It may be named without "ExecutionProvider", in any letter case."""
    short = _short(wanted or CPU)
    if short not in _available():
        plug_ins.register(short)
    available = _available()
    if short not in available:
        raise InputError(
            f"This ONNX Runtime has no provider {wanted!r}. It has {', '.join(available.values())}. {_to_get(short)}"
        )
    name = available[short]
    if name == CPU and options:
        raise InputError("--provider-option is for another provider than the CPU's. Add --provider, or leave it out.")
    if name in (CUDA, TENSORRT):
        with silenced():  # it prints what it does not find, and a provider that does not load is refused later
            ort.preload_dlls()  # CUDA's libraries from pip are on no search path
    if name == TENSORRT:
        options = {
            key: _SWITCHES.get(value, value) if _is_tensorrt_switch(key) else value for key, value in options.items()
        }
    return Provider(name, _defaults(name, options) | dict(options))


def _is_tensorrt_switch(key: str) -> bool:
    return key.endswith("_enable") or key in _OTHER_TENSORRT_SWITCHES


def option_text(provider: str, value: object) -> str:
    """Providers differ in how they spell a switch."""
    if not isinstance(value, bool):
        return str(value).strip()
    return str(value) if _short(provider) in _SPELL_OUT_SWITCHES else str(int(value))


def _defaults(name: str, options: Mapping[str, str]) -> dict[str, str]:
    if name == CUDA:
        return _NO_TF32
    if name == OPENVINO:
        is_cpu = options.get("device_type", "CPU") == "CPU"
        return {"device_type": "CPU"} | (
            {"load_config": json.dumps({"CPU": NO_DYNAMIC_QUANTIZATION})} if is_cpu else {}
        )
    if name == QNN:
        defaults = {} if "backend_type" in options else {"backend_path": plug_ins.qnn_htp_path()}
        return defaults | ({"soc_model": _SNAPDRAGON_8_GEN_3} if _is_x86() and "htp_arch" not in options else {})
    return {}


def _to_get(short: str) -> str:
    if (build := _BUILDS.get(short)) is None:
        return "Install the package that brings yours, such as onnxruntime-gpu or a plug-in, onnxruntime-ep-NAME."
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
