"""What every form of a report must give alike."""

import json
from dataclasses import replace

import pytest

from reports import Report, stored
from reports.compare import compare
from reports.records.check import CheckReport, CheckResult
from reports.records.measures import Comparison
from reports.records.side_by_side import Configuration, SideBySideReport
from tests.support import records

FORMS = [str, Report.to_markdown, Report.to_html]
OUTSIDE = records.finding("a", cause="stale_cache", title="A <b> cache is stale", blame="runtime")
HEALTHY = records.report(records.unit("a"))
FAULTY = replace(HEALTHY, findings=(OUTSIDE,))
CHECK = CheckReport(
    results=(CheckResult(name="int8", model="m", status="FAIL", finding=OUTSIDE),), provenance=HEALTHY.provenance
)
BOTH = SideBySideReport(configurations=(Configuration(name="x", trace=HEALTHY), Configuration(name="y", trace=FAULTY)))
DIFF = compare(HEALTHY, FAULTY, ("old.json", "new.json"), 0.1)


def words(form, report):
    return " ".join(form(report).split())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("report", [FAULTY, CHECK, BOTH, DIFF], ids=["trace", "check", "side by side", "diff"])
def test_a_cause_from_outside_reaches_every_form(form, report):
    text = words(form, stored.from_json(report.to_json()))
    assert "stale_cache" in text and "cache is stale" in text
    assert report is DIFF or "the runtime is to blame" in text
    assert form is str or "A <b>" not in text


def test_a_cause_from_outside_reaches_the_tables_and_junit():
    assert all("stale_cache" in text for text in (FAULTY.to_csv(), CHECK.to_csv(), CHECK.to_junit()))


@pytest.mark.parametrize("form", FORMS)
def test_nothing_is_blamed_for_a_finding_that_does_not_say(form):
    text = words(form, replace(HEALTHY, findings=(records.finding("a", cause="stale_cache"),)))
    assert "Stale cache" in text and "blame not known" in text


@pytest.mark.parametrize("form", FORMS)
def test_a_diff_says_which_models_and_data_it_compares(form):
    assert "old.json: float.onnx → int8.onnx, on inputs.npz" in words(form, DIFF)


def test_a_broken_value_sorts_as_the_worst():
    broken = Comparison(nan_count=1, missing={"rel_l2": "not_finite", "pcc": "not_finite"})
    trace = records.report(records.unit("a", target=None, emulated=broken))
    assert 'data-order="Infinity"' in SideBySideReport(configurations=(Configuration(name="x", trace=trace),)).to_html()
    assert 'data-order="-Infinity"' in trace.to_html()


@pytest.mark.parametrize(("label", "dynamic"), [("dynamic uint8 per tensor", True), ("uint8 per tensor", False)])
def test_an_older_file_has_its_dynamic_grids_filled_in(label, dynamic):
    document = json.loads(HEALTHY.to_json())
    point = document["units"][0]["points"][0]
    del point["dynamic"]
    point["format"] = label
    assert stored.from_json(json.dumps(document)).units[0].points[0].dynamic == dynamic
