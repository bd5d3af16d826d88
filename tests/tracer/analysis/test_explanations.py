"""Decisions, groups, fusions and states are explained as what they are, with advice that fits and was tried."""

import json
import re

import numpy as np
import pytest
from onnx import TensorProto, helper

import tracer
from tests.support.commands import tracer_command
from tests.support.onnx_models import Net, dynamic, four_bit, half, mlp, node_named, rel_l2, run, static
from tests.support.planted_faults import FAULTS


def tried(finding):
    """The output error before and after the advice."""
    return tuple(map(float, re.search(r"from rel-L2 (\S+) to (?:rel-L2 )?([\d.e-]+\d|0)", finding.remedy).groups()))


def test_a_threshold_that_the_format_cannot_hold_flips_a_decision():
    net = Net()
    level = net.input("level", np.resize([0.5, 0.2, 0.3005, 0.9], (32, 1)))
    x = net.dense(net.input("x", net.normal(32, 16)), 16, 16)
    chosen = net.op("Where", net.op("Greater", level, 0.3, name="gate"), x, net.op("Neg", x))
    (finding,) = tracer.trace(net.model(net.op("Tanh", chosen)), net.data, recipe="bf16").findings
    assert (finding.cause, finding.units, finding.figures["share_flipped"]) == ("decision", ("gate",), 0.25)
    assert "0.3 becomes 0.30078125" in finding.evidence


@pytest.mark.parametrize("op", ["ArgMax", "TopK"])
def test_a_router_with_near_ties_flips_a_decision(op):
    net = Net()
    x = net.input("x", net.normal(64, 16))
    scores = net.op("MatMul", x, net.normal(16, 1) + net.normal(16, 4) * 0.002, name="router")
    picked = net.op(op, scores, axis=1) if op == "ArgMax" else net.op(op, scores, [1], outputs=2)[1]
    model = net.model(net.op("Tanh", net.op("Gather", net.normal(4, 8), picked)))
    findings = tracer.trace(model, net.data, recipe="bf16").findings
    assert {finding.cause for finding in findings} == {"decision"}
    assert "router" in findings[0].units


def test_an_outlier_spoils_its_group_and_the_advice_is_what_a_real_run_gives():
    net = Net()
    factors = np.where(np.arange(256) == 70, 500.0, 1.0)
    x = net.input("x", net.normal(16, 2, 256) * factors)
    model = net.model(
        net.op("Tanh", net.op("MatMul", x, net.normal(256, 32) / 16 * (factors == 1)[:, None], name="fc"))
    )
    packed = [four_bit(model, bits=8, block_size=64, accuracy_level=level) for level in (4, 0)]
    (finding,) = tracer.trace(model, net.data, target=packed[0]).findings
    assert (finding.cause, finding.units) == ("outliers", ("fc",))
    assert "Channel 70 of its input" in finding.evidence
    assert "accuracy_level=0" in finding.remedy
    real = [rel_l2(run(target, net.data)[0], run(model, net.data)[0]) for target in packed]
    assert tried(finding) == pytest.approx(real, rel=0.1)


def test_a_fusion_that_overflows_names_the_fused_units():
    net = Net()
    x = net.op("Relu", net.conv(net.input("x", net.normal(4, 3, 6, 6) * 1e-3), 3, 4, bias=0))
    x = net.op("Mul", net.conv(x, 4, 4, name="conv", factor=1000, bias=0), np.full((4, 1, 1), 500.0), name="gain")
    model = net.model(net.conv(net.op("Relu", x), 4, 2, factor=1e-3))
    (finding,) = tracer.trace(model, net.data, target=half(model)).findings
    assert (finding.cause, finding.units) == ("runtime", ("conv", "gain"))
    assert "Folding gain into conv makes a weight" in finding.evidence


def accumulate(net, x, total):
    """The first channels add up a constant, and outgrow the others."""
    grown = net.op("Add", total, net.op("Add", x, np.r_[9.0, 9.0, np.zeros(14)]), name="total")
    return net.op("Tanh", grown, name="read"), grown


def test_a_state_that_outgrows_its_scale():
    net = Net()
    y, total = accumulate(net, net.input("x", net.normal(1, 16)), net.input("sum", np.zeros((1, 16))))
    model, x = net.model(y, total), np.float32(net.normal(40, 16) * 0.2)
    seen = np.float32(np.cumsum(x + np.r_[9.0, 9.0, np.zeros(14)], 0))
    target = static(model, {"x": x, "sum": seen}, nodes_to_quantize=["total"])
    report = tracer.trace(model, {"x": x}, target=target, state={total: "sum"})
    (finding,) = report.findings
    assert (finding.title, finding.units) == ("The state outgrows one scale", ("total",)), finding
    assert finding.figures["largest_value"] == pytest.approx(seen.max(), rel=0.05)
    before, after = tried(finding)
    assert before >= report.outputs[0].rel_l2 > 3 * after


