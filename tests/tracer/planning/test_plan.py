"""`tracer.plan` from end to end. What it reports is checked by running the written file in a plain session."""

import json
import shlex

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType

import tracer
from tests.support import onnx_models as models
from tests.support.cpus import on_both_kinds_of_cpu, saturates
from tests.support.onnx_models import rel_l2, run
from tests.support.planted_faults import FAULTS
from tracer.backends.onnx.edit.editor import edit
from tracer.cli import main
from tracer.core.errors import CannotRun

GOAL = "rel_l2<=0.05"


def planted(name):
    return FAULTS[name][0](0)


def rows(data, indices):
    return {name: values[list(indices)] for name, values in data.items()}


def error_of(path, model, data):
    return rel_l2(run(onnx.load(path), data)[0], run(model, data)[0])


@pytest.fixture(scope="module")
def classifier():
    model, target, data = models.offset_classifier("head")
    labels = run(model, data)[0].argmax(1)
    labels[::8] = (labels[::8] + 1) % 10
    return model, target, data, labels


@pytest.mark.parametrize(
    ("fault", "remedies", "remedy"),
    [
        ("mask_of_float_minimum", "float", "float"),
        ("mask_of_float_minimum", "all", "range"),
        ("mask_of_ten_thousand_on_last_token", "range", "range"),
        ("uneven_filters", "float", "float"),
        ("uneven_filters", "all", "per_channel"),
        ("input_outgrows_calibration", "all", "range"),
        ("one_layer_in_four_bits", "float", "float"),
        ("relu_lost_to_symmetric_range", "float", "float"),
        ("weight_transposed", "all", "float"),
    ],
)
def test_the_written_file_meets_the_goal_with_the_culprit_and_little_else(fault, remedies, remedy, tmp_path):
    model, target, data, culprit = planted(fault)
    report = tracer.plan(model, data, target=target, goal=GOAL, remedies=remedies, output=tmp_path / "fixed.onnx")
    assert report.met and len(report.kept) <= (6 if fault == "input_outgrows_calibration" else 4)  # it clips everywhere
    assert remedy in {change.remedy for change in report.changes if culprit in change.nodes}
    held_out = report.holdout.goals[0].after
    assert held_out.value == pytest.approx(
        error_of(tmp_path / "fixed.onnx", model, rows(data, report.holdout.indices)), rel=0.1
    )
    assert held_out.low <= held_out.value <= held_out.high
    assert report.after.size_bytes == (tmp_path / "fixed.onnx").stat().st_size
    assert not report.warnings


@pytest.mark.parametrize("fault", ["square_overflows", "one_sample_overflows", "large_phase"])
def test_fp16_faults_are_mended_although_this_runtime_hides_them(fault, tmp_path):
    model, target, data, culprit = planted(fault)
    report = tracer.plan(model, data, target=target, goal="rel_l2<=0.01", output=tmp_path / "fixed.onnx")
    assert report.met and report.judged == "forced_rounding"
    assert culprit in report.kept and 2 <= len(report.kept) <= 5
    assert not tracer.trace(model, data, target=tmp_path / "fixed.onnx").findings


def written_types(path):
    return {tensor.data_type for tensor in onnx.load(path).graph.initializer if tensor.dims[1:]}


@on_both_kinds_of_cpu
def test_weights_that_can_saturate_are_stored_unsigned_on_any_cpu(cpu, monkeypatch, tmp_path):
    is_saturating = saturates(cpu, monkeypatch)
    net = models.Net(0)
    x = net.input("x", 0.8 + 0.2 * net.rng.random((16, 64)))
    model = net.model(net.op("MatMul", x, 0.8 + 0.2 * net.rng.random((64, 16)), name="product"))
    target = models.static(model, net.data, weight_type=QuantType.QInt8)
    report = tracer.plan(model, net.data, target=target, goal=GOAL, remedies="all", output=tmp_path / "fixed.onnx")
    assert written_types(tmp_path / "fixed.onnx") == {onnx.TensorProto.UINT8}
    if is_saturating:
        assert [(change.remedy, change.cause) for change in report.changes] == [("unsigned", "runtime")]
    else:
        assert report.met and not report.changes and any("--no-portable" in note for note in report.notes)
        free = tracer.plan(model, net.data, target=target, goal=GOAL, portable=False, output=tmp_path / "free.onnx")
        assert written_types(tmp_path / "free.onnx") == {onnx.TensorProto.INT8}
        assert any("check the model on one" in note for note in free.notes)
    assert report.after.integer_kernels == 1
    assert error_of(tmp_path / "fixed.onnx", model, net.data) < 0.01


