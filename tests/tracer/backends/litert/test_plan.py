"""Plans that write .tflite files. Stock LiteRT judges each."""

import zipfile

import numpy as np
import pytest

import tracer
from tests.support import lite_models as lite
from tracer.backends.litert.plan_backend import count_precisions
from tracer.backends.litert.reading import open_tflite
from tracer.core.errors import InputError


def precisions(path):
    return count_precisions(open_tflite(path, "target").graph)


def wide_feature(net):
    """One feature is large and hardly used. int16 has room for it, and int8 has not."""
    factor = np.where(np.arange(64) < 1, 100, 1)
    x = net.dense(net.dense(net.input("x", net.normal(32, 6, 32)), 128, relu=True), 64, "culprit", factor)
    x = net.op("MUL", net.op("HARD_SWISH", x), np.where(factor > 1, 0.0, 1.0), name="gate")
    return net.dense(net.dense(x, 128, relu=True), 24)


@pytest.fixture
def broken(tmp_path):
    model, data = lite.saved(wide_feature, tmp_path)
    return model, data, lite.quantized(model, data), tmp_path / "fixed.tflite"


@pytest.mark.parametrize("kernels", ["xnnpack", "reference"])
def test_a_target_is_repaired(broken, kernels):
    model, data, target, output = broken
    report = tracer.plan(model, data, target=target, output=output, kernels=kernels)
    assert report.met and lite.error_of(target, model, data) > 0.2 and lite.error_of(output, model, data) < 0.05
    assert precisions(output)["int8"] >= 2 and output.stat().st_size == report.after.size_bytes
    assert report.after.latency_ms is None and any("says little of a phone" in note for note in report.notes)


def test_an_all_integer_plan_has_no_float_tensor(broken):
    model, data, _, output = broken
    assert tracer.plan(model, data, output=output, all_integer=True).met
    assert lite.error_of(output, model, data) < 0.05 and precisions(output)["int16"]
    assert all(tensor.dtype.kind == "i" for tensor in open_tflite(output, "target").graph.tensors.values())


def test_a_budget_is_kept(broken):
    model, data, target, output = broken
    budget = target.stat().st_size + 4000
    tracer.plan(model, data, output=output, budget=budget)
    assert output.stat().st_size <= budget and lite.error_of(output, model, data) < 0.05


@pytest.mark.parametrize("build", [lite.attention_mask, lite.joined_ranges, lite.offset_and_decoy])
def test_other_faults_are_repaired(build, tmp_path):
    model, data = lite.saved(build, tmp_path)
    assert tracer.plan(model, data, target=lite.quantized(model, data), output=tmp_path / "fixed.tflite").met
    assert tracer.trace(model, data, target=tmp_path / "fixed.tflite").verdict == "ok"


def test_a_built_file_has_its_relus_fused_and_keeps_the_packed_labels(tmp_path):
    net, graph = lite.convnet()
    model, output = lite.save(graph, tmp_path / "float.tflite"), tmp_path / "best.tflite"
    with zipfile.ZipFile(model, "a") as archive:
        archive.writestr("labels.txt", "cat")
    assert tracer.plan(model, net.data, output=output).met
    assert "RELU" not in {operator.op for operator in open_tflite(output, "target").graph.operators}
    assert precisions(output).keys() == {"int8"} and zipfile.ZipFile(output).read("labels.txt") == b"cat"


def test_a_model_that_cannot_be_all_integer_is_told_why(tmp_path):
    model, data = lite.saved(lambda net: net.op("SIN", wide_feature(net), name="wave"), tmp_path)
    with pytest.raises(InputError, match=r"cannot be all-integer.*wave"):
        tracer.plan(model, data, output=tmp_path / "fixed.tflite", all_integer=True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"output": "fixed.onnx"}, "ends in .tflite"),
        ({"cost": "latency"}, "says little of a phone"),
        ({"all_integer": True, "keep": ["culprit"]}, "--all-integer forbids"),
    ],
)
def test_what_a_plan_cannot_do_is_refused(broken, options, words):
    with pytest.raises(InputError, match=words):
        tracer.plan(*broken[:2], **{"output": broken[3]} | options)
