"""The answer is each class's mask. The smooth loss is a soft Dice distance, in which each class counts alike."""

import numpy as np

from reports.records.examples import Answer
from tracer.core.protocols import Arrays
from tracer.core.tasks import Task
from tracer.metrics.distributions import Distributions, probabilities, sigmoid
from tracer.metrics.limits import Limit, guard, on_answers
from tracer.metrics.probing import SCORE_NAMES, ProbedOutput
from tracer.metrics.tasks.keypoints import Keypoints
from tracer.metrics.tasks.reading import (
    WORST_CLASS,
    Clue,
    GoldenOutput,
    Likelihood,
    Reading,
    Settings,
    class_overlaps,
)
from tracer.metrics.views import Answers, ViewedSample, class_name, listed, png

_IOU, _IOU_FLOOR = 0.93, 0.8
_MASK_ERROR = 0.18  # the smooth loss at which about that IoU is lost
_SPECK = 0.01  # of an image; a smaller mask is mostly edge, and counts in step with its size
_SMALLEST_SIDE, _MOST_CLASSES = 8, 256
_NAMES = "mask|seg|matte|alpha"
_COHERENT = 0.4  # of the way from chance to always, that neighbouring pixels have one class in a real mask
_TOGETHER = 0.7  # of the variance of all channels, that their mean has in a picture
_DECIDED = 0.8  # the top probability of a trained head's typical pixel is at least this
_COLOURS = np.array(
    [(90, 90, 255, 140), (40, 220, 140, 140), (255, 210, 40, 140), (40, 200, 255, 140), (200, 120, 255, 140)]
)
_CHANGED = np.array([255, 40, 40, 230])


