"""Which samples the screening takes, and what it makes of impacts from few."""

import math
from dataclasses import astuple

import numpy as np
import pytest

import tracer
from tests.support.onnx_models import Net
from tracer.analysis import thresholds
from tracer.analysis.diagnosis import _telling_samples
from tracer.analysis.impact import Impact
from tracer.analysis.screening import on_one_scale
from tracer.metrics.scores import Scores


@pytest.fixture
def screened(monkeypatch):
    monkeypatch.setattr(thresholds, "CHEAP_SCAN", 0)
    monkeypatch.setattr(thresholds, "ROUND_WORK", 0)


def offset_taken_off(net, x, offset, name):
    """In bf16 this loses about offset / 512, however small x is."""
    return net.op("Add", net.op("Add", x, offset, name=name), -offset)


def test_screening_starts_on_the_sample_with_the_weakest_output(screened):
    net = Net()
    values = net.normal(64, 256)
    values[41] /= 2
    x = net.input("x", values)
    for position in range(20):
        x = offset_taken_off(net, x, 8.0 + position, f"offset{position}")
    report = tracer.trace(net.model(x), net.data, recipe="bf16")
    alone = tracer.trace(net.model(x), {"x": values[41:42]}, recipe="bf16")
    pairs = [
        (ours.impact, its.impact)
        for ours, its in zip(report.units, alone.units, strict=True)
        if ours.impact_samples == 1
    ]
    assert len(pairs) > 3
    assert all(ours == pytest.approx(its) for ours, its in pairs)


def test_findings_discount_an_impact_from_picked_samples(screened):
    net = Net()
    values = net.normal(256, 256) * 0.64
    values[:4] /= 8
    x = net.input("x", values)
    # The second output is past the tolerance only on the weak samples. The first, of another cause, ends its screening.
    spiked = net.op("Mul", x, 2e-40, name="always")
    model = net.model(spiked, offset_taken_off(net, x, 16.0, "on weak samples"))
    exact, quick = (tracer.trace(model, net.data, recipe="bf16", exact=exact) for exact in (True, False))
    weak = [next(unit for unit in report.units if unit.name == "on weak samples") for report in (exact, quick)]
    assert weak[0].impact < quick.tolerance < weak[1].impact
    assert [finding.units for finding in exact.findings] == [("always",)]
    assert [finding.units for finding in quick.findings] == [("always",)]


def test_small_samples_are_screened_by_the_hundred(monkeypatch):
    monkeypatch.setattr(thresholds, "CHEAP_SCAN", 0)
    net = Net()
    x = net.input("x", net.normal(12_000, 64).astype(np.float32))
    for _ in range(17):
        x = net.layer(x, 64, 64)
    report = tracer.trace(net.model(x), net.data, recipe="bf16")
    assert 500 < min(unit.impact_samples for unit in report.units) < report.samples


def test_sizes_from_few_samples_are_scaled_as_those_of_the_leaders_changed():
    sizes = {
        "first": {2: 8.0, 8: 4.0, 20: 3.0},
        "second": {2: 6.0, 8: 2.0},
        "third": {2: 1.0, 8: 0.9},
        "dropped": {2: 0.8},
        "broken": {2: math.inf},
    }
    # From 2 to 8 samples the median change is a half, and from 8 to 20 it is three quarters.
    expected = {"first": 3, "second": 1.5, "third": 0.675, "dropped": 0.3, "broken": math.inf}
    assert on_one_scale(sizes) == pytest.approx(expected)
    assert on_one_scale({"exact": {2: 0.0, 8: 0.0}, "dropped": {2: 0.5}}) == {"exact": 0, "dropped": 0.5}


def test_causes_are_looked_for_on_the_sample_that_carries_the_impact():
    def impact(first, second):
        history = {1: first, 2: math.sqrt((first**2 + second**2) / 2)}
        return Impact(Scores(), 2, history, rounds={range(1): first, range(1, 2): second, range(2, 4): 9.0})

    lopsided = _telling_samples(impact(0.01, 0.4), [7, 3])
    assert lopsided.samples == (3,) and lopsided.factor == pytest.approx(math.sqrt(0.5), rel=1e-3)
    for even in (impact(0.3, 0.4), impact(0.0, 0.0), impact(0.1, math.inf)):
        assert astuple(_telling_samples(even, [7, 3])) == ((7, 3), 1.0)
