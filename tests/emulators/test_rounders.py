"""What holds for every rounder."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from emulators.axes import for_activation, for_weight
from emulators.notation import parse_rounder, spell_rounder
from emulators.rounder import label_for
from tests.support.emulator_checks import assert_same_bits, quick

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

TEXTS = [
    "bf16",
    "fp16:flush_to_zero=true",
    "tf32:rounding=away",
    "bf16:terms=2",
    "e5m2:per=channel",
    "e4m3:block=4,saturate=false",
    "uint8",
    "int8:per=row",
    "int4:block=3",
    "mxfp6:element=e2m3,scale=ceil",
    "mxfp4",
    "nvfp4",
    "bfloat8_b:packing=device",
    "bfloat4_b",
]


@pytest.mark.parametrize("text", TEXTS)
@quick
@given(x=arrays(np.float32, array_shapes(min_dims=0, max_dims=3, min_side=0), elements=st.floats(width=32)))
def test_any_array_is_rounded_silently_into_a_new_one(text, x):
    rounder, before = parse_rounder(text), x.copy()
    rounded, grid = rounder.round(x), rounder.grid(x)
    assert_same_bits(x, before)
    assert not np.shares_memory(x, rounded)
    assert np.broadcast_shapes(x.shape, grid.low.shape, grid.high.shape, grid.step.shape) == x.shape == rounded.shape
    assert_same_bits(rounder.round(np.array(x, np.float64, order="F")), rounded)


@pytest.mark.parametrize("text", TEXTS)
def test_the_error_within_range_reaches_half_a_step(text):
    rounder, x = parse_rounder(text), np.random.default_rng(0).standard_normal((300, 300), np.float32)
    grid = rounder.grid(x)
    steps = (np.abs(rounder.round(x) - x) / grid.step)[(grid.low <= x) & (x <= grid.high) & (np.abs(x) > 1e-4)]
    assert 0.49 < steps.max() < 0.501


@pytest.mark.parametrize("text", TEXTS)
def test_spelling_reads_back(text):
    rounder = parse_rounder(text)
    assert {parse_rounder(spell_rounder(rounder, {}))} == {rounder}


@pytest.mark.parametrize(
    ("text", "axis"),
    [("int8", None), ("int8:per=channel", 0), ("int4:block=32", 1), ("mxfp4", 1), ("nvfp4", 1), ("bfloat8_b", 0)],
)
def test_a_front_end_supplies_the_axes(text, axis):
    assert for_weight(parse_rounder(text), channel_axis=0, reduction_axis=1).axis == axis
    assert for_activation(parse_rounder(text), channel_axis=2).axis == (None if axis is None else 2)


@pytest.mark.parametrize(
    ("text", "bits"),
    [
        ("fp16", 16),
        ("tf32", 32),
        ("bf16:terms=2", 32),
        ("e4m3", 8),
        ("e5m2", 8),
        ("mxfp6", 6),
        ("mxfp4", 4),
        ("int4", 4),
    ],
)
def test_a_value_takes_the_bits_that_the_format_is_named_for(text, bits):
    assert parse_rounder(text).encoding.bits == bits


def test_only_an_activation_is_called_dynamic():
    rounder = parse_rounder("int4:block=32")
    assert label_for(rounder, "weight") == "int4 with group size 32"
    assert label_for(rounder, "input") == "dynamic int4 with group size 32"
