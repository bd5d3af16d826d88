"""Each verdict shows its ground in every form, and one that is no pass ends with a command that works."""

import html
import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import tracer
from tests.support import onnx_models as models
from tests.support.commands import save_pair, tracer_command

PAIR = ("float.onnx", "--target", "int8.onnx", "--data", "inputs.npz")
PLAN = ("plan", *PAIR, "--cost", "macs", "--output", "fixed.onnx")


@pytest.fixture(scope="module")
def files():
    return models.offset_classifier("logits")


@pytest.fixture(autouse=True)
def agreement(files, tmp_path, monkeypatch):
    """Saves the files, and returns for each sample whether int8 keeps its class."""
    model, target, data = files
    monkeypatch.chdir(tmp_path)
    save_pair(tmp_path, model, data)
    onnx.save(target, "int8.onnx")
    onnx.save(model, "same.onnx")
    ours, theirs = (models.run(one, data)[0].argmax(1) for one in (model, target))
    np.save("labels.npy", np.where(np.arange(128) % 4, ours, (ours + 1) % 10))
    return ours == theirs


def share(values):
    return f"{np.mean(values):.1%}".replace(".0%", "%")


def forms(file):
    """Returns the words of the terminal, of Markdown and of the page."""
    report = tracer.show(file)
    page = html.unescape(re.sub("<[^>]*>", "", report.to_html()))
    return [" ".join(text.split()) for text in (str(report), report.to_markdown().replace("\\", ""), page)]


def last_command(outcome, file="r.json"):
    """Returns the words after `tracer` of the line that ends the output, which every form must have."""
    line = outcome.out.splitlines()[-1].strip()
    assert line.startswith("tracer "), outcome.out
    assert all(line in text for text in forms(file))
    return shlex.split(line)[1:]


def test_a_plan_shows_its_ground(files):
    assert tracer_command(*PLAN, "--goal", "agreement>=0.8", "--confidence", "0.9", "--json", "r.json").status == 0
    model, _, data = files
    ours, theirs = (models.run(one, data)[0].argmax(1) for one in (model, onnx.load("fixed.onnx")))
    value = share((ours == theirs)[list(tracer.show("r.json").holdout.indices)])
    pattern = rf"Ground: top-1 {value} \(90% bounds \S+ and \S+\), limit 80%, on 64 held-out samples\."
    assert all(re.search(pattern, text) for text in forms("r.json"))


@pytest.mark.parametrize(
    ("flags", "title"),
    [
        (["--goal", "rel_l2<=0.1", "--keep-low", "shifted"], "To let the plan change every unit"),
        (["--goal", "rel_l2<=0.1", "--remedies", "per_channel"], "To allow float too"),
        (["--goal", "accuracy>=0.99", "--labels", "labels.npy"], "To accept what was reached"),
        (["--goal", "rel_l2<=0.1", "--time-budget", "0.001"], "To let the search finish"),
        (["--samples", "32", "--goal", "agreement>=0.95", "--confidence", "0.95"], "To settle it on more of the data"),
        (["--goal", "agreement>=0.97", "--confidence", "0.99"], "Without more data, to judge these samples alone"),
    ],
)
def test_a_missed_plan_ends_with_one_that_is_met(flags, title):
    missed = tracer_command(*PLAN, *flags, "--json", "r.json")
    assert missed.status == 1 and missed.out.splitlines()[-2] == title
    assert tracer_command(*last_command(missed)).status == 0


def test_a_plan_that_is_too_large_or_too_slow_ends_with_one_that_is_not():
    alone = ("plan", "float.onnx", "--data", "inputs.npz", "--recipe", "int8-weights", "--output", "best.onnx")
    for flags in (["--budget", "0.1kB"], ["--goal", "rel_l2<=0.1", "--goal", "latency_ratio<=0.001"]):
        missed = tracer_command(*alone, *flags, "--json", "r.json")
        assert missed.status == 1 and tracer_command(*last_command(missed)).status == 0


def test_a_default_goal_that_is_only_within_doubt_is_not_said_to_be_met():
    report = tracer.plan("float.onnx", "inputs.npz", target="int8.onnx", cost="macs")
    report = replace(report, latency_ratio=None, latency_ratio_range=None)
    main, *guards = report.holdout.goals
    assert (main.goal, main.floor) == ("agreement>=0.97", 0.91) and str(report).startswith("GOAL MET")
    near = replace(main, after=replace(main.after, value=0.965, low=0.93, high=0.985), certain=False)
    text = " ".join(str(replace(report, holdout=replace(report.holdout, goals=(near, *guards)))).split())
    assert text.startswith("NEAR THE GOAL The result has a top-1 agreement of 96.5% with FP32, which these samples")
    assert "Ground: top-1 96.5% (95% bounds 93% and 98.5%), limit 97%, floor 91%, on 64 held-out samples." in text


