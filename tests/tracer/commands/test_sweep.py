import csv
import json
import shlex
import wave
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracer
from reports.records.sweep import SweepRow
from tests.support import onnx_models as models
from tests.support.commands import request_of, save_pair, tracer_command
from tests.support.onnx_models import Net, convnet, mlp, rel_l2
from tracer.backends.onnx.opening.file import open_onnx
from tracer.commands.sweeping import choosing
from tracer.data import load_data
from tracer.execution import timing
from tracer.execution.judge import Judge
from tracer.execution.profiles import slow_kernels

SWEEP = ("sweep", "float.onnx", "--data", "inputs.npz")
QUICK = (*SWEEP, "--recipe", "fp16", "--no-latency")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_pair(tmp_path, *convnet(samples=40))
    return tmp_path


def plain_run(path):
    session, x = ort.InferenceSession(path), np.load("inputs.npz")["x"]
    return np.concatenate([session.run(None, {"x": x[at : at + 8]})[0] for at in range(0, len(x), 8)])


def test_every_figure_is_that_of_a_plain_run_of_the_kept_model(folder):
    onnx.save(models.static(*convnet(samples=40)), "target.onnx")
    golden = plain_run("float.onnx")
    labels = np.where(np.arange(40) % 4, golden.argmax(1), 0)
    np.savetxt("labels.csv", labels, "%d")
    recipes = ("int8", "int8-dynamic", "int4-weights", "fp16")
    options = (
        "--calibration-data inputs.npz "
        "--target target.onnx --labels labels.csv --keep kept --json s.json --csv s.csv --html s.html --markdown s.md"
    )
    outcome = tracer_command(*SWEEP, *(f"--recipe={name}" for name in recipes), *options.split())
    assert (outcome.status, outcome.err) == (0, "")
    rows = json.loads((folder / "s.json").read_text())["rows"]
    assert [row["name"] for row in rows] == ["fp32", "target.onnx", *recipes]
    for row in rows:
        got, size = plain_run(row["path"]), (folder / row["path"]).stat().st_size
        expected = {
            "rel_l2": rel_l2(got, golden),
            "pcc": np.corrcoef(got.ravel(), golden.ravel())[0, 1],
            "cosine": np.vdot(got, golden) / np.linalg.norm(got) / np.linalg.norm(golden),
            "mean_abs": np.abs(got - golden).mean(),
            "max_abs": np.abs(got - golden).max(),
            "agreement": np.mean(got.argmax(1) == golden.argmax(1)),
            "accuracy": np.mean(got.argmax(1) == labels),
            "size_bytes": size,
            "compression": (folder / "float.onnx").stat().st_size / size,
        }
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-4)
        assert (row["error"], list(row["latency_ms"])) == (None, ["1", "64"])
        assert row["latency_quartiles_ms"]["64"][0] <= row["latency_ms"]["64"] <= row["latency_quartiles_ms"]["64"][1]
    with open("s.csv") as file:
        assert [float(line["rel_l2"]) for line in csv.DictReader(file)] == [row["rel_l2"] for row in rows]
    assert tracer_command("show", "s.json").out == outcome.out
    assert "Accuracy against latency" in (folder / "s.html").read_text()


def test_with_no_recipe_the_default_ones_run_and_one_row_is_recommended():
    report = tracer.sweep("float.onnx", "inputs.npz", goal="rel_l2<=0.002", latency_batches=[2])
    assert len(report.rows) == 8 and not any(row.error for row in report.rows)
    assert [row.meets_goal for row in report.rows] == [row.rel_l2 <= 0.002 for row in report.rows]
    assert next(row for row in report.rows[1:] if row.name == report.recommended).meets_goal
    assert any("--calibration-data" in note for note in report.notes)


def test_a_goal_that_only_fp32_meets_exits_with_1_and_leads_to_a_trace():
    outcome = tracer_command(*QUICK, "--goal", "max_abs<=1e-9")
    assert outcome.status == 1 and outcome.out.startswith("GOAL NOT MET")
    assert "  tracer trace float.onnx --recipe fp16 --data inputs.npz\n" in outcome.out


def test_calibration_data_sets_the_ranges():
    small = {"x": np.load("inputs.npz")["x"] / 20}
    own, other = (
        tracer.sweep("float.onnx", "inputs.npz", recipe="int8:weights=uint8", calibration_data=data, latency=False)
        for data in (None, small)
    )
    assert other.rows[1].rel_l2 > 10 * own.rows[1].rel_l2 and not other.notes


