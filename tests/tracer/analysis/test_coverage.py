"""Units are measured on few samples, and a fault in any one sample still shows."""

import numpy as np
import pytest

import tracer
from tests.support.onnx_models import Net, half, static
from tracer.analysis import thresholds
from tracer.analysis.ranges import Extremes

RARE = 737


@pytest.fixture(autouse=True)
def as_on_a_large_model(monkeypatch):
    for name in ("CHEAP_SCAN", "ROUND_WORK", "UNIT_WORK"):
        monkeypatch.setattr(thresholds, name, 0)


def normalized(peak):
    """Sample RARE of 1,000 has one value at `peak`, which is squared."""
    net = Net()
    values = net.normal(1000, 32)
    values[RARE, 5] = peak
    x = net.input("x", values)
    power = net.op("ReduceMean", net.op("Mul", x, x, name="square"), axes=[-1])
    return net.model(net.dense(net.op("Div", x, net.op("Sqrt", power)), 32, 16)), net.data


@pytest.mark.parametrize("is_emulated", [True, False])
def test_an_overflow_in_one_sample_of_a_thousand(is_emulated):
    """The CPU provider hides it end to end."""
    model, data = normalized(300)
    options = {"recipe": "fp16", "emulate": True} if is_emulated else {"target": half(model)}
    report = tracer.trace(model, data, task="tensor", batch_size=128, **options)
    assert (report.verdict, report.samples, report.unit_samples) == ("lost", 1000, thresholds.UNIT_SAMPLES)
    assert (report.findings[0].cause, report.findings[0].units) == ("overflow", ("square",))
    assert f"sample {RARE}" in report.findings[0].evidence


def test_a_thin_fp16_margin_in_one_sample_of_a_thousand():
    model, data = normalized(230)
    report = tracer.trace(model, data, target=half(model), task="tensor", batch_size=128)
    assert (report.verdict, report.findings) == ("ok", ())
    assert f"reach 52,900 in sample {RARE}," in report.warnings[0]


def test_clipping_in_one_sample_of_a_thousand():
    net = Net()
    usual = net.normal(1000, 32).astype(np.float32)
    values = usual.copy()
    values[RARE] *= 12
    model = net.model(net.dense(net.dense(net.input("x", values), 32, 32), 32, 16, "after"))
    target = static(model, {"x": usual})
    quick, exact = (
        tracer.trace(model, net.data, target=target, task="tensor", batch_size=250, exact=exact)
        for exact in (False, True)
    )
    assert (quick.unit_samples, exact.unit_samples) == (thresholds.UNIT_SAMPLES, 1000)
    assert quick.outputs == exact.outputs
    assert [(u.values.low, u.values.high) for u in quick.units] == [(u.values.low, u.values.high) for u in exact.units]
    assert quick.findings[0].cause == exact.findings[0].cause == "clipping"
    assert f"sample {RARE}" in quick.findings[0].evidence


def test_the_extremes_of_a_tensor_and_their_sample():
    rng = np.random.default_rng(0)
    for _ in range(200):
        values = rng.choice([np.nan, -np.inf, 0], (3, 4, 5), p=[0.02, 0.02, 0.96]) + rng.normal(size=(3, 4, 5))
        kept = rng.random((3, 4, 1)) < 0.7
        shown = np.where(kept & np.isfinite(values), values, 0)
        found = Extremes.of(values, (10, 11, 12, 13), 1, kept)
        assert (found.low, found.high) == (shown.min(), shown.max())
        assert found.sample == 10 + np.abs(shown).max((0, 2)).argmax()