def test_sixteen_bits_mend_a_tensor_whose_offset_is_taken_off(classifier, tmp_path):
    model, target, data, _ = classifier
    report = tracer.plan(model, data, target=target, goal=GOAL, remedies="16bit", output=tmp_path / "fixed.onnx")
    assert [(change.unit, change.format) for change in report.changes] == [("shifted", "uint16 per tensor")]
    assert error_of(tmp_path / "fixed.onnx", model, data) < 0.05


def test_a_healthy_target_is_written_as_it_is(tmp_path):
    model, data = models.mlp()
    target = models.dynamic(model)
    report = tracer.plan(model, data, target=target, goal=GOAL, output=tmp_path / "fixed.onnx")
    assert report.met and not report.kept and not report.plans_tried
    assert np.array_equal(run(onnx.load(tmp_path / "fixed.onnx"), data)[0], run(target, data)[0])


def test_goals_on_classes_labels_and_a_metric_hold_together(classifier, tmp_path):
    model, target, data, labels = classifier
    (tmp_path / "labels.csv").write_text("id;Label\n" + "".join(f"s{at};{label}\n" for at, label in enumerate(labels)))
    (tmp_path / "mine.py").write_text(
        "def miss(outputs, labels):\n    return outputs['head_out'].argmax() != labels[0]\n"
    )
    goals = ["head_out:agreement>=0.9", "accuracy_drop<=0.1", "metric_rise<=0.15"]
    given = {"labels": tmp_path / "labels.csv", "metric": f"{tmp_path}/mine.py:miss", "output": tmp_path / "fixed.onnx"}
    report = tracer.plan(model, data, target=target, goal=goals, **given)
    assert report.met and "shifted" in report.kept
    assert sorted(report.search.indices + report.holdout.indices) == list(range(128))
    held_out = list(report.holdout.indices)
    golden, got = (run(one, data)[0].argmax(1)[held_out] for one in (model, onnx.load(tmp_path / "fixed.onnx")))
    drop = np.mean(golden == labels[held_out]) - np.mean(got == labels[held_out])
    assert [one.after.value for one in report.holdout.goals] == pytest.approx([np.mean(golden == got), drop, drop])
    assert all(one.before.value != one.after.value for one in report.holdout.goals)


def test_the_search_never_runs_a_held_out_sample(classifier, monkeypatch):
    from tracer.data.datasets import Dataset

    model, target, data, _ = classifier
    stage, seen, load = [""], set(), Dataset.load

    def watched(self, samples):
        if stage[0].startswith(("Plan", "Impact", "Measuring")):
            seen.update(self.positions[sample] for sample in samples)
        return load(self, samples)

    monkeypatch.setattr(Dataset, "load", watched)
    report = tracer.plan(model, data, target=target, goal=GOAL, progress=lambda now, *_: stage.__setitem__(0, now))
    assert seen == set(report.search.indices) and report.holdout.samples == 64


def test_too_few_samples_are_said_to_be_too_few(classifier):
    model, target, data, _ = classifier
    assert "too few to tell" in " ".join(
        str(tracer.plan(model, data, target=target, goal="agreement>=0.9", samples=12)).split()
    )
    lone = tracer.plan(model, data, target=target, goal=GOAL, samples=1)
    assert lone.met and lone.holdout.met is None and "too few samples to hold any out" in str(lone)


def test_pins_hold_and_what_stands_in_the_way_is_named(classifier, tmp_path):
    model, target, data, _ = classifier
    report = tracer.plan(
        model, data, target=target, goal=GOAL, keep="hea?", keep_low="shifted", output=tmp_path / "a.onnx"
    )
    assert not report.met and "shifted" not in report.kept
    assert {change.unit for change in report.changes if change.pinned} == {"head"}
    assert "--keep-low" in report.obstacles[0] and "shifted" in report.obstacles[0]
    assert error_of(tmp_path / "a.onnx", model, data) > 0.05


def test_a_goal_that_fp32_misses_is_said_to_be_so(classifier):
    model, target, data, labels = classifier
    report = tracer.plan(model, data, target=target, goal="accuracy>=0.99", labels=labels)
    assert not report.met and "FP32 model itself" in report.obstacles[0]


