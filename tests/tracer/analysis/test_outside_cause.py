"""A cause that is written outside the package, as one class, and the advice that a target brings."""

import numpy as np
import pytest

import tracer
from tests.support.onnx_models import Net, static
from tests.support.planted_faults import FAULTS
from tracer.analysis.causes import CAUSES, Cause, Symptom, register_cause
from tracer.core.errors import InputError

GOAL = "rel_l2<=0.05"
EVIDENCE = "values ride on an offset of about 200"


class Offset(Cause):
    name = "offset"
    title = "An offset takes up the range"
    remedies = {"": "Subtract the mean first."}  # noqa: RUF012

    def in_values(self, values):
        mean = float(values.exact.mean())
        if abs(mean) > 20 * values.exact.std():
            yield Symptom(f"the values ride on an offset of about {round(mean, -2):.0f}", figures={"mean": mean})


@pytest.fixture
def registered():
    register_cause(Offset())
    yield
    del CAUSES[Offset.name]


@pytest.fixture(scope="module")
def case():
    net = Net()
    x = net.input("x", net.normal(128, 16))
    shifted = net.op("Gemm", x, net.normal(16, 32) / 4, np.full(32, 200.0), name="shifted")
    model = net.model(net.dense(net.op("Tanh", net.op("Sub", shifted, 200.0)), 32, 10, "head"))
    return {"model": model, "data": net.data, "target": static(model, net.data)}


def forms(report):
    return [" ".join(text.split()) for text in (report.to_json(), str(report), report.to_markdown(), report.to_html())]


@pytest.mark.parametrize("command", [tracer.trace, lambda **case: tracer.check(**case, goal=GOAL)])
def test_it_is_a_finding_in_every_form(registered, case, command):
    for text in forms(command(**case)):
        assert Offset.title in text
        assert EVIDENCE in text
        assert "Subtract the mean first." in text


def test_it_is_the_reason_for_a_change_in_every_form_of_a_plan(registered, case):
    report = tracer.plan(**case, goal=GOAL)
    assert ("shifted", "offset") in [(change.unit, change.cause) for change in report.changes]
    for text in forms(report):
        assert Offset.title in text
        assert EVIDENCE in text


def test_without_it_a_built_in_cause_is_named(case):
    assert tracer.trace(**case).findings[0].cause == "amplification"


def test_it_goes_first_and_leaves_the_order_of_the_others(registered):
    assert list(CAUSES)[:3] == ["offset", "overflow", "clipping"]


def test_a_name_is_taken_once(registered):
    with pytest.raises(InputError, match="another name"):
        register_cause(Offset())


def test_only_an_onnx_target_gets_advice_in_the_terms_of_onnx():
    model, target, data, _ = FAULTS["mask_of_float_minimum"][0](0)
    finding = tracer.trace(model, data, target=target).findings[0]
    assert "remove its QuantizeLinear" in finding.advice
    assert "QuantizeLinear" not in CAUSES[finding.cause].remedy("mask", None)
