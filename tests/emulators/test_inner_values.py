"""The values inside fp16 kernels, against sums that are worked out on paper or term by term."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from emulators import inner_values as inner
from emulators.arithmetic import Reduction
from emulators.kernel_facts import FACTS, MEAN

RANGE, PRECISION = inner.InnerRounder(MEAN), inner.InnerRounder(MEAN, loses_precision=True)


def full(value, *shape):
    return np.full(shape, value, np.float32)


def test_every_fact_has_its_sources():
    sources = [source for fact in FACTS for source in (*fact.range_sources, *fact.precision_sources)]
    assert all(fact.range_sources and fact.precision_sources for fact in FACTS)
    assert all(source.basis.startswith(("https://", "measured")) for source in sources)


@pytest.mark.parametrize(("value", "expected"), [(65519 / 16, 65519 / 16), (65520 / 16, np.inf), (-4096, -np.inf)])
def test_a_mean_overflows_where_its_sum_rounds_to_infinity(value, expected):
    sums = inner.AxisSums(inner.PLAIN_MEAN, full(value, 1, 16), (1,))
    assert RANGE.applied(sums, full(value, 1)).tolist() == [expected]


def test_a_mean_of_too_many_terms_is_divided_by_infinity():
    sums = inner.AxisSums(inner.PLAIN_MEAN, full(0.125, 1, 256, 256), (1, 2))
    assert (RANGE.applied(sums, full(0.125, 1)).tolist(), sums.extremes().tolist()) == ([0], 65536)


def test_terms_that_cancel_late_overflow_on_the_way():
    x = np.concatenate([full(3000, 1, 128), full(-3000, 1, 128)], 1)
    assert inner.AxisSums(inner.PLAIN_SUM, x, (1,)).extremes().tolist() == [384_000]


def test_squares_that_are_too_small_are_lost():
    sums = inner.AxisSums(inner.L2_NORM, full(1e-4, 1, 100), (1,))
    assert RANGE.applied(sums, full(1e-3, 1)).tolist() == [0]


def test_a_result_in_range_is_left_as_it_is():
    result = full(1, 1)
    assert RANGE.applied(inner.AxisSums(inner.PLAIN_MEAN, full(1, 1, 4096), (1,)), result) is result


def test_a_sum_of_ones_in_one_lane_stops_at_2048():
    x, result = full(1, 1, 4096), full(4096, 1)
    assert inner.AxisSums(inner.PLAIN_SUM, x, (1,), lanes=1).with_precision(result).tolist() == [2048]
    assert inner.AxisSums(inner.PLAIN_SUM, x, (1,)).with_precision(result).tolist() == [4096]


@settings(max_examples=40)
@given(st.integers(0, 2**16), st.integers(1, 100))
def test_a_product_overflows_exactly_where_a_running_sum_does(seed, depth):
    rng = np.random.default_rng(seed)
    x, w = (rng.integers(-256, 257, shape).astype(np.float32) for shape in ((3, depth), (depth, 4)))
    overflows = np.abs(np.cumsum(x[:, :, None] * w, 1)).max(1) >= 65520
    result = RANGE.applied(inner.ProductSums(np.matmul, x, w, Reduction()), x @ w)
    assert np.array_equal(np.isinf(result), overflows)
    assert np.array_equal(result[~overflows], (x @ w)[~overflows])


@pytest.mark.parametrize(("depth", "low"), [(64, -1), (2048, -1), (4096, 0)])
def test_the_estimate_for_a_product_is_a_little_above_its_sum_term_by_term(depth, low):
    rng = np.random.default_rng(0)
    x, w = (rng.uniform(low, 1, shape).astype(np.float32) for shape in ((24, depth), (depth, 24)))
    summed = np.zeros((24, 24), np.float16)
    for left, right in zip(x.T, w, strict=True):
        summed += np.outer(left, right).astype(np.float16)
    estimate = PRECISION.applied(inner.ProductSums(np.matmul, x, w, Reduction()), x @ w)
    assert 1 < np.linalg.norm(estimate - x @ w) / np.linalg.norm(summed - x @ w) < 1.6


@pytest.mark.parametrize(
    ("equation", "axes"),
    [("ij,jk->ik", (1, 0)), ("bhqd, bhkd -> bhqk", (3, 3)), ("...d,ed", (-1, 1)), ("ij,ij->", None), ("ii->i", None)],
)
def test_the_summed_axes_of_an_einsum(equation, axes):
    assert inner.einsum_reduction(equation) == (axes and Reduction(*axes))
