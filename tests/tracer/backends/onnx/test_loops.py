"""The units in the bodies of Loop and Scan."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import tracer
from tests.support.onnx_models import Net, dynamic, half, rel_l2, run, scrambled, with_weight


def info(name, code=TensorProto.FLOAT, shape=None):
    return helper.make_tensor_value_info(name, code, shape)


def loop(net, count, state, cell, name="loop", condition=None):
    """`cell` gives the next state, and any outputs to scan."""
    inputs = [info(f"{name}_i", TensorProto.INT64, []), info(f"{name}_go", TensorProto.BOOL, []), info(f"{name}_h")]

    def body():
        results = cell(f"{name}_h")
        again = net.op("Identity", condition(results[0]) if condition else f"{name}_go", name=f"{name}_again")
        return [again, *results]

    graph = net.subgraph(body, inputs, {f"{name}_again_out": TensorProto.BOOL})
    return net.op("Loop", count, np.bool_(True), state, body=graph, name=name, outputs=len(graph.output) - 1)


def recurrent(kind, outlier=1.0):
    net = Net()
    x = net.input("x", net.normal(4, 5, 16))
    gains = np.ones(16)
    gains[3] = outlier

    def cell(h, row):
        mixed = net.op("Add", net.dense(h, 16, 16, "recur"), net.dense(row, 16, 16, "feed"))
        state = net.op("Tanh", mixed, name="squash")
        weight = net.normal(16, 8) / gains[:, None] / 4
        return [state, net.op("MatMul", net.op("Mul", state, gains), weight, name="head")]

    start = net.op("ReduceMean", x, axes=[1], keepdims=0)
    if kind == "Loop":
        _, rows = loop(net, np.int64(5), start, lambda h: cell(h, net.op("Gather", x, "loop_i", axis=1)))
        return net.model(net.op("Transpose", rows, perm=[1, 0, 2])), net.data
    body = net.subgraph(lambda: cell("h", "row"), [info("h"), info("row")])
    layout = {f"scan_{side}_{name}": [1] for side in ("input", "output") for name in ("axes", "directions")}
    return net.model(net.op("Scan", start, x, body=body, num_scan_inputs=1, outputs=2, **layout)[1]), net.data


def quantized(model, **settings):
    return dynamic(model, extra_options={"EnableSubgraph": True}, **settings)


def unit(report, name):
    return next(unit for unit in report.units if unit.name == name)


@pytest.mark.parametrize("kind", ["Loop", "Scan"])
def test_a_cause_in_a_body_is_found_and_its_recipe_read(kind):
    model, data = recurrent(kind, outlier=500)
    report = tracer.trace(model, data, target=quantized(model))
    assert (report.findings[0].cause, report.findings[0].units) == ("outliers", ("head",))
    assert "dynamic uint8" in report.provenance.recipe
    assert not report.traced_outputs  # iteration by iteration, the target gives what it gives whole


@pytest.mark.parametrize("kind", ["Loop", "Scan"])
def test_the_impact_in_a_body_is_that_of_quantizing_the_node_alone(kind):
    model, data = recurrent(kind)
    report = tracer.trace(model, data, target=quantized(model))
    alone = quantized(model, nodes_to_exclude=["feed", "head"])
    assert unit(report, "recur").impact == pytest.approx(rel_l2(run(alone, data)[0], run(model, data)[0]), rel=0.02)
    assert unit(report, "squash").cumulative.rel_l2 > 0 == unit(report, "squash").rel_l2_target


@pytest.mark.parametrize("lower", [quantized, half, lambda model: scrambled(quantized(model))])
def test_a_wrong_weight_in_a_body_is_placed(lower):
    model, data = recurrent("Loop")
    report = tracer.trace(model, data, target=lower(with_weight(model, "recur", np.negative)))
    assert [(finding.cause, finding.units) for finding in report.findings] == [("graph_mismatch", ("recur",))]


def test_a_loop_of_another_length_stays_one_unit_and_is_blamed():
    net = Net()
    model = net.model(loop(net, np.int64(3), net.input("x", net.normal(4, 8)), lambda h: [net.layer(h, 8, 8)]))
    report = tracer.trace(model, net.data, target=with_weight(model, "loop", lambda count: count + 1, slot=0))
    assert [(finding.cause, finding.units) for finding in report.findings] == [("graph_mismatch", ("loop",))]


def test_a_recipe_rounds_every_iteration_of_nested_loops():
    net = Net()
    x = net.input("x", np.full((1, 4), 250.0))

    def inner(h):
        return [loop(net, np.int64(4), h, lambda total: [net.op("Add", total, 1.0, name="count")], name="inner")]

    model = net.model(loop(net, np.int64(3), x, inner))
    total = ml_dtypes.bfloat16(250)
    for _ in range(12):
        total += ml_dtypes.bfloat16(1)
    report = tracer.trace(model, net.data, recipe="bf16")
    assert report.outputs[0].rel_l2 == pytest.approx(1 - float(total) / 262)
    assert (unit(report, "count").values.low, unit(report, "count").values.high) == (251, 262)


def test_a_loop_that_rounding_keeps_from_ending_is_stopped():
    net = Net()
    x = net.input("x", np.full((1, 1), 250.0))
    step = loop(
        net, "", x, lambda h: [net.op("Add", h, 1.0, name="count")], condition=lambda h: net.op("Less", h, 260.0)
    )
    report = tracer.trace(net.model(step), net.data, recipe="bf16")
    assert any("does not end" in note for note in report.notes)


def test_a_plan_keeps_a_loop_in_float(tmp_path):
    model, data = recurrent("Loop", outlier=500)
    assert tracer.plan(model, data, target=quantized(model), goal="rel_l2<=0.01", output=tmp_path / "m.onnx").met
