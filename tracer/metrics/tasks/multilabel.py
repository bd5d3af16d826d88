"""The answer is the set of labels over a threshold. The smooth loss is the error of their probabilities."""

import numpy as np

from reports.records.examples import Answer
from tracer.core.protocols import Arrays
from tracer.core.tasks import Task
from tracer.metrics.distributions import sigmoid
from tracer.metrics.limits import Limit, guard, on_answers
from tracer.metrics.probing import SCORE_NAMES, ProbedOutput
from tracer.metrics.tasks.reading import (
    WORST_CLASS,
    Clue,
    GoldenOutput,
    Likelihood,
    Reading,
    Settings,
    class_overlaps,
)
from tracer.metrics.views import Answers, ViewedSample, class_name, listed

_F1, _F1_FLOOR = 0.95, 0.85
_PROBABILITY_ERROR = 0.18  # the smooth loss at which about that F1 is lost
_DECIDED = 0.25  # a trained head's probabilities are at least this far from a half, on average


class Multilabel(Reading):
    main = "label_f1"
    measures = ("worst_class",)
    defaults = {"threshold": 0.5}  # noqa: RUF012

    def __init__(self, golden: GoldenOutput, task: Task) -> None:
        super().__init__(golden, task)
        self._probabilities = self._decode(golden.values)
        self._chosen = self._probabilities > task.settings["threshold"]

    @classmethod
    def clue(cls, output: ProbedOutput) -> Clue | None:
        if not output.is_regular or not 1 <= output.rank <= 3 or output.head not in ("sigmoid", "linear", "other"):
            return None
        values = np.concatenate([value.ravel() for value in output.values])
        is_sigmoid = _is_sigmoid(output)
        if not is_sigmoid and (output.head != "linear" or output.rank == 3):
            return None
        chances = values if is_sigmoid else sigmoid(values)
        is_decided = np.mean(np.abs(chances - 0.5)) >= _DECIDED and chances.min() < 0.5
        # Any small positive values lie from 0 to 1, so without a sigmoid some must be near 1.
        is_marked = is_decided and (output.head == "sigmoid" or chances.max() > 0.5 + _DECIDED)
        if is_sigmoid and output.rank <= 2 and (is_marked or output.is_named(SCORE_NAMES)):
            return Clue(Likelihood.LIKELY, "it holds a probability for each label")
        if is_decided and output.rank <= 2 and (output.is_named(SCORE_NAMES) or values.size == len(output.values)):
            return Clue(Likelihood.PLAUSIBLE, "its scores lie far to either side of 0")
        return Clue(Likelihood.POSSIBLE, "its scores may have a threshold") if is_decided or is_sigmoid else None

    @classmethod
    def fit(cls, output: ProbedOutput, settings: Settings) -> Task | None:
        if not output.is_float:
            return None
        return Task(
            "multilabel",
            measure="label_error",
            limit=_PROBABILITY_ERROR,
            is_probabilities=_is_sigmoid(output),
            settings=settings,
        )

    @classmethod
    def limits(cls, task: Task, tolerance: float) -> list[Limit]:
        vanishing = guard(on_answers("worst_class", WORST_CLASS, WORST_CLASS, tolerance))
        return [on_answers("label_f1", _F1, _F1_FLOOR, tolerance), vanishing]

    def _decode(self, values: np.ndarray) -> np.ndarray:
        """Returns the probabilities as [rows, positions, labels], with 0 at padding."""
        chances = values if self.task.is_probabilities else sigmoid(values)
        chances = chances if self.golden.kept is None else chances * self.golden.kept
        return chances.reshape(len(self.golden.samples), -1, values.shape[-1] if values.ndim > 1 else 1)

    def compare(self, got: np.ndarray, outputs: Arrays, rows: np.ndarray) -> np.ndarray:
        ours, theirs, fold = self._probabilities, self._decode(got), self.golden.fold
        wanted, chosen = self._chosen, theirs > self.task.settings["threshold"]
        rows["answers"], rows["changed"] = fold(wanted) + fold(chosen), fold(wanted != chosen)
        rows["loss"], rows["weight"] = fold((ours - theirs) ** 2), np.maximum(fold(wanted), 1)
        labels = self.golden.labels
        if labels is not None and labels.size == wanted.size and np.isin(labels, (0, 1)).all():
            truth = labels.reshape(wanted.shape) > 0
            rows["labelled"], rows["right_golden"] = wanted[0].size, fold(wanted == truth)
            rows["right"] = fold(chosen == truth)
        return class_overlaps(wanted.sum(1), (wanted & chosen).sum(1), (wanted | chosen).sum(1))

    def view(self, sample: ViewedSample) -> Answers:
        ours, theirs = self._probabilities[sample.at].max(0), self._decode(sample.got)[sample.at].max(0)
        wanted, chosen = (side > self.task.settings["threshold"] for side in (ours, theirs))
        shown = np.flatnonzero(wanted | chosen).tolist() or [int(np.abs(ours - theirs).argmax())]
        first, second = (
            Answer(
                words=listed((f"{class_name(self.task, at)}: {side[at]:.0%}", wanted[at] != chosen[at]) for at in shown)
            )
            for side in (ours, theirs)
        )
        return first, second


def _is_sigmoid(output: ProbedOutput) -> bool:
    return output.is_within_0_and_1 and output.head != "linear"
