import json
import runpy
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

import tracer
from tests.support import onnx_models as models
from tests.support.commands import save_pair, tracer_command
from tests.support.onnx_models import Net, mlp
from tracer.commands.checking.suites import read_suite
from tracer.testing import assert_close

EXAMPLE = Path(__file__).parents[3] / "docs/examples/suite"
CHECK = ("check", "float.onnx", "--data", "inputs.npz")
MODEL = '[[models]]\nmodel = "float.onnx"\ndata = "inputs.npz"\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_pair(tmp_path, *mlp())
    return tmp_path


def run_suite(text, *options):
    Path("suite.toml").write_text(text, "utf-8")
    outcome = tracer_command("check", "suite.toml", "--no-trace", "--json", "c.json", "--junit", "c.xml", *options)
    return outcome, [result.status for result in tracer.show("c.json").results] if outcome.out else None


def changed(*steps, size=1.0, mean=0.0):
    """A model that passes its input on, a target that changes it, and data."""
    net = Net()
    x = net.input("x", net.normal(16, 10) * size + mean)
    model = net.model(net.op("Identity", x, name="y"))
    net.nodes = []
    for op, *operands in steps:
        x = net.op(op, x, *operands)
    return model, net.model(net.op("Identity", x, name="y")), net.data


def test_the_suite_in_the_docs_shows_pass_fail_and_xfail(folder):
    shutil.copy(EXAMPLE / "suite.toml", folder)
    runpy.run_path(str(EXAMPLE / "make_models.py"))
    outcome = tracer_command("check", "suite.toml", "--junit", "c.xml", "--json", "c.json", "--html", "c.html")
    report = tracer.show("c.json")
    assert [result.status for result in report.results] == ["XFAIL", *["PASS"] * 5, "FAIL"]
    assert outcome.status == 1 and outcome.out.splitlines()[-3] == "FAIL  7 checks: 5 PASS, 1 FAIL, 1 XFAIL."
    assert report.results[-1].finding.units == ("logits",) and report.results[-1].finding.remedy in outcome.words
    suite = ElementTree.parse("c.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["7", "1", "0", "1"]
    assert [case[0].tag for case in suite] == ["skipped", *["system-out"] * 5, "failure"]
    mended, statuses = run_suite((folder / "suite.toml").read_text() + 'goals = ["cosine>=0.30"]\n')
    assert (mended.status, statuses[-1]) == (0, "PASS")


@pytest.mark.parametrize(
    "case",
    [
        changed(("Mul", 2.0)),
        changed(("Add", 1.0)),
        changed(("Add", 1.0), size=1000),
        changed(("Mul", 1.01)),
        changed(("Mul", 0.0), ("Add", 3.0)),
        changed(("Mul", 0.0), ("Add", 100.0), mean=100),
        changed(("Mul", np.array([1.0] * 9 + [0])), size=np.array([1000] * 9 + [1])),
    ],
    ids=["2x", "x+1", "large x+1", "1.01x", "constant", "the mean", "a dead small channel"],
)
def test_what_pcc_or_a_pooled_norm_cannot_see_fails_the_default_goals(case):
    model, target, data = case
    assert tracer.check(model, data, target=target, explain=False).results[0].status == "FAIL"


@pytest.mark.parametrize("recipe", ["fp16", "int8-weights", "int8:weights=uint8", "bf16", "bf16:rounding=truncate"])
def test_honest_rounding_passes_the_default_goals(recipe):
    outcome = tracer_command(*CHECK, "--recipe", recipe)
    assert outcome.status == 0 and ("Only emulated" in outcome.out) == recipe.startswith("bf16")


def test_a_goal_is_met_up_to_its_limit():
    model, target, data = changed(("Mul", 1.5))
    passed = [
        tracer.check(model, data, target=target, goal=g, explain=False).passed
        for g in ("rel_l2<=0.501", "rel_l2<=0.499")
    ]
    assert passed == [True, False]


def test_nan_infinity_and_a_file_that_does_not_load_fail_whatever_the_goal_or_xfail(folder):
    model, nan, data = changed(("Sqrt",))
    save_pair(folder, model, data)
    onnx.save(nan, "nan.onnx")
    onnx.save(changed(("Div", 0.0))[1], "inf.onnx")
    (folder / "cut.onnx").write_bytes(b"not a model")
    checks = "".join(f'[[models.checks]]\ntarget = "{name}.onnx"\nxfail = "known"\n' for name in ("nan", "inf", "cut"))
    outcome, statuses = run_suite(
        f'goals = "agreement>=0"\n{MODEL}{checks}{MODEL.replace("float", "cut")}recipes = "fp16"'
    )
    assert (outcome.status, statuses) == (1, ["FAIL"] * 4)
    assert tracer_command(*CHECK, "--target", "cut.onnx").status == 1
    assert not tracer.check(nan, data, target=nan, explain=False).passed


def test_nan_in_an_output_that_no_goal_names_still_fails():
    net = Net()
    x = net.input("x", [[-1.0, 2.0]])
    model = net.model(first := net.op("Neg", x), net.op("Abs", x, name="second"))
    target = net.model(first, "second_out")
    models.node_named(target, "second").op_type = "Sqrt"
    assert not tracer.check(model, net.data, target=target, goal=f"{first}:rel_l2<=1", explain=False).passed


def test_a_known_limit_that_now_passes_is_flagged_and_fails_only_if_strict():
    text = f'{MODEL}recipes = ["fp16"]\nxfail = "once too coarse"\n'
    outcome, statuses = run_suite(text)
    assert (outcome.status, statuses) == (0, ["XPASS"]) and "remove xfail" in outcome.words
    assert run_suite(text, "--strict")[0].status == run_suite(f"strict = true\n{text}")[0].status == 1
    assert ElementTree.parse("c.xml").getroot().get("failures") == "1"


def test_a_missing_file_is_an_error_of_one_check_and_the_others_run():
    outcome, statuses = run_suite(
        f'recipes = "fp16"\n{MODEL.replace("float", "gone")}{MODEL}[[models.checks]]\ntarget = "no.onnx"'
    )
    assert (outcome.status, statuses) == (2, ["ERROR", "PASS", "ERROR"])
    assert ElementTree.parse("c.xml").getroot().get("errors") == "2"


def test_the_nearest_goals_hold_and_paths_start_at_the_suite(folder):
    (folder / "ci").mkdir()
    (folder / "ci/s.toml").write_text(
        'goals = "max_abs<=1"\nrecipes = ["fp16"]\n[[checks]]\nrecipe = "int8"\ngoals = "max_abs<=2"\n'
        f'{MODEL}[[models.checks]]\nrecipe = "INT8"\nxfail = "known"\n'
        f'{MODEL}name = "b"\ngoals = "max_abs<=3"\n[[models.checks]]\nrecipe = "fp16"\ngoals = "max_abs<=4"\n'
    )
    suite = read_suite("ci/s.toml")
    assert [[check.goals[0].limit for check in model.checks] for model in suite.models] == [[1, 2], [4, 3]]
    assert Path(suite.models[0].checks[0].keywords["data"]) == Path("ci/inputs.npz")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing", "has no model"),
        ("[models]\nmodel = 'a'", "double brackets"),
        ("version = 2", "newer"),
        (MODEL, "nothing to check"),
        (f"{MODEL}recipe = 'fp16'", "model 1: unknown key 'recipe'. Did you mean 'recipes'"),
        (f"{MODEL}recipes = 'int9'", "Did you mean 'int8'"),
        (f"{MODEL}recipes = ['fp16', 'FP16']", "two checks are called"),
        (f"{MODEL}recipes = 'fp16'\nxfail = true", "must give the reason"),
        (f"{MODEL}recipes = 'fp16'\ngoals = 'cosine>=0,95'", "Cannot read the goal"),
        (f"{MODEL}recipes = 'fp16'\ngoals = 'accuracy>=0.9'", "needs labels"),
        (f"{MODEL}[[models.checks]]\ngoals = 'cosine>=0.9'", "check 1: add recipe"),
        ('[[models]]\nmodel = "models\\new.onnx"', "with / between"),
        ("[[models]]\nmodel = “a”", "straight quotes"),
        ("a = " + "[" * 5000, "nested too deeply"),
    ],
    ids=range(14),
)
def test_a_bad_suite_gets_one_error_before_any_work(text, message):
    outcome, _ = run_suite(text)
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1) and message in outcome.err


