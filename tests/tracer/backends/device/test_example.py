"""Runs the commands of docs/devices.md in a copy of its example."""

import json
import re
import runpy
import shlex
import shutil
import sys

import pytest

from tests.support.commands import tracer_command

pytest.importorskip("torch")
from tests.support.torch_models import EXAMPLE


def test_the_manuals_commands_do_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLE, tmp_path / "device"))
    manual = (EXAMPLE.parents[1] / "devices.md").read_text("utf-8")
    commands = [line for block in re.findall(r"```sh\n(.*?)```", manual, re.DOTALL) for line in block.splitlines()]
    reports = []
    for program, *arguments in map(shlex.split, commands):
        if program == "python":
            monkeypatch.setattr(sys, "argv", arguments)
            runpy.run_path(arguments[0])
            continue
        is_trace = arguments[0] == "trace"
        outcome = tracer_command(*arguments, *["--json", tmp_path / "report.json"] * is_trace)
        assert outcome.status == 0, outcome.err
        reports += [json.loads((tmp_path / "report.json").read_text("utf-8"))] if is_trace else []
    correct, faulty, terms, dumped, stored = reports

    assert correct["findings"] == []
    for report in (faulty, dumped, stored):
        assert [(found["cause"], found["units"]) for found in report["findings"]] == [("runtime", ["blocks.1.conv2"])]
    assert all("truncates its weights" in report["findings"][0]["evidence"] for report in (faulty, dumped))

    one, two = (configuration["trace"]["outputs"][0]["rel_l2"] for configuration in terms["configurations"])
    assert two < 0.9 * one

    figures = ["rel_l2_emu", "rel_l2_target", "pcc_target"]
    for report, keys in ((dumped, [*figures, "impact"]), (stored, figures)):
        for ours, theirs in zip(report["units"], faulty["units"], strict=True):
            measured = {key: theirs[key] for key in keys if theirs[key] is not None}
            assert {key: ours[key] for key in keys if ours[key] is not None} == pytest.approx(measured, rel=0.01)


def test_recipes_lists_names_and_shows_rules():
    listing = tracer_command("recipes").words
    assert all(words in listing for words in ("tt-bfloat8_b *", "int4-weights", "not checked on hardware"))
    assert "weight bf16 truncated" in tracer_command("recipes", "BF16:rounding=truncate").words
    assert tracer_command("recipes", "bf17").status == 2
