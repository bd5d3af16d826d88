import numpy as np
import pytest

from tests.support import scoring
from tracer.metrics.goals import parse_goal
from tracer.planning.margins import interval


def scores(golden, got, labels=None):
    return scoring.scores({"y": golden}, {"y": got}, labels)


def test_a_count_gets_wilsons_interval():
    golden = np.eye(2)[[0] * 100]
    found = scores(golden, np.eye(2)[[0] * 90 + [1] * 10])
    assert interval(parse_goal("agreement>=0.9"), found, "y") == pytest.approx((0.8256, 0.9448), abs=1e-4)
    assert interval(parse_goal("agreement>=0.9"), found, "y", looks=3)[0] < 0.81
    # No miss in 100 leaves room for z² / (100 + z²) of them.
    flawless = scores(golden, golden, np.zeros(100, int))
    assert interval(parse_goal("accuracy_drop<=0.1"), flawless, "y")[1] == pytest.approx(3.8415 / 103.8415, abs=1e-5)


def test_an_errors_interval_mostly_holds_the_true_value():
    covered = 0
    for seed in range(20):
        golden, noise = np.random.default_rng(seed).normal(size=(2, 40, 4))
        low, high = interval(parse_goal("rel_l2<=1"), scores(golden, golden + 0.1 * noise), "y")
        covered += low < 0.1 < high < 1.6 * low
    assert covered >= 17


def test_the_interval_of_very_many_rows_has_the_width_of_all_of_them():
    """With independent normal values, the log of a rel-L2 over n of them has a deviation of 1 / sqrt(n)."""
    golden, noise = np.random.default_rng(0).normal(size=(2, 20_000, 4))
    low, high = interval(parse_goal("rel_l2<=1"), scores(golden, golden + 0.1 * noise), "y")
    assert high - low == pytest.approx(2 * 1.96 * 0.1 / np.sqrt(golden.size), rel=0.15)
