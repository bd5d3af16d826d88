"""Every kind of page in one real browser, as wide as a phone and as a desktop. browser.js does the clicking."""

import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

from reports.compare import compare
from reports.records.check import CheckReport, CheckResult
from reports.records.closeness import OutputFigures
from reports.records.examples import Answer, Example, Marking, Word
from reports.records.measures import Comparison, Criterion, TaskKind
from reports.records.side_by_side import Configuration, SideBySideReport
from reports.records.tokens import MassiveActivation, WorstToken
from reports.records.trace import PointReport
from reports.records.verdict import NextCommand
from reports.stored import from_json
from reports.text import printable
from tests.support import records
from tests.support.task_traces import trace_of
from tracer.metrics.views import png

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(BROWSER is None, reason="needs chromium on the PATH")

WIDTHS = (390, 1280)
TASKS = get_args(TaskKind)
LAYERS = "/m/distilbert/transformer/layer"
AWKWARD = records.AWKWARD_NAMES[0]
COMMAND = f"tracer plan {'long/' * 60}float.onnx --keep '<b>  x' --output fixed.onnx"
WEIGHT = PointReport(tensor="onnx::MatMul_77", role="weight", format="int8", owned=True)
MODEL = records.transformer()
TRACE = replace(
    MODEL,
    findings=(replace(MODEL.findings[0], remedy="Keep it.", command=COMMAND),),
    units=(
        *(replace(unit, channel_axis=-1) for unit in MODEL.units),
        records.unit(AWKWARD, 0, None, impact_missing="not_finite"),
        records.unit("unmeasured", 32, None, nodes=("unmeasured", "folded/Relu"), points=(WEIGHT,)),
    ),
)


def language_model():
    parts = ("self_attn.q_proj", "self_attn.v_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj")
    names = [f"model.layers.{layer}.{part}" for layer in range(4) for part in parts]
    token = WorstToken(sample=1, position=9, kl=2.5, context="The capital of France is", expected="Paris", chosen="a")
    return records.report(
        *(records.unit(name, rank, 0.1 / rank, impact_measure="kl") for rank, name in enumerate(names, 1)),
        outputs=(records.output(0.1, task="tokens", kl=0.2, kl_p99=1.5, perplexity=31.0, perplexity_ratio=1.2),),
        impact_measure="kl",
        worst_tokens=(token, replace(token, kl=1.5)),
        massive_activations=(MassiveActivation(unit=names[4], channel=507, position=0, peak=3e4, typical=0.7),),
    )


def examples():
    """Boxes, points, a mask and words, all with a hostile name."""
    image, words = png(np.full((30, 40, 3), 128)), (Word(AWKWARD, True), Word("word" * 40))
    box, point = (
        Marking(left=0.2, top=0.2, right=end, bottom=end, label=AWKWARD, is_changed=True) for end in (0.9, 0.2)
    )
    drawn = Answer(words=words, markings=(box, point), overlay=png(np.full((3, 4, 4), 99)))
    pictured = Example(
        sample=3,
        output=AWKWARD,
        task="detections",
        measure="box_error",
        loss=0.3,
        golden=drawn,
        target=Answer(),
        image=image,
        aspect=0.75,
    )
    return pictured, replace(
        pictured, golden=Answer(words=words), image=None, text=AWKWARD, losses_by_position=(0.1, 0, 2)
    )


def stored(kind):
    """With names as long as a real model's."""
    text = (Path(__file__).parents[1] / f"released/files/{kind}.json").read_text("utf-8")
    text = text.replace("int8:per=tensor", "int8-dynamic:per=channel,reduce_range=true")
    return from_json(text.replace("depthwise", f"{LAYERS}.1/attention/depthwise/Conv"))


def fixed_outputs():
    units = tuple(replace(unit, impact=0.001 / unit.rank) for unit in MODEL.units)
    return replace(MODEL, outputs=(records.output(0.001),), findings=(), units=units)


def missed_plan():
    plan = stored("plan")
    goals = tuple(replace(goal, met=False) for goal in plan.holdout.goals)
    missed = replace(plan.holdout, met=False, goals=goals)
    return replace(plan, met=False, holdout=missed, next_commands=(NextCommand("To allow float too", COMMAND),))


def suite():
    def result(name, status, agreement, **others):
        criterion = Criterion(
            measure="agreement", value=agreement, limit=0.97, met=status == "PASS", low=agreement - 0.03, high=1
        )
        figures = {"agreement": agreement, "rel_l2": 1 - agreement, "max_abs": 2 - agreement}
        outputs = (OutputFigures(name="logits", task="classes", criteria=(criterion,), **figures),)
        return CheckResult(
            model="distilbert", name=name, status=status, samples=256, outputs=outputs, **figures, **others
        )

    results = (
        result("int8-dynamic:per=channel,reduce_range=true", "PASS", 0.98),
        result("int4-weights", "XFAIL", 0.9, known_limit="Four bits are too few"),
        result("int8", "FAIL", 0.6, finding=TRACE.findings[0], trace_command="tracer trace float.onnx --recipe int8"),
        CheckResult(model=AWKWARD, name="fp16", status="ERROR", reasons=("The data file is missing.",)),
    )
    return CheckReport(results=results, suite="suite.toml", provenance=MODEL.provenance)


