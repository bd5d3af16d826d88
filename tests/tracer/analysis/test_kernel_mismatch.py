import numpy as np
import pytest

from tracer.analysis.kernel_mismatch import is_mismatch
from tracer.metrics.comparing import GoldenTensor


@pytest.mark.parametrize(
    ("spacing", "kernel", "is_fault"),
    [(0.5, lambda x: 2 * np.floor(x) + 1 - np.rint(x), False), (0.01, np.floor, True)],
)
def test_ties_that_fall_the_other_way_are_no_fault_and_truncation_is(spacing, kernel, is_fault):
    golden = (np.random.default_rng(0).integers(-200, 200, 4000) * spacing).astype(np.float32)
    emulated = np.rint(golden)
    got = np.where(golden == emulated, golden, kernel(golden))
    sums = (
        GoldenTensor(emulated).compare(got),
        GoldenTensor(golden).compare(got),
        GoldenTensor(golden).compare(emulated),
    )
    assert np.mean(got != emulated) > 0.4
    assert is_mismatch(*sums, step=1.0) == is_fault
