"""Arrays as users hold them, against what a model takes."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracer.core.errors import InputError
from tracer.core.protocols import InputSpec
from tracer.data import Sampling, load_data


def spec(name, *shape, dtype="float32"):
    return InputSpec(name, np.dtype(dtype), shape)


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def shapes(data, batch_size=2):
    feed = data.load(data.split(range(len(data)), batch_size)[0]).feed
    return {name: array.shape for name, array in feed.items()}


@pytest.mark.parametrize(
    ("saved", "wanted"),
    [("f8", "f4"), ("i4", "i8"), ("f4", "i8"), ("i8", "?"), ("?", "f4"), (">f4", "f4"), (ml_dtypes.bfloat16, "f4")],
)
def test_values_are_cast_to_the_inputs_type(saved, wanted):
    x = load_data(np.array([[0, 1]], saved), [spec("x", None, 2, dtype=wanted)]).load((0,)).feed["x"]
    assert (x.dtype, x.tolist()) == (np.dtype(wanted), [[0, 1]])


@pytest.mark.parametrize(
    ("value", "wanted"),
    [(0.5, "i8"), (2**31, "i4"), (-1, "u1"), (2, "?"), (1e39, "f4"), (70000, "f2"), (np.inf, "i8"), (2.0**63, "i8")],
)
def test_a_lossy_cast_is_refused_with_its_sample(value, wanted):
    with pytest.raises(InputError, match=r"sample 1 .* cannot hold"):
        load_data(np.array([[0], [value]]), [spec("x", None, 1, dtype=wanted)])


def test_nan_is_refused_only_where_it_is_used_and_a_mask_may_be_infinite():
    x = np.array([[0, -np.inf], [np.nan, 0]])
    assert load_data(x, [spec("x", None, 2)], samples=Sampling(1, in_order=True)).load((0,)).feed["x"].tolist() == [
        [0, -np.inf]
    ]
    with pytest.raises(InputError, match=r"sample 1 .* NaN"):
        load_data(x, [spec("x", None, 2)])


def test_names_match_in_any_case_and_extra_arrays_are_ignored():
    data = load_data(
        {"labels": [0], "B": counting(3, 1), "a": -counting(3, 1)}, [spec("a:0", None, 1), spec("b", None, 1)]
    )
    assert {name: x.item() for name, x in data.load((2,)).feed.items()} == {"a:0": -2, "b": 2}


def test_a_lone_input_finds_its_array_beside_labels_by_shape():
    assert shapes(load_data({"y": np.zeros(5), "images": counting(5, 3)}, [spec("x", None, 3)])) == {"x": (2, 3)}


@pytest.mark.parametrize(
    ("arrays", "specs", "count", "batch"),
    [
        ({"x": (3, 4)}, [spec("x", None, 3, 4)], 1, {"x": (1, 3, 4)}),
        ({"x": (5, 1, 4)}, [spec("x", None, 4)], 5, {"x": (1, 4)}),
        ({"x": (5, 3, 4)}, [spec("x", 3, 4)], 5, {"x": (3, 4)}),
        ({"x": (5, 4)}, [spec("x", 1, 4)], 5, {"x": (1, 4)}),
        ({"x": (5, 4), "s": (3,)}, [spec("s", 3), spec("x", None, 4)], 5, {"s": (3,), "x": (2, 4)}),
        ({"x": (3, 4), "s": (3,)}, [spec("s", 3), spec("x", None, 4)], 3, {"s": (3,), "x": (2, 4)}),
        ({"x": (1, 4), "s": (3,)}, [spec("s", 3), spec("x", None, 4)], 1, {"s": (3,), "x": (1, 4)}),
        ({"x": (5, 4), "s": (3,)}, [spec("s", 3), spec("x", 1, 4)], 5, {"s": (3,), "x": (1, 4)}),
        ({"x": (5, 4), "s": (5, 3)}, [spec("s", 3), spec("x", None, 4)], 5, {"s": (3,), "x": (1, 4)}),
        ({"x": (5, 4), "s": (1, 3)}, [spec("s", 3), spec("x", None, 4)], 5, {"s": (3,), "x": (2, 4)}),
        ({"x": (5, 4), "t": ()}, [spec("t"), spec("x", None, 4)], 5, {"t": (), "x": (2, 4)}),
        ({"x": (5, 4), "t": (5,)}, [spec("t"), spec("x", None, 4)], 5, {"t": (), "x": (1, 4)}),
        ({"x": (5, 4), "t": ()}, [spec("t", 1), spec("x", None, 4)], 5, {"t": (1,), "x": (2, 4)}),
        ({"x": (5, 4), "p": (1, 4)}, [spec("p", None, 4), spec("x", None, 4)], 5, {"p": (2, 4), "x": (2, 4)}),
        ({"x": (4, 2), "n": (4,)}, [spec("n", 4), spec("x", 4, 2)], 4, {"n": (4,), "x": (4, 2)}),
        ({"x": (4, 2), "w": (3, 2)}, [spec("w", 3, 2), spec("x", 4, 2)], 1, {"w": (3, 2), "x": (4, 2)}),
        ({"x": (5, 4), "kv": (5, 0)}, [spec("x", None, 4), spec("kv", None, None)], 5, {"x": (2, 4), "kv": (2, 0)}),
        ({"x": (5, 4), "s": (3,), "t": ()}, [], 5, {"x": (2, 4), "s": (3,), "t": ()}),
    ],
)
def test_what_is_cut_and_what_is_shared(arrays, specs, count, batch):
    data = load_data({name: np.zeros(shape) for name, shape in arrays.items()}, specs)
    assert (len(data), shapes(data)) == (count, batch)


@pytest.mark.parametrize(
    ("source", "specs", "cause"),
    [
        (np.zeros((2, 8, 8, 3)), [spec("x", None, 3, 8, 8)], r"NHWC.*moveaxis\(x, -1, -3\)"),
        (np.zeros((2, 3, 8, 8)), [spec("x", 1, 8, 8, 3)], r"NCHW.*moveaxis\(x, -3, -1\)"),
        (np.zeros((2, 8, 8)), [spec("x", None, 1, 8, 8)], r"expand_dims\(x, 1\)"),
        (np.zeros((2, 5)), [spec("x", None, 4)], r"\[2, 5\], but the model takes \[\?, 4\]"),
        (np.zeros((0, 4)), [spec("x", None, 4)], "is empty"),
        (np.array([["a"]]), [spec("x", None, 1)], "holds text"),
        ({"a": np.zeros(2), "c": np.zeros(2)}, [spec("a", None), spec("b", None)], "no array for .*'b'"),
        ({"a": np.zeros(3), "b": np.zeros(2)}, [spec("a", None), spec("b", None)], "'a' has 3, 'b' has 2"),
        (np.zeros(2), [spec("a", None), spec("b", None)], "1 unnamed array"),
        ({"x": [[1, 2], [3]]}, [], "not one regular array"),
        ({"in": np.zeros((2, 5)), "out": np.zeros((2, 4))}, [spec("x", None, 4)], "no array for"),
        ({}, [], "no arrays"),
        ([], [], "no feeds"),
        (None, [], "not data"),
    ],
)
def test_unfit_data_is_refused_with_its_cause(source, specs, cause):
    with pytest.raises(InputError, match=cause):
        load_data(source, specs)


def test_without_a_type_only_float64_changes():
    feed = load_data({"a": np.zeros(2), "b": np.zeros(2, "i4"), "c": np.zeros(2, "f2")}, []).load((0,)).feed
    assert [array.dtype.name for array in feed.values()] == ["float32", "int32", "float16"]


@pytest.mark.parametrize(
    ("rows", "samples", "used", "said"),
    [(10, None, 8, "last 2 of 10"), (3, None, 4, "repeated"), (10, 5, 8, "8 samples are used, not 5")],
)
def test_a_fixed_batch_size_is_never_met_in_silence(rows, samples, used, said):
    data = load_data(counting(rows, 2), [spec("x", 4, 2)], samples=samples)
    assert len(data) == used
    assert said in data.notes[0]


@given(st.integers(1, 20), st.none() | st.integers(1, 5), st.integers(1, 8), st.data())
def test_batches_hold_the_rows_that_they_name(rows, fixed, batch_size, draw):
    x = counting(rows, 2)
    whole = load_data(x, [spec("x", fixed, 2)])
    kept = draw.draw(st.lists(st.integers(0, len(whole) - 1), min_size=1, unique=True))
    data = whole.subset(kept)
    assert set(data.positions) <= {whole.positions[index] for index in kept}
    chosen = draw.draw(st.lists(st.integers(0, len(data) - 1), min_size=1, unique=True))
    groups = data.split(chosen, batch_size)
    flat = [sample for group in groups for sample in group]
    assert (flat[: len(chosen)] if fixed else flat) == chosen or flat == list(range(fixed)) == list(range(len(data)))
    assert len(set(flat)) == len(flat)
    for group in groups:
        assert len(group) == fixed if fixed else len(group) <= batch_size
        np.testing.assert_array_equal(data.load(group).feed["x"], x[[data.positions[sample] for sample in group]])
