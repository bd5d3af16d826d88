"""The one rule for doubt, against scipy's exact intervals and against simulation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tests.support.scoring import judged, scores_by_task
from tracer.metrics.doubt import bound, interval, samples_needed
from tracer.metrics.goals import parse_goal
from tracer.metrics.losses import Losses


def classifier(count, flips, noise=0.05):
    """The flips are near ties, so that the KL stays small."""
    golden = np.tile(np.float32([[4, 0, -1], [0, 4, -1]]), (count, 1))[:count]
    golden[count - flips :] = 4.01, 4, -1
    got = golden + np.float32([0, noise, 0])
    return golden, got


@given(st.integers(1, 300).flatmap(lambda count: st.tuples(st.just(count), st.integers(0, count - 1))))
def test_counted_answers_get_clopper_and_pearsons_bounds(counts):
    count, flips = counts
    ends = Losses(1.0 * (np.arange(count) < flips), np.ones(count), range="share").interval(0.95)
    assert ends == pytest.approx(tuple(stats.binomtest(flips, count).proportion_ci(0.9)), abs=1e-6)


@pytest.mark.parametrize(
    ("count", "verdicts"),
    [
        (32, {0: "ok", 1: "incomplete", 2: "incomplete", 3: "lost"}),
        (128, {5: "ok", 6: "incomplete", 7: "incomplete", 8: "lost"}),
        (256, {12: "ok", 13: "lost"}),
    ],
)
def test_the_verdict_by_flips(count, verdicts):
    assert {flips: judged(*classifier(count, flips), "classes").verdict for flips in verdicts} == verdicts


def test_an_incomplete_verdict_names_the_samples_that_settle_it():
    report = judged(*classifier(8, 0), "classes")
    assert (report.verdict, report.criteria[0].samples_needed) == ("incomplete", 32)  # 0.91**32 is just under 0.05


def test_only_negligible_errors_pass_on_few_samples():
    export = judged(*classifier(2, 0, noise=1e-5), "classes")
    assert export.verdict == "ok" and export.criteria[0].is_negligible
    assert judged(*classifier(2, 0, noise=0.02), "classes").verdict == "incomplete"
    indices = np.arange(8)
    assert judged(indices, indices, "classes").verdict == "incomplete"


@pytest.mark.parametrize("count", [16, 32, 64, 200])
@pytest.mark.parametrize("ruined", [0, 0.05, 0.09])
def test_many_answers_in_a_sample_do_not_hide_ruined_samples(count, ruined):
    """The true share of changed answers is 0.09, however it is spread."""
    generator, passes = np.random.default_rng(0), 0
    for _ in range(300):
        changed = generator.binomial(50, np.where(generator.random(count) < ruined, 1, (0.09 - ruined) / (1 - ruined)))
        passes += Losses(1.0 * changed, np.full(count, 50.0), range="share").interval(0.95)[1] < 0.09
    assert passes <= 0.075 * 300


@pytest.mark.parametrize("measure", ["rel_l2", "mean_abs", "pcc", "kl", "metric_drop"])
def test_bounds_hold_the_true_value_and_are_not_idle(measure):
    generator = np.random.default_rng(0)
    golden = generator.normal(size=(40 * 40, 6)).astype(np.float32)
    got = golden + (0.1 * generator.gamma(4, 0.25, (len(golden), 1)) * generator.normal(size=golden.shape)).astype("f")

    def scored(part):
        metric = (lambda out, _, golden: -np.abs(out["y"] - golden["y"]).sum()) if "metric" in measure else None
        return scores_by_task(golden[part], got[part], "classes", metric=metric)

    truth = scored(slice(None)).metric(measure, "y")
    low, high = np.transpose([interval(measure, scored(slice(at, at + 40)), "y") for at in range(0, len(golden), 40)])
    assert np.mean(truth < low) <= 0.15 and np.mean(truth > high) <= 0.15
    assert np.median(high - low) < 1.5 * min(truth, abs(1 - truth))


def test_a_goal_gets_its_bound_and_the_samples_to_show_it():
    scores, goal = scores_by_task(*classifier(64, 0), "classes"), parse_goal("agreement>=0.99")
    assert bound(goal, scores) == pytest.approx(0.05 ** (1 / 64))
    assert samples_needed(goal, scores) == 299  # the least n with 0.99**n under 0.05
    assert samples_needed(goal, scores_by_task(*classifier(64, 1), "classes")) is None
    assert bound(parse_goal("max_abs<=1"), scores) is None


def test_a_word_error_rate_over_one_has_bounds_on_both_sides():
    """Each text has ten words, and a tenth of the targets loop."""
    rng, covered = np.random.default_rng(0), 0
    for _ in range(200):
        errors = np.where(rng.random(40) < 0.1, 200.0, 5.0)
        low, high = Losses(errors, np.full(40, 10.0), range="share").interval(0.95)
        assert low < errors.mean() / 10 < high
        covered += high >= (0.1 * 200 + 0.9 * 5) / 10
    assert covered >= 190
