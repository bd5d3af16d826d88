"""Plain sessions on ONNX Runtime's WebGPU provider, to check the tracer against."""

import math

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from tests.support.onnx_models import rel_l2
from tracer.backends.onnx.runtimes.protocols import RuntimeOptions
from tracer.backends.onnx.runtimes.providers import WEBGPU
from tracer.backends.onnx.runtimes.sessions import OnnxRuntime
from tracer.core.errors import InputError


def require_webgpu():
    """Loads the plug-in and finds a driver."""
    try:
        OnnxRuntime.choose(RuntimeOptions("webgpu"))
    except InputError as error:
        pytest.skip(f"WebGPU, or a Vulkan driver, is not installed: {error}")


def run_on_webgpu(model, data):
    """Returns the first output."""
    require_webgpu()
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.add_provider_for_devices([one for one in ort.get_ep_devices() if one.ep_name == WEBGPU][:1], {})
    return ort.InferenceSession(model.SerializeToString(), options).run(None, data)[0]


def error_on_webgpu(model, data, expected):
    got = run_on_webgpu(model, data)
    return rel_l2(got, np.reshape(expected, got.shape)) if np.isfinite(got).all() else math.inf


def needless_casts(model):
    """The Casts that undo the Cast before them."""
    casts = {node.output[0]: node for node in model.graph.node if node.op_type == "Cast"}
    floats = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
    pairs = ((node, casts[node.input[0]]) for node in casts.values() if node.input[0] in casts)
    return [node.name for node, before in pairs if {node.attribute[0].i, before.attribute[0].i} == set(floats)]
