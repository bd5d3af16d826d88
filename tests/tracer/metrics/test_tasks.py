"""Each output is judged by what it is for. The metrics are checked against NumPy on plain runs."""

import shlex

import numpy as np
import onnx
import pytest

import tracer
from tests.support import onnx_models as models
from tests.support.commands import tracer_command
from tests.support.onnx_models import Net, run


def log_softmax(logits):
    shifted = logits.astype(float) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def language_model():
    """Its logits have a large offset, as GPT-2's do, which hides their error from rel-L2."""
    net = Net(0)
    hidden = net.op("Gather", net.normal(64, 32), net.input("ids", net.rng.integers(64, size=(8, 12))))
    logits = net.op("Add", net.dense(hidden, 32, 64, "head", 16), np.full(64, -400.0), name="logits")
    return net.model(logits), net.data


def test_tokens_are_judged_by_kl_where_rel_l2_sees_nothing():
    model, data = language_model()
    target = models.four_bit(model)
    report = tracer.trace(model, data, target=target)
    ours, theirs = (log_softmax(run(one, data)[0]) for one in (model, target))
    following = data["ids"][:, 1:, None]
    ratio = np.exp(np.take_along_axis((ours - theirs)[:, :-1], following, -1).mean())
    (output,) = report.outputs
    assert (output.task, report.impact_measure, report.verdict) == ("tokens", "kl", "lost") and output.rel_l2 < 0.01
    assert output.kl == pytest.approx((np.exp(ours) * (ours - theirs)).sum(-1).mean(), rel=1e-3)
    assert output.perplexity_ratio == pytest.approx(ratio, rel=1e-3)
    assert report.findings[0].units == ("head",) and report.findings[0].impact == pytest.approx(output.kl, rel=0.01)
    assert tracer.check(model, data, target=target).results[0].status == "FAIL"
    assert tracer.trace(model, data, target=target, task="tensor").verdict == "ok"


def test_what_plan_fixes_for_the_task_is_no_longer_lost(tmp_path):
    model, data = language_model()
    report = tracer.plan(model, data, target=models.four_bit(model), output=tmp_path / "fixed.onnx")
    assert report.met and report.search.goals[0].goal.startswith("kl<=")
    assert tracer.trace(model, data, target=tmp_path / "fixed.onnx").verdict == "ok"


def encoder(length):
    """Padding has a large embedding, so that most of the error lies where nobody reads it."""
    net = Net(0)
    table, weight = net.normal(50, 32) * np.where(np.arange(50) == 0, 30, 1)[:, None], net.normal(32, 32)
    ids = np.zeros((8, length), np.int64)
    ids[:, :6] = net.rng.integers(1, 50, size=(8, 6))
    ids[::2, 4:] = 0
    rows = net.op("Gather", table, net.input("input_ids", ids))
    net.input("attention_mask", (ids > 0).astype(np.int64))
    return net.model(net.op("MatMul", rows, weight, name="last_hidden_state")), net.data


def test_padding_changes_no_metric_of_an_embedding():
    rows = []
    for length in (7, 20):
        model, data = encoder(length)
        rows.append(tracer.sweep(model, data, target=(target := models.four_bit(model)), latency=False).rows[1])
    kept = data["attention_mask"][..., None]
    ours, theirs = ((run(one, data)[0] * kept).sum(1) for one in (model, target))
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    assert [row.pooled_cosine for row in rows] == pytest.approx([cosines.mean()] * 2, abs=1e-6)
    assert rows[0].rel_l2 == pytest.approx(rows[1].rel_l2) and rows[0].outputs[0].task == "embedding"
    counted = tracer.sweep(model, data, target=target, latency=False, mask="none").rows[1]
    assert counted.max_abs > 5 * rows[1].max_abs


def test_one_loud_sample_does_not_hide_the_others_and_a_plan_keeps_the_batch(tmp_path):
    net = Net(0)
    values = net.normal(16, 32)
    values[5] *= 2000
    model = net.model(net.op("Relu", net.dense(net.input("x", values), 32, 32, "first")))
    given = {"target": models.dynamic(model), "batch_size": 16}
    report = tracer.trace(model, net.data, **given)
    assert report.outputs[0].rel_l2 < 0.02 and report.verdict == "lost" and report.findings[0].units == ("first",)
    goal = {"goal": "sample_rel_l2<=0.05"}
    assert tracer.plan(model, net.data, output=tmp_path / "fixed.onnx", **given, **goal).kept == ("first",)
    assert (
        tracer.check(model, net.data, **given | {"target": tmp_path / "fixed.onnx"}, **goal).results[0].status == "PASS"
    )