class Segmentation(Reading):
    main = "mean_iou"
    measures = ("worst_class",)
    defaults = {"threshold": 0.5}  # noqa: RUF012

    def __init__(self, golden: GoldenOutput, task: Task) -> None:
        super().__init__(golden, task)
        self.masks, self._chances = decode(golden.values, task)
        self._distributions = None
        if golden.for_any_goal and self._chances is not None and self._chances.shape[2] > 1:
            self._distributions = Distributions(golden.values, task, len(golden.samples), None, None)

    @classmethod
    def clue(cls, output: ProbedOutput) -> Clue | None:
        if output.rank not in (3, 4, 5) or output.model.token_ids is not None or output.is_text:
            return None
        if (output.is_float and not output.is_regular) or (task := cls.fit(output, cls.defaults)) is None:
            return None
        is_named = output.is_named(_NAMES)
        if output.is_float and (output.shape[task.axis] if output.rank > 3 else 1) > _MOST_CLASSES:
            return None
        if output.rank == 3 and output.is_float and not is_named:
            return None
        maps, chances = decode(output.values[0], task)
        if min(maps.shape[-2:]) < _SMALLEST_SIDE:
            return None
        if chances is None:
            is_map = is_named or (output.values[0].dtype.itemsize > 1 and _is_coherent(maps))
            return Clue(Likelihood.LIKELY, "it is a map of classes") if is_map else None
        if chances.shape[2] > 1 and task.is_probabilities:
            return Clue(Likelihood.CERTAIN, "it holds probabilities for each pixel")
        is_decided = np.median(np.maximum(chances.max(2), 1 - chances.sum(2))) >= _DECIDED
        if is_named or output.is_named(SCORE_NAMES) or (output.head == "sigmoid" and is_decided):
            return Clue(Likelihood.LIKELY, "it holds scores for each pixel")
        if (peaks := Keypoints.clue(output)) and peaks.likelihood >= Likelihood.LIKELY:
            return None
        if _is_picture(output.table(task.axis)) or not any(_is_coherent(decode(one, task)[0]) for one in output.values):
            return None
        is_likely = is_decided and chances.shape[2] > 1
        return Clue(Likelihood.LIKELY if is_likely else Likelihood.PLAUSIBLE, "its top classes form regions")

    @classmethod
    def fit(cls, output: ProbedOutput, settings: Settings) -> Task | None:
        if output.rank < 3 or not output.values[0].size:
            return None
        axis = output.channel_axis
        is_one_map = output.rank == 3 or output.shape[axis] == 1
        return Task(
            "segmentation",
            measure="mask_error",
            limit=_MASK_ERROR,
            axis=axis,
            is_probabilities=output.is_within_0_and_1 if is_one_map else output.sums_to_one(axis),
            settings=settings,
        )

    @classmethod
    def limits(cls, task: Task, tolerance: float) -> list[Limit]:
        vanishing = guard(on_answers("worst_class", WORST_CLASS, WORST_CLASS, tolerance))
        return [on_answers("mean_iou", _IOU, _IOU_FLOOR, tolerance), vanishing]

    def compare(self, got: np.ndarray, outputs: Arrays, rows: np.ndarray) -> np.ndarray:
        masks, chances = decode(got, self.task)
        ours, theirs = (side.reshape(len(side), -1) for side in (self.masks, masks))
        if self._chances is None:  # labels may be any numbers
            ours, theirs = (np.clip(side, -1, 2**16).astype(np.int64) + 1 for side in (ours, theirs))
        is_binary = self._chances is not None and self._chances.shape[2] == 1
        width = int(max(ours.max(), theirs.max())) + 1 if self._chances is None else self._chances.shape[2]

        def areas(maps: np.ndarray, where: np.ndarray | None = None) -> np.ndarray:
            if is_binary:  # The background of a single mask is no answer.
                return np.array([[np.count_nonzero(row)] for row in (maps if where is None else maps & where)])
            parts = maps if where is None else (row[chosen] for row, chosen in zip(maps, where, strict=True))
            return np.stack([np.bincount(part, minlength=width) for part in parts])

        wanted, both = areas(ours), areas(ours, ours == theirs)
        either = wanted + areas(theirs) - both
        weights = np.minimum(either / (_SPECK * ours.shape[1]), 1)
        missed = 1 - both / np.maximum(either, 1)
        rows["answers"], rows["changed"] = self.golden.fold(weights), self.golden.fold(weights * missed)
        if chances is None or self._chances is None:
            distances = weights * missed
        else:
            errors = _squares_by_class(chances - self._chances)
            distances = errors / np.maximum(either, _SPECK * ours.shape[1])
        rows["loss"], rows["weight"] = self.golden.fold(distances), np.maximum(rows["answers"], 1)
        if self._distributions is not None:
            self._distributions.count(got, rows)
        return class_overlaps(wanted, both, either)

    def view(self, sample: ViewedSample) -> Answers:
        """Shows each class in a colour, with the pixels that differ in red on the run's side."""
        ours, theirs = (masks[sample.at].astype(np.int64) for masks in (self.masks, decode(sample.got, self.task)[0]))
        classes = np.union1d(ours, theirs).tolist()
        areas = [[float(np.mean(side == one)) for one in classes] for side in (ours, theirs)]
        has_changed = [np.sum((ours == one) != (theirs == one)) > (1 - _IOU) * np.sum(ours == one) for one in classes]
        answers = []
        for masks, shares in zip((ours, theirs), areas, strict=True):
            colours = np.where((masks == 0)[..., None], 0, _COLOURS[masks % len(_COLOURS)])
            colours = np.where((masks != ours)[..., None], _CHANGED, colours)
            words = listed(
                (f"{class_name(self.task, one)}: {share:.1%}", changed)
                for one, share, changed in zip(classes, shares, has_changed, strict=True)
            )
            # Of a volume, the slice that differs most is shown.
            flat = (
                colours
                if masks.ndim == 2
                else colours[int(np.argmax((ours != theirs).sum((1, 2))))]
                if masks.ndim == 3
                else None
            )
            answers.append(Answer(words=words, overlay=None if flat is None else png(flat)))
        return answers[0], answers[1]


def decode(values: np.ndarray, task: Task) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns each pixel's class, and for scores the probabilities as [images, pixels, classes]."""
    if values.dtype.kind != "f":
        return values, None
    scores = values[..., None] if values.ndim == 3 else np.moveaxis(values, task.axis, -1)
    if scores.shape[-1] == 1:
        chances = scores if task.is_probabilities else sigmoid(scores)
        masks = (chances[..., 0] > task.settings["threshold"]).view(np.uint8)
    else:
        chances, masks = scores if task.is_probabilities else probabilities(scores), scores.argmax(-1)
    return masks, chances.reshape(len(chances), -1, chances.shape[-1])


def _squares_by_class(differences: np.ndarray) -> np.ndarray:
    """Sums over the pixels of [images, pixels, classes]."""
    if differences.shape[2] == 1 and differences.dtype == np.float32:  # a dot product is much quicker
        return np.vecdot(differences[..., 0], differences[..., 0])[:, None]
    return np.square(differences).sum(1, np.float64)


def _is_picture(pixels: np.ndarray) -> bool:
    """The colours of a picture rise and fall together, and the scores of classes do not."""
    centred = pixels - pixels.mean(0)
    return pixels.shape[1] > 1 and bool(np.var(centred.mean(1)) > _TOGETHER * np.var(centred))


def _is_coherent(masks: np.ndarray) -> bool:
    _, counts = np.unique(masks, return_counts=True)
    chance = float(np.sum((counts / masks.size) ** 2))
    return chance < 1 and np.mean(masks[..., 1:] == masks[..., :-1]) - chance >= _COHERENT * (1 - chance)
