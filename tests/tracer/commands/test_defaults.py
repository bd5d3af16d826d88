"""With no option given, no file of the user's is lost, a pass is earned, and the commands agree."""

import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import tracer
from tests.support import onnx_models as models
from tests.support.commands import save_pair, tracer_command
from tests.support.onnx_models import Net, mlp
from tracer.analysis import tracing
from tracer.backends.onnx.runtimes.sessions import OnnxRuntime
from tracer.core.errors import CannotRun
from tracer.core.writer import Writer

PAIR = ("float.onnx", "--target", "int8.onnx", "--data", "inputs.npz")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, data = mlp(width=64)
    np.savez("inputs.npz", **data)
    for name, proto in (("int8.onnx", models.static(model, data)), ("float.onnx", model)):
        onnx.save(proto, name, save_as_external_data=True, location=f"{name}.data")
    return tmp_path


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        ("check", *PAIR, "--junit", "float.onnx.data"),
        ("trace", *PAIR, "--json", "int8.onnx.data"),
        ("plan", *PAIR, "--output", "a.onnx", "--save-recipe", "float.onnx.data"),
        ("plan", *PAIR, "--output", "a.onnx", "--json", "a.onnx.data"),
        ("plan", *PAIR, "--output", "theirs.onnx"),
        ("plan", *PAIR, "--output", "link.onnx"),
        ("sweep", "float.onnx", "--data", "inputs.npz", "--recipe", "fp16", "--keep", "kept"),
        ("demo", "--keep", "."),
    ],
    ids=" ".join,
)
def test_a_command_that_would_destroy_a_file_is_refused_before_the_work(command, monkeypatch):
    Path("kept").mkdir()
    for name in ("theirs.onnx.data", "kept/fp16.onnx"):
        Path(name).write_text("somebody's")
    Path("link.onnx").symlink_to("kept/real.onnx")
    monkeypatch.setattr("tracer.execution.evaluator.Evaluator.each_batch", None)
    before, outcome = contents(), tracer_command(*command)
    assert (outcome.status, contents()) == (2, before), outcome.words


def test_our_own_outputs_are_replaced():
    for _ in range(2):
        assert tracer.plan("float.onnx", "inputs.npz", target="int8.onnx", goal="rel_l2<=1", output="a.onnx").met
        swept = tracer.sweep("float.onnx", "inputs.npz", recipe="fp16", keep="kept", latency=False)
    assert sorted(os.listdir("kept")) == ["fp16.onnx", "fp16.onnx.data"] and onnx.load(swept.rows[1].path)


def test_a_report_is_saved_and_shown_though_the_model_cannot_be_written(monkeypatch):
    write = Writer.write

    def no_models(writer, output, *content):
        if output.suffix == ".onnx":
            raise tracer.InputError("the disk is full")
        write(writer, output, *content)

    monkeypatch.setattr(Writer, "write", no_models)
    outcome = tracer_command("plan", *PAIR, "--goal", "rel_l2<=1", "--output", "a.onnx", "--json", "r.json")
    assert (outcome.status, tracer.show("r.json").output) == (2, None) and "GOAL MET" in outcome.out


