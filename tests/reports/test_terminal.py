import io
import json
import re
from dataclasses import replace

import pytest
from rich.cells import cell_len

from reports.errors import ReportError
from reports.kinds import document_of
from reports.records.measures import Bin, Comparison, Distribution, Worst
from reports.render.console import plain_text, write
from reports.text import printable
from reports.view import View, find_unit
from tests.support import records

REPORT = records.transformer()
PREFIX = "/m/distilbert/transformer/"


def screen(report=REPORT, width=80, **view):
    return plain_text(document_of(report, View(**view)), width)


def rows(text):
    return [line.split() for line in text.splitlines() if re.match(r" *\d+ \S", line)]


def test_the_first_screen_has_the_verdict_the_finding_and_the_top_units():
    first = " ".join(" ".join(screen().splitlines()[:24]).split())
    for words in (
        "ACCURACY LOST",
        "target end to end",
        "the format is to blame",
        "layer.{0..5}/attention/Add",
        "Fix Keep",
    ):
        assert words in first
    assert "1 …layer.5/attention/Add 0.410" in first


def test_a_row_holds_its_figures_in_order():
    unit = records.unit(
        "fc",
        impact=0.5,
        emulated=Comparison(rel_l2=0.011, pcc=0.99991),
        target=Comparison(rel_l2=0.22, pcc=0.97),
        target_vs_emulated=Comparison(missing={"rel_l2": "not_finite", "pcc": "undefined"}),
    )
    text = screen(records.report(unit))
    assert rows(text)[-1][:9] == ["1", "fc", "0.500", "0.0110", ".99991", "0.220", ".97000", "NaN/∞", "undef"]
    assert "measured on 32 of the 200 samples" in " ".join(text.split())


@pytest.mark.parametrize("width", [80, 100, 160])
@pytest.mark.parametrize("view", [{"top": None}, {"blocks": True}, {"unit": "layer.4/attention/Add"}])
def test_no_line_is_wider_than_the_terminal(width, view):
    assert max(map(cell_len, screen(width=width, **view).splitlines())) <= width


def test_each_shortened_name_leads_back_to_its_unit():
    ranked = [row for row in rows(screen(top=None)) if len(row) > 8]
    assert [find_unit(REPORT, row[1]).rank for row in ranked] == list(range(1, 31))


def test_a_name_that_cannot_be_shortened_gets_a_line_of_its_own():
    name = "/stages.0/layers.0/layer.1/branch.2/convolution3/Conv"
    assert f"\n1 {name}\n" in screen(records.report(records.unit(name)))


def test_the_flags_choose_the_rows():
    assert [row[1] for row in rows(screen(top=2, order="execution"))] == [
        "…layer.4/attention/Add",
        "…layer.5/attention/Add",
    ]
    assert len(rows(screen(pattern="LAYER.2/*lin"))[1:]) == 4
    assert "no units matching 'conv'" in screen(pattern="conv")
    assert "6 blocks by impact" in screen(blocks=True)


def test_gain_shows_only_where_it_explains_the_error():
    scaled = records.unit("a", target=records.comparison(0.026, pcc=0.999915, gain=0.977))
    noisy = records.unit("a", target=records.comparison(0.1, gain=0.99))
    assert "target gain 0.977" in screen(records.report(scaled))
    assert "gain" not in screen(records.report(noisy))


@pytest.mark.parametrize(
    ("cause", "culprit"), [("runtime", "runtime"), ("graph_mismatch", "graph"), ("clipping", "format")]
)
def test_who_is_to_blame(cause, culprit):
    assert f"the {culprit} is to blame" in screen(records.report(findings=(records.finding("a", cause=cause),)))


def test_what_the_first_screen_leaves_out_is_counted_and_all_shows_it():
    report = records.report(findings=tuple(records.finding("a", evidence=f"evidence{index}") for index in range(5)))
    assert "2 more findings" in screen(report)
    assert "evidence4" not in screen(report)
    assert "evidence4" in screen(report, top=None)


def test_one_unit_in_full():
    text = " ".join(screen(unit="layer.4/attention/Add").split())
    for words in ("Rank 2 of 30", "representable -8 to 7.94 · scale 0.0625", "0.5 1 60% ███", "#308", "#7", "outliers"):
        assert words in text


def test_a_long_histogram_keeps_every_value_and_its_outlier():
    bins = (Bin(-(2.0**128), -(2.0**127), 40), *(Bin(2.0**power, 2.0 ** (power + 1), 1) for power in range(-50, 10)))
    values = Distribution(shape=(100,), low=-3e38, high=1000, mean=0, std=1, bins=bins)
    lines = [line.split() for line in screen(records.report(records.unit("a", values=values)), unit="a").splitlines()]
    shares = [line for line in lines if len(line) == 4 and line[2].endswith("%")]
    assert len(shares) == 20
    assert shares[0][:3] == ["-3.4e38", "-1.7e38", "40%"]
    assert sum(float(line[2][:-1]) for line in shares) == 100