def test_cost_decides_between_a_small_busy_weight_and_a_large_idle_one():
    net = models.Net(0)
    busy = net.op(
        "ReduceMean", net.dense(net.input("a", net.normal(256, 64, 16)), 16, 16, "busy", 8), axes=[1], keepdims=0
    )
    model = net.model(net.op("Add", busy, net.dense(net.input("b", net.normal(256, 256)), 256, 16, "large")))
    target = models.four_bit(model)
    goal = f"rel_l2<={0.95 * rel_l2(run(target, net.data)[0], run(model, net.data)[0]):.4f}"
    by_macs, by_bytes = (
        tracer.plan(model, net.data, target=target, goal=goal, cost=cost, remedies="float")
        for cost in ("macs", "bytes")
    )
    assert (by_macs.kept, by_bytes.kept) == (("large",), ("busy",))
    assert by_macs.float_mac_share == pytest.approx(256 * 16 / (256 * 16 + 64 * 16 * 16))
    assert by_bytes.changes[0].added_bytes == 16 * 16 * 3.5 - 4 * 16  # less its scales


@pytest.mark.parametrize("stop", ["interrupted", "time_budget"])
def test_a_search_that_is_cut_short_writes_its_best(stop, tmp_path, monkeypatch):
    model, data = models.mlp()
    target, clock = models.four_bit(model), [0.0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])

    def progress(stage, *_):
        if stage.startswith("Plan 2"):
            clock[0] = 61.0
            if stop == "interrupted":
                raise KeyboardInterrupt

    given = {"time_budget": "1m", "progress": progress, "output": tmp_path / "fixed.onnx"}
    report = tracer.plan(model, data, target=target, goal="rel_l2<=0.1", **given)
    assert (report.stopped, report.plans_tried) == (stop, 1) and report.kept
    assert error_of(tmp_path / "fixed.onnx", model, data) < 0.9 * rel_l2(run(target, data)[0], run(model, data)[0])


def test_external_weights_stay_external_and_are_not_written_over(classifier, tmp_path):
    model, target, data, _ = classifier
    onnx.save(
        onnx.ModelProto.FromString(target.SerializeToString()),
        tmp_path / "int8.onnx",
        save_as_external_data=True,
        location="old.onnx.data",
        size_threshold=300,
    )
    with pytest.raises(tracer.InputError, match="would overwrite"):
        tracer.plan(model, data, target=tmp_path / "int8.onnx", goal=GOAL, output=tmp_path / "old.onnx")
    (tmp_path / "new").mkdir()
    report = tracer.plan(model, data, target=tmp_path / "int8.onnx", goal=GOAL, output=tmp_path / "new/fixed.onnx")
    assert sorted(file.name for file in (tmp_path / "new").iterdir()) == ["fixed.onnx", "fixed.onnx.data"]
    assert report.met and error_of(tmp_path / "new/fixed.onnx", model, data) < 0.05


@pytest.mark.parametrize("convert", [models.four_bit, models.half])
def test_random_nodes_stay_random_in_the_written_model(convert, tmp_path):
    net = models.Net(0)
    x = net.dense(net.input("x", net.normal(8, 32)), 32, 32)
    model = net.model(net.dense(net.op("Add", x, net.op("RandomNormalLike", x)), 32, 8))
    report = tracer.plan(
        model, net.data, target=convert(model), goal="rel_l2<=0.01", keep="*", output=tmp_path / "a.onnx"
    )
    assert report.met and "RandomNormalLike" in [node.op_type for node in onnx.load(tmp_path / "a.onnx").graph.node]