def pages():
    last = replace(MODEL.units[-1], target=Comparison(nan_count=1, missing={"rel_l2": "not_finite"}))
    broken = replace(MODEL, units=(*MODEL.units[:-1], last))
    fixed = replace(MODEL, findings=(), units=tuple(replace(unit, impact=0.001) for unit in MODEL.units))
    both = (Configuration(name="int8", trace=MODEL), Configuration(name="fp16", trace=broken))
    return {
        "trace": TRACE,
        "language_model": language_model(),
        "examples": replace(MODEL, examples=examples()),
        "side_by_side": SideBySideReport(configurations=both),
        "regression": compare(fixed_outputs(), MODEL, ("before.json", "after.json"), 0.1),
        "missed_plan": missed_plan(),
        "diff": compare(MODEL, fixed, ("before.json", "after.json"), 0.1),
        "suite": suite(),
        "long_lists": records.with_long_lists(),
        **{f"task_{task}": trace_of(task) for task in TASKS},
        **{kind: stored(kind) for kind in ("plan", "sweep", "check")},
    }


KINDS = (
    "trace",
    "language_model",
    "examples",
    "side_by_side",
    "diff",
    "regression",
    "plan",
    "missed_plan",
    "sweep",
    "check",
    "suite",
)
every_page = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("browser")
    frames = "".join(
        f'<iframe name="{kind}" width="{width}" height="800" srcdoc="{html.escape(report.to_html())}"></iframe>'
        for kind, report in pages().items()
        for width in WIDTHS
    )
    script = Path(__file__).with_name("browser.js").read_text("utf-8")
    (folder / "driver.html").write_text(f'<meta charset="utf-8">{frames}<script>{script}</script>', "utf-8")
    options = [
        *("--headless", "--disable-gpu", "--hide-scrollbars", f"--user-data-dir={folder / 'profile'}"),
        *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"),
        *("--host-resolver-rules=MAP * ~NOTFOUND", "--virtual-time-budget=60000", "--dump-dom"),
    ]
    if os.name == "posix" and os.geteuid() == 0:
        options.append("--no-sandbox")  # its sandbox does not start as root
    run = subprocess.run([BROWSER, *options, (folder / "driver.html").as_uri()], capture_output=True, timeout=300)
    body = re.search(r"<body>(\{.*)</body>", run.stdout.decode(), re.DOTALL)
    assert body, f"The script did not finish. {run.stderr.decode()[-2000:]}"
    return json.loads(html.unescape(body[1]))


@pytest.fixture(params=WIDTHS)
def width(request):
    return request.param


def assert_readable(seen, width):
    assert seen["spill"] == seen["cut_commands"] == seen["cut_labels"] == 0
    assert seen["height"] < 6000
    for lines in (lines for lines in seen["names"] if "onerror" not in "".join(lines)):
        assert len(lines) <= 4, lines
        assert all(line[-1] in "/.,:- …" for line in lines[:-1]), lines
    assert all(right <= width for right in seen["chart_right"])
    assert all(height >= 9 for height in (*seen["chart_text"], *seen["picture_text"]))


@every_page
def test_names_and_charts_stay_readable(results, kind, width):
    seen = results[f"{kind} {width}"]
    assert seen["names"]
    assert_readable(seen, width)
    assert bool(seen["chart_text"]) == (kind in ("trace", "language_model", "examples", "plan", "missed_plan", "sweep"))


@every_page
def test_each_table_sorts_both_ways(results, kind, width):
    orders = [[list(map(float, values)) for values in pair] for pair in results[f"{kind} {width}"]["orders"]]
    assert any(first != second for first, second in orders)
    for first, second in orders:
        assert any(first == sorted(first, reverse=way) and second == sorted(second, reverse=not way) for way in (0, 1))


@pytest.mark.parametrize("kind", ["trace", "side_by_side", "diff", "plan"])
def test_the_filter_keeps_the_rows_that_match(results, kind, width):
    _, some, none = results[f"{kind} {width}"]["filtered"]
    assert some and all("layer.1/" in name for name in some)
    assert none == []