@pytest.mark.parametrize(("limit", "status"), [(10, 0), (97, 1)])
def test_a_sweep_shows_its_ground(agreement, limit, status):
    outcome = tracer_command("sweep", *PAIR, "--goal", f"agreement>={limit}%", "--no-latency", "--json", "r.json")
    pattern = rf"Ground for int8.onnx.*top-1 {share(agreement)} \(95% bounds [^)]*\), limit {limit}%, on 128 samples"
    assert outcome.status == status and all(re.search(pattern, text) for text in forms("r.json"))
    assert not status or tracer_command(*last_command(outcome), "--cost", "macs").status == 0


def test_a_failed_check_shows_its_ground_and_ends_with_the_fix(agreement):
    failed = tracer_command("check", *PAIR, "--goal", "agreement>=0.9", "--json", "r.json", "--junit", "r.xml")
    pattern = rf"logits_out: top-1 {share(agreement)} \(95% bounds [^)]*\), limit 90%, on 128 samples"
    assert all(re.search(pattern, text) for text in (*forms("r.json"), Path("r.xml").read_text()))
    command = last_command(failed)
    assert failed.status == 1 and command[0] == "plan" and tracer_command(*command).status == 0


def test_a_check_that_lacks_samples_for_its_confidence_ends_with_one_that_has_them():
    same = ("check", "float.onnx", "--target", "same.onnx", "--data", "inputs.npz", "--goal", "agreement>=0.97")
    for flags in (["--samples", "40", "--confidence", "0.95"], ["--confidence", "0.999"]):
        outcome = tracer_command(*same, *flags, "--json", "r.json")
        assert outcome.out.startswith("INCOMPLETE") and tracer_command(*last_command(outcome)).status == 0


def test_a_suite_shows_the_ground_of_its_passes_too(agreement):
    checks = "".join(f'[[models.checks]]\ntarget = "{name}.onnx"\n' for name in ("same", "int8"))
    Path("s.toml").write_text(
        f'goals = ["agreement>=0.9"]\n[[models]]\nmodel = "float.onnx"\ndata = "inputs.npz"\n{checks}'
    )
    outcome = tracer_command("check", "s.toml", "--json", "r.json")
    for value in ("100%", share(agreement)):
        pattern = rf"top-1 {value} \(95% bounds [^)]*\), limit 90%, on 128 samples"
        assert all(re.search(pattern, text) for text in forms("r.json"))
    assert outcome.status == 1 and "ACCURACY LOST" in tracer_command(*last_command(outcome)).out


def test_a_diff_shows_its_ground_and_ends_with_the_fix(agreement):
    before = tracer.trace("float.onnx", "inputs.npz", recipe="int8-weights", json="before.json")
    tracer.trace("float.onnx", "inputs.npz", target="int8.onnx", json="after.json")
    outcome = tracer_command("diff", "before.json", "after.json", "--threshold", "0.5", "--json", "r.json")
    for text in forms("r.json"):
        limit = re.search(r"Ground: logits_out: rel-L2 \S+, limit (\S+), on 128 samples", text)[1]
        assert float(limit) == pytest.approx(1.5 * before.outputs[0].rel_l2, abs=2e-5)
        assert f"top-1 {share(agreement)} (95% bounds" in text
    assert outcome.status == 1 and tracer_command(*last_command(outcome)).status == 0
    (shown, _) = tracer.show("r.json").next_commands
    assert "shifted" in tracer_command(*shlex.split(shown.line)[1:]).out


@pytest.fixture
def unloadable():
    target = onnx.load("int8.onnx")
    target.graph.node[0].op_type = "NoSuchOperator"
    onnx.save(target, "bad.onnx")
    return "float.onnx", "--target", "bad.onnx", "--data", "inputs.npz", "--goal", "agreement>=0.5"


