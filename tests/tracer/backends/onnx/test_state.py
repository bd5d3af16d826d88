import numpy as np
import pytest

import tracer
from tests.support.onnx_models import Net, dynamic, rel_l2, run
from tests.support.stateful_models import decoder


def test_the_error_at_each_step_is_that_of_a_plain_loop():
    model, steps = decoder()
    target = dynamic(model)
    report = tracer.trace(model, steps, target=target, state={"present.*": "past.*"})
    golden = drifted = np.zeros((1, 0, 16), np.float32)
    for feed, step in zip(steps, report.steps, strict=True):
        expected, golden = run(model, feed | {"past.0": golden})
        got, drifted = run(target, feed | {"past.0": drifted})
        assert (step.rel_l2, step.state_rel_l2) == pytest.approx(
            (rel_l2(got, expected), rel_l2(drifted, golden)), rel=0.01
        )
    assert "Error at each step" in str(report)
    assert all("Error at each step" in text for text in (report.to_html(), report.to_markdown()))


def test_a_state_of_fixed_size_starts_as_zeros_and_gathers_error():
    net = Net()
    added = net.dense(net.input("x", np.ones((1, 16))), 16, 16)
    total = net.op("Add", net.input("sum", np.zeros((1, 16))), added, name="total")
    model = net.model(net.op("Neg", total), total)
    report = tracer.trace(model, {"x": np.ones((300, 16))}, recipe="bf16", state={total: "sum"})
    assert report.units[-1].values.high == pytest.approx(300 * run(model, net.data)[0].max(), rel=1e-3)
    assert report.steps[-1].state_rel_l2 > 10 * report.steps[0].state_rel_l2 > 0


def test_a_pair_that_names_nothing():
    model, steps = decoder()
    with pytest.raises(tracer.InputError, match=r"The outputs are .*present\.0"):
        tracer.trace(model, steps, recipe="bf16", state={"past.*": "present.*"})