def test_errors_that_only_build_up_are_placed_in_the_state():
    net = Net()
    total = net.op("Add", net.input("sum", np.zeros((1, 8))), net.input("x", np.ones((1, 8))), name="total")
    model = net.model(net.op("Neg", total), total)
    # bf16 has 8 significant bits, so a sum stops growing at 256 times what is added.
    x = np.r_[np.full((1, 8), 256.0), np.ones((70, 8))]
    (finding,) = tracer.trace(model, {"x": x}, recipe="bf16", state={total: "sum"}).findings
    assert finding.title == "Rounding errors build up in the state"
    assert "total" in finding.units


def test_errors_that_build_up_in_a_scan_are_placed_in_its_state():
    net = Net()
    rows = net.input("rows", np.ones((2, 60, 4)))
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("sum", "row")]
    body = net.subgraph(lambda: [net.op("Add", "sum", "row", name="total")], inputs)
    start = net.input("start", np.full((2, 4), 256.0))
    model = net.model(net.op("Scan", start, rows, body=body, num_scan_inputs=1, scan_input_axes=[1]))
    (finding,) = tracer.trace(model, net.data, recipe="bf16").findings
    assert (finding.title, finding.units) == ("Rounding errors build up in the state", ("total",))


def test_advice_on_an_overflow_is_tried_through_all_units_that_pass_it_on():
    model, target, data, _ = FAULTS["square_overflows"][0](0)
    (finding,) = tracer.trace(model, data, target=target).findings
    assert tried(finding)[1] < 0.01


def test_no_percentile_is_advised_for_a_dynamic_scale():
    model, target, data, _ = FAULTS["rare_spikes"][0](0)
    assert "percentile" not in tracer.trace(model, data, target=target).findings[0].remedy


@pytest.mark.parametrize("channels", [[1], [1, 7, 9, 20, 30]])
def test_a_percentile_is_advised_where_it_was_tried_and_helps(channels):
    net = Net()
    values = net.normal(32, 6, 32)
    values[3, 2, channels] = 400
    model = net.model(net.op("Tanh", net.dense(net.input("x", values), 32, 32, "reader")))
    target = static(
        model, net.data, nodes_to_quantize=["reader"], extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"]}
    )
    assert "percentile" in tracer.trace(model, net.data, target=target).findings[0].remedy


def test_bf16_is_not_advised_for_an_overflow_of_bf16():
    net = Net()
    x = net.op("Mul", net.input("x", np.resize([1.0, 0.5], (8, 16))), 3.4e38, name="large")
    (finding,) = tracer.trace(net.model(net.op("Div", x, 3e38)), net.data, recipe="bf16").findings
    assert finding.cause == "overflow"
    assert "use bf16" not in finding.remedy


@pytest.mark.parametrize(("fault", "is_advised"), [("large_phase", True), ("offset_is_subtracted", False)])
def test_advice_on_angles_needs_a_sin_or_cos(fault, is_advised):
    model, target, data, _ = FAULTS[fault][0](0)
    assert ("angle" in tracer.trace(model, data, target=target).findings[0].remedy) == is_advised


def test_a_weights_error_is_told_from_an_activations(tmp_path):
    model, data = mlp()
    report = tracer.trace(model, data, target=dynamic(model, nodes_to_quantize=["dense0"]), batch_size=32)
    (tmp_path / "r.json").write_text(report.to_json())
    stored = next(u for u in json.loads((tmp_path / "r.json").read_text())["units"] if u["name"] == "dense0")
    points = {point["role"]: point for point in stored["points"]}
    name = node_named(model, "dense0").input[1]
    weight = next(np.frombuffer(t.raw_data, np.float32) for t in model.graph.initializer if t.name == name).reshape(
        32, 32
    )
    step = np.abs(weight).max() / 127
    rounded = np.rint(weight / step) * step
    assert points["weight"]["rel_l2"] == pytest.approx(rel_l2(rounded, weight), rel=0.01)
    assert points["weight"]["unit_rel_l2"] == pytest.approx(rel_l2(data["x"] @ rounded, data["x"] @ weight), rel=0.01)
    assert points["input"]["rel_l2"] == pytest.approx(np.ptp(data["x"]) / 255 / 12**0.5 / data["x"].std(), rel=0.05)
    assert "Error of each rounding point" in tracer_command("show", tmp_path / "r.json", "--unit", "dense0").words


def test_a_unit_is_not_worse_for_a_rounding_point_that_moved_to_it():
    net = Net()
    x = net.dense(net.input("x", net.normal(32, 4, 16)), 16, 32, "first", factor=np.r_[6.0, np.ones(31)])
    model = net.model(net.dense(x, 32, 8, "second"))
    loose = {"OpTypesToExcludeOutputQuantization": ["MatMul"]}
    targets = [static(model, net.data, nodes_to_exclude=kept, extra_options=loose) for kept in ([], ["first"])]
    before, after = (tracer.trace(model, net.data, target=target) for target in targets)
    assert after.units[1].impact > 1.2 * before.units[1].impact
    assert {unit.name: unit.direction for unit in tracer.diff(before, after).units} == {"first": "better"}
