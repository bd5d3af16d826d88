"""Models and metrics that plans, sweeps and checks once stumbled over."""

import shlex
import sys

import numpy as np
import onnx
import pytest

import tracer
from tests.support import onnx_models as models
from tests.support.commands import save_pair, tracer_command
from tests.support.onnx_models import Net, rel_l2, run

NO_CRASH = {"optimization.disable_specified_optimizers": "NchwcTransformer"}


def start():
    net = Net()
    return net, net.layer(net.input("x", net.normal(12, 5, 16)), 16, 16)


def test_custom_operators_reach_every_command_and_those_that_it_offers(tmp_path, monkeypatch):
    library = pytest.importorskip("onnxruntime_extensions").get_library_path()
    monkeypatch.chdir(tmp_path)
    net, x = start()
    _, positive = net.op("NegPos", x, outputs=2, domain="ai.onnx.contrib")
    save_pair(tmp_path, net.model(net.dense(positive, 16, 4, "after")), net.data)

    def command(*words):
        monkeypatch.setattr("tracer.backends.onnx.runtimes.sessions._LIBRARIES", {})  # as in a new process
        return tracer_command(*words)

    given = "float.onnx", "--data", "inputs.npz", "--custom-ops", library, "--goal", "rel_l2<=0.02"
    assert command("sweep", *given, "--recipe", "int8-dynamic", "--latency-batch", 1).status == 0
    assert command("check", *given, "--recipe", "int8:weights=uint8", "--calibration-data", "inputs.npz").status == 0
    assert command("check", *given[:3], "--recipe", "fp16").status == 1
    assert command("check", *given, "--recipe", "int4-weights", "--json", "check.json").status == 1
    (result,) = tracer.show("check.json").results
    assert result.error is None and result.rel_l2 > 0.02
    assert command(*shlex.split(result.trace_command)[1:], "--tolerance", 0.02, "--json", "trace.json").status == 0
    offered = tracer.show("trace.json").findings[0].command
    assert command(*shlex.split(offered)[1:]).status == 0 and (tmp_path / "fixed.onnx").exists()


def test_an_input_that_is_an_output_too(tmp_path):
    net, x = start()
    model = net.model("x", net.dense(x, 16, 8))
    assert tracer.plan(model, net.data, recipe="int8", goal="rel_l2<=0.004", output=tmp_path / "fixed.onnx").met
    same, result = run(onnx.load(tmp_path / "fixed.onnx"), net.data)
    assert np.array_equal(same, net.data["x"]) and rel_l2(result, run(model, net.data)[1]) <= 0.004


def test_the_reader_of_a_random_node_can_be_put_in_float():
    net, x = start()
    model = net.model(net.dense(net.op("Add", x, net.op("RandomNormalLike", x), name="noisy"), 16, 8))
    report = tracer.plan(model, net.data, recipe="int8", goal="rel_l2<=0.004")
    assert report.met and "noisy" in report.kept


def test_an_fp16_model_that_crashes_the_runtime_does_not_take_the_tracer_down(tmp_path):
    net, x = start()
    x = net.op("Transpose", net.op("Squeeze", net.op("Unsqueeze", x, [1]), [1]), perm=[1, 0, 2])
    model = net.model(net.dense(x, 16, 16))
    target = models.half(model)
    (result,) = tracer.check(model, net.data, target=target).results
    if result.status == "PASS":
        pytest.skip("this runtime loads it")
    assert "crashes" in result.error
    with pytest.raises(tracer.InputError, match="=".join(*NO_CRASH.items())):
        tracer.trace(model, net.data, target=target)
    with pytest.raises(tracer.InputError, match="crashes"):
        tracer.plan(model, net.data, recipe="fp16", goal="rel_l2<=1e-5", output=tmp_path / "fixed.onnx")
    assert tracer.check(model, net.data, target=target, session_options=NO_CRASH).passed
    assert tracer.plan(model, net.data, target=target, goal="rel_l2<=1e-5", session_options=NO_CRASH).met


def test_a_quantized_model_in_place_of_the_fp32_one_is_said_to_be_so():
    model, data = models.mlp()
    with pytest.raises(tracer.InputError, match="quantized already"):
        tracer.plan(models.static(model, data), data, recipe="int8", goal="rel_l2<=0.1")


@pytest.mark.parametrize(
    ("metric", "message"),
    [(lambda outputs, labels: sys.exit(0), "SystemExit"), (lambda outputs, labels: None, "no number for sample 0")],
)
def test_a_metric_that_gives_no_figure_is_no_verdict(metric, message):
    model, data = models.mlp()
    with pytest.raises(tracer.InputError, match=message):
        tracer.check(model, data, recipe="fp16", metric=metric, goal="metric_drop<=0.01")


def test_a_metric_that_is_infinite_for_fp32_can_be_planned_for(tmp_path):
    def snr(outputs, labels, golden):
        with np.errstate(divide="ignore"):
            return -20 * np.log10(rel_l2(outputs["head_out"], golden["head_out"]))

    model, data = models.mlp()
    output = tmp_path / "fixed.onnx"
    report = tracer.plan(model, data, recipe="int4-weights", metric=snr, goal="metric>=18", output=output)
    assert report.met and 0 < len(report.kept) < 4
    assert rel_l2(run(onnx.load(output), data)[0], run(model, data)[0]) < 10 ** (-17.5 / 20)