def test_a_traces_units_sort_and_filter(results, width):
    seen = results[f"trace {width}"]
    by_rank = [unit.name for unit in sorted(TRACE.units, key=lambda unit: unit.rank)]
    assert seen["impact_right"] <= width
    assert seen["first"] == by_rank[:25]
    assert seen["in_order"] == [unit.name for unit in TRACE.units[:25]]
    assert seen["rising"] == [*reversed(by_rank[:-1]), "unmeasured"]
    assert seen["by_words"] == [f"{LAYERS}.3/ffn/lin2/MatMul"]
    assert seen["by_tensor"] == [f"{LAYERS}.2/ffn/lin1/MatMul"]
    assert seen["by_node"] == seen["by_weight"] == seen["after_back"] == ["unmeasured"]
    assert seen["name_left"] >= 0 and 0 <= seen["close_top"] < 40


def test_a_guilty_unit_is_named_in_the_charts_and_opens_by_keyboard(results, width):
    seen = results[f"trace {width}"]
    assert sum(label.startswith("1: …layer.5/attention/Add") for label in seen["chart_labels"]) == 2
    for words in (f"{LAYERS}.5/attention/Add", "set a step of 1.3e36", "Worst channels on the last axis", "#308"):
        assert words in seen["by_keyboard"]
    assert_readable(seen["panel"], width)


def test_a_row_opens_its_panel_and_names_stay_text(results, width):
    seen = results[f"trace {width}"]
    assert seen["by_click"] == printable(AWKWARD)
    assert seen["bars"] == ["held", "held", "held", "held", "outside"]
    assert seen["selected"] == COMMAND
    assert seen["images"] == 0


def test_examples_stand_side_by_side_and_their_words_stay_text(results, width):
    seen = results[f"examples {width}"]
    first, second = seen["pictures"]
    assert first["top"] == second["top"] and first["right"] <= second["left"] < second["right"] <= width
    assert second["width"] > 120 and printable(AWKWARD) in seen["text"]


@pytest.mark.parametrize("task", TASKS)
def test_each_task_shows_its_worst_samples_with_what_changed(results, task, width):
    seen, report = results[f"task_{task} {width}"], trace_of(task)
    assert_readable(seen, width)
    assert [one.task for one in report.examples] == [task] * 2
    sides = [side for one in report.examples for side in (one.golden, one.target)]
    assert seen["changed"] == [word.text for side in sides for word in side.words if word.is_changed] != []
    assert len(seen["pictures"]) == 4 * (task in ("detections", "segmentation", "keypoints"))
    assert all(picture["width"] > 120 and picture["right"] <= width for picture in seen["pictures"])
    assert bool(seen["changed_shapes"]) == (task in ("detections", "keypoints"))
    assert bool(seen["picture_text"]) == (task in ("detections", "keypoints"))
    assert set(seen["flag_lines"]) == {1}
    assert bool(seen["masks"]) == (task == "segmentation")
    assert ("position" in seen["text"]) == (task == "tokens")
    assert ("are token ids" in seen["text"].partition("Findings")[0]) == (task in ("tokens", "transcript"))


@pytest.mark.parametrize("kind", ["plan", "missed_plan", "regression", "suite", "task_classes"])
def test_the_verdict_has_its_ground(results, kind, width):
    assert re.search(r"limit \S+, (floor \S+ )?on \d+ (held-out )?samples", results[f"{kind} {width}"]["header"])


@pytest.mark.parametrize("kind", ["missed_plan", "regression", "suite", "sweep"])
def test_a_miss_is_in_view_without_scrolling(results, kind, width):
    edges = results[f"{kind} {width}"]["verdicts_right"]
    assert edges and max(edges) < width - 20


def test_the_next_command_is_beside_the_verdict(results, width):
    assert COMMAND in results[f"missed_plan {width}"]["header"]
    assert "tracer trace float.onnx --recipe int8" in results[f"suite {width}"]["header"]


def test_a_nan_sorts_as_the_worst_error(results, width):
    assert results[f"side_by_side {width}"]["worst_first"][0] == MODEL.units[-1].name


def test_bad_news_leads_its_page(results, width):
    assert "Worse" in results[f"regression {width}"]["text"][:200]
    assert "Goal met" not in results[f"missed_plan {width}"]["text"]


def test_a_diff_names_its_models_and_data(results, width):
    assert "before.json: float.onnx → int8.onnx, on inputs.npz" in results[f"diff {width}"]["text"]


def test_each_list_that_is_cut_short_opens(results, width):
    seen = results[f"long_lists {width}"]
    assert all(name in seen["opened"] and name not in seen["text"] for name in records.LAST_OF_EACH_LIST)
    assert not re.findall(r"(?i)and [\d,]+ more|⟨", seen["opened"])
    assert seen["spill_when_open"] == 0


def test_a_plans_result_is_in_view_without_scrolling(results, width):
    assert results[f"plan {width}"]["after_right"] < width
