"""OpenVINO, and ONNX Runtime with a library of custom operators."""

import importlib.util
import subprocess
import sys

import numpy as np
import pytest

import tracer
from tests.support.onnx_models import Net, convnet, mlp, static, with_weight
from tests.support.planted_faults import FAULTS

# Not importorskip: a plain import of OpenVINO sends telemetry.
needs_openvino = pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="OpenVINO is not installed")


@needs_openvino
@pytest.mark.parametrize("name", ["mask_of_float_minimum", "range_set_too_narrow", "relu_lost_to_symmetric_range"])
def test_openvino_gives_the_same_first_finding(name):
    model, target, data, _ = FAULTS[name][0](0)
    ours, theirs = (
        tracer.trace(model, data, target=target, runtime=runtime) for runtime in ("onnxruntime", "OpenVINO")
    )
    assert (theirs.findings[0].cause, theirs.findings[0].units) == (ours.findings[0].cause, ours.findings[0].units)
    assert theirs.provenance.runtime.startswith("openvino")


@needs_openvino
def test_openvino_runs_its_own_kernels_at_any_batch_size():
    model, data = convnet()
    report = tracer.trace(model, data, target=static(model, data, reduce_range=True), runtime="openvino", batch_size=5)
    assert report.findings == ()
    assert any(kernel.startswith("Convolution") for kernel in report.units[0].kernels)


@needs_openvino
def test_openvinos_telemetry_is_never_loaded():
    script = (
        "import sys; from tracer.backends.onnx.runtimes.openvino_runtime import OpenVino; print(OpenVino().label);"
        "print([name for name in sys.modules if 'telemetry' in name or 'tools.ovc' in name])"
    )
    lines = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert lines[0].startswith("openvino")
    assert lines[1] == "[]"


@pytest.mark.parametrize(
    "options",
    [
        {"runtime": "tensorrt"},
        {"precision_hint": "bf16"},
        {"runtime": "openvino", "provider": "cpu"},
        {"runtime": "openvino", "precision_hint": "int3"},
    ],
)
def test_options_that_do_not_fit_the_runtime(options):
    model, data = convnet()
    with pytest.raises(tracer.InputError, match="--"):
        tracer.trace(model, data, target=model, **options)


def test_a_library_of_custom_operators():
    library = pytest.importorskip("onnxruntime_extensions").get_library_path()
    net = Net()
    _, positive = net.op(
        "NegPos", net.dense(net.input("x", net.normal(8, 16)), 16, 16), outputs=2, domain="ai.onnx.contrib"
    )
    model = net.model(net.dense(positive, 16, 4, "after"))
    report = tracer.trace(model, net.data, target=with_weight(model, "after", np.negative), custom_ops=[library])
    assert [finding.units for finding in report.findings] == [("after",)]
    with pytest.raises(tracer.InputError, match="RegisterCustomOps"):
        tracer.trace(model, net.data, target=model, custom_ops=[__file__])


@needs_openvino
def test_openvino_does_not_quantize_activations_of_its_own_accord():
    model, data = mlp(width=128)
    report = tracer.trace(model, data, recipe="int8-weights:symmetric=false", runtime="openvino")
    assert max(unit.target_vs_emulated.rel_l2 for unit in report.units) < 1e-5
