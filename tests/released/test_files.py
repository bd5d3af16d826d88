"""What the release stored opens whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tracer
from tests.support.commands import tracer_command

FILES = Path(__file__).with_name("files")
# For each report, a name that every form of it must show.
REPORTS = {
    "schema_1_trace.json": "/head/fc1",
    "trace.json": "depthwise",
    "dump_trace.json": "depthwise",
    "side_by_side.json": "depthwise",
    "plan.json": "depthwise",
    "sweep.json": "int8.onnx",
    "merged.json:nightly": "bf16",
    "check.json": "int8:per=tensor",
    "diff.json": "depthwise",
    **dict.fromkeys(["fc62fe5/trace.json", "fc62fe5/dump_trace.json"], "depthwise"),
    **dict.fromkeys(["fc62fe5/check.json", "fc62fe5/sweep.json"], "int8.onnx"),
    "fc62fe5/incomplete_check.json": "device.py",
    "fc62fe5/plan.json": "depthwise",
    "fc62fe5/gguf_plan.json": "proj",
}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FILES, tmp_path / "files"))


def stored(name):
    file, _, key = name.partition(":")
    document = json.loads((FILES / file).read_text("utf-8"))
    return document[key] if key else document


def leaves(value, path=()):
    if not value or not isinstance(value, dict | list):
        return {path: value}
    entries = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, item in entries for at, leaf in leaves(item, (*path, key)).items()}


@pytest.mark.parametrize("name", REPORTS)
def test_every_stored_value_survives(name):
    old, new = leaves(stored(name)), leaves(json.loads(tracer.show(name).to_json()))
    assert {path: new.get(path, "lost") for path in old} == old


@pytest.mark.parametrize(("name", "shown"), REPORTS.items())
def test_each_report_renders_in_every_form(name, shown):
    outcome = tracer_command("show", name, "--all", "--html", "r.html", "--markdown", "r.md", "--csv", "r.csv")
    assert outcome.status == 0
    assert shown in outcome.out
    for file in ("r.html", "r.md", "r.csv"):
        assert shown in Path(file).read_text("utf-8")


def test_a_stored_check_is_still_junit():
    assert 'tests="4" failures="1" errors="0" skipped="1"' in tracer.show("check.json").to_junit()


def test_a_stored_trace_keeps_its_words():
    assert "Unlike ranges share one scale" in str(tracer.show("trace.json"))
    assert "the format is to blame" in str(tracer.show("trace.json"))
    assert "Estimated from the emulation" in str(tracer.show("dump_trace.json"))


def test_what_a_release_kept_in_a_sentence_or_a_label_is_read():
    for name in ("trace.json", "fc62fe5/trace.json"):
        finding = tracer.show(name).findings[0]
        assert finding.command.startswith("tracer plan float.onnx") and "tracer plan" not in finding.advice
    assert "PASS, BUT INCOMPLETE" in str(tracer.show("fc62fe5/incomplete_check.json"))
    assert all(words in str(tracer.show("fc62fe5/gguf_plan.json")) for words in ("of the preset", "in llama.cpp"))


def test_a_stored_trace_is_a_baseline_for_a_new_one():
    fresh = tracer.trace("float.onnx", data="inputs.npz", target="int8.onnx")
    changes = tracer.diff("trace.json", fresh)
    assert not changes.regressions
    assert changes.findings[0].fate == "remains"


def test_a_recipe_that_keeps_every_unit_in_float_changes_nothing():
    report = tracer.trace("float.onnx", data="inputs.npz", recipe="fc62fe5/best.toml", emulate=True)
    assert report.outputs[0].rel_l2 < 1e-6


def test_the_recipe_of_a_plan_still_fixes_the_model():
    base, planned = (
        tracer.trace("float.onnx", data="inputs.npz", recipe=recipe, calibration_data="inputs.npz").outputs[0].rel_l2
        for recipe in ("int8:per=tensor", "plan.toml")
    )
    assert planned <= 0.02 < 0.5 < base


def test_the_suite_gives_the_same_statuses():
    expected = [(result["name"], result["status"]) for result in stored("check.json")["results"]]
    assert [(result.name, result.status) for result in tracer.check("suite.toml").results] == expected


def test_the_capture_finds_a_fault_in_a_dump():
    for sample in ("0000", "0001"):
        folder = Path(shutil.copytree(f"capture/{sample}/emulated", f"dump/{sample}"))
        np.save(folder / "b.npy", 1.25 * np.load(folder / "b.npy"))
    outcome = tracer_command(
        "trace", "capture", "--target", "dump", "--dump-mode", "teacher-forced", "--json", "r.json"
    )
    assert outcome.status == 0
    report = tracer.show("r.json")
    errors = {unit.name: unit.rel_l2_target_vs_emu for unit in report.units}
    assert errors == pytest.approx({"depthwise": 0, "scale": 0.25, "head": 0}, abs=1e-3)
    assert [finding.units for finding in report.findings] == [("scale",)]
