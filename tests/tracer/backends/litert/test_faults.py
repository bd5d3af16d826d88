"""The cause and the place of each kind of fault, on each set of kernels."""

from dataclasses import replace

import numpy as np
import pytest

import tracer
from tests.support import lite_models as lite
from tracer.backends.litert.quantizing import Scheme, quantize
from tracer.backends.litert.reading import open_tflite
from tracer.backends.litert.recipes import calibrate
from tracer.backends.litert.target import LiteTarget
from tracer.core.progress import silent
from tracer.core.recipes import read_recipe
from tracer.data import load_data

on_all_kernels = pytest.mark.parametrize("kernels", lite.KERNELS)


def first_finding(model, data, target, kernels="xnnpack"):
    report = tracer.trace(model, data, target=target, kernels=kernels, samples=6)
    assert report.verdict == "lost"
    assert {finding.cause for finding in report.findings[1:]}.isdisjoint({"runtime", "graph_mismatch"})
    return report.findings[0]


@pytest.fixture
def healthy(tmp_path):
    net, graph = lite.convnet(samples=4)
    return lite.save(graph, tmp_path / "float.tflite"), net.data


@on_all_kernels
@pytest.mark.parametrize(
    ("build", "recipe", "causes"),
    [
        (lite.attention_mask, "int8", {"outliers"}),
        (lite.joined_ranges, "int8", {"mixed_ranges"}),
        (lite.uneven_filters, "int8:per=tensor", {"weight_range"}),
        (lite.offset_and_decoy, "int8", {"amplification", "resolution"}),
    ],
)
def test_a_fault_of_the_format(build, recipe, causes, kernels, tmp_path):
    model, data = lite.saved(build, tmp_path)
    finding = first_finding(model, data, lite.quantized(model, data, recipe), kernels)
    assert finding.cause in causes and "culprit" in finding.units and "decoy" not in finding.units


@on_all_kernels
def test_parts_that_were_given_the_scale_of_their_concatenation(kernels, tmp_path):
    def build(net):
        x = net.dense(net.input("x", net.normal(24, 20, 16)), 32, relu=True)
        parts = net.dense(x, 4, "boxes", factor=100, offset=320), net.dense(x, 8, "scores", factor=0.5)
        return net.op("CONCATENATION", *parts, name="culprit", shape=(1, 20, 12), axis=2)

    model, data = lite.saved(build, tmp_path)
    file = open_tflite(model, "model")
    grids = calibrate(file.graph, read_recipe("int8"), load_data(data, file.inputs), silent)
    grids["boxes"] = grids["scores"] = grids["culprit"]
    graph = quantize(file.graph, Scheme(dict.fromkeys(file.graph.producers, "int8"), grids))
    findings = tracer.trace(model, data, target=lite.save(graph, tmp_path / "target.tflite"), kernels=kernels).findings
    assert [(finding.cause, finding.units) for finding in findings] == [("mixed_ranges", ("culprit",))]


@on_all_kernels
def test_an_input_that_was_smaller_in_calibration(kernels, tmp_path):
    model, data = lite.saved(lite.two_inputs, tmp_path)
    target = lite.quantized(model, data | {"style": data["style"] / 10})
    finding = first_finding(model, data, target, kernels)
    assert (finding.cause, finding.units[0]) == ("clipping", "culprit")


@on_all_kernels
def test_a_feature_that_sets_the_dynamic_scale(kernels, tmp_path):
    def build(net):
        factor = np.where(np.arange(64) < 1, 400, 1)
        x = net.dense(net.input("x", net.normal(24, 6, 32)), 64, factor=factor)
        weight = net.normal(32, 64) / 8 * (factor == 1)
        return net.op("FULLY_CONNECTED", x, weight, np.zeros(32), name="culprit", shape=(1, 6, 32), keepNumDims=True)

    model, data = lite.saved(build, tmp_path)
    finding = first_finding(model, data, lite.quantized(model, data, "int8-dynamic:per=channel"), kernels)
    assert finding.cause in ("outliers", "mixed_ranges") and finding.units[0] == "culprit"


