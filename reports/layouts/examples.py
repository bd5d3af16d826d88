"""The worst samples, with FP32's answer beside the target's."""

import math
from collections.abc import Sequence

from reports.document import Block, Card, Chart, Facts, Inline, Mark, Name, Pictures, Series, Span
from reports.layouts.parts import quiet, section
from reports.records.examples import Answer, Example
from reports.text import MEASURE_NAMES, error
from reports.view import View

_SIDES = ("FP32", "target")
_MOST_STEMS = 256


def examples(found: Sequence[Example], view: View) -> Block:
    shown = found[: view.most(None, markdown=20)]
    key = "What differs is red" + ("." if view.is_page else " and in «guillemets».")
    return section("Worst samples", quiet(key if shown else ""), *(_card(one, view) for one in shown))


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
    """A page marks a change in bold as well as in colour, and the other forms need a sign for it."""
    parts: list[Inline] = []
    for word in answer.words:
        parts += [Span(word.text if view.is_page else f"«{word.text}»", "bad") if word.is_changed else word.text, " "]
    return tuple(parts[:-1]) or Span("nothing", "quiet")
