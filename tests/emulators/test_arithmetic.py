from functools import partial

import numpy as np
import pytest
from onnx import helper

from emulators.arithmetic import EXACT, Arithmetic, Reduction, product
from emulators.floats import BF16, FP16, FloatFormat, FloatRounder
from tests.support.emulator_checks import assert_same_bits, run_nodes

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

FP32 = FloatRounder(FloatFormat("all bits", 23, -126, float(np.finfo(np.float32).max)))


def matmul(arithmetic, x, w):
    return product(arithmetic, np.matmul, np.float32(x), np.float32(w), Reduction())


def convolve(x, w, op="Conv", **attributes):
    return run_nodes([helper.make_node(op, ["x", "w"], ["y"], **attributes)], {}, {"x": x, "w": w}, ["y"])[0]


@pytest.mark.parametrize(
    ("fidelity", "expected"),
    [
        ("LoFi", (1 + 2**-6) * (1 + 2**-4)),
        ("HiFi2", (1 + 2**-6) * (1 + 2**-4 + 2**-5)),
        ("HiFi3", (1 + 2**-6) * (1 + 2**-4 + 2**-5) + 2**-7 * (1 + 2**-4)),
        ("HiFi4", (1 + 2**-6 + 2**-7) * (1 + 2**-4 + 2**-5)),
    ],
)
def test_fidelity_on_paper(fidelity, expected):
    # No pass reads the input's bit 11 or the weight's bit 10.
    x, w = 1 + 2**-6 + 2**-7 + 2**-11, 1 + 2**-4 + 2**-5 + 2**-10
    assert matmul(Arithmetic(fidelity), [[x, 1e-40]], [[-w], [1e38]]).item() == -expected


def test_an_accumulator_is_rounded_after_each_chunk():
    x, w = np.ones((1, 1024)), np.ones((1024, 1))
    assert matmul(EXACT, x, w).item() == 1024
    assert matmul(Arithmetic(accumulator=FloatRounder(BF16), chunk=1), x, w).item() == 256
    assert matmul(Arithmetic(accumulator=FloatRounder(BF16), chunk=2), x, w).item() == 512
    assert matmul(Arithmetic(accumulator=FloatRounder(FP16), chunk=2), [4e4, 4e4, -4e4], [1, 1, 1]).item() == np.inf


def test_an_accumulator_is_rounded_after_each_pass():
    # The first pass makes the tie 257, which goes to 256. With the second pass's 1/32 it would go to 258.
    assert matmul(Arithmetic("HiFi2", FloatRounder(BF16)), [[256, 1]], [[1], [1 + 2**-5]]).item() == 256


def test_an_fp16_accumulator_equals_a_loop_in_float16():
    rng = np.random.default_rng(0)
    x, w = rng.integers(-99, 99, (2, 3, 50)), rng.integers(-9, 9, (50, 4))
    expected = np.zeros((2, 3, 4), np.float16)
    for k in range(50):
        expected += (x[..., k, None] * w[k]).astype(np.float16)
    assert_same_bits(matmul(Arithmetic(accumulator=FloatRounder(FP16), chunk=1), x, w), expected)


@pytest.mark.parametrize(
    ("op", "groups", "weight_shape", "w_axis", "calls"),
    [
        ("Conv", 1, (4, 12, 3, 3), 1, 27),
        ("Conv", 2, (4, 6, 1, 1), 1, 2),
        ("Conv", 12, (24, 1, 3, 3), 1, 3),
        ("ConvTranspose", 2, (12, 3, 2, 2), 0, 8),
    ],
)
def test_the_chunks_of_a_convolution_add_up_to_it(op, groups, weight_shape, w_axis, calls):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(1, 9, shape).astype(np.float32) for shape in ((2, 12, 5, 5), weight_shape))
    linear, terms = partial(convolve, op=op, group=groups, pads=[1] * 4, strides=[2, 2]), []

    def counting(x, w):
        terms.append(linear(np.sign(x), np.sign(w)).max())
        return linear(x, w)

    got = product(Arithmetic(accumulator=FP32, chunk=4), counting, x, w, Reduction(1, w_axis, groups, window_axes=2))
    assert_same_bits(got, linear(x, w))
    assert (len(terms), max(terms)) == (calls, 4)


def matmul_integer(x, w, zero_point=0):
    node = helper.make_node("MatMulInteger", ["x", "w", "z"], ["y"])
    return run_nodes([node], {"w": w, "z": np.uint8(zero_point)}, {"x": x}, ["y"])[0]


@pytest.mark.parametrize("shape", [(5, 64, 33), (1, 37, 16), (40, 1030, 7)])
def test_pair_saturation_equals_onnx_runtime_where_the_cpu_has_it(shape):
    saturates = matmul_integer(np.full((4, 16), 255, np.uint8), np.full((16, 16), 127, np.int8))[0, 0] == 8 * 32767
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, 256, shape[:2], np.uint8), rng.integers(-128, 128, shape[1:], np.int8)
    exact = x.astype(np.int64) @ w
    error = matmul(Arithmetic(saturate_pairs=True), x, w) - exact
    assert error.any()
    assert np.array_equal(matmul_integer(x, w, 9), exact - 9 * w.sum(axis=0) + error * saturates)


def test_pair_saturation_on_paper():
    w = np.int8([[127, -128, 127], [127, -128, -128], [127, 1, 1]])
    assert matmul(Arithmetic(saturate_pairs=True), np.uint8([[255, 255, 255]]), w).tolist() == [
        [32767 + 255 * 127, -32768 + 255, 0]
    ]