@pytest.mark.parametrize(
    "wanted", ["layer.4/ffn/lin2/MatMul_output_0", "LAYER.4/ffn/lin2", f"{PREFIX}layer.4/ffn/lin2/MatMul"]
)
def test_a_unit_is_found_by_its_tensor_or_a_part(wanted):
    assert find_unit(REPORT, wanted).name == f"{PREFIX}layer.4/ffn/lin2/MatMul"


def test_a_name_wins_over_longer_ones_that_hold_it():
    report = records.report(records.unit("/x/Add_1"), records.unit("/x/Add"))
    assert find_unit(report, "x/Add").name == "/x/Add"


@pytest.mark.parametrize(
    ("wanted", "message"),
    [("lin2", "fits 6 units"), ("layer.4/atention/Add", f"nearest are:\n  {PREFIX}layer.4/attention/Add")],
)
def test_an_unclear_name_gets_suggestions(wanted, message):
    with pytest.raises(ReportError, match=message):
        find_unit(REPORT, wanted)


@pytest.mark.parametrize("name", records.AWKWARD_NAMES)
def test_names_stay_text(name):
    for text in (screen(records.awkward(), 400, top=None), screen(records.awkward(), 400, unit=name)):
        assert printable(name) in text
        assert text.replace("\n", "").isprintable()


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "no_color", "coloured"), [(Terminal, "", True), (Terminal, "1", False), (io.StringIO, "", False)]
)
def test_colour_is_for_terminals_only(monkeypatch, stream, no_color, coloured):
    monkeypatch.setattr("os.environ", {"TERM": "xterm", "NO_COLOR": no_color})
    out = stream()
    write(document_of(REPORT, View()), out)
    assert ("\x1b[" in out.getvalue()) == coloured


def test_a_stream_that_is_not_utf8():
    out = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    write(document_of(REPORT, View()), out)
    write(document_of(records.awkward(), View()), out)
    assert b"-emulated-" in out.buffer.getvalue()
    assert b"\\u5c42" in out.buffer.getvalue()


def test_a_large_impact_behind_perfect_figures_is_explained():
    masked = records.comparison(7e-39, worst_channels=(Worst(0, 1.0),))
    report = records.report(records.unit("mask", 1, 0.3, target=masked), records.unit("b", 2, 0.2))
    assert "At rank 1, rel-L2 and PCC look fine but hide channels" in " ".join(screen(report).split())


def test_an_exact_result_is_not_shown_as_a_nan():
    exact = Comparison(rel_l2=0.0, missing={"sqnr_db": "not_finite"})
    text = screen(records.report(records.unit("a", target_vs_emulated=exact)), unit="a")
    assert "exact" in text
    assert "NaN/∞" not in text


def test_a_dead_tensor_is_not_called_an_error_of_scale():
    dead = Comparison(rel_l2=1.0, gain=0.0, missing={"pcc": "undefined", "cosine": "undefined"})
    assert "gain" not in screen(records.report(records.unit("a", target=dead)))


COMMAND = "tracer plan float.onnx --target int8.onnx --data inputs.npz --goal 'agreement>=0.97' --output fixed.onnx"


def with_findings(*commands):
    adds = REPORT.findings[0].units
    findings = (
        records.finding(*adds[at : at + 2], evidence="Long. " * 60, remedy="Keep it.", command=command)
        for at, command in enumerate(commands)
    )
    return replace(REPORT, findings=tuple(findings))


def test_several_findings_leave_the_top_units_on_the_first_screen():
    first = " ".join(" ".join(screen(with_findings(*[COMMAND] * 3)).splitlines()[:24]).split())
    assert "3. A few outliers set the scale format 0.410 …layer.3/attention/Add +1" in first
    assert "5 …layer.1/attention/Add" in first


def test_ranks_stand_in_for_names_that_have_no_room():
    assert "format 0.410 #2, #3" in " ".join(screen(with_findings(COMMAND, COMMAND), width=56).split())


def test_a_shared_command_is_given_once_and_on_one_line():
    report = with_findings(COMMAND, "tracer plan other", COMMAND)
    assert f"To fix findings 1, 3\n  {COMMAND}\nTo fix finding 2\n  tracer plan other\n" in screen(report)
    assert f"To fix findings 1, 3:\n\n    {COMMAND}\n" in report.to_markdown()
    assert [text.count("fixed.onnx") for text in (screen(report), report.to_markdown(), report.to_html())] == [1, 1, 1]
    assert json.loads(report.to_json())["findings"][0]["command"] == COMMAND


def test_an_output_has_a_row_for_its_traced_run_only_where_that_differs():
    outputs, traced = ([records.output(0.1, "a"), records.output(size, "b")] for size in (0.2, 0.6))
    report = records.report(outputs=tuple(outputs), traced_outputs=tuple(traced))
    assert re.findall(r"^([ab].*?)  ", screen(report), re.MULTILINE) == ["b", "b, unit by unit", "a"]
    assert "a, unit by unit" in screen(report, top=None)