@on_all_kernels
def test_a_dropped_relu(healthy, kernels):
    model, data = healthy
    wrong = lite.save(lite.without(lite.convnet(samples=4)[1], "relu"), model.with_name("wrong.tflite"))
    finding = first_finding(model, data, lite.quantized(wrong, data), kernels)
    assert finding.cause == "graph_mismatch" and {"stem", "relu"} & {*finding.units}


@on_all_kernels
def test_a_lost_fused_activation(healthy, kernels):
    model, data = healthy
    target = lite.quantized(model, data, "int8-weights")
    lite.edit(target, lambda graph: lite.with_options(graph, "hidden", fusedActivationFunction=0))
    finding = first_finding(model, data, target, kernels)
    assert (finding.cause, finding.units) == ("graph_mismatch", ("hidden",)) and "RELU" in finding.evidence


@on_all_kernels
def test_a_weight_that_is_not_the_models(healthy, kernels):
    def turned(graph):
        weight = graph.tensors[graph.producers["project"].inputs[1]]
        content = np.ascontiguousarray(weight.codes()[:, ::-1]).reshape(-1).view(np.uint8)
        return replace(graph, tensors={**graph.tensors, weight.name: replace(weight, content=content)})

    model, data = healthy
    finding = first_finding(model, data, lite.edit(lite.quantized(model, data), turned), kernels)
    assert (finding.cause, finding.units) == ("graph_mismatch", ("project",)) and "weight" in finding.evidence


@on_all_kernels
def test_a_wrong_kernel_is_the_runtimes_fault(healthy, kernels, monkeypatch):
    model, data = healthy
    target, run_unit = lite.quantized(model, data), LiteTarget.run_unit

    def halving(self, step):
        return {tap: values / (1 + (step.unit.name == "project")) for tap, values in run_unit(self, step).items()}

    monkeypatch.setattr(LiteTarget, "run_unit", halving)
    finding = tracer.trace(model, data, target=target, kernels=kernels).findings[0]
    assert (finding.cause, finding.units) == ("runtime", ("project",))


@on_all_kernels
@pytest.mark.parametrize(
    "recipe", ["int8", "int8:activations=int16", "int8-dynamic:per=channel", "int8-weights", "fp16"]
)
def test_a_healthy_model_gets_no_finding_and_is_emulated_closely(healthy, recipe, kernels):
    model, data = healthy
    report = tracer.trace(model, data, target=lite.quantized(model, data, recipe), kernels=kernels)
    assert (report.verdict, report.findings, report.not_checked) == ("ok", (), ())
    for unit in report.units:  # the builtin MEAN rounds its bias apart
        assert unit.target_vs_emulated.rel_l2 <= max(unit.emulated.rel_l2 / 2, 1e-3) or unit.op == "MEAN", unit.name


def test_two_heads_of_one_value_are_told_apart_by_their_weights(tmp_path):
    """On the first sample, each head's rounded weights give the other head's exact value."""
    net = lite.LiteNet(0)
    values, weights = net.normal(6, 32), net.normal(2, 32).astype(np.float32)
    steps = np.abs(weights).max(1, keepdims=True) / 127
    rounded = np.rint(weights / steps) * steps
    values[0] = np.linalg.lstsq(np.vstack([weights, rounded]), [0.01, 0.02, 0.02, 0.01], rcond=None)[0]
    x = net.input("x", values)
    heads = [net.op("FULLY_CONNECTED", x, weights[[at]], np.zeros(1), name=f"head{at}", shape=(1, 1)) for at in (0, 1)]
    model = lite.save(net.graph(*(net.op("LOGISTIC", head, shape=(1, 1)) for head in heads)), tmp_path / "float.tflite")
    report = tracer.trace(model, net.data, target=lite.quantized(model, net.data, "int8-weights"), task="tensor")
    assert not any(finding.cause == "graph_mismatch" for finding in report.findings)
    assert all(unit.target_vs_emulated.rel_l2 < 1e-3 for unit in report.units)