def test_a_row_that_fails_gives_the_stage_and_the_node_and_the_sweep_goes_on(folder):
    unloadable, crashing = convnet()[0], Net()
    models.node_named(unloadable, "relu1").op_type = "NoSuchOp"
    x = crashing.input("x", np.zeros((1, 3, 8, 8)))
    crashing = crashing.model(crashing.op("Reshape", x, np.array([7, 10]), name="wrong_shape"))
    (folder / "cut.onnx").write_bytes((folder / "float.onnx").read_bytes()[:999])
    report = tracer.sweep(
        "float.onnx", "inputs.npz", target=[unloadable, crashing, "cut.onnx"], recipe=["int8:ops=Softmax", "fp16"]
    )
    stages = [(row.error_stage, row.error_node) for row in report.rows[1:]]
    assert stages == [("load", "relu1"), ("run", "wrong_shape"), ("load", None), ("build", None), (None, None)]
    assert report.rows[-1].latency_ms and len({row.name for row in report.rows}) == 6
    assert not any(row.unbeaten for row in report.rows if row.error)


def test_nan_and_infinity_are_counted_and_never_recommended():
    net = Net()
    x = net.input("x", [[1.0, 0, -1, -2]])
    report = tracer.sweep(
        net.model(net.op("Relu", x)),
        net.data,
        target=net.model(net.op("Log", x)),
        recipe="bf16",
        goal="max_abs<=1e9",
        latency=False,
    )
    _, broken, emulated = report.rows
    assert (broken.nan_count, broken.inf_count, broken.rel_l2, broken.meets_goal) == (2, 1, None, False)
    assert json.loads(report.to_json())["rows"][1]["missing"]["rel_l2"] == "not_finite"
    assert (emulated.emulated, emulated.size_bytes, report.recommended) == (True, None, None)


def test_an_emulated_row_has_the_error_of_its_format():
    net = Net()
    model = net.model(net.op("Relu", net.input("x", [[1 + 2**-9, 1]])))
    assert tracer.sweep(model, net.data, recipe="bf16", latency=False).rows[1].max_abs == 2**-9


def test_a_target_with_other_names_types_and_a_batch_of_one_is_paired():
    ours, theirs = Net(), Net()
    model = ours.model(ours.op("Neg", ours.input("x", ours.normal(8, 4))))
    target = theirs.model(theirs.op("Neg", theirs.input("pixels", np.zeros((1, 4), np.float16)), name="other"))
    target.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    report = tracer.sweep(model, ours.data, target=target, recipe="fp16")
    (row,) = (row for row in report.rows if row.source == "target")
    assert row.max_abs == np.abs(ours.data["x"] - ours.data["x"].astype(np.float16)).max()
    assert list(row.latency_ms) == [1] and "Not timed at batch 64" in row.notes[-1]


@pytest.mark.parametrize(
    ("fixed", "lengths", "asked", "timed"),
    [(4, None, (), [4]), (None, (5, 5), (), [1, 64]), (None, (5, 6), (), [1]), (None, (5, 6), (3,), [3])],
)
def test_latency_is_timed_at_the_batches_that_the_model_allows(fixed, lengths, asked, timed):
    net = Net()
    model = net.model(net.op("Neg", net.input("x", net.normal(8, 5))))
    first, second = model.graph.input[0].type.tensor_type.shape.dim
    second.dim_param = "length"
    if fixed:
        first.dim_value = fixed
    specs = open_onnx(model, "model").inputs
    data = load_data([{"x": np.ones((1, length))} for length in lengths] if lengths else net.data, specs)
    feeds, _ = timing.timing_batches(data, specs, asked or (1, 64), bool(asked))
    assert {size: len(batch.feed["x"]) for size, batch in feeds.items()} == {size: size for size in timed}


def test_models_take_turns_and_the_warm_up_does_not_count(monkeypatch):
    turns = []
    monkeypatch.setattr(timing, "_take_turn", lambda call: turns.append(call) or [float(len(turns))])
    assert timing.time_calls(["first", "second"], "Timing") == [[4, 5, 8], [3, 6, 7]]


def test_the_profile_names_the_nodes_that_run_in_float(folder):
    net = Net()
    model = net.model(
        net.conv(net.conv(net.input("x", net.normal(4, 32, 32, 32)), 32, 32, name="quick"), 32, 32, name="left")
    )
    with Judge(request := request_of(model, net.data, recipe="int8:keep=left")) as opener:
        times = opener.maker(request).open(request).profile(opener.reference.data.load((0, 1, 2, 3)))
    assert list(times["Conv", "float"]) == ["left"] and list(times["QLinearConv", "slow"]) == ["quick"]
    even = {key: type(nodes)(dict.fromkeys(nodes, 1)) for key, nodes in times.items() if "Conv" in key[0]}
    assert [entry.kernel for entry in slow_kernels(even, {("QLinearConv", "slow"): None})] == ["Conv"]