def test_detections_that_swap_places_still_match():
    def detector(nudge):
        net = Net(0)
        scores = net.input("scores", np.float32([[[0.9, 0.8001, 0.8, 0.1]]]))
        boxes = np.float32([[[0, 0, 1, 1], [5, 5, 6, 6], [20, 20, 22, 22], [9, 9, 10, 10]]])
        moved = net.op("Add", scores, np.float32([0, 0, nudge, 0]), name="moved")
        picked = net.op("NonMaxSuppression", boxes, moved, [10], np.float32([0.5]), np.float32([0.5]), name="nms")
        index = net.op("Gather", picked, 2, axis=1, name="index")
        return net.model(net.op("Gather", boxes[0], index, name="boxes")), net.data

    (model, data), (target, _) = detector(0), detector(0.001)
    assert models.rel_l2(run(target, data)[0], run(model, data)[0]) > 0.5
    (result,) = tracer.check(model, data, target=target).results
    assert (result.status, result.matched, result.outputs[0].task) == ("PASS", 1, "detections")


def test_labels_go_to_the_output_that_they_fit_or_name():
    net = Net(0)
    x = net.input("x", net.normal(64, 16))
    model = net.model(net.dense(x, 16, 8, "start_logits"), net.dense(x, 16, 8, "end_logits"))
    starts, ends = (logits.argmax(1) for logits in run(model, net.data))
    given = {"target": models.with_weight(model, "end_logits", np.negative), "goal": "accuracy_drop<=0.01"}
    for labels, status in (
        (starts, "PASS"),
        (ends, "FAIL"),
        ({"start_logits_out": starts, "end_logits_out": ends}, "FAIL"),
    ):
        assert tracer.check(model, net.data, labels=labels, **given).results[0].status == status


def test_a_metric_can_see_the_inputs():
    model, data = models.mlp(samples=8)
    (result,) = tracer.check(
        model, data, recipe="bf16", goal="metric<=9", metric=lambda outputs, inputs: inputs["x"].max()
    ).results
    assert result.metric == pytest.approx(data["x"].max((1, 2)).mean())


def test_a_small_logit_is_no_dead_channel():
    net = Net(0)
    weight = net.normal(32, 10) * np.where(np.arange(10) == 3, 0.004, 1)
    model = net.model(net.op("MatMul", net.input("x", net.normal(64, 32)), weight, name="logits"))
    report = tracer.trace(model, net.data, target=models.dynamic(model))
    assert (report.verdict, report.findings) == ("ok", ())


def test_an_error_of_our_own_has_status_3_and_says_whose_it_is(tmp_path, monkeypatch):
    def broken(*_, **__):
        raise KeyError("tap")

    monkeypatch.setattr("tracer.metrics.outputs.GoldenOutputs.judge", broken)
    model, data = models.mlp(samples=2)
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", **data)
    done = tracer_command("check", tmp_path / "m.onnx", "--data", tmp_path / "x.npz", "--recipe", "bf16")
    assert done.status == 3 and "bug in precision-tracer" in done.err and "Traceback" not in done.err


def test_an_incomplete_verdict_gives_the_commands_that_settle_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = Net(0)
    x = net.input("x", np.eye(6, dtype=np.float32)[np.arange(70) % 6])
    model = net.model(net.op("MatMul", x, 9 * np.eye(6) - 6, name="logits"))
    onnx.save(model, "float.onnx")
    onnx.save(models.with_weight(model, "logits", lambda weight: weight - 4), "shifted.onnx")
    onnx.save(models.with_weight(model, "logits", lambda weight: weight + 0.1 * np.float32(np.eye(6))), "near.onnx")
    np.savez("x.npz", **net.data)

    def statuses(result):
        assert result.verdict == "incomplete"
        return [tracer_command(*shlex.split(one.line)[1:]).status for one in result.next_commands]

    given = {"tolerance": 0.05, "explain": False}
    assert statuses(tracer.check("float.onnx", "x.npz", target="shifted.onnx", **given).results[0]) == [0, 1]
    assert statuses(tracer.check("float.onnx", "x.npz", target="near.onnx", samples=8, **given).results[0]) == [0]
    np.savez("x.npz", x=net.data["x"][:8])
    report = tracer.trace("float.onnx", "x.npz", target="near.onnx", tolerance=0.05)
    assert statuses(report) == [0] and "24 more samples" in " ".join(str(report).split())


def test_a_diff_sees_answers_that_are_lost_at_the_same_rel_l2():
    net = Net(0)
    model = net.model(net.op("MatMul", net.input("x", net.normal(64, 2)), np.diag([100.0, 1.0]), name="head"))
    changes = (np.float32([[0, 0], [0.5, 0]]), np.float32([[0, 0], [0, -0.5]]))
    before, after = (
        tracer.trace(
            model, net.data, target=models.with_weight(model, "head", one.__add__), task="regression", tolerance=0.05
        )
        for one in changes
    )
    assert "held before, and now has an R2" in tracer.diff(before, after).regressions[0]
