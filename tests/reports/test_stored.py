import json
import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracer
from reports import stored
from reports.errors import ReportError
from reports.records.measures import Comparison
from tests.support import records


def strict(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


@pytest.mark.parametrize("report", [records.transformer(2), records.awkward(), records.report(outputs=())])
def test_a_report_comes_back_equal(report):
    assert stored.from_json(report.to_json()) == report


@given(st.text(), st.floats(allow_nan=False))
def test_any_name_and_figure_come_back_equal(name, value):
    report = records.report(records.unit(name, impact=value), findings=(records.finding(name, figures={name: value}),))
    text = report.to_json()
    assert strict(text)["units"][0]["name"] == name
    assert stored.from_json(text) == report


def test_the_flat_fields_of_the_contract():
    unit = records.unit(
        "a",
        rank=3,
        impact=0.5,
        emulated=Comparison(rel_l2=0.1, pcc=0.91),
        target=Comparison(rel_l2=0.2, pcc=0.92),
        target_vs_emulated=Comparison(rel_l2=0.3, max_abs=7.0),
        cumulative=Comparison(rel_l2=0.4),
    )
    document = strict(records.report(unit).to_json())
    assert (document["schema"], document["kind"], document["samples"]) == (1, "trace", 200)
    assert {"name", "rel_l2", "pcc", "cosine", "max_abs"} <= set(document["outputs"][0])
    expected = {
        "nodes": ["a"],
        "tensors": ["a_output_0"],
        "pcc_emu": 0.91,
        "pcc_target": 0.92,
        "rel_l2_emu": 0.1,
        "rel_l2_target": 0.2,
        "rel_l2_target_vs_emu": 0.3,
        "max_abs_target_vs_emu": 7.0,
        "rel_l2_cumulative": 0.4,
        "impact": 0.5,
        "rank": 3,
        "missing": {},
    }
    assert {name: document["units"][0][name] for name in expected} == expected


def test_each_null_has_its_reason():
    unit = records.unit(
        "a",
        impact=None,
        impact_missing="shape_mismatch",
        target=Comparison(missing={"rel_l2": "not_finite", "pcc": "undefined"}),
        cumulative=None,
    )
    written = strict(records.report(unit).to_json())["units"][0]
    assert written["missing"] == {
        "pcc_target": "undefined",
        "rel_l2_target": "not_finite",
        "rel_l2_cumulative": "not_measured",
        "impact": "shape_mismatch",
    }
    assert [written[name] for name in written["missing"]] == [None] * 4


def test_numpy_scalars_and_stray_infinities_are_stored():
    unit = records.unit("a", rank=np.int64(2), impact=np.float32(0.5))
    unit = replace(unit, values=replace(unit.values, std=np.float64("inf"), mean=math.nan))
    text = records.report(unit).to_json()
    assert strict(text)["units"][0]["values"]["std"] is None
    back = stored.from_json(text).units[0]
    assert (back.rank, back.impact, back.values.std) == (2, 0.5, math.inf)
    assert math.isnan(back.values.mean)


def test_a_path_that_is_not_utf8_is_spelled_out():
    assert stored.from_json(records.report(notes=("caf\udce9",)).to_json()).notes == ("caf\\udce9",)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_a_windows_tool(tmp_path, encoding):
    report = records.awkward()
    (tmp_path / "r.json").write_text(report.to_json(), encoding, newline="\r\n")
    assert stored.read(tmp_path / "r.json") == report


def test_fields_from_a_later_version_are_ignored():
    report = records.report()
    assert stored.from_json(json.dumps(json.loads(report.to_json()) | {"added_later": [1]})) == report


GOOD = records.report(records.unit("a")).to_json()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n", "is empty"),
        (GOOD[: len(GOOD) // 2], "is cut off"),
        (GOOD + GOOD, "not valid JSON at line"),
        ("<!DOCTYPE html>", "not a JSON report"),
        (b"\x08\x07\x12\xff\xfe", "not a JSON report"),
        ("[1, 2]", "JSON but not a report"),
        ("[" * 100_000, "nested"),
        ('{"schema": "1", "kind": "trace"}', "not a version number"),
        ('{"schema": 2, "kind": "trace"}', "schema 2.*Upgrade"),
        ('{"schema": 1, "kind": ["x"]}', "this version reads trace"),
        (GOOD.replace('"rank": 1', '"rank": "first"'), r"damaged trace report.*units\[0\].rank"),
    ],
    ids=range(11),
)
def test_a_bad_file_gets_its_cause(content, message):
    with pytest.raises(ReportError, match=message):
        stored.from_json(content)


def test_a_huge_file_is_refused_unread(tmp_path):
    with open(tmp_path / "huge.json", "wb") as file:
        file.truncate(stored.MAX_BYTES + 1)
    with pytest.raises(ReportError, match="larger than 512 MiB"):
        stored.read(tmp_path / "huge.json")


def test_reports_that_were_merged_into_another_file(tmp_path):
    first, second, file = records.report(samples=1), records.report(samples=2), tmp_path / "results.json"
    entries = {"commit": "abc", "a:b": json.loads(first.to_json())}
    file.write_text(json.dumps(entries))
    assert tracer.show(file) == first
    file.write_text(json.dumps(entries | {"second": json.loads(second.to_json())}))
    assert (tracer.show(f"{file}:a:b"), tracer.show(f"{file}:second")) == (first, second)
    for name, message in ((file, "holds 2 reports.*results.json:a:b"), (f"{file}:commit", "no report under 'commit'")):
        with pytest.raises(tracer.InputError, match=message):
            tracer.show(name)
    with pytest.raises(tracer.InputError, match="input"):
        tracer.show(f"{file}:second", json=file)