def test_one_unit_that_cannot_be_changed_does_not_spoil_the_others(monkeypatch):
    def picky(model, pairing, revision):
        if "dense0" in revision.in_float:
            raise CannotRun("no such kernel")
        return edit(model, pairing, revision)

    monkeypatch.setattr("tracer.backends.onnx.edit.plan_backend.edit", picky)
    model, data = models.mlp()
    given = {"target": models.four_bit(model), "samples": 16, "remedies": "float"}
    assert tracer.plan(model, data, goal="rel_l2<=0.1", **given).kept == ("dense1", "dense2", "head")
    assert "no such kernel" in tracer.plan(model, data, goal="rel_l2<=0.01", **given).obstacles[0]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"budget": "small"}, "130MB"),
        ({"budget": "1MB", "cost": "latency"}, "Leave --cost latency out"),
        ({"goal": "scores:rel_l2<=0.1"}, "names no output"),
        ({"goal": "accuracy_drop<=0.1"}, "needs labels"),
        ({"remedies": "float,magic"}, "no remedy 'magic'"),
        ({"cost": "watts"}, "no cost"),
        ({"time_budget": "soon"}, "time budget"),
        ({"keep": "nothing*"}, "matches no unit"),
        ({"keep": "head", "keep_low": "h*"}, "both match"),
        ({"recipe": "fp16"}, "carries its own"),
        ({"output": "plan.toml"}, "--save-recipe"),
        ({"target": None, "recipe": "bf16", "output": "fixed.onnx"}, "fixed.toml"),
        ({"metric": lambda outputs, labels: [1, 2], "goal": "metric>=1"}, "one number"),
    ],
)
def test_bad_input_names_the_fix(classifier, given, message, tmp_path, monkeypatch):
    model, target, data, _ = classifier
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tracer.InputError, match=message):
        tracer.plan(model, data, **{"target": target, "goal": GOAL} | given)
    assert not list(tmp_path.iterdir())


def status_of(*arguments):
    with pytest.raises(SystemExit) as ending:
        main(arguments)
    return ending.value.code


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def fill(model, target, data):
        onnx.save(model, "my float.onnx")
        onnx.save(target, "target.onnx")
        np.savez("inputs.npz", **data)
        return "my float.onnx", "--target", "target.onnx", "--data", "inputs.npz"

    return fill


def test_the_command_line(classifier, folder, tmp_path, capsys):
    given = ("plan", *folder(*classifier[:3]), "--goal", GOAL, "--output")
    assert status_of(*given, "fixed.onnx", "--json", "plan.json", "--html", "plan.html") == 0
    stored = json.loads((tmp_path / "plan.json").read_text())
    assert (stored["kind"], stored["met"], stored["kept"]) == ("plan", True, ["shifted"])
    assert stored["search"][GOAL] <= 0.05 >= stored["holdout"][GOAL]
    assert capsys.readouterr().out == str(tracer.show("plan.json"))
    assert status_of(*given, "fixed.onnx", "--keep-low", "shifted") == 1
    assert status_of(*given, "target.onnx") == status_of(*given, "a.onnx", "--json", "a.onnx") == 2


@pytest.mark.parametrize("fault", ["uneven_filters", "boxes_beside_scores_in_one_output", "square_overflows"])
def test_the_command_that_a_finding_gives_mends_it(fault, folder):
    name, _, target, _, data = folder(*planted(fault)[:3])
    traced = tracer.trace(name, data, target=target)
    assert status_of(*shlex.split(traced.findings[0].command)[1:]) == 0
    assert not tracer.trace(name, data, target="fixed.onnx").findings


def test_a_goal_that_overlooks_dead_channels_is_warned_of():
    model, target, data, _ = planted("boxes_beside_scores_in_one_output")
    report = tracer.plan(model, data, target=target, goal=GOAL)
    assert report.met and "too small for the goal" in report.warnings[0]


def test_the_demo_ends_by_mending_its_model(tmp_path, capsys):
    assert status_of("demo", "--keep", str(tmp_path)) == 0
    out = capsys.readouterr().out
    assert 0 < out.index("ACCURACY LOST") < out.index("GOAL MET")
    data, labels = dict(np.load(tmp_path / "inputs.npz")), np.load(tmp_path / "labels.npy")
    golden, broken, fixed = (
        np.mean(run(onnx.load(tmp_path / f"{name}.onnx"), data)[0].argmax(1) == labels)
        for name in ("float", "int8", "fixed")
    )
    assert broken < 0.5 and fixed >= golden - 0.02


@pytest.mark.parametrize(("traced", "planned"), [(4, "32"), (40, "40")])
def test_the_command_of_a_short_trace_has_samples_to_hold_out(traced, planned, folder):
    name, _, target, _, data = folder(*planted("boxes_beside_scores_in_one_output")[:3])
    report = tracer.trace(name, data, target=target, samples=traced)
    words = shlex.split(report.findings[0].command)
    assert words[words.index("--samples") + 1] == planned
