"""Execution providers: Qualcomm's x86 build where it is installed, and providers that do not run."""

import importlib.util
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

import tracer
from tests.support.onnx_models import Net, convnet, dynamic, mlp, rel_l2, run, static
from tests.support.planted_faults import FAULTS
from tracer.backends.onnx.runtimes import providers, sessions
from tracer.backends.onnx.runtimes.protocols import RuntimeOptions
from tracer.backends.onnx.runtimes.sessions import OnnxRuntime

needs_qnn = pytest.mark.skipif(not importlib.util.find_spec("onnxruntime_qnn"), reason="QNN is not installed")
needs_cpu_build = pytest.mark.skipif(
    providers.CUDA in onnxruntime.get_available_providers(), reason="this build has CUDA"
)


@needs_cpu_build
@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize("command", [tracer.trace, tracer.check, tracer.sweep, tracer.plan])
def test_a_provider_that_is_listed_and_does_not_load_is_an_error(command, monkeypatch):
    """As onnxruntime-gpu does without CUDA's libraries, the runtime warns and makes a session on the CPU."""
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [providers.CUDA, providers.CPU])
    model, data = mlp()
    with pytest.raises(tracer.InputError, match=r"CUDAExecutionProvider is installed but does not run: .* the CPU"):
        command(
            model,
            data,
            target=dynamic(model),
            provider="cuda",
            **{"goal": "rel_l2<=1"} if command is tracer.plan else {},
        )


def test_tf32_is_off_unless_it_is_asked_for(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [providers.CUDA])
    assert providers.find_provider("CUDA", {}).options == {"use_tf32": "0"}
    assert providers.find_provider("CUDA", {"use_tf32": "1"}).options == {"use_tf32": "1"}


@needs_cpu_build
def test_a_build_that_was_overwritten_is_recognized(monkeypatch):
    installed = [SimpleNamespace(name=name, version="1.30.0") for name in ("onnxruntime", "onnxruntime_gpu")]
    monkeypatch.setattr(providers.metadata, "distributions", lambda: installed)
    with pytest.raises(tracer.InputError, match=r"overwritten.*uninstall -y onnxruntime &&.*onnxruntime-gpu==1\.30"):
        providers.find_provider("cuda", {})


@needs_qnn
def test_a_backend_that_takes_no_node_is_an_error():
    model, data = mlp()
    with pytest.raises(tracer.InputError, match="leaves every node"):
        tracer.check(model, data, target=model, provider="qnn", provider_options={"backend_path": "missing.so"})


@needs_qnn
def test_a_target_that_the_provider_takes_no_node_of_is_not_run_in_its_name():
    net = Net()
    model = net.model(net.op("Erf", net.op("Sinh", net.input("x", net.normal(4, 8)))))
    with pytest.raises(tracer.InputError, match="takes none of its nodes"):
        tracer.trace(model, net.data, target=model, provider="qnn")


@needs_qnn
def test_a_node_that_falls_back_is_named_and_leaves_the_verdict_incomplete():
    net = Net()
    hidden = net.op("Sinh", net.dense(net.input("x", net.normal(8, 16) / 4), 16, 16), name="odd_one")
    model = net.model(net.dense(hidden, 16, 16, "after"))
    options = {"target": static(model, net.data), "provider": "qnn", "task": "tensor"}
    report, checked = tracer.trace(model, net.data, **options), tracer.check(model, net.data, **options)
    assert report.verdict == checked.verdict == "incomplete"
    assert "(1 Sinh): odd_one." in report.not_checked[0]
    assert checked.results[0].not_checked == report.not_checked


@needs_qnn
def test_the_npu_gives_the_same_first_finding():
    model, target, data, _ = FAULTS["range_set_too_narrow"][0](0)
    ours, theirs = (tracer.trace(model, data, target=target, provider=name) for name in ("cpu", "qnn"))
    assert (theirs.findings[0].cause, theirs.findings[0].units) == (ours.findings[0].cause, ours.findings[0].units)
    assert any(kernel.startswith("QNN ") for unit in theirs.units for kernel in unit.kernels)


