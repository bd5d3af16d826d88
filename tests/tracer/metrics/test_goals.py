import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.scoring import scores
from tracer.core.errors import InputError
from tracer.metrics.goals import Goal, parse_goal, standing
from tracer.metrics.scores import Scores
from tracer.metrics.verdict import assess


@pytest.mark.parametrize(
    ("text", "goal"),
    [
        ("max_abs<=1e-4", Goal("max_abs", "<=", 1e-4)),
        (" Agreement ≥ 97 % ", Goal("agreement", ">=", 0.97)),
        ("Rel-L2<.05", Goal("rel_l2", "<=", 0.05)),
        ("dense/out:0:pcc>=0.999", Goal("pcc", ">=", 0.999, "dense/out:0")),
        ("metric<=0.2", Goal("metric", "<=", 0.2)),
    ],
)
def test_goals_are_read_as_people_type_them(text, goal):
    assert parse_goal(text) == goal == parse_goal(str(goal))


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("agreement", "in quotes"),  # what a shell leaves of agreement>=0.97
        ("agreement>=97", "97%"),
        ("agreement>=0,97", "Cannot read"),
        ("rel_l2>=0.05", "rel_l2<=0.05"),
        ("rel_l2<=-1", "0 or more"),
        ("rel_l2<=1e999", "finite"),
        ("psnr>=30", "Choose from"),
    ],
)
def test_a_bad_goal_names_the_fix(text, advice):
    with pytest.raises(InputError, match=advice):
        parse_goal(text)


@given(st.integers(0, 99), st.integers(1, 11), st.sampled_from([0, 1e6]))
def test_figures_merge_to_what_numpy_gives_for_the_whole(seed, cut, offset):
    generator = np.random.default_rng(seed)
    golden = (offset + generator.normal(size=(12, 7))).astype(np.float32)
    got, labels = golden + generator.normal(size=(12, 7)).astype(np.float32), generator.integers(7, size=12)
    merged = Scores()
    for part in (range(cut), range(cut, 12)):
        merged += scores({"y": golden[part]}, {"y": got[part]}, labels, lambda out, label: out["y"][0, label[0]], part)
    ours, theirs = got.astype(float), golden.astype(float)
    expected = {
        "rel_l2": np.linalg.norm(ours - theirs) / np.linalg.norm(theirs),
        "pcc": np.corrcoef(ours.ravel(), theirs.ravel())[0, 1],
        "cosine": np.vdot(ours, theirs) / np.linalg.norm(ours) / np.linalg.norm(theirs),
        "max_abs": np.abs(ours - theirs).max(),
        "mean_abs": np.abs(ours - theirs).mean(),
        "agreement": np.mean(got.argmax(1) == golden.argmax(1)),
        "accuracy_drop": np.mean(golden.argmax(1) == labels) - np.mean(got.argmax(1) == labels),
        "metric_drop": np.mean((theirs - ours)[range(12), labels]),
    }
    assert {name: merged.metric(name, "y") for name in expected} == pytest.approx(expected, rel=1e-7, abs=1e-9)


def test_a_goal_is_judged_at_its_worst_output_unless_it_names_one():
    golden = {"near": np.ones((2, 3)), "far": np.ones((2, 3))}
    both = scores(golden, {"near": 1.01 * golden["near"], "far": 1.5 * golden["far"]})
    everywhere, named = (standing(parse_goal(text), both) for text in ("rel_l2<=0.1", "near:rel_l2<=0.1"))
    assert (everywhere.output, everywhere.value, everywhere.met, named.met) == ("far", 0.5, False, True)


@pytest.mark.parametrize("got", [[[np.nan, 0.0]], [[np.inf, 0.0]], [[1.0, 0.0, 0.0]]])
def test_a_broken_output_meets_no_goal(got):
    found = standing(parse_goal("agreement>=0"), scores({"y": np.array([[1.0, 0.0]])}, {"y": np.array(got)}))
    assert not found.met and found.missing


def test_an_infinity_that_fp32_has_too_is_no_fault():
    masked = {"y": np.array([[1.0, -np.inf]])}
    assert standing(parse_goal("rel_l2<=0"), scores(masked, masked)).met


def test_tokens_are_counted_one_by_one_and_padding_is_not():
    golden = {"y": np.eye(3)[None]}
    found = scores(golden, {"y": np.eye(3)[None, [0, 0, 2]]}, labels=np.array([[0, 1, -100]]))
    assert (found.metric("agreement", "y"), found.metric("accuracy", "y")) == pytest.approx((2 / 3, 1 / 2))


def test_labels_that_count_from_one_are_refused():
    golden = {"y": np.eye(3)}
    with pytest.raises(InputError, match="index in the output"):
        standing(parse_goal("accuracy_drop<=0.1"), scores(golden, golden, labels=np.array([1, 2, 3])))


@pytest.mark.parametrize(
    ("gain", "offset", "noise", "reason"),
    [(1, 0, 0.01, None), (1, 0, 0.1, "rel-L2"), (1.01, 0, 0, "a gain and an offset"), (1, 300, 1, "PCC")],
)
def test_the_default_verdict_sees_what_rel_l2_hides(gain, offset, noise, reason):
    generator = np.random.default_rng(0)
    golden = offset + generator.normal(size=(8, 64))
    found = assess(scores({"y": golden}, {"y": gain * golden + noise * generator.normal(size=(8, 64))}), 0.05)
    assert (found.verdict, found.goals) == ("lost" if reason else "ok", (Goal("rel_l2", "<=", 0.05),))
    assert [reason in line for line in found.reasons] == ([True] if reason else [])