def row(name, size, latency, error, meets=True):
    return SweepRow(
        name=name, source="recipe", size_bytes=size, relative_latency=latency, rel_l2=error, meets_goal=meets
    )


def test_the_fastest_row_is_recommended_and_a_tie_goes_to_the_smaller_then_the_closer():
    rows = [row("wrong", 1, 0.1, 1, meets=False), row("large", 100, 0.5, 0.01), row("slow", 1, 0.6, 0.01)]
    assert choosing.recommend(rows) == "large"
    assert choosing.recommend([*rows, row("small", 50, 0.51, 0.03), row("close", 51, 0.52, 0.02)]) == "close"
    assert choosing.recommend([replace(rows[1], source="model"), rows[0]]) is None


@given(st.lists(st.tuples(*[st.integers(1, 4)] * 3), min_size=1, max_size=8))
def test_each_row_is_matched_by_an_unbeaten_one_and_those_do_not_beat_each_other(costs):
    front = [costs[int(name)] for name in choosing.front([row(str(at), *cost) for at, cost in enumerate(costs)])]
    assert all(any(np.all(np.less_equal(best, cost)) for best in front) for cost in costs)
    assert not any(a != b and np.all(np.less_equal(a, b)) for a in front for b in front)


def test_the_users_metric_is_a_column(folder):
    (folder / "mine.py").write_text("def peak(outputs):\n    return next(iter(outputs.values())).max()\n")
    assert tracer_command(*QUICK, "--metric", "mine.py:peak", "--json", "s.json").status == 0
    assert tracer.show("s.json").rows[0].metric == pytest.approx(plain_run("float.onnx").max(1).mean())


def test_results_merge_under_a_key_and_lose_nothing(folder):
    theirs = {"notes": "é", "big": 2**70, "runs": [{"loss": 0.1}]}
    (folder / "all.json").write_text(json.dumps(theirs))
    for key in (("--key", "one"), ("--key", "one"), ("--key", "two"), ()):
        assert tracer_command(*QUICK, "--json", "all.json", *key).status == 0
    merged = json.loads((folder / "all.json").read_text())
    assert {key: merged.pop(key)["kind"] for key in ("one", "two", "sweep")} == dict.fromkeys(
        ("one", "two", "sweep"), "sweep"
    )
    assert merged == theirs


@pytest.mark.parametrize(
    ("content", "message"),
    [("[1]", "holds a list"), ('{"a": 1', "does not read as JSON"), ('{"k": 1}', "other than a sweep")],
)
def test_a_file_that_cannot_take_the_results_is_left_alone(folder, content, message):
    (folder / "all.json").write_text(content)
    outcome = tracer_command(*QUICK, "--json", "all.json", "--key", "k")
    assert (outcome.status, message in outcome.err, (folder / "all.json").read_text()) == (2, True, content)


def voice(gain, frames):
    """As many frames as its input says, and noise."""
    net = Net()
    tone = net.op(
        "Slice",
        np.sin(np.arange(4000) / 5)[None] * gain,
        np.array([0]),
        net.op("Min", net.input("n", [0]), np.array([frames])),
        np.array([1]),
    )
    return net.model(net.op("Add", tone, net.op("RandomNormalLike", tone, scale=0.01, name="noise"), name="audio"))


def test_audio_is_written_in_pairs_and_other_lengths_are_not_compared(folder):
    feeds = [{"n": np.array([length])} for length in (2000, 3000)]
    report = tracer.sweep(
        voice(0.5, 4000),
        feeds,
        target=[voice(0.5, 4000), voice(0.25, 2500)],
        recipe="fp16",
        wav="wav",
        sample_rate=8000,
        latency=False,
    )
    _, same, other, _ = report.rows
    assert same.rel_l2 == 0  # the noise is shared
    assert (other.reshaped, other.unbeaten, other.rel_l2) == (1, False, pytest.approx(0.5, abs=0.01))
    alike, shorter = other.clips
    assert (alike.snr_db, alike.rms) == pytest.approx((6.02, 0.25 / np.sqrt(2)), rel=0.01)
    assert (shorter.length, shorter.golden_length, shorter.rel_l2, shorter.snr_db) == (2500, 3000, None, None)
    with wave.open("wav/001-fp32.wav") as file:
        assert (file.getframerate(), file.getnchannels()) == (8000, 1)
        np.testing.assert_allclose(
            np.frombuffer(file.readframes(9999), "<i2") / 32767, np.sin(np.arange(3000) / 5) / 2, atol=0.05
        )
    assert len(list((folder / "wav").iterdir())) == report.to_html().count("<audio") == 8
    assert "-500" in str(report) and "-500" in report.to_markdown()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--goal accuracy_drop<=0.01", "needs labels"),
        ("--goal other:rel_l2<=1", "names no output"),
        ("--recipe int9", "Did you mean 'int8'"),
        ("--target gone.onnx", "does not exist"),
        ("--wav out", "go together"),
        ("--latency-batch 1,x", "cannot use 'x'"),
        ("--latency-batch 1", "contradict"),
        ("--key k", "Give --json too"),
        ("--batch-size 0", "1 or more"),
        ("--json inputs.npz", "would overwrite"),
        ("--keep inputs.npz", "would overwrite the input"),
        ("--labels wrong.npy", "fit the labels"),
    ],
)
def test_bad_input_gets_one_error(folder, options, message):
    np.save("wrong.npy", np.full(40, 99))
    outcome = tracer_command(*QUICK, *options.split())
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1) and message in outcome.err


