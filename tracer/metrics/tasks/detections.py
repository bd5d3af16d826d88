"""The answer is the boxes that are left after a threshold and NMS, from a raw head, from queries or as final rows.

The smooth loss of a raw head is the error of the scores and boxes of its candidates, weighted by their scores.
"""

from dataclasses import replace

import numpy as np

from reports.records.examples import Answer, Marking
from tracer.core.protocols import Arrays
from tracer.core.tasks import Task
from tracer.metrics.box_layouts import candidates, find_layout, is_final_rows, row_axis
from tracer.metrics.boxes import TIE, Boxes, match_boxes, overlap, suppressed
from tracer.metrics.limits import Limit, guard, on_answers, on_error
from tracer.metrics.losses import Losses, one_less
from tracer.metrics.probing import ProbedOutput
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

_MATCHED, _MATCHED_FLOOR = 0.95, 0.85
_BOX_IOU = 0.9
_BOX_ERROR = 0.15  # the smooth loss at which about that share is matched
_UNMATCHED = 0.05  # that of final rows, where a box that has moved counts in part
_OTHER_COLUMNS = 0.1  # the rel-L2 of what a box carries beside its score, such as keypoints or a mask's coefficients
_QUERY_SCORE = 0.5  # as Hugging Face's pipeline; a softmax over queries is surer than a raw head


