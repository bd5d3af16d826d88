"""The worst samples, with FP32's answer beside the target's."""

import math
import re
from collections.abc import Sequence
from itertools import groupby

from reports.document import Block, Card, Chart, Facts, Inline, Mark, More, Name, Pictures, Series, Span
from reports.layouts.parts import and_more, more, quiet, section, sentences
from reports.layouts.tokens import TOKEN_IDS
from reports.records.examples import Answer, Example, Word
from reports.records.measures import TaskKind
from reports.text import MEASURE_NAMES, error
from reports.view import View

_SIDES = ("FP32", "target")
_MOST_STEMS = 256
_TOKEN_ID = re.compile(r"\[(token )?\d+\]")
_IDS = {
    "tokens": TOKEN_IDS,
    "transcript": "The numbers in brackets are token ids. To see words, put the model's vocab.json beside it.",
}
_MASKS = "On the image, every class but the first has a colour."
_VALUES = "These are the values that differ most, each after its index."
_KEYS: dict[TaskKind, str] = {
    "classes": "These are the top classes, with their probabilities.",
    "multilabel": "These are the labels that either model chose, with their probabilities.",
    "regression": _VALUES,
    "ranking": "This is each sample's place among those that it is ranked with.",
    "embedding": "These are each sample's nearest neighbours, the nearest first.",
    "tokens": "These are the likeliest next tokens, at the position where the models differ most.",
    "transcript": "These are the two texts.",
    "segmentation": "This is each class's share of the image.",
    "detections": "These are the boxes, with their scores.",
    "keypoints": "These are the peaks of the heatmaps.",
    "tensor": _VALUES,
}


def examples(found: Sequence[Example], view: View) -> Block:
    shown = found[: view.most(None, markdown=20)]
    key = "What differs is red" + ("." if view.is_page else " and in «guillemets».")
    has_masks = view.is_page and any(one.golden.overlay for one in shown)
    caption = sentences(*dict.fromkeys(map(_key, shown)), _MASKS if has_masks else "", key) if shown else ""
    cards = (_card(one, view) for one in shown)
    return section("Worst samples", quiet(caption), *cards, more(len(found) - len(shown), "sample", view))


def _key(example: Example) -> str:
    """Says what the task's answers are."""
    has_ids = any(_TOKEN_ID.search(word.text) for word in example.golden.words)
    return sentences(_KEYS[example.task], _IDS.get(example.task, "") if has_ids else "")


def _card(example: Example, view: View) -> Block:
    answers = list(zip(_SIDES, (example.golden, example.target), strict=True))
    lines: list[tuple[Inline, Inline]] = [("input", example.text)] if example.text else []
    lines += [(side, _words(answer, view)) for side, answer in answers]
    loss = "broken" if example.loss is None else f"{MEASURE_NAMES[example.measure]} {error(example.loss)}"
    has_picture = example.image or any(answer.markings or answer.overlay for _, answer in answers)
    marks = _peaks(example.losses_by_position)
    return Card(
        (f"Sample {example.sample}, ", Name(example.output), f": {loss}"),
        [
            Pictures(example.image, example.aspect, answers) if has_picture else None,
            Facts(lines),
            Chart([Series("KL", "stem", marks)], "position", "KL", x_range=(0, len(example.losses_by_position)))
            if marks
            else None,
        ],
    )


def _peaks(losses: Sequence[float]) -> list[Mark]:
    """A long text has more positions than a chart has room for, so each stretch shows its worst."""
    step = math.ceil(len(losses) / _MOST_STEMS) or 1
    stretches = (range(len(losses))[start : start + step] for start in range(0, len(losses), step))
    worst = (max(stretch, key=losses.__getitem__) for stretch in stretches)
    return [Mark(at, losses[at], f"position {at}: {error(losses[at])}") for at in worst if losses[at] > 0]


def _words(answer: Answer, view: View) -> Inline:
    first = _spaced([_word(word, view) for word in answer.words if not word.is_spare], " ")
    spare = [word for word in answer.words if word.is_spare]
    if not spare:
        return first or Span("nothing", "quiet")
    ending = and_more(f"{len(spare):,} more", view)
    if view.is_page:
        return *first, " · ", More(ending, _packed(spare))
    if view.is_brief or view.form == "markdown":
        return *first, " · ", ending
    return *first, " · ", *_spaced([_word(word, view) for word in spare], " · ")


def _word(word: Word, view: View) -> Inline:
    """A page marks a change in bold as well as in colour, and the other forms need a sign for it."""
    if view.is_page:
        return Span(word.text, "bad" if word.is_changed else "whole")
    return Span(f"«{word.text}»", "bad") if word.is_changed else word.text


def _packed(words: Sequence[Word]) -> Inline:
    """Neighbours of one colour share an element, since a crowded image has hundreds of boxes."""
    runs = groupby(words, key=lambda word: word.is_changed)
    return _spaced(
        [Span(" · ".join(one.text for one in run), "bad" if changed else "") for changed, run in runs], " · "
    )


def _spaced(parts: Sequence[Inline], gap: str) -> tuple[Inline, ...]:
    return tuple(one for part in parts for one in (gap, part))[1:]
