"""The worst samples as a user sees them, and a trace's own scores."""

import base64
import io
import json
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from markdown_it import MarkdownIt
from PIL import Image

import tracer
from reports import stored
from reports.records.examples import Answer, Word
from reports.records.tokens import Continuation, Generation
from reports.text import printable
from tests.support import onnx_models as models
from tests.support import records
from tests.support.onnx_models import Net, run
from tests.support.scoring import Table
from tests.support.task_traces import trace_of
from tests.tracer.metrics.test_answers import LAYOUTS, frames, normal, scene
from tests.tracer.metrics.test_tasks import language_model
from tracer.core.tasks import Declared, Structure
from tracer.metrics.inferring import infer_tasks, read_tasks
from tracer.metrics.outputs import GoldenOutputs, Scorer
from tracer.metrics.views import ViewedSample, listed, png


def changed_words(golden, got, task, declared=None):
    golden, got = (Table(side if isinstance(side, dict) else {"y": side}) for side in (golden, got))
    tasks = infer_tasks(golden, golden, Structure(declared=declared or Declared()), read_tasks(task), None)
    batch, name = golden.load(tuple(range(len(golden)))), next(iter(golden.outputs))
    judge = GoldenOutputs(golden(batch), batch, Scorer(tasks))
    details = judge.judge(got(batch)).outputs[name].details
    sample = ViewedSample(1, got(batch)[name], got(batch), 1, details.array if details.parts else None, str, str, None)
    return [[word.text for word in answer.words if word.is_changed] for answer in judge.view(name, sample)]


@pytest.mark.parametrize("layout", ["anchors last", "final rows"])
def test_a_lost_box_is_marked(layout):
    boxes, scores = scene(2)
    sides = (LAYOUTS[layout](boxes, one) for one in (scores, scores * np.float32([1, 1, 0.1])))
    assert changed_words(*sides, "detections") == [["class 2: 0.90"], []]


@pytest.mark.parametrize(
    ("task", "golden", "got", "marked"),
    [
        ("classes", [[0, 9], [0, 9]], [[0, 9], [9, 0]], [["class 1: 100%"], ["class 0: 100%"]]),
        ("multilabel", [[9, 9], [9, 9]], [[9, 9], [9, -9]], [["class 1: 100%"], ["class 1: 0%"]]),
        ("regression", [[0, 0], [900, 1]], [[0, 0], [909, 2]], [["[1] 1"], ["[1] 2"]]),
        ("ranking", [[1], [2], [3]], [[1], [4], [3]], [["rank 2 of 3"], ["rank 1 of 3"]]),
        ("embedding", [[1, 0], [2, 1], [0, 1]], [[1, 0], [1, 2], [0, 1]], [["0", "2"], ["2", "0"]]),
        (
            "keypoints",
            [[[[1, 0, 0, 0]] * 4]] * 2,
            [[[[0, 0, 0, 1]] * 4]] * 2,
            [["point 0 at 0, 0"], ["point 0 at 3, 0"]],
        ),
    ],
)
def test_each_task_marks_what_changed(task, golden, got, marked):
    assert changed_words(np.float32(golden), np.float32(got), task) == marked


def test_changed_words_are_marked():
    said = Declared("config.json", "transcript", 5, None, 0, tuple("_|abc"))
    golden, got = (np.stack([frames(text)] * 2) for text in ("ab|c|ba", "ab|ca|ba"))
    assert changed_words(golden, got, None, said) == [["c"], ["ca"]]


def test_a_page_shows_masks_on_their_images_only_when_asked_and_stays_small():
    net = Net(0)
    model = net.model(net.conv(net.input("x", normal(20, 3, 260, 260)), 3, 2, 1))
    given = {"target": models.with_weight(model, model.graph.node[0].name, np.negative), "task": "segmentation"}
    report = tracer.trace(model, net.data, examples=20, **given)
    assert len(report.examples) == 20 and 1e6 < len(report.to_html()) < 5e6
    assert stored.from_json(report.to_json()).examples == report.examples
    worst = report.examples[0]
    image, overlay = (
        np.array(Image.open(io.BytesIO(base64.b64decode(one))).convert(mode))
        for one, mode in ((worst.image, "RGB"), (worst.target.overlay, "RGBA"))
    )
    ours, theirs = (run(one, {"x": net.data["x"][[worst.sample]]})[0].argmax(1) for one in (model, given["target"]))
    assert image.shape == (256, 256, 3)
    assert np.mean(overlay[..., 3] == 230) == pytest.approx(np.mean(ours != theirs), abs=0.01)
    assert "data:image" not in tracer.trace(model, net.data, samples=2, **given).to_html()