@needs_qnn
def test_a_healthy_model_with_16_bit_activations_has_no_findings():
    """The NPU's Sigmoid is off by a sixth if its scale is calibrated, and its Tanh is a table."""
    net = Net()
    x = net.op("Tanh", net.dense(net.input("x", net.normal(8, 16)), 16, 16))
    model = net.model(net.op("Sigmoid", net.dense(x, 16, 16, "after")))
    report = tracer.trace(model, net.data, recipe="int8:activations=uint16", provider="qnn", task="tensor")
    assert (report.verdict, report.findings) == ("ok", ())
    assert any(unit.target_vs_emulated.rel_l2 > 2 * unit.emulated.rel_l2 for unit in report.units)


@needs_qnn
def test_a_model_is_compiled_once_for_each_shape(monkeypatch):
    model, data = convnet()
    target, runtime = static(model, data), OnnxRuntime.choose(RuntimeOptions("qnn"))
    placed, placement = [], sessions._placement
    monkeypatch.setattr(sessions, "_placement", lambda *given: placed.append(1) or placement(*given))
    session = runtime.load(target)
    for size in (2, 3, 2, 3):
        feed = {name: array[:size] for name, array in data.items()}
        (got,) = session.run(feed).values()
        assert 0 < rel_l2(got, np.reshape(run(target, feed), got.shape)) < 0.05
    assert len(placed) == 2
    assert "Conv" in session.placement.on_provider.values()


@needs_qnn
def test_a_plan_is_proven_on_the_npu(tmp_path):
    model, target, data, _ = FAULTS["range_set_too_narrow"][0](0)
    options = {"goal": "rel_l2<=0.05", "provider": "qnn", "samples": 16}
    report = tracer.plan(model, data, target=target, output=tmp_path / "fixed.onnx", **options)
    assert (report.holdout.met, report.not_checked) == (True, ())
    assert not any("integer kernels" in note for note in report.notes)  # a compiled graph does not show its kernels
    assert tracer.check(model, data, target=tmp_path / "fixed.onnx", **options).passed


def test_tensorrt_gets_its_switches_in_words_and_cuda_beside_it(monkeypatch):
    preloaded = []
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [providers.TENSORRT, providers.CUDA])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: preloaded.append(True))
    typed = {"trt_fp16_enable": True, "trt_int8_enable": "0", "trt_dump_subgraphs": "1", "device_id": 1}
    provider = providers.find_provider("tensorrt", sessions._as_text(typed, "tensorrt"))
    assert provider.add_to(onnxruntime.SessionOptions(), one_thread=True) == [
        (
            providers.TENSORRT,
            {"trt_fp16_enable": "True", "trt_int8_enable": "False", "trt_dump_subgraphs": "True", "device_id": "1"},
        ),
        (providers.CUDA, {"use_tf32": "0", "device_id": "1"}),
    ]
    assert preloaded


def test_any_plug_in_is_found_by_its_name(monkeypatch, tmp_path):
    names = [providers.CPU]
    (tmp_path / "onnxruntime_ep_toy.py").write_text(
        "get_ep_name = lambda: 'ToyExecutionProvider'\nget_library_path = lambda: 'libtoy.so'\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: names)
    monkeypatch.setattr(onnxruntime, "register_execution_provider_library", lambda name, _: names.append(name))
    assert providers.find_provider("Toy", {}).name == "ToyExecutionProvider"
    with pytest.raises(tracer.InputError, match="has no provider 'no"):
        providers.find_provider("no.such", {})


def test_a_software_driver_is_no_gpu(monkeypatch):
    gpu = SimpleNamespace(ep_name=providers.WEBGPU, device=SimpleNamespace(type=onnxruntime.OrtHardwareDeviceType.GPU))
    monkeypatch.setattr(onnxruntime, "get_ep_devices", lambda: [gpu])
    monkeypatch.delenv("VK_ICD_FILENAMES", raising=False)
    monkeypatch.delenv("VK_DRIVER_FILES", raising=False)
    assert not providers.Provider(providers.WEBGPU).is_simulated
    monkeypatch.setenv("VK_DRIVER_FILES", "icd.d/lvp_icd.x86_64.json")
    assert "software adapter" in providers.Provider(providers.WEBGPU).label