class Detections(Reading):
    main = "matched"
    measures = ("box_iou", "box_extras_rel_l2", "worst_class")
    columns = ("pairs", "misfit", "other_error", "other_power")
    defaults = {"score": None, "nms": 0.45, "iou": 0.5}  # noqa: RUF012

    def __init__(self, golden: GoldenOutput, task: Task) -> None:
        super().__init__(golden, task)
        self._candidates = candidates(golden.outputs, golden.name, task)
        self.found = [self.decode(image) for image in self._candidates]

    @classmethod
    def clue(cls, output: ProbedOutput) -> Clue | None:
        if output.head == "selection" and output.rank:
            return Clue(Likelihood.CERTAIN, "its rows are picked by their scores")
        if is_final_rows(output):
            return Clue(Likelihood.CERTAIN, "it is part of a table of boxes with their scores")
        if (found := find_layout(output, is_asked=False)) is None:
            return None
        if found[0].boxes != output.name:
            return Clue(Likelihood.CERTAIN, f"it holds class scores for the boxes in {found[0].boxes}")
        return Clue(Likelihood.CERTAIN, "it holds many boxes with scores, most of them near 0")

    @classmethod
    def fit(cls, output: ProbedOutput, settings: Settings) -> Task | None:
        if not output.rank:
            return None
        is_final = output.head == "selection" or is_final_rows(output)
        layout, axis = (None if is_final else find_layout(output, is_asked=True)) or (None, row_axis(output))
        # The model's own NMS has a threshold already.
        usual = 0 if output.head == "selection" else _QUERY_SCORE if layout and not layout.needs_nms else 0.25
        own = {name: settings[name] for name in cls.defaults}
        own["score"] = usual if own["score"] is None else own["score"]
        task = Task("detections", measure="unmatched", limit=_UNMATCHED, axis=axis, layout=layout, settings=own)
        return replace(task, measure="box_error", limit=_BOX_ERROR) if layout else task

    @classmethod
    def limits(cls, task: Task, tolerance: float) -> list[Limit]:
        return [
            on_answers("matched", _MATCHED, _MATCHED_FLOOR, tolerance),
            guard(on_answers("box_iou", _BOX_IOU, _BOX_IOU, tolerance)),
            guard(on_answers("worst_class", WORST_CLASS, WORST_CLASS, tolerance)),
            guard(on_error("box_extras_rel_l2", _OTHER_COLUMNS, tolerance)),
        ]

    def decode(self, image: Boxes) -> Boxes:
        """Returns the boxes that are found, and those just under the threshold, which can stand in for a tie."""
        likely = image[image.scores >= (1 - TIE) * self.task.settings["score"]]
        return (
            suppressed(likely, self.task.settings["nms"]) if self.task.layout and self.task.layout.needs_nms else likely
        )

    def compare(self, got: np.ndarray, outputs: Arrays, rows: np.ndarray) -> np.ndarray | None:
        layout, threshold = self.task.layout, self.task.settings["score"]
        assert layout is not None
        boxes = outputs.get(layout.boxes)
        if boxes is None or boxes.shape != self.golden.outputs[layout.boxes].shape or not np.isfinite(boxes).all():
            rows["answers"] = rows["changed"] = rows["loss"] = rows["weight"] = 1
            return None
        counts = np.zeros((3, len(self.found), len(layout.classes)))
        for at, (ours, image) in enumerate(
            zip(self.found, candidates(outputs, self.golden.name, self.task), strict=True)
        ):
            row, theirs = rows[at * len(rows) // len(self.found)], self.decode(image)
            first, second = match_boxes(ours, theirs, threshold, self.task.settings["iou"])
            lost, new = (
                np.setdiff1d(np.flatnonzero(side.scores >= threshold), paired)
                for side, paired in ((ours, first), (theirs, second))
            )
            row["answers"] += 2 * len(first) + len(lost) + len(new)
            row["changed"] += len(lost) + len(new)
            row["pairs"] += len(first)
            row["misfit"] += np.sum(1 - overlap(ours.corners[first], theirs.corners[second]))
            row["other_error"] += np.sum((ours.extras[first] - theirs.extras[second]) ** 2)
            row["other_power"] += np.sum(ours.extras[first] ** 2)
            loss, weight = _smooth_loss(self._candidates[at], image, threshold)
            row["loss"] += loss
            row["weight"] += weight
            for side, classes in enumerate((ours.classes[first], ours.classes[lost], theirs.classes[new])):
                counts[side, at] = np.bincount(classes, minlength=len(layout.classes))
        return class_overlaps(counts[0] + counts[1], counts[0], counts.sum(0))

    def view(self, sample: ViewedSample) -> Answers:
        theirs = self.decode(candidates(sample.outputs, self.golden.name, self.task)[sample.at])
        return view_boxes(self.found[sample.at], theirs, self.task, sample.image_size)

    @classmethod
    def losses(cls, task: Task, measure: str, rows: np.ndarray, details: np.ndarray | None) -> Losses | None:
        if measure == "box_iou":
            return Losses(rows["misfit"], rows["pairs"], one_less)
        if measure == "box_extras_rel_l2":
            return Losses(rows["other_error"], rows["other_power"], np.sqrt)
        return super().losses(task, measure, rows, details)


def _smooth_loss(ours: Boxes, theirs: Boxes, threshold: float) -> tuple[float, float]:
    """Returns the squared error and its weight. A score counts less and less as it falls under the threshold."""
    scores = np.maximum(ours.scores, theirs.scores)
    near = np.flatnonzero(scores > threshold / 20)
    relevance = np.minimum(scores[near] / max(threshold, 1e-9), 1) ** 2
    errors = np.max((ours.class_scores[near] - theirs.class_scores[near]) ** 2, 1, initial=0)
    errors += (
        np.minimum(ours.scores, theirs.scores)[near] * (1 - overlap(ours.corners[near], theirs.corners[near]))
    ) ** 2
    golden = ours.scores[near]
    return float(relevance @ errors), float(golden**2 @ np.minimum(golden / max(threshold, 1e-9), 1) ** 2) + 0.1


def view_boxes(ours: Boxes, theirs: Boxes, task: Task, image_size: tuple[int, int] | None) -> Answers:
    """A box counts as changed if it has no partner, or one that it overlaps by far less than is allowed on average."""
    threshold = task.settings["score"]
    ours, theirs = (side[side.scores >= (1 - TIE) * threshold] for side in (ours, theirs))
    pairs = match_boxes(ours, theirs, threshold, task.settings["iou"])
    overlaps = overlap(ours.corners[pairs[0]], theirs.corners[pairs[1]])
    furthest = max(float(side.corners.max(initial=0)) for side in (ours, theirs))
    height, width = (1, 1) if furthest <= 2 else image_size or (furthest, furthest)  # else they are in pixels

    def shown(boxes: Boxes, paired: np.ndarray) -> Answer:
        markings = []
        found = np.union1d(np.flatnonzero(boxes.scores >= threshold), paired)
        for at in found[np.argsort(-boxes.scores[found], kind="stable")].tolist():
            left, top, right, bottom = (boxes.corners[at] / [width, height, width, height]).tolist()
            label = f"{class_name(task, int(boxes.classes[at]))}: {boxes.scores[at]:.2f}"
            fit = float(overlaps[paired == at].sum())  # 0 without a partner
            is_changed = fit < 2 * _BOX_IOU - 1
            label += f" (IoU {fit:.2f})" if is_changed and fit else ""
            markings.append(Marking(left=left, top=top, right=right, bottom=bottom, label=label, is_changed=is_changed))
        return Answer(words=listed((one.label, one.is_changed) for one in markings), markings=tuple(markings))

    return shown(ours, pairs[0]), shown(theirs, pairs[1])