def test_twenty_long_texts_or_crowded_images_stay_small():
    """A context of 8,192 tokens, and the 300 boxes that a detector commonly keeps."""
    tokens, boxes = trace_of("tokens"), trace_of("detections")
    long = replace(tokens.examples[0], losses_by_position=tuple(np.abs(normal(8192)).tolist()))
    page = replace(tokens, examples=(long,) * 20).to_html()
    assert len(page.encode()) < 5e6 and f"position {np.argmax(long.losses_by_position)}:" in page
    first, noise = boxes.examples[0], png(np.random.default_rng(0).integers(32, size=(256, 256, 3)) * 8)
    markings = first.golden.markings * 100
    crowd = Answer(words=listed((one.label, one.is_changed) for one in markings), markings=markings)
    crowded = replace(first, golden=crowd, target=crowd, image=noise)
    assert len(replace(boxes, examples=(crowded,) * 20).to_html().encode()) < 5e6


@pytest.mark.parametrize("name", records.AWKWARD_NAMES)
def test_text_and_file_names_in_examples_stay_text_in_every_form(name):
    report = trace_of("detections")
    first = report.examples[0]
    marking = replace(first.golden.markings[0], label=name)
    answer = Answer(words=(Word(name, True), Word(name)), markings=(marking,))
    written = Continuation(text=name, tokens=1, ending="stop")
    clip = Generation(sample=0, prompt=f"{name}.wav", expected=written, got=written)
    example = replace(first, output=name, text=name, golden=answer, target=answer)
    shown = replace(report, examples=(example,), generations=(clip,), is_text_private=False)
    terminal, markdown, page = str(shown), shown.to_markdown(), shown.to_html()
    assert all(char.isprintable() or char == "\n" for text in (terminal, markdown, page) for char in text)
    assert "".join(terminal.split()).count("".join(printable(name).split())) >= 7
    for text in (MarkdownIt("commonmark").enable("table").render(markdown), page):
        parsed = Parsed(text)
        assert "".join(parsed.text).count(printable(name)) >= 7
        assert not {"img", "em", "a"} & set(parsed.tags) and parsed.tags.count("script") == 2 * (text is page)


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(page)

    def handle_starttag(self, name, attributes):
        self.tags.append(name)

    def handle_data(self, data):
        self.text.append(data)


def test_saved_reports_quote_tokens_only_when_asked():
    model, data = language_model()
    private, quoting = (tracer.trace(model, data, target=models.four_bit(model), examples=count) for count in (0, 2))
    context = private.worst_tokens[0].context[-12:]
    assert context in str(private) and quoting.examples[0].losses_by_position
    for form in ("to_json", "to_html"):
        assert context not in getattr(private, form)() and context in getattr(quoting, form)()
    assert "FP32 predicts" in quoting.to_markdown() and "FP32 predicts" not in private.to_markdown()


def test_a_trace_gives_both_scores_against_the_labels_and_by_a_metric():
    net = Net(0)
    model = net.model(net.dense(net.input("x", net.normal(64, 16)), 16, 4, "logits"))
    target, labels = models.four_bit(model), np.arange(64) % 4

    def recall(all_outputs, all_labels):
        chosen = np.concatenate([outputs["logits_out"] for outputs in all_outputs]).argmax(1)
        return np.mean(chosen[np.concatenate(all_labels) == 0] == 0)

    report = tracer.trace(model, net.data, target=target, labels=labels, metric=recall)
    hits = [run(one, net.data)[0].argmax(1) == labels for one in (model, target)]
    accuracy, metric = json.loads(report.to_json())["own_scores"]
    assert [accuracy["golden"], accuracy["value"]] == [one.mean() for one in hits]
    assert [metric["golden"], metric["value"]] == [one[labels == 0].mean() for one in hits]
    assert accuracy["drop_low"] < accuracy["golden"] - accuracy["value"] < accuracy["drop_high"]
    assert "Your metric" in str(report)


def test_the_ground_of_a_ranking_says_how_many_rankings_its_samples_make():
    assert "on 6 samples in 1 ranking." in " ".join(str(trace_of("ranking")).split())


def test_a_text_of_line_breaks_is_shown():
    sides = {
        name: Continuation(text=text, tokens=2, ending="stop") for name, text in (("expected", "\n\n"), ("got", "a"))
    }
    assert "FP32      ‖\\n\\n" in str(
        replace(trace_of("tokens"), generations=(Generation(sample=0, prompt="", parts_at=0, **sides),))
    )
