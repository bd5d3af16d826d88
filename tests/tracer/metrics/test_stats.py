import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracer.metrics.comparing import GoldenTensor, error_size
from tracer.metrics.stats import total


def figures(got, expected, **settings):
    expected, got = np.asarray(expected, np.float32), np.asarray(got, np.float32)
    return GoldenTensor(expected, tuple(range(len(expected))), **settings).compare(got).figures()


def test_figures_worked_out_on_paper():
    result = figures([[3, 0], [0, 5]], [[3, 0], [0, 4]])
    assert (result.rel_l2, result.max_abs, result.mean_abs) == pytest.approx((0.2, 1, 0.25))
    assert result.gain == pytest.approx(29 / 25)
    assert result.cosine == pytest.approx(29 / 5 / math.sqrt(34))
    assert result.sqnr_db == pytest.approx(13.9794)
    assert [(worst.index, worst.rel_l2) for worst in result.worst_samples] == [(1, 0.25)]
    assert [(worst.index, worst.rel_l2) for worst in result.worst_channels] == [(1, 0.25)]


@given(
    seed=st.integers(0, 1000),
    scale=st.sampled_from([1e-30, 1e-6, 1, 1e30]),
    offset=st.sampled_from([0, 3, 1e4]),
    noise=st.sampled_from([1e-3, 0.1, 10]),
    gain=st.sampled_from([1, 0.9, 1e-3, -1]),
    batch=st.sampled_from([1, 4, 12]),
    axis=st.sampled_from([1, -1]),
)
def test_merged_sums_agree_with_numpy_in_float64(seed, scale, offset, noise, gain, batch, axis):
    rng = np.random.default_rng(seed)
    expected = ((rng.standard_normal((12, 20, 24)) + offset) * scale).astype(np.float32)
    got = ((expected + rng.standard_normal(expected.shape) * noise * scale) * gain).astype(np.float32)
    starts = range(0, 12, batch)
    references = [GoldenTensor(expected[at : at + batch], tuple(range(at, at + batch)), 0, axis) for at in starts]
    result = total(ref.compare(got[at : at + batch]) for at, ref in zip(starts, references, strict=True)).figures()
    x, y = expected.astype(np.float64), got.astype(np.float64)
    assert result.rel_l2 == pytest.approx(np.linalg.norm(y - x) / np.linalg.norm(x), rel=1e-4)
    assert result.pcc == pytest.approx(np.corrcoef(x.ravel() / scale, y.ravel() / scale)[0, 1], abs=1e-4)
    assert result.gain == pytest.approx(np.vdot(x, y) / np.vdot(x, x), abs=1e-4)
    assert result.mean_abs == pytest.approx(np.abs(y - x).mean(), rel=1e-4)
    assert result.max_abs == pytest.approx(np.abs(y - x).max(), rel=1e-6)
    for worst, others in ((result.worst_samples, (1, 2)), (result.worst_channels, (0, 2 if axis == 1 else 1))):
        sizes = np.sqrt(((y - x) ** 2).sum(others) / (x**2).sum(others))
        assert (worst[0].rel_l2, sizes[worst[0].index]) == pytest.approx((sizes.max(),) * 2, rel=1e-4)


def test_a_tensor_larger_than_one_piece():
    rng = np.random.default_rng(0)
    expected = rng.standard_normal((2, 40, 64, 64)).astype(np.float32)
    got = expected.copy()
    got[1, 37] *= 1.5
    result = figures(got, expected, channel_axis=1)
    assert result.rel_l2 == pytest.approx(np.linalg.norm(got - expected) / np.linalg.norm(expected), rel=1e-4)
    assert (result.worst_samples[0].index, result.worst_channels[0].index) == (1, 37)


def test_a_nan_is_counted_and_never_taken_for_zero():
    result = figures([[1, 2], [np.nan, np.inf]], [[1, 2], [3, 4]])
    assert (result.nan_count, result.inf_count, result.rel_l2, result.pcc) == (1, 1, None, None)
    assert result.missing["rel_l2"] == "not_finite"
    assert result.worst_samples[0].index == 1


def test_an_infinity_that_both_have_is_no_error():
    assert figures([[-np.inf, 2.2]], [[-np.inf, 2]]).rel_l2 == pytest.approx(0.1)


def test_pcc_is_undefined_for_a_constant():
    result = figures(np.full((4, 100), 0.1), np.random.default_rng(0).random((4, 100)))
    assert (result.pcc, result.missing["pcc"]) == (None, "undefined")


def test_samples_on_another_axis():
    expected = np.ones((5, 3, 2), np.float32)
    got = expected.copy()
    got[:, 2] = 2
    (worst,) = GoldenTensor(expected, (10, 11, 12), sample_axis=1).compare(got).figures().worst_samples
    assert (worst.index, worst.rel_l2) == (12, 1)


@pytest.mark.parametrize("scale", [1e-30, 1e-3, 1.0, 1e30])
def test_the_size_of_an_error_alone(scale):
    rng = np.random.default_rng(0)
    expected = {"a": rng.normal(3, 1, (5, 300, 200)), "b": rng.normal(size=7)}
    expected = {name: (scale * values).astype(np.float32) for name, values in expected.items()}
    got = {name: values * rng.normal(1, 0.01, values.shape).astype(np.float32) for name, values in expected.items()}
    ours, theirs = (np.concatenate([v.ravel() for v in side.values()], dtype=float) for side in (expected, got))
    assert error_size(expected, got) == pytest.approx(np.linalg.norm(theirs - ours) / np.linalg.norm(ours), rel=1e-5)
    assert error_size(expected, expected) == 0
    got["b"][3] = np.nan
    assert error_size(expected, got) == math.inf


def test_errors_by_channel_with_the_channels_last():
    rng = np.random.default_rng(0)
    expected = rng.normal(size=(2, 32, 24, 5)).astype(np.float32)
    got = expected + (rng.normal(size=expected.shape) * [0.01, 0.3, 0.02, 0.1, 0.05]).astype(np.float32)
    sizes = np.sqrt(np.sum((got - expected) ** 2, (0, 1, 2), float) / np.sum(expected**2, (0, 1, 2), float))
    worst = figures(got, expected).worst_channels
    assert [one.index for one in worst] == [1, 3, 4, 2, 0]
    assert [one.rel_l2 for one in worst] == pytest.approx(sorted(sizes, reverse=True), rel=1e-5)
