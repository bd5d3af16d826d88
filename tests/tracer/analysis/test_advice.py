"""What a finding reports as tried is what it advises."""

import re

import pytest

import tracer
from emulators.affine import DynamicAffine
from tests.support.onnx_models import rel_l2, run, static
from tests.support.planted_faults import FAULTS
from tracer.analysis.causes.outliers import Outliers
from tracer.core.protocols import Point
from tracer.core.recipes import read_recipe


def test_a_new_calibration_is_tried_as_the_real_quantizer_would_do_it():
    model, target, data, _ = FAULTS["input_outgrows_calibration"][0](0)
    remedy = tracer.trace(model, data, target=target, task="tensor").findings[0].remedy
    tried = float(re.search(r"calibrated again with min-max on 8 other samples.* to rel-L2 ([\d.]*\d)", remedy)[1])
    real = static(model, {"x": data["x"][:8]})
    others = {"x": data["x"][8:]}
    assert tried == pytest.approx(rel_l2(run(real, others)[0], run(model, others)[0]), abs=0.01)
    assert "not enough" not in remedy
    strict = tracer.trace(model, data, target=target, task="tensor", tolerance=tried / 2)
    assert "not enough" in strict.findings[0].remedy


@pytest.mark.parametrize(
    ("recipe", "kind", "absent"),
    [("w8a8", "dynamic", "per token"), ("int8-dynamic", "samples", "dynamically"), ("fp16", "channels", "16 bits")],
)
def test_what_is_already_so_is_not_advised(recipe, kind, absent):
    rounder = next(rule.rounders["input"] for rule in reversed(read_recipe(recipe).rules) if rule.rounders.get("input"))
    assert recipe == "fp16" or isinstance(rounder, DynamicAffine)
    remedy = Outliers().remedy(Outliers().kind_for(kind, Point("x", "input", rounder)), None)
    assert absent in Outliers.remedies[kind] and absent not in remedy and "in float" in remedy
