from dataclasses import replace

import pytest

from reports import stored
from reports.kinds import document_of
from reports.layouts.closeness import goal_line
from reports.layouts.sweep import next_steps
from reports.records.closeness import GoalResult
from reports.records.provenance import Provenance
from reports.records.sweep import Clip, SlowKernel, SweepReport, SweepRow
from reports.render.console import plain_text
from reports.view import View

ODD = "=<script>|[red]\x1b"


def row(name, size, time, **others):
    return SweepRow(
        name=name,
        source="recipe",
        size_bytes=size,
        compression=4e6 / size,
        latency_ms={1: 10 * time},
        latency_quartiles_ms={1: (9 * time, 11 * time)},
        latency_ratio={1: time},
        relative_latency=time,
        **{"rel_l2": 0.0123, "max_abs": 0.5, "accuracy": 0.9} | others,
    )


SLOW = SlowKernel(kernel="Conv", kind="float", share=0.6, nodes=("block.0/Conv", "block.1/Conv", ODD))
REPORT = SweepReport(
    samples=32,
    batch_size=8,
    rows=(
        replace(row("fp32", 4_000_000, 1.0, rel_l2=0.0), source="model"),
        row("int8", 1_000_000, 0.5, unbeaten=True, meets_goal=True),
        row(ODD, 2_000_000, 1.5, slow_kernels=(SLOW,)),
        SweepRow(name="int4", source="recipe", error="no kernel", error_stage="load", error_node="stem"),
    ),
    goals=("accuracy_drop<=0.01",),
    recommended="int8",
    provenance=Provenance(model="m.onnx", data="d.npz", recipe="", runtime="a runtime", cpu="a CPU"),
)


def test_a_sweep_survives_json():
    assert stored.from_json(REPORT.to_json()) == REPORT


@pytest.mark.parametrize("form", [str, SweepReport.to_markdown, SweepReport.to_html])
def test_each_form_gives_the_verdict_the_slow_nodes_and_the_failure(form):
    text = " ".join(form(REPORT).split())
    for words in ("size and 0.50 times its latency", "5 ±10%", "1.50x at batch 1", "block.{0,1}/Conv", "(node stem)"):
        assert words in text
    assert "\x1b" not in text and (form is str or "=<script>" not in text)


def test_a_recommended_row_that_is_no_faster_says_so():
    slow = replace(REPORT, rows=(REPORT.rows[0], row("int8", 1_000_000, 1.2, meets_goal=True)))
    assert "Nothing that meets the goal is clearly faster than FP32" in " ".join(str(slow).split())


def test_a_row_is_not_called_slower_within_its_own_spread():
    assert (row("a", 1, 1.08).slower_at, row("b", 1, 1.2).slower_at) == ([], [1])


def test_scattered_node_numbers_are_not_all_listed():
    kernel = replace(SLOW, nodes=tuple(f"Conv_{3 * n}" for n in range(50)))
    report = replace(REPORT, rows=(REPORT.rows[0], row("a", 1, 2.0, slow_kernels=(kernel,))))
    assert "Conv_0, Conv_3 and 48 more" in str(report)


def test_figures_stay_whole_on_a_narrow_terminal():
    long = replace(REPORT, rows=(REPORT.rows[0], row("int8:" + "x" * 90, 1_000_000, 0.5)))
    lines = plain_text(document_of(long, View()), 80).splitlines()
    assert max(map(len, lines)) <= 80 and any("0.0123" in line for line in lines)


def test_a_near_miss_does_not_read_as_its_limit():
    assert goal_line(GoalResult(goal="pcc>=0.999", met=False, value=0.998999)).endswith("0.998999")


def test_a_page_embeds_no_file_that_is_not_audio(tmp_path):
    (tmp_path / "notes.wav").write_text("private words")
    clips = tuple(
        Clip(sample=0, path=str(tmp_path / name), length=1, golden_length=1) for name in ("notes.wav", "gone")
    )
    report = replace(REPORT, rows=(replace(REPORT.rows[0], clips=clips),), sample_rate=8000)
    assert "notes.wav" in report.to_html() and "base64" not in report.to_html()


def test_a_long_recipe_wraps_between_its_options():
    long = replace(REPORT, rows=(REPORT.rows[0], row("int8-dynamic:per=channel,reduce_range=true", 1_000_000, 0.5)))
    lines = [line.strip() for line in plain_text(document_of(long, View()), 80).splitlines()]
    assert lines.count("reduce_range=true") == 2


@pytest.mark.parametrize(("time_of_the_best", "mended"), [(1.1, ["near"]), (None, ["near"]), (0.7, [])])
def test_a_plan_is_offered_for_the_closest_fast_row_unless_a_fast_one_meets_the_goal(time_of_the_best, mended):
    figures = {"far": (0.5, 0.3), "near": (0.6, 0.1), "slow": (1.5, 0.05)}
    missed = [row(name, 1, time, rel_l2=error, plan_command=name) for name, (time, error) in figures.items()]
    best = [row("best", 2, time_of_the_best, meets_goal=True)] if time_of_the_best else []
    report = replace(REPORT, rows=(REPORT.rows[0], *missed, *best), recommended="best" if best else None)
    assert [command for _, command in next_steps(report)] == mended


@pytest.mark.parametrize(("width", "has_all"), [(60, False), (80, True)])
def test_a_narrow_terminal_leaves_out_minor_metrics_but_no_name(width, has_all):
    rows = tuple(
        row(name, 1, 1.0, agreement=0.995, top5_agreement=1.0, pcc=0.9, cosine=0.9, mean_abs=0.01)
        for name in ("fp32", "int8-dynamic:per=channel")
    )
    text = plain_text(document_of(replace(REPORT, rows=rows), View()), width).split("\n\n")[2]
    assert max(map(len, text.splitlines())) <= width
    assert "int8-" in text and "0.0123" in text
    assert ("0.0100" in text) == has_all


def test_the_table_shows_the_measure_of_the_goal_first():
    rows = tuple(replace(one, agreement=0.875) for one in REPORT.rows[:2])
    text = plain_text(document_of(replace(REPORT, rows=rows, goals=("logits:agreement>=0.97",)), View()))
    heading = next(line for line in text.splitlines() if "accuracy" in line and "goal" in line)
    assert 0 < heading.index("top-1") < heading.index("accuracy")


def test_the_row_that_comes_closest_does_so_in_the_measure_of_the_goal():
    def missing(name, agreement, error):
        goal = GoalResult(goal="agreement>=0.99", met=False, value=agreement)
        return row(name, 1, 0.5, rel_l2=error, goals=(goal,), plan_command=name)

    rows = (REPORT.rows[0], missing("smooth", 0.875, 0.1), missing("near", 0.896, 0.2))
    report = replace(REPORT, rows=rows, goals=("agreement>=0.99",), recommended=None)
    assert "Ground for near, which comes closest: top-1 89.6%" in str(report)
    assert next_steps(report)[-1][1] == "near"


@pytest.mark.parametrize("noisy", [0, 1])
def test_a_ratio_of_noisy_times_is_not_given(noisy):
    rows = list(REPORT.rows[:2])
    median = rows[noisy].latency_ms[1]
    rows[noisy] = replace(rows[noisy], latency_quartiles_ms={1: (0.9 * median, 4.8 * median)})
    text = " ".join(str(replace(REPORT, rows=tuple(rows))).split())
    assert "vary too much to tell its speed" in text and "unclear" in text
    assert "0.50x" not in text and "0.50 times" not in text
    assert "vary too much to trust the place of 2." in replace(REPORT, rows=tuple(rows)).to_html()
