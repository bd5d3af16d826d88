import re
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reports.compare import compare
from reports.document import Chart, Mark, Series
from reports.layouts.unit import on_grid
from reports.records.measures import Bin, Comparison
from reports.records.side_by_side import Configuration, SideBySideReport
from reports.render.charts import chart, linear_axis, log_axis
from tests.support import records

UNIT = records.unit("a")  # its grid is -8 to 7.9375 in steps of 1/16


class Elements(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.found = []
        self.feed(page)

    def handle_starttag(self, name, attributes):
        self.found.append((name, dict(attributes)))


def test_a_page_loads_nothing_and_names_add_no_element():
    elements = Elements(records.awkward().to_html()).found
    assert [name for name, _ in elements].count("script") == 2
    assert not [key for _, attributes in elements for key in attributes if re.match("src|href|on", key)]
    assert not re.search(r"https?:(?!//www\.w3\.org/2000/svg)|@import", records.transformer(1).to_html())


def test_names_add_no_element_to_a_diff_or_to_traces_side_by_side():
    before = records.awkward()
    after = replace(before, units=tuple(replace(unit, impact=0.5) for unit in before.units))
    both = SideBySideReport(
        configurations=tuple(Configuration(name=name, trace=after) for name in records.AWKWARD_NAMES)
    )
    for report in (compare(before, after, records.AWKWARD_NAMES[:2], 0.1), both):
        elements = Elements(report.to_html()).found
        assert [name for name, _ in elements if name in ("script", "img")] == ["script", "script"]
        assert "0.5" in [attributes.get("data-order") for _, attributes in elements]


def test_the_verdict_and_the_findings_come_first():
    body = records.transformer(1).to_html().partition("<body>")[2]
    places = [
        body.index(words) for words in ("Accuracy lost", "Keep these tensors", "<svg", "Impact by block", "Filter")
    ]
    assert places == sorted(places)


@pytest.mark.parametrize(
    "units",
    [
        (),
        (records.unit("a", impact=0.0, emulated=Comparison(rel_l2=0.0), target=None, cumulative=None, values=None),),
        (records.unit("a", impact=None, impact_missing="not_finite", target=Comparison(nan_count=1), block="b"),),
        (records.unit("a", impact=1e300), records.unit("b", 2, 1e-300)),
    ],
)
def test_extreme_figures_leave_no_bad_coordinate(units):
    elements = Elements(records.report(*units).to_html()).found
    drawn = " ".join(
        value for _, found in elements for key, value in found.items() if key in ("d", "x", "y", "cy", "style")
    )
    assert not re.search("nan|inf|e[+-]", drawn)


@given(
    st.lists(
        st.floats(0, 1e30, allow_subnormal=False, width=64).filter(lambda value: not 0 < value < 1e-30), min_size=1
    )
)
def test_an_axis_holds_its_largest_value(values):
    for axis in (linear_axis("", values), log_axis("", values)):
        assert axis.low < axis.high
        assert max(values) <= axis.high * (1 + 1e-9)
        assert 1 <= len(axis.ticks) <= 10


@pytest.mark.parametrize("power", range(-7, 5))
@pytest.mark.parametrize("sign", [-1, 1])
def test_the_levels_in_a_bin_are_those_of_the_grid(sign, power):
    grid = sign * np.arange(-128, 128) / 16
    entry = Bin(*sorted((sign * 2.0**power, sign * 2.0 ** (power + 1))), 1)
    assert on_grid(entry, UNIT.values, UNIT.points[0])[1] == np.sum((grid >= 2.0**power) & (grid < 2.0 ** (power + 1)))


@pytest.mark.parametrize(
    ("low", "high", "fate"),
    [(1 / 64, 1 / 32, "zero"), (1 / 32, 1 / 16, "held"), (0, 0, "held"), (-8, -4, "held"), (8, 16, "outside")],
)
def test_what_the_grid_does_to_a_bin(low, high, fate):
    assert on_grid(Bin(low, high, 1), UNIT.values, UNIT.points[0])[0] == fate


def test_a_dynamic_grid_is_not_said_to_clip():
    point = replace(UNIT.points[0], dynamic=True)
    assert on_grid(Bin(8, 16, 1), UNIT.values, point)[0] == "held"


def test_a_notebook_gets_the_page_in_a_sandbox():
    report = records.awkward()
    ((name, attributes),) = Elements(report._repr_html_()).found
    assert (name, attributes["sandbox"], attributes["srcdoc"]) == ("iframe", "allow-scripts", report.to_html())


def test_every_mark_lies_between_two_ticks():
    axis = linear_axis("MB", [67, 69, 268])
    assert axis.ticks[0] <= 67 and axis.ticks[-1] >= 268


def test_a_name_in_a_chart_is_lifted_over_the_spikes_beside_it():
    marks = [Mark(1, 0.01, label="1: a/long/name/of/a/layer"), Mark(2, 0.5), Mark(9, 1)]
    narrow = chart(Chart([Series("impact", "stem", marks)], "x", "y", x_range=(1, 9)), {}).split("<svg")[-1]
    tops = [float(top) for top in re.findall(r"V([\d.]+)m", narrow)]
    assert float(re.search(r'y="([\d.]+)" class="label"', narrow)[1]) < tops[1] < tops[0]


def test_the_first_jump_is_named_and_no_unit_is_left_out_of_the_blocks():
    errors = {"stem": 0.004, "second": 0.01, "third": 0.09, "head": 0.9}
    units = (
        records.unit(name, rank, cumulative=records.comparison(error), block="body" if rank in (2, 3) else None)
        for rank, (name, error) in enumerate(errors.items(), 1)
    )
    page = records.report(*units, blocks=()).to_html()
    assert "first jump: third" in page and re.search(r"in no block\)</code>[^/]*2 units", page)
