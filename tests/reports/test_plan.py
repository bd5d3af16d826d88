import csv
import io
import json
import math
from dataclasses import replace

import pytest

from reports.kinds import document_of
from reports.records.plan import (
    Change,
    CurvePoint,
    Figure,
    Footprint,
    GoalProgress,
    PartResult,
    PlanReport,
    ToolSettings,
)
from reports.records.provenance import Provenance
from reports.render.console import plain_text
from reports.stored import from_json
from reports.view import View

GOAL = "agreement>=0.97"


def record(name="layer.0/Add"):
    result = GoalProgress(
        goal=GOAL,
        before=Figure(value=None, missing="3 NaN values", output="logits"),
        after=Figure(value=0.984, low=0.92, high=0.997),
        met=True,
        certain=False,
    )
    part = PartResult(samples=64, met=True, goals=(result,))
    point = CurvePoint(
        cost=0, float_mac_share=0, added_bytes=0, error=math.inf, figures={GOAL: None}, samples=64, kept=()
    )
    change = Change(
        **{"unit": name, "op": "Add", "nodes": (name,), "part": "output", "remedy": "float", "format": "fp32"},
        **{
            "cause": "outliers",
            "reason": f"{name} is a mask",
            "impact": math.inf,
            "mac_share": 0.125,
            "added_bytes": 0,
        },
    )
    return PlanReport(
        met=True,
        kept=(name,),
        float_mac_share=0.125,
        search=part,
        holdout=part,
        judged="default_session",
        before=Footprint(float_mac_share=0, size_bytes=2_000_000),
        after=Footprint(float_mac_share=0.125, size_bytes=2_500_000),
        changes=(change,),
        curve=(point, replace(point, cost=0.13, error=0.02, figures={GOAL: 0.984}, kept=(name,), chosen=True)),
        settings=ToolSettings(tool="a tool", code=f"settings = [{name!r}]\n"),
        provenance=Provenance(model="float.onnx", data="inputs.npz", recipe="int8", runtime="any", cpu="any"),
    )


def in_full(report):
    return plain_text(document_of(report, View(top=None)))


def test_the_json_is_strict_and_reads_back():
    text = record().to_json()
    assert json.loads(text, parse_constant=pytest.fail)["holdout"][GOAL] == 0.984
    assert from_json(text) == record()


@pytest.mark.parametrize("render", [in_full, PlanReport.to_markdown, PlanReport.to_html])
def test_every_form_gives_the_figures_and_the_doubts(render):
    text = " ".join(render(record()).split())
    for expected in ("0.92 to 0.997", "too few to tell", "3 NaN values", "1.25x", "12.5%", "is a mask", "chosen"):
        assert expected in text


def test_the_terminal_starts_with_the_held_out_result_alone():
    brief, full = str(record()), in_full(record())
    assert "held out (64)" in brief
    assert all(words in full and words not in brief for words in ("search (64)", "Error against cost"))


def test_a_plan_fits_80_columns():
    long = record("/model/encoder/stages.0/layers.0/layer/layer.1/convolution/Conv")
    assert max(map(len, plain_text(document_of(long, View()), 80).splitlines())) <= 80


def test_a_name_stays_text():
    report = record("=<script>[red]\x1b[2J|```")
    assert "\x1b" not in plain_text(document_of(report, View(top=None))) and "[red]" in str(report)
    assert "=<script>" not in report.to_html()
    assert all(
        "<script>" not in line.replace("\\<", "") for line in report.to_markdown().splitlines() if line[:4] != "    "
    )
    assert next(csv.DictReader(io.StringIO(report.to_csv())))["unit"].startswith("'=")


@pytest.mark.parametrize(("ratio", "is_said"), [(2.3, True), (0.6, False), (None, False)])
def test_a_plan_slower_than_fp32_says_so_in_its_headline(ratio, is_said):
    assert str(replace(record(), latency_ratio=ratio)).startswith("GOAL MET, BUT SLOWER THAN FP32") == is_said
