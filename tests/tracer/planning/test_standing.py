"""How much of a goal a plan uses, and what `--confidence` makes of a goal."""

import numpy as np
import onnx
import pytest

import tracer
from tests.support import scoring
from tests.support.commands import tracer_command
from tests.support.onnx_models import Net, dynamic, run
from tracer.metrics.goals import parse_goal
from tracer.planning.standing import allowance, budget_used


def used(goal, golden, got, has_holdout=True):
    goal, scores = parse_goal(goal), scoring.scores_by_task(golden, got, "tensor")
    return budget_used(goal, allowance(goal, scores), scores, has_holdout)


def test_an_error_is_held_to_its_bound_which_nears_its_value_with_more_samples():
    golden, noise = np.random.default_rng(0).normal(size=(2, 2000, 4)).astype(np.float32)
    got = golden + 0.1 * noise
    few, many = (used("rel_l2<=0.2", golden[:count], got[:count]) for count in (20, 2000))
    measured = np.linalg.norm(0.1 * noise[:20]) / np.linalg.norm(golden[:20]) / 0.2
    assert used("rel_l2<=0.2", golden[:20], got[:20], has_holdout=False) == pytest.approx(measured, rel=1e-4)
    assert few > 1.05 * measured and 0.5 < many < 0.52


def classifier(samples):
    """Its classes lie far apart, so int8 changes no answer."""
    net = Net()
    centres = 3 * net.normal(4, 16)
    x = net.input("x", centres[net.rng.integers(4, size=samples)] + 0.3 * net.normal(samples, 16))
    return net.model(net.op("MatMul", x, centres.T / 4, name="logits")), net.data


@pytest.mark.parametrize(("samples", "status"), [(58, "INCOMPLETE"), (59, "PASS")])
def test_a_confidence_holds_a_check_to_the_bound(samples, status):
    """With no miss in n samples, the bound at 95% is 0.05 ** (1 / n). That passes 0.95 from n = 59."""
    model, data = classifier(samples)
    asked = {"target": dynamic(model), "goal": "agreement>=0.95"}
    assert tracer.check(model, data, **asked).passed
    (result,) = tracer.check(model, data, **asked, confidence=0.95).results
    assert result.status == status
    assert result.goals[0].low == pytest.approx(0.05 ** (1 / samples))
    assert status == "PASS" or "About 59 samples" in result.reasons[0]


@pytest.mark.parametrize(("samples", "is_met"), [(64, False), (160, True)])
def test_a_confidence_holds_a_plan_to_the_bound(tmp_path, samples, is_met):
    model, data = classifier(samples)
    asked = {"recipe": "int8-dynamic", "goal": "agreement>=0.95", "cost": "macs", "output": tmp_path / "best.onnx"}
    report = tracer.plan(model, data, **asked, confidence=0.95)
    assert (report.met, report.holdout.met, report.float_mac_share) == (is_met, True, 0)
    assert is_met or "About 59 samples" in report.doubts[0]
    assert ("GOAL MET" in report.to_markdown().upper()) == is_met
    assert (run(onnx.load(tmp_path / "best.onnx"), data)[0].argmax(1) == run(model, data)[0].argmax(1)).all()


def test_too_few_samples_leave_a_plan_in_doubt_and_do_not_drive_it_to_float():
    """About half are held out, and a pass takes 32, unless nothing is rounded at all."""
    model, data = classifier(40)
    report = tracer.plan(model, data, recipe="int8-dynamic", cost="macs")
    assert (report.met, report.holdout.met, report.float_mac_share) == (False, True, 0)
    assert "more samples should settle it" in report.doubts[0]


def test_a_worst_case_cannot_be_bounded():
    found = tracer_command("check", "m.onnx", "--target", "t.onnx", "--goal", "max_abs<=1", "--confidence", "0.95")
    assert found.status == 2 and "worst case" in found.words
