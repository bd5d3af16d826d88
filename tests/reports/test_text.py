import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from reports import text
from reports.names import join_numbered, shorten


@given(st.floats(min_value=1e-99, max_value=1e300))
def test_an_error_fits_its_cell_and_keeps_its_size(value):
    written = text.error(value)
    assert len(written) <= 6
    assert float(written) == pytest.approx(value, rel=0.05 if 1e-9 < value < 1e99 else 0.34, abs=0)


@given(st.floats(min_value=-1, max_value=1))
def test_a_correlation_fits_its_cell(value):
    written = text.correlation(value)
    assert len(written) <= 6
    assert float(written) == pytest.approx(value, abs=5.1e-4 if value < 0 else 5.1e-6)


@pytest.mark.parametrize(
    ("value", "written"), [(-3.4028e38, "-3.4e38"), (65504, "65504"), (-0.0, "0"), (1e-12, "1e-12"), (0.0625, "0.0625")]
)
def test_numbers(value, written):
    assert text.number(value) == written


def test_a_share_is_never_rounded_to_none_or_all():
    assert [text.percent(share) for share in (0, 1e-5, 0.345, 0.99999, 1)] == ["0%", "<0.1%", "34.5%", ">99.9%", "100%"]


def test_control_and_direction_characters_are_spelled_out():
    assert text.printable("a\x1b[2J\n\u202e\x9b层") == "a\\x1b[2J\\n\\u202e\\x9b层"


PARTS = st.sampled_from(["encoder", "layer.1", "layer.12", "attention", "q_lin", "k_lin", "Add", "卷积"])


@given(st.sets(st.lists(PARTS, min_size=1, max_size=6).map("/".join)), st.integers(5, 50))
def test_labels_never_read_alike(names, width):
    labels = shorten(sorted(names), width)
    assert len(set(labels.values())) == len(names)
    assert all(cell_len(label) <= width or label == name for name, label in labels.items())


def test_the_shared_parts_of_a_name_go_first():
    names = [f"model.decoder.layers.{layer}.self_attn.{part}" for layer in (3, 4) for part in ("q_proj", "k_proj")]
    assert shorten(names, 28)[names[3]] == "…layers.4.self_attn.k_proj"


def test_the_part_that_tells_two_names_apart_stays():
    names = [f"/net/stages.{stage}/{part}/convolution/Conv" for stage in (0, 1) for part in ("shortcut", "layer.0")]
    assert shorten(names, 20)[names[0]] == "…stages.0/shortcut…"


def test_names_that_differ_in_one_number_are_joined():
    names = ["l.2/fc1", "l.0/fc1", "head", "l.1/fc1", "l.7/fc2", "l.9/fc2"]
    assert join_numbered(names) == [("l.{0..2}/fc1", 3), ("head", 1), ("l.{7,9}/fc2", 2)]