@pytest.mark.parametrize(
    ("options", "message"),
    [("--junit inputs.npz", "would overwrite"), ("--junit c.json", "both write"), ("--goal pcc>=0.9", "Put --goal in")],
)
def test_options_that_do_not_go_with_a_suite(options, message):
    outcome, _ = run_suite(f'{MODEL}recipes = "fp16"', *options.split())
    assert outcome.status == 2 and message in outcome.err


def test_names_stay_text_in_every_form():
    name = "=<b>|[red]\x1b[2J"
    outcome, _ = run_suite(f'{MODEL}name = {json.dumps(name)}\nrecipes = "fp16"\ngoals = "max_abs<=0"')
    report, spelled = tracer.show("c.json"), "=<b>|[red]\\x1b[2J"
    assert spelled in outcome.out and ElementTree.parse("c.xml").find(".//testcase").get("classname") == spelled
    assert "=<b>" not in report.to_html() + report.to_markdown() and f"\"'{spelled}" in report.to_csv()


def test_assert_close_fails_with_the_finding_from_the_worst_samples():
    net = Net()
    values = net.normal(80, 16)
    model = net.model(net.dense(net.input("x", values), 16, 16, name="dense"))
    target = models.static(model, net.data)
    assert assert_close(model, target, net.data, "rel_l2<=0.05").rel_l2 > 0
    values[70] *= 50
    with pytest.raises(AssertionError, match=r"(?s)rel_l2<=0.05 is not met.*clipped by the calibrated range.*dense"):
        assert_close(model, target, {"x": values}, "rel_l2<=0.05")