@pytest.mark.parametrize("command", [["check"], ["sweep", "--no-latency"]])
def test_a_target_that_does_not_load_has_its_ground_and_ends_with_recipes_that_do(unloadable, command):
    outcome = tracer_command(*command, *unloadable, "--json", "r.json")
    ground = "no outputs on any sample, so no limit was checked (it does not load)"
    assert outcome.status == 1 and all(ground in text for text in forms("r.json"))
    assert shlex.join(["tracer", command[0], *unloadable]) in outcome.out
    assert last_command(outcome) == ["sweep", "float.onnx", *unloadable[3:]]
    assert tracer_command(*last_command(outcome), "--no-latency").status == 0


def test_a_model_that_does_not_load_ends_with_the_same_check():
    Path("float.onnx").rename("whole.onnx")
    Path("float.onnx").write_bytes(b"cut off")
    command = last_command(tracer_command("check", *PAIR, "--goal", "agreement>=0.1", "--json", "r.json"))
    Path("whole.onnx").replace("float.onnx")
    assert command[0] == "check" and tracer_command(*command).status == 0


def test_outputs_with_nan_are_the_ground_of_their_check(files):
    onnx.save(models.with_weight(files[0], "logits", lambda weight: weight * np.nan), "nan.onnx")
    outcome = tracer_command("check", "float.onnx", "--target", "nan.onnx", "--data", "inputs.npz", "--json", "r.json")
    assert all("1,280 NaN values, limit 0, on 128 samples" in text for text in forms("r.json"))
    assert last_command(outcome)


def test_a_suite_with_bad_input_ends_with_itself():
    checks = '[[models]]\nmodel = "float.onnx"\ndata = "inputs.npz"\n[[models.checks]]\ntarget = "later.onnx"\n'
    Path("s.toml").write_text(checks)
    outcome = tracer_command("check", "s.toml", "--strict", "--json", "r.json")
    assert outcome.status == 2 and last_command(outcome) == ["check", "s.toml", "--strict"]
    Path("same.onnx").rename("later.onnx")
    assert tracer_command(*last_command(outcome)).status == 0


def test_a_fault_that_no_plan_mends_ends_with_the_same_trace(files):
    np.savez("dump.npz", logits_out=-models.run(files[0], files[2])[0])
    given = ["trace", "float.onnx", "--target", "dump.npz", "--recipe", "fp16", "--data", "inputs.npz"]
    outcome = tracer_command(*given, "--dump-mode", "free-running", "--json", "r.json")
    assert tracer.show("r.json").verdict == "lost" and last_command(outcome) == [*given, "--dump-mode", "free-running"]


def test_a_trace_with_a_gap_ends_with_a_check_that_accepts_it():
    skipping = "NotImplemented if unit.name == 'shifted' else unit.function(*args)"
    Path("device.py").write_text(f"def run(unit, *args):\n    return {skipping}\n")
    given = ["float.onnx", "--target", "device.py:run", "--recipe", "int8-weights", "--data", "inputs.npz"]
    outcome = tracer_command("trace", *given, "--json", "r.json")
    assert tracer.show("r.json").verdict == "incomplete", outcome.words
    assert last_command(outcome) == ["check", *given, "--allow-incomplete"]
    assert tracer_command(*last_command(outcome)).out.startswith("PASS, BUT INCOMPLETE")


def test_a_plan_that_cannot_end_an_overflow_ends_with_its_trace():
    """The target's output is fp16, which no plan changes."""
    net = models.Net(0)
    model = net.model(net.op("Mul", net.input("x", net.normal(16, 8)), 1e6))
    save_pair(Path(), model, net.data)
    target = net.model(net.op("Cast", model.graph.output[0].name, to=onnx.TensorProto.FLOAT16))
    target.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    onnx.save(target, "int8.onnx")
    missed = tracer_command(*PLAN, "--json", "r.json")
    assert missed.status == 1 and last_command(missed) == ["trace", *PAIR], missed.words
    assert "ACCURACY LOST" in tracer_command(*last_command(missed)).out


def test_a_module_is_not_exported_just_to_offer_other_recipes(monkeypatch):
    pytest.importorskip("torch")
    exporting = "tracer.backends.torch.backend.TorchBackend.default_recipes"
    monkeypatch.setattr(exporting, lambda _: pytest.fail("It was exported."))
    Path("m.py").write_text("import torch\ndef build():\n    return torch.nn.Linear(16, 4)\n")
    Path("cut.tflite").write_bytes(b"cut off")
    np.save("x.npy", np.ones((4, 16), np.float32))
    given = ["check", "m.py:build", "--target", "cut.tflite", "--data", "x.npy"]
    outcome = tracer_command(*given, "--json", "r.json")
    assert "It does not load" in outcome.words and last_command(outcome) == given
