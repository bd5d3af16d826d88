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
    report = tracer.trace(model, {"x": np.ones((100, 16))}, recipe="bf16", state={total: "sum"})
    assert report.units[-1].values.high == pytest.approx(100 * run(model, net.data)[0].max(), rel=1e-3)
    assert report.steps[-1].state_rel_l2 > 10 * report.steps[0].state_rel_l2 > 0


def test_a_pair_that_names_nothing():
    model, steps = decoder()
    with pytest.raises(tracer.InputError, match=r"The outputs are .*present\.0"):
        tracer.trace(model, steps, recipe="bf16", state={"past.*": "present.*"})


def test_a_cache_whose_width_is_free_too_is_empty_along_its_length():
    net = Net()
    x = net.input("x", net.normal(1, 1, 32))
    caches = [net.input(name, np.zeros((1, 2, 0, 16))) for name in ("keys", "values")]
    for value in net.inputs[1:]:
        value.type.tensor_type.shape.dim[2].dim_param, value.type.tensor_type.shape.dim[3].dim_param = "past", "width"
    last = net.input("last", np.zeros(1, np.int32))
    total = net.op("Squeeze", net.op("Add", last, np.int32(1)))
    projected = [net.dense(x, 32, 32) for _ in range(3)]
    settings = {"num_heads": 2, "kv_num_heads": 2, "domain": "com.microsoft"}
    y, keys, values = net.op("GroupQueryAttention", *projected, *caches, last, total, outputs=3, **settings)
    model = net.model(y, keys, values)
    steps = [{"x": net.normal(1, 1, 32).astype(np.float32), "last": np.int32([step])} for step in range(3)]
    target = dynamic(model)
    report = tracer.trace(model, steps, target=target, state={keys: "keys", values: "values"})
    first = net.data | steps[0]
    assert len(report.steps) == 3
    assert report.steps[0].rel_l2 == pytest.approx(rel_l2(run(target, first)[0], run(model, first)[0]), rel=0.01)
