"""Execution providers that come as plug-ins: a Python package that holds a library for ONNX Runtime to load."""

import ctypes
import os
import sys
from contextlib import suppress
from importlib import import_module, util
from pathlib import Path

import onnxruntime as ort

from tracer.core.errors import InputError
from tracer.core.native_output import silenced

# The module of any other plug-in is onnxruntime_ep_NAME.
_MODULES = {"qnn": "onnxruntime_qnn"}
_PACKAGES = {"qnn": "onnxruntime-qnn", "webgpu": "onnxruntime-ep-webgpu"}
_VULKAN_LOADER = "libvulkan.so.1"
_DRIVER_SETTINGS = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES")
_SOFTWARE_DRIVERS = ("lvp_icd", "swiftshader")
NO_ADAPTER_ADVICE = (
    "WebGPU needs a GPU with its driver, or on Linux a software one: install mesa-vulkan-drivers and libvulkan1, "
    "or conda-forge's mesa-lavapipe and libvulkan-loader."
)


def register(name: str) -> None:
    """Loads the plug-in for a provider's short name, if one is installed."""
    module = _MODULES.get(name, f"onnxruntime_ep_{name}")
    if not module.isidentifier() or util.find_spec(module) is None:
        if name in _PACKAGES:
            raise InputError(f"--provider {name} needs a plug-in. Install it: pip install {_PACKAGES[name]}")
        return
    if name == "webgpu":
        os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")  # it counts only where there is no GPU
    with suppress(ImportError):  # QNN brings a libffi that breaks the audio reader's, unless that is loaded first.
        import_module("_cffi_backend")
    try:
        plug_in = import_module(module)
        with silenced():
            ort.register_execution_provider_library(plug_in.get_ep_name(), plug_in.get_library_path())
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise InputError(f"{module} does not load in onnxruntime {ort.__version__}: {error}. Upgrade both.") from None
    if name == "webgpu" and has_software_adapter(plug_in.get_ep_name()):
        _add_software_driver()


def qnn_htp_path() -> str:
    """Returns the library of Qualcomm's NPU backend. A build that has QNN built in finds it by its name."""
    if util.find_spec(_MODULES["qnn"]) is None:
        return "QnnHtp.dll" if sys.platform == "win32" else "libQnnHtp.so"
    return import_module(_MODULES["qnn"]).get_qnn_htp_path()


def has_software_adapter(provider: str) -> bool:
    """Whether a GPU's shaders run on the CPU: there is no GPU, or Vulkan is told to use only a software driver."""
    drivers = next(filter(None, map(os.environ.get, _DRIVER_SETTINGS)), "").split(os.pathsep)
    if all(any(word in driver for word in _SOFTWARE_DRIVERS) for driver in drivers):
        return True
    return not any(
        one.ep_name == provider and one.device.type == ort.OrtHardwareDeviceType.GPU for one in ort.get_ep_devices()
    )


def _add_software_driver() -> None:
    """Finds one in this Python's environment, where conda or the Makefile puts it."""
    for prefix in (Path(sys.prefix, "vulkan"), Path(sys.prefix)):
        if driver := next(prefix.glob("share/vulkan/icd.d/lvp_icd*.json"), None):
            os.environ.setdefault("VK_ADD_DRIVER_FILES", str(driver))
            with suppress(OSError):  # the system's loader serves as well
                ctypes.CDLL(str(prefix / "lib" / _VULKAN_LOADER))
            return
