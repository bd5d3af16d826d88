"""Each task decodes its answer. The measures are checked against values worked out on paper or by brute force."""

import itertools
import json
from functools import cache

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.support.scoring import judged, scores_by_task
from tracer.core.errors import InputError
from tracer.core.tasks import Declared
from tracer.metrics.declared import files_beside, read_declared
from tracer.metrics.inferring import read_tasks
from tracer.metrics.tasks import READINGS
from tracer.metrics.tasks.transcript import edit_distance
from tracer.metrics.verdict import assess


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def scene(images=40, candidates=60, classes=3):
    """Each image has three objects, and each object two candidates. The rest is background."""
    generator = np.random.default_rng(0)
    boxes = np.concatenate(
        [generator.uniform(50, 600, (images, candidates, 2)), np.full((images, candidates, 2), 40)], -1
    )
    boxes[:, :3, 0] = 100, 300, 500
    boxes[:, 3:6] = boxes[:, :3] + 1
    scores = generator.uniform(0, 0.01, (images, candidates, classes))
    scores[:, range(6), [0, 1, 2] * 2] = [0.9] * 3 + [0.6] * 3
    return boxes.astype(np.float32), scores.astype(np.float32)


def corners(boxes):
    return np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)


def with_objectness(boxes, scores):
    best = scores.max(-1, keepdims=True)
    return {"y": np.concatenate([boxes, best, scores / best], -1)}


