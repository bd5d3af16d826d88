"""Work that is left out must change no figure."""

import numpy as np
import pytest
from onnxruntime.quantization import QuantType

import tracer
from tests.support.commands import case_of
from tests.support.onnx_models import Net, convnet, mlp, node_named, static
from tracer.backends.onnx.align.cutouts import Cutout
from tracer.backends.onnx.golden import model as onnx_model
from tracer.backends.onnx.golden.segments import RowSegment

FIGURES = ("rel_l2_emu", "rel_l2_target", "rel_l2_target_vs_emu", "pcc_emu", "rel_l2_cumulative", "impact")


def figures(report):
    return [getattr(unit, figure) or 0 for unit in report.units for figure in FIGURES]


def signed(model, data):
    """ONNX Runtime leaves many nodes of such a target unfused."""
    return static(model, data, activation_type=QuantType.QInt8, weight_type=QuantType.QInt8, reduce_range=True)


def run_once(model, data, target):
    case = case_of(model, data, target)
    return [unit.name for unit in case.model.units if case.setup.target.describe(unit).is_emulation]


@pytest.mark.parametrize("build", [mlp, convnet])
def test_units_that_the_target_runs_as_emulated_are_run_once(build, monkeypatch):
    model, data = build()
    target = signed(model, data)
    assert run_once(model, data, target)
    once = tracer.trace(model, data, target=target)
    monkeypatch.setattr(Cutout, "is_plain", False)
    assert not run_once(model, data, target)
    assert figures(once) == figures(tracer.trace(model, data, target=target))


@pytest.mark.parametrize("fault", ["operands swapped", "other constant", "other setting"])
def test_a_fault_that_the_first_sample_hides_is_still_seen(fault):
    net = Net()
    values = net.normal(8, 16)
    values[0] = 0
    x = net.input("x", values)
    difference = net.op("Sub", x, net.op("Tanh", x), name="operands swapped")
    leaky = net.op("LeakyRelu", difference, alpha=0.5, name="other setting")
    model = net.model(net.op("Gather", leaky, np.arange(16), axis=1, name="other constant"))
    target = type(model).FromString(model.SerializeToString())
    if fault == "operands swapped":
        node_named(target, fault).input.reverse()
    elif fault == "other setting":
        node_named(target, fault).attribute[0].f = 0.1
    else:
        target.graph.initializer[0].raw_data = np.arange(16)[::-1].tobytes()
    (finding,) = tracer.trace(model, net.data, target=target).findings
    assert (finding.cause, finding.units) == ("graph_mismatch", (fault,))


@pytest.mark.parametrize(
    ("axis", "index", "mixer", "is_cut"),
    [(1, 0, None, True), (-2, -1, None, True), (1, [0], None, True), (2, 0, None, True), (1, 2, None, False)]
    + [(1, 0, mixer, False) for mixer in ("Softmax", "by position", "second reader")],
)
def test_rows_that_are_never_read_are_left_out(axis, index, mixer, is_cut, monkeypatch):
    net = Net()
    x = net.op("Tanh", net.dense(net.input("x", net.normal(6, 5, 8)), 8, 8))
    x = net.op("Add", net.op("Softmax", x, axis=1), x)
    y = net.op("LayerNormalization", net.op("Add", net.layer(x, 8, 8), x), net.normal(8), net.normal(8))
    if mixer == "Softmax":
        y = net.op("Softmax", y, axis=1)
    elif mixer == "by position":
        y = net.op("Mul", y, net.normal(5, 8))
    outputs = [net.op("Tanh", net.op("Gather", y, np.array(index), axis=axis))]
    model = net.model(*outputs, *([net.op("Neg", y)] if mixer == "second reader" else []))
    case = case_of(model, net.data, recipe="bf16")
    assert any(isinstance(segment, RowSegment) for segment in case.model._segments) == is_cut
    quick = tracer.trace(model, net.data, recipe="bf16")
    monkeypatch.setattr(onnx_model, "plan_segments", lambda *_: [])
    assert figures(quick) == pytest.approx(figures(tracer.trace(model, net.data, recipe="bf16")), rel=1e-3)