def test_a_module_is_held_to_a_callback_and_to_a_cast():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module, (_, data) = torch.nn.Sequential(torch.nn.Linear(32, 8), torch.nn.Tanh()), mlp()

    def device(unit, *arguments):
        return unit.module(*arguments) * (1.5 if unit.name == "0" else 1)

    with pytest.raises(AssertionError, match="runtime is to blame"):
        assert_close(module, device, data)
    assert 1e-3 < assert_close(module, None, data, recipe="bf16").rel_l2 < 1e-2


def test_a_callback_that_crashes_on_one_unit_fails():
    def device(unit, *arguments):
        if unit.name == "tanh1":
            raise RuntimeError("device lost")
        return np.tanh(*arguments) if unit.name.startswith("tanh") else NotImplemented

    (result,) = tracer.check("float.onnx", "inputs.npz", target=device).results
    assert (result.status, result.error_node) == ("FAIL", "tanh1") and "device lost" in result.error


def test_only_a_free_running_dump_is_checked(folder):
    model, _, data = changed()
    model.graph.node[0].op_type = "Neg"
    save_pair(folder, model, data)
    for sample, row in enumerate(data["x"]):
        (folder / f"dump/{sample:04d}").mkdir(parents=True)
        np.save(folder / f"dump/{sample:04d}/y.npy", -row[None] * 1.25)
    dump = (*CHECK, "--target", "dump", "--json", "c.json", "--dump-mode")
    assert tracer_command(*dump, "teacher-forced").status == 2
    assert tracer_command(*dump, "free-running").status == 1
    (result,) = tracer.show("c.json").results
    assert result.rel_l2 == pytest.approx(0.25) and "--dump-mode free-running" in result.trace_command


def test_a_suites_check_gets_its_session_options():
    check = f'{MODEL}[[models.checks]]\nrecipe = "int8"\nsession_options = '
    assert run_suite(f'{check}["session.x64quantprecision=1"]')[1] == ["PASS"]  # on CPUs that saturate, too
    assert run_suite(f'{check}["nonsense=1"]')[1] == ["ERROR"]