def test_a_kept_model_never_replaces_an_input(folder):
    (folder / "float.onnx").rename("fp16.onnx")
    with pytest.raises(tracer.InputError, match="would overwrite"):
        tracer.sweep("fp16.onnx", "inputs.npz", recipe="fp16", keep=".")


def test_each_way_to_give_data_reaches_the_same_figures(folder):
    from safetensors.numpy import save_file

    net = Net()
    x, gain = net.input("x", net.normal(3, 4)), net.input("gain", np.float32(2))
    net.inputs[1].type.tensor_type.shape.ClearField("dim")
    save_pair(folder, net.model(net.op("Mul", net.dense(x, 4, 4), gain)), net.data)
    save_file(net.data, "inputs.safetensors")
    (folder / "inputs.json").write_text(json.dumps({name: value.tolist() for name, value in net.data.items()}))
    (folder / "feeds.py").write_text("import numpy as np\ndef feeds():\n    yield dict(np.load('inputs.npz'))\n")
    (folder / "sets/test_data_set_0").mkdir(parents=True)
    for place, value in enumerate(net.data.values()):
        onnx.save_tensor(onnx.numpy_helper.from_array(value), f"sets/test_data_set_0/input_{place}.pb")
    sources = ("inputs.npz", "inputs.safetensors", "inputs.json", "feeds.py:feeds", "sets", models._Reader(net.data))
    built = {"recipe": "int8:weights=uint8", "calibration_data": net.data}
    errors = [tracer.sweep("float.onnx", source, **built).rows[1].rel_l2 for source in sources]
    assert errors[0] > 0 and errors == pytest.approx(errors[:1] * 6)
    assert "prove little" in tracer_command("sweep", "float.onnx", "--random", "--recipe", "fp16").words


def test_a_module_is_exported_and_its_parity_is_checked():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module, (_, data) = torch.nn.Sequential(torch.nn.Linear(32, 8), torch.nn.Tanh()), mlp()
    loader = torch.utils.data.DataLoader(torch.from_numpy(data["x"]), batch_size=5)
    report = tracer.sweep(module, loader, recipe="int8:weights=uint8", keep="kept", latency_batches=[3])
    assert "matches PyTorch at batch 1, batch 2, batch 64" in report.notes[1] and 0 < report.rows[1].rel_l2 < 0.05
    session = ort.InferenceSession(report.rows[0].path)
    (got,) = session.run(None, {session.get_inputs()[0].name: data["x"]})
    np.testing.assert_allclose(got, module(torch.from_numpy(data["x"])).detach().numpy(), atol=1e-5)

    class Fickle(torch.nn.Module):
        def forward(self, x):
            return x * 2 if len(x) > 8 else x + 1

    with pytest.raises(tracer.InputError, match="differs from PyTorch at batch 64"):
        tracer.sweep(Fickle(), data, recipe="int8")


def test_a_missed_goal_leads_to_a_plan_that_meets_it(folder):
    onnx.save(models.static(*convnet(samples=40)), "fixed.onnx")
    goals = ["rel_l2<=0.002", "pcc>=0.99"]
    row = tracer.sweep("float.onnx", "inputs.npz", target="fixed.onnx", recipe="fp16", goal=goals, latency=False).rows[
        1
    ]
    assert not row.meets_goal and all(goal in row.plan_command for goal in goals)
    assert tracer_command(*shlex.split(row.plan_command)[1:]).status == 0
    assert rel_l2(plain_run("more-fixed.onnx"), plain_run("float.onnx")) <= 0.002