def queries(boxes, scores):
    scores = scores * (np.arange(scores.shape[1]) // 3 != 1)[:, None] + 1e-4  # DETR learns to give no duplicates
    return {"logits": np.log(np.concatenate([scores, 1 - scores.sum(-1, keepdims=True)], -1)) + 5, "boxes": boxes / 640}


def final_rows(boxes, scores):
    rows = np.concatenate([corners(boxes), scores.max(-1)[..., None], scores.argmax(-1)[..., None]], -1, dtype="f")
    rows = np.delete(rows, [3, 4, 5], 1)
    return {"y": np.take_along_axis(rows, np.argsort(-rows[..., 4:5], 1), 1)[:, :20]}


LAYOUTS = {
    "anchors first": lambda boxes, scores: {"y": np.concatenate([boxes, scores], -1)},
    "anchors last": lambda boxes, scores: {"y": np.concatenate([boxes, scores], -1).swapaxes(1, 2)},
    "corners": lambda boxes, scores: {"y": np.concatenate([corners(boxes), scores], -1)},
    "objectness": with_objectness,
    "apart": lambda boxes, scores: {"scores": scores, "boxes": corners(boxes)},
    "queries": queries,
    "final rows": final_rows,
    "final columns": lambda *parts: dict(
        zip(
            ("boxes", "scores", "labels"),
            ((rows := final_rows(*parts)["y"])[..., :4], rows[..., 4], rows[..., 5].astype(int)),
            strict=True,
        )
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_detections_are_judged_by_the_boxes_that_are_found(layout):
    boxes, scores = scene()
    is_background = np.arange(60)[:, None] >= 6

    def report(boxes_got, scores_got, task=None):
        return judged(layout(boxes, scores), layout(boxes_got, scores_got), task, head="other")

    harmless = report(boxes + 30 * is_background.astype("f"), np.where(is_background, scores / 2, scores))
    assert (harmless.task, harmless.verdict, harmless.matched) == ("detections", "ok", 1)
    blind = scores * np.float32([1, 1, 0.2])  # two of three objects are left
    assert report(boxes, blind).matched == pytest.approx(2 * 2 / (3 + 2))
    assert report(boxes, blind, "detections:score=0.15").matched == 1
    shifted = report(boxes + np.float32([8, 0, 0, 0]), scores)
    assert (shifted.verdict, shifted.matched) == ("lost", 1)
    assert {one.measure: one.value for one in shifted.criteria}["box_iou"] == pytest.approx(32 / 48, abs=1e-4)
    assert harmless.task_error < 0.02 < shifted.task_error


def test_a_box_at_the_threshold_is_a_tie_and_no_box_is_no_evidence():
    boxes, scores = scene()
    layout = LAYOUTS["anchors last"]
    assert judged(layout(boxes, scores * 0.28), layout(boxes, scores * 0.27), head="other").verdict == "ok"
    assert judged(layout(boxes, scores * 0.1), layout(boxes, scores * 0.01), head="other").verdict == "incomplete"


def test_labels_over_a_threshold():
    golden = np.where(normal(200, 6) > 0.5, 3, -3).astype(np.float32)
    got = golden.copy()
    got[:100] -= 4  # softmax does not see this
    wanted, left = (golden > 0).sum(), (got > 0).sum()
    for change, head in ((np.positive, "linear"), (sigmoid, "sigmoid")):
        report = judged(change(golden), change(got), "multilabel", head=head)
        assert (report.verdict, report.label_f1) == ("lost", pytest.approx(2 * left / (wanted + left)))
    assert judged(golden, got, "multilabel:threshold=0.2").label_f1 == 1
    assert judged(golden, got, "classes").verdict == "ok"


def test_each_column_of_a_regression_counts_against_its_own_spread():
    golden = normal(200, 2) * np.float32([1000, 1]) + np.float32([0, 290])
    got = golden + 0.3 * normal(200, 2, seed=1)
    report = judged(golden, got, "regression")
    assert report.r2 == pytest.approx(1 - np.mean((got - golden)[:, 1] ** 2) / golden[:, 1].var(), abs=1e-4)
    assert report.verdict == "lost" and report.rel_l2 < 0.001


def test_the_best_of_ten_is_that_of_all_such_groups():
    golden, got = normal(12, 1), normal(12, 1) + 0.5 * normal(12, 1, seed=1)
    groups = map(list, itertools.combinations(range(12), 10))
    kept = np.mean([golden[group].argmax() == got[group].argmax() for group in groups])
    assert judged(golden, got, "ranking").best_kept == pytest.approx(kept) and 0 < kept < 1
    many = normal(200, 1)
    assert judged(many, np.exp(many), "ranking").verdict == "ok"
    assert judged(many, np.minimum(many, 1), "ranking").verdict == "lost"  # only the top is clipped


def test_scores_are_ranked_within_their_query():
    query = np.repeat(np.arange(30), 4)
    ids = np.stack([query + 5, np.full(120, 2), np.arange(120) + 50], 1)
    feed = {"input_ids": ids, "token_type_ids": np.tile([0, 0, 1], (120, 1))}
    golden = normal(120, 1)
    assert judged(golden, golden + query[:, None].astype("f"), feed=feed).best_kept == 1
    got = golden + 0.5 * normal(120, 1, seed=1)
    kept = np.mean(golden.reshape(30, 4).argmax(1) == got.reshape(30, 4).argmax(1))
    assert judged(golden, got, feed=feed).best_kept == pytest.approx(kept)
    assert judged(golden.reshape(30, 4), got.reshape(30, 4), "ranking").best_kept == pytest.approx(kept)


def nearest(vectors):
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return (units @ units.T - 2 * np.eye(len(units))).argmax(1)


def test_a_high_cosine_does_not_excuse_other_neighbours():
    golden = normal(100, 32) + 10
    got = golden + 0.5 * normal(100, 32, seed=1)
    report = judged({"embedding": golden}, {"embedding": got})
    assert report.pooled_cosine > 0.998 and report.verdict == "lost"
    assert report.neighbours == pytest.approx(np.mean(nearest(golden) == nearest(got)))


def test_the_pooling_comes_from_the_user_or_the_files_and_else_does_not_decide():
    feed = {"input_ids": np.ones((40, 200), int)}
    golden = {"last_hidden_state": normal(40, 200, 16) + normal(40, 1, 16, seed=2)}
    got = {
        "last_hidden_state": golden["last_hidden_state"] + normal(40, 200, 16, seed=1) * (np.arange(200) == 0)[:, None]
    }
    said = Declared("1_Pooling", "embedding", 16, "cls")
    assert judged(golden, got, "embedding:pooling=mean", feed=feed, declared=said).verdict == "ok"
    assert judged(golden, got, feed=feed, declared=said).verdict == "lost"
    guessed = judged(golden, got, feed=feed)
    assert (guessed.verdict, guessed.rivals[0].option) == ("incomplete", "--task embedding --pooling cls")


def frames(text, names="_|abc"):
    return 8 * np.eye(len(names), dtype=np.float32)[[names.index(char) for char in text.ljust(40, "_")]]


def test_a_ctc_head_is_judged_by_its_words():
    golden, said = (
        np.stack([frames("aa_a|bb|c_|ab")] * 20),
        Declared("config.json", "transcript", 5, None, 0, tuple("_|abc")),
    )
    later, changed = np.stack([frames("__a_aa||b|cc|a_b")] * 20), np.stack([frames("aaaa|bb|c_|ab")] * 20)
    assert judged(golden, later, declared=said).verdict == "ok"
    report = judged(golden, changed, declared=said, labels={None: np.array(["AA, b c ab"] * 20)})
    assert (report.verdict, report.wer, report.accuracy) == ("lost", 1 / 4, 3 / 4)
    unnamed = judged(golden, changed)
    assert (unnamed.task, unnamed.wer) == ("transcript", pytest.approx(1 / 9))


def test_a_decoder_gives_ids_of_any_length_or_text():
    golden, got = np.tile([1, 2, 2, 3, -1], (20, 1)), np.tile([1, 2, 2, 3, 4, 4, 4], (20, 1))
    spelled = judged(
        golden, got, "transcript", spell=lambda ids: "".join(" a b c"[2 * one - 2 : 2 * one] or "s" for one in ids)
    )
    assert (spelled.wer, judged(golden, got, "transcript").wer) == (1 / 4, 3 / 4)
    texts = [np.array([text] * 20, object) for text in ("the cat sat down here", "the hat sat down here")]
    assert judged(*texts).wer == pytest.approx(1 / 5)


@given(st.lists(st.sampled_from("abc"), max_size=7), st.lists(st.sampled_from("abc"), max_size=7))
def test_the_edit_distance_is_that_of_its_definition(first, second):
    @cache
    def distance(a, b):
        if not a or not b:
            return a + b
        return min(
            distance(a - 1, b) + 1, distance(a, b - 1) + 1, distance(a - 1, b - 1) + (first[a - 1] != second[b - 1])
        )

    assert edit_distance(first, second) == distance(len(first), len(second))


@pytest.mark.parametrize(
    "form",
    [lambda x: x, lambda x: np.moveaxis(x, 1, -1), lambda x: x.argmax(1)],
    ids=["channels first", "channels last", "labels"],
)
def test_a_small_class_cannot_vanish_from_a_mask(form):
    classes = np.tile(np.arange(40) // 2, (20, 40, 1))
    classes[:, :2, :2] = 20
    golden = 8 * np.moveaxis(np.eye(21, dtype=np.float32)[classes], -1, 1) + 0.1 * normal(20, 21, 40, 40)
    golden[:, 0, :2, :2] += 7
    got = golden.copy()
    got[:, 20] = np.minimum(got[:, 20], 6)
    report = judged({"mask": form(golden)}, {"mask": form(got)}, "segmentation")
    assert report.verdict == "lost" and report.mean_iou == pytest.approx((19 + 76 / 80) / (20 + 4 / 16))
    assert judged({"mask": form(golden)}, {"mask": form(got)}).verdict != "ok"
    assert judged({"mask": form(golden)}, {"mask": form(np.maximum(golden, 3))}, "segmentation").verdict == "ok"


def test_a_single_mask_has_a_threshold():
    golden = np.tile(np.linspace(0.025, 0.975, 20, dtype=np.float32), (20, 1, 20, 1))
    assert judged(golden, golden * 0.8, "segmentation", head="sigmoid").mean_iou == pytest.approx(7 / 10)
    assert judged(golden, golden * 0.8, "segmentation:threshold=0.01", head="sigmoid").mean_iou == 1


def test_keypoints_are_the_peaks():
    def hill(row, column):
        return np.exp(-((np.arange(32)[:, None] - row) ** 2 + (np.arange(24) - column) ** 2) / 6).astype(np.float32)

    golden = np.tile([hill(5, 5) + 0.97 * hill(25, 15), hill(10, 10)], (30, 1, 1, 1))
    jumped = judged(golden, golden + 0.05 * hill(25, 15), head="other")
    assert (jumped.task, jumped.peaks_kept) == ("keypoints", 0.5) and jumped.verdict != "ok" and jumped.rel_l2 < 0.05
    assert judged(golden, np.roll(golden, 1, -1), "keypoints").verdict == "ok"
    assert judged(golden, np.roll(golden, 1, -1), "keypoints:radius=0.5").peaks_kept == 0
    plateaus = np.minimum(golden, 0.3)  # FP32's own peak is anywhere on them
    assert judged(plateaus, plateaus + 1e-3 * normal(*golden.shape), "keypoints").peaks_kept == 1


def test_readings_that_clearly_disagree_leave_the_verdict_open():
    golden = 4 * normal(200, 6) - 2
    shifted, sound = golden - 3, golden + 0.01 * normal(200, 6, seed=1)
    report = judged({"logits": golden}, {"logits": shifted})
    assert report.verdict == "incomplete" and "--task multilabel" in [one.option for one in report.rivals]
    assert judged({"logits": golden}, {"logits": sound}).verdict == "ok"
    assert judged({"logits": golden}, {"logits": golden[::-1]}).verdict == "lost"
    said = Declared("config.json", "multilabel", 6)
    assert judged({"logits": golden}, {"logits": shifted}, declared=said).verdict == "lost"
    assert (
        judged({"logits": golden}, {"logits": sound}, declared=Declared("config.json", "multilabel", 7)).task
        == "classes"
    )


@pytest.mark.parametrize(
    ("name", "content", "found"),
    [
        (
            "1_Pooling/config.json",
            {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
            ("embedding", "cls"),
        ),
        ("1_Pooling/config.json", {"pooling_mode": "lasttoken"}, ("embedding", "last")),
        ("config.json", {"architectures": ["BertForSequenceClassification"]}, ("classes", None)),
        (
            "config.json",
            {"architectures": ["XForImageClassification"], "problem_type": "multi_label_classification"},
            ("multilabel", None),
        ),
        ("config.json", {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "a"}}, (None, None)),
        ("config.json", {"architectures": ["HubertForCTC"]}, ("transcript", None)),
        ("config.json", ["no", "object"], (None, None)),
    ],
)
def test_the_models_files_name_its_task(tmp_path, name, content, found):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(json.dumps(content))
    declared = read_declared(files_beside(tmp_path / "onnx" / "model.onnx"))
    assert (declared.kind, declared.pooling) == found


@pytest.mark.parametrize(
    ("task", "pooling", "advice"),
    [
        ("boxes", None, "Give one of"),
        ("detections:scor=0.3", None, "It takes: score, nms, iou"),
        ("detections:score=30", None, "from 0 to 1"),
        ("classes", "cls", "is for an embedding"),
        (None, "max", "mean, cls, last"),
    ],
)
def test_a_bad_task_names_the_fix(task, pooling, advice):
    with pytest.raises(InputError, match=advice):
        read_tasks(task, pooling)


def test_a_task_takes_an_output_with_a_colon_and_settings():
    (entry,) = read_tasks("head:0:Multi-Label:threshold=0.3").items()
    assert (entry[0], entry[1].kind, entry[1].settings) == ("head:0", "multilabel", {"threshold": 0.3})


def test_a_metric_over_the_whole_data_set_sees_all_samples_in_order():
    golden, labels = normal(40, 1), np.arange(40) % 2
    got = golden + normal(40, 1, seed=1)

    def auc(scores):
        return np.mean(scores[labels == 1][:, None] > scores[labels == 0])

    def metric(all_outputs, all_labels):
        assert np.array_equal(np.concatenate(all_labels), labels)
        return auc(np.concatenate([outputs["y"][:, 0] for outputs in all_outputs]))

    scores = scores_by_task(golden, got, labels={None: labels}, metric=metric)
    found = [scores.metric(measure, None) for measure in ("golden_metric", "metric")]
    assert found == [auc(golden[:, 0]), auc(got[:, 0])]


def test_weak_signs_of_a_task_still_keep_a_broken_output_from_passing():
    regions = np.zeros((20, 24, 24), int)
    regions[:, :, 12:], regions[:, :3, :3] = 1, 2
    scores = np.moveaxis(np.eye(3, dtype=np.float32)[regions], -1, 1) + 0.01 * normal(20, 3, 24, 24)
    scores[:, 0, :3, :3] += 0.9
    forecast = normal(64, 200) + 290
    for golden, got in (
        (scores, np.minimum(scores, np.float32([9, 9, 0.85])[:, None, None])),
        (forecast, forecast + normal(64, 1, seed=1) * (np.arange(200) == 0)),
    ):
        report = judged(golden, got)
        assert report.rel_l2 < 0.05 and report.verdict == "incomplete"


def test_pictures_and_small_values_are_plain_tensors():
    grey = np.repeat(np.cumsum(normal(20, 1, 16, 16), -1), 3, 1) + 0.01 * np.cumsum(normal(20, 3, 16, 16, seed=1), -1)
    assert judged(grey, grey + 0.02 * normal(20, 3, 16, 16, seed=2), head="other").verdict == "ok"
    small = 1e-3 * np.abs(normal(20, 4))
    assert judged(small, 0 * small, head="other").verdict == "lost"


@settings(max_examples=150, deadline=None)
@given(
    st.lists(st.sampled_from([0, 1, 2, 4, 6, 9, 17]), max_size=3),
    st.sampled_from([None, *READINGS]),
    st.sampled_from(["linear", "other", "softmax", "sigmoid", "selection"]),
    st.sampled_from([np.positive, np.zeros_like, np.int64, lambda x: np.where(x > 5, -np.inf, x), lambda x: x * 1e36]),
)
def test_no_output_is_lost_against_itself_whatever_its_shape_and_task(shape, task, head, form):
    values = form(5 * normal(3, *shape))
    assume(np.isfinite(values).all() or (head != "selection" and task not in ("detections", "embedding")))
    try:
        scores = scores_by_task({"logits": values}, {"logits": values.copy()}, task, head=head)
    except InputError as error:
        assert "shape" in str(error)
    else:
        assert assess(scores, 0.05).verdict != "lost"