@pytest.mark.parametrize("error", [MemoryError(), CannotRun("std::bad_alloc"), RuntimeError("CUDA out of memory")])
def test_exhausted_memory_is_no_verdict_and_no_bug(error, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr("tracer.backends.onnx.align.boundary.Boundary.run", fail)
    outcome = tracer_command("check", *PAIR)
    assert outcome.status == 2 and "ran out of memory" in outcome.err


def only_tanh(unit, *arguments):
    return np.tanh(arguments[0]) if unit.op == "Tanh" else NotImplemented


def test_an_incomplete_check_passes_only_if_that_is_allowed():
    net = Net()
    model = net.model(net.dense(net.op("Tanh", net.input("x", net.normal(8, 16))), 16, 16))
    refused, allowed = (tracer.check(model, net.data, target=only_tanh, allow_incomplete=b) for b in (False, True))
    assert (refused.verdict, refused.exit_status, refused.results[0].status) == ("incomplete", 1, "INCOMPLETE")
    assert 'failures="1"' in refused.to_junit() and 'failures="0"' in allowed.to_junit() and allowed.passed


def test_a_fault_in_a_device_is_lost_though_the_outputs_hardly_show_it():
    net = Net()
    x = net.input("x", net.normal(8, 64))
    model = net.model(net.op("Add", x, net.op("Mul", net.op("Tanh", x, name="tanh"), np.float32(1e-4))))

    def device(unit, *arguments):
        return {"Tanh": np.sin, "Mul": np.multiply, "Add": np.add}[unit.op](*arguments)

    traced = tracer.trace(model, net.data, target=device)
    assert traced.outputs[0].rel_l2 < 1e-3 and (traced.verdict, traced.findings[0].units) == ("lost", ("tanh",))
    assert tracer.check(model, net.data, target=device, explain=False).verdict == "lost"


@pytest.mark.parametrize(("recipe", "limit"), [("int8", 0.05), ("fp16", 0.01), ("bf16", 0.05)])
def test_the_commands_agree_on_both_sides_of_the_limit(recipe, limit):
    def pair(offset):
        """The offset is added and taken away again, so the error grows with it."""
        net = Net()
        x, shift = net.input("x", net.normal(32, 256)), offset * np.resize([1.0, -1.0], 256)
        return net.model(net.op("Add", net.op("Add", x, shift), -shift)), net.data

    verdicts = set()
    for offset in {"int8": (8, 16, 26), "fp16": (24, 48, 80), "bf16": (12, 24, 48)}[recipe]:
        model, data = pair(offset)
        traced = tracer.trace(model, data, recipe=recipe)
        checked = tracer.check(model, data, recipe=recipe, explain=False)
        swept = tracer.sweep(model, data, recipe=recipe, latency=False).rows[1]
        (goal, *_) = tracer.plan(model, data, recipe=recipe).holdout.goals
        assert traced.verdict == checked.verdict == swept.verdict and traced.tolerance == limit
        assert goal.goal == f"rel_l2<={limit}" and (goal.before.value <= limit) == (traced.verdict == "ok")
        verdicts.add(traced.verdict)
    assert verdicts == {"ok", "lost"}


def test_each_check_of_a_suite_times_fp32_on_its_own_runtime(monkeypatch):
    pytest.importorskip("openvino")
    seen = []

    def record(judge, fp32, like, timers):
        seen.append((fp32.runtime, like.runtime))
        return [None, None]

    monkeypatch.setattr("tracer.execution.judge.Judge.latencies", record)
    check = '[[models.checks]]\nname = "{0}"\ntarget = "int8.onnx"\nruntime = "{0}"\n'
    model = 'goals = "latency_ratio<=9"\n[[models]]\nmodel = "float.onnx"\ndata = "inputs.npz"\n'
    Path("s.toml").write_text(model + check.format("openvino") + check.format("onnxruntime"))
    tracer.check("s.toml", explain=False)
    assert len(set(seen)) == 2 and all(ours == theirs for ours, theirs in seen)


def test_a_goal_on_latency_is_timed_at_one_batch_size_in_every_command():
    given = {"target": "int8.onnx", "goal": ["latency_ratio<=1000", "rel_l2<=1"]}
    swept, planned = tracer.sweep("float.onnx", "inputs.npz", **given), tracer.plan("float.onnx", "inputs.npz", **given)
    assert list(swept.rows[1].latency_ms) == [planned.latency_batch] == [8]


def test_huge_outputs_shrink_the_batch_in_every_command(monkeypatch):
    model, data = mlp()
    monkeypatch.setattr("tracer.execution.judge._MOST_OUTPUT_VALUES", 2 * models.run(model, data)[0][0].size)
    target = models.dynamic(model)
    assert tracer.sweep(model, data, target=target, latency=False).batch_size == 2
    traced = tracer.trace(model, data, target=target)
    assert traced.batch_size == 2
    assert tracer.check(model, data, target=target).results[0].rel_l2 == pytest.approx(traced.outputs[0].rel_l2)


@pytest.mark.parametrize("option", ["--provider cpu", "--mask none", "--context 8", "--device cpu"])
def test_a_capture_takes_a_task_and_refuses_what_cannot_apply(option):
    tracer.capture("float.onnx", "inputs.npz", "taps", samples=2, recipe="bf16")
    for emulated in Path("taps").glob("*/emulated"):
        shutil.copytree(emulated, Path("dump", emulated.parent.name))
    command = ("trace", "taps", "--target", "dump", "--dump-mode", "free-running")
    assert "WITHIN TOLERANCE" in tracer_command(*command).out
    assert "top-1 agreement" in tracer_command(*command, "--task", "classes").out
    outcome = tracer_command(*command, *option.split())
    assert outcome.status == 2 and option.split()[0] in outcome.err


@pytest.mark.parametrize(
    "command",
    [
        "check --target int8.onnx --calibration-data inputs.npz",
        "sweep --recipe fp16 --calibration-data inputs.npz",
        "trace --target int8.onnx --emulate",
        "plan --recipe bf16 --no-portable -o p.toml",
        "plan --target int8.onnx --bits 4,8 -o a.onnx",
        "plan --target int8.onnx --imatrix inputs.npz -o a.onnx",
    ],
)
def test_an_option_that_would_have_no_effect_is_refused(command):
    name, *flags = command.split()
    outcome = tracer_command(name, "float.onnx", "--data", "inputs.npz", *flags)
    assert outcome.status == 2 and flags[2] in outcome.err


def test_a_plan_for_a_static_target_minimizes_time_and_stays_static(folder):
    net = Net()
    gains = np.geomspace(1e-3, 1, 32)
    hidden = net.op("MatMul", net.input("x", net.normal(64, 32)), net.normal(32, 32) * gains)
    model = net.model(net.op("Mul", hidden, 1 / gains))
    save_pair(folder, model, net.data)
    kept = {"op_types_to_quantize": ["MatMul"], "extra_options": {"OpTypesToExcludeOutputQuantization": ["MatMul"]}}
    onnx.save(models.static(model, net.data, per_channel=False, **kept), "target.onnx")
    command = tracer.trace("float.onnx", "inputs.npz", target="target.onnx").findings[0].command
    assert tracer_command(*shlex.split(command)[1:], "--json", "r.json").status == 0
    report, ops = tracer.show("r.json"), {node.op_type for node in onnx.load("fixed.onnx").graph.node}
    assert (report.cost, report.start) == ("latency", None) and "DynamicQuantizeLinear" not in ops
    assert "per_channel" in {change.remedy for change in report.changes}


@pytest.mark.parametrize("command", [tracer.plan, tracer.sweep])
def test_fp32_is_timed_in_the_session_that_holds_its_weights_already(command, monkeypatch):
    load, loaded = OnnxRuntime.load, []

    def counting(runtime, model, **how):
        if how.get("deployed"):
            graph = (model if isinstance(model, onnx.ModelProto) else onnx.load(model)).graph
            loaded.append(not any("QuantizeLinear" in node.op_type for node in graph.node))
        return load(runtime, model, **how)

    monkeypatch.setattr(OnnxRuntime, "load", counting)
    command("float.onnx", "inputs.npz", target="int8.onnx", goal="rel_l2<=1")
    assert loaded.count(True) == 1 and False in loaded


def test_time_on_a_simulator_never_chooses(monkeypatch):
    monkeypatch.setattr("tracer.backends.onnx.runtimes.sessions.OnnxRuntime.is_simulated", True)
    given = {"target": "int8.onnx", "goal": "rel_l2<=1"}
    planned = tracer.plan("float.onnx", "inputs.npz", **given)
    assert (planned.cost, planned.latency_ratio) == ("macs", None)
    assert not tracer.sweep("float.onnx", "inputs.npz", **given).rows[1].latency_ms
    with pytest.raises(tracer.InputError, match="simulated"):
        tracer.plan("float.onnx", "inputs.npz", cost="latency", **given)


@pytest.mark.parametrize("gap", range(8, 12))
def test_a_resize_with_computed_sizes_is_calibrated_wherever_the_graph_is_cut(gap):
    net = Net()
    x = net.conv(net.input("x", net.normal(8, 4, 8, 8)), 4, 4)
    sizes = net.op("Shape", x)
    for _ in range(gap):
        x = net.op("Tanh", x)
    model = net.model(net.conv(net.op("Resize", x, "", "", sizes), 4, 4))
    assert tracer.check(model, net.data, recipe="int8", goal="rel_l2<=0.2").passed


def test_a_users_reports_module_is_named_as_the_clash():
    Path("reports.py").touch()
    done = subprocess.run([sys.executable, "-m", "tracer", "--version"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "reports.py hides" in done.stderr


def test_a_users_reports_folder_hides_nothing():
    Path("reports").mkdir()
    assert subprocess.run([sys.executable, "-m", "tracer", "recipes"], capture_output=True).returncode == 0


def test_a_plan_that_cannot_be_saved_as_a_recipe_is_refused_before_the_search(monkeypatch):
    monkeypatch.setattr("tracer.commands.plan.recipe_text", lambda recipe: None)
    monkeypatch.setattr("tracer.commands.plan.Planner", None)
    before, outcome = contents(), tracer_command("plan", *PAIR, "--output", "a.onnx", "--save-recipe", "plan.toml")
    assert (outcome.status, contents()) == (2, before) and "Leave --save-recipe out" in outcome.words


def test_a_time_budget_that_is_gone_at_once_still_ends_with_a_proved_model():
    model, data = mlp(samples=128)
    report = tracer.plan(model, data, goal="rel_l2<=0.2", time_budget=0.001, output="quick.onnx")
    assert report.met and not report.alternatives and 0 < report.holdout.samples < 64
    assert any("2 recipes untried" in note for note in report.notes)
    held_out = {"x": data["x"][list(report.holdout.indices)]}
    assert models.rel_l2(models.run(onnx.load("quick.onnx"), held_out)[0], models.run(model, held_out)[0]) <= 0.2


def test_a_lost_trace_without_a_finding_still_ends_with_a_command(monkeypatch):
    explain = tracing._explain
    monkeypatch.setattr(tracing, "_explain", lambda *given: replace(explain(*given), findings=()))
    report = tracer.trace("float.onnx", "inputs.npz", recipe="int4-weights:min_weight_size=0", task="tensor")
    (step,) = report.next_commands
    assert report.verdict == "lost" and step.line in report.to_markdown()
    assert tracer_command(*shlex.split(step.line)[1:]).status == 0
