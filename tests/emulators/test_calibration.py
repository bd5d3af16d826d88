import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from emulators.calibration import Calibrator
from tests.support.emulator_checks import quick

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

METHODS = ["minmax", "percentile", "entropy", "mse"]
NORMAL = np.random.default_rng(0).standard_normal(200_000, np.float32)
LAPLACE = np.random.default_rng(1).laplace(size=200_000).astype(np.float32)


def calibrated(method, *batches, **options):
    calibrator = Calibrator(method, **options)
    for batch in batches:
        calibrator.update(batch)
    return calibrator


@pytest.mark.parametrize("method", METHODS)
@quick
@given(x=arrays(np.float32, st.integers(0, 40), elements=st.floats(width=32)), cut=st.integers(0, 40))
def test_batches_and_their_order_change_nothing(method, x, cut):
    whole, in_batches = calibrated(method, x), calibrated(method, x[cut:].reshape(-1, 1), x[:cut])
    low, high = whole.range()
    finite = x[np.isfinite(x)]
    assert in_batches.range() == (low, high)
    assert finite.min() <= low <= high <= finite.max() if finite.size else low == high == 0


def test_minmax_is_exact_and_reports_a_mask():
    assert calibrated("minmax", np.float32([[-3.4e38, np.inf]]), np.float32(2.7)).range() == (
        np.float32(-3.4e38),
        np.float32(2.7),
    )


@pytest.mark.parametrize("percentile", [99, 99.99])
def test_percentiles_equal_numpy_while_the_range_grows(percentile):
    batches = [LAPLACE[:1000] * 1e-20, LAPLACE[1000:50_000].reshape(7, -1), LAPLACE[50_000:] * 1e6 + 1e6]
    x, tail = np.concatenate([batch.ravel() for batch in batches]), (100 - percentile) / 2
    high = np.percentile(x, 100 - tail, method="inverted_cdf")
    low = -np.percentile(-x, 100 - tail, method="inverted_cdf")
    assert calibrated("percentile", *batches, percentile=percentile).range() == pytest.approx((low, high), rel=0.01)
    size = np.percentile(np.abs(x), percentile, method="inverted_cdf")
    symmetric = calibrated("percentile", *batches, percentile=percentile, symmetric=True)
    assert symmetric.range()[1] == pytest.approx(size, rel=0.01)


@pytest.mark.parametrize("method", METHODS[1:])
def test_a_mask_does_not_move_the_range(method):
    mask = np.full(100_000, np.finfo(np.float32).min)
    assert calibrated(method, mask, NORMAL).range() == pytest.approx(calibrated(method, NORMAL).range(), rel=0.1)
    assert calibrated(method, mask, NORMAL, skip_masks=False).range()[0] < -3e38
    assert calibrated(method, mask, np.zeros(100_000)).range()[0] < -3e38


def test_a_sparse_tensor_keeps_its_values():
    assert calibrated("percentile", np.zeros(100_000), np.float32([5])).range() == (0, 5)


def real_error(x, low, high, bits):
    step = (high - low) / (2**bits - 1)
    zero = round(-low / step)
    return np.mean(((np.clip(np.rint(x / step) + zero, 0, 2**bits - 1) - zero) * step - x) ** 2)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("x", [LAPLACE, np.maximum(NORMAL, 0) ** 2], ids=["laplace", "one-sided"])
def test_mse_is_as_good_as_a_search_on_the_values(x, bits):
    best = min(real_error(x, x.min() * share, x.max() * share, bits) for share in np.linspace(0.1, 1, 40))
    assert real_error(x, *calibrated("mse", x, bits=bits).range(), bits) < 1.03 * best


def test_entropy_keeps_an_even_spread_and_clips_outliers():
    even = np.linspace(-1, 1, 100_000)
    assert calibrated("entropy", even).range() == pytest.approx((-1, 1), rel=0.01)
    assert calibrated("entropy", even, np.float32([1e6])).range() == pytest.approx((-1, 1), rel=0.05)
    assert calibrated("entropy", np.tile([0, 1, 2, 7], 100)).range() == (0, 7)
    assert 3.5 < calibrated("entropy", NORMAL, np.float32([30])).range()[1] < 5.5


def test_memory_stays_flat():
    sizes = [len(pickle.dumps(calibrated("mse", *[NORMAL] * count))) for count in (1, 20)]
    assert sizes[0] == sizes[1] < NORMAL.nbytes / 4


@pytest.mark.parametrize(("options", "fix"), [({"method": "kl"}, "entropy"), ({"percentile": 0.9999}, "99.99")])
def test_bad_settings_name_the_fix(options, fix):
    with pytest.raises(ValueError, match=fix):
        Calibrator(**options)
