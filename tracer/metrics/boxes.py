"""Boxes of one image: their overlap, non-maximum suppression, and the pairing of two runs' boxes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

TIE = 0.1  # a score under the threshold by less than this share of it is a tie, which any noise decides
_MOST_CANDIDATES = 3000  # that go into NMS; only a ruined model has more over a threshold
_MOST_BOXES = 300


@dataclass(frozen=True)
class Boxes:
    corners: np.ndarray  # [boxes, 4]
    class_scores: np.ndarray  # [boxes, classes]
    extras: np.ndarray  # any other columns

    @cached_property
    def scores(self) -> np.ndarray:
        return self.class_scores.max(1)

    @cached_property
    def classes(self) -> np.ndarray:
        return self.class_scores.argmax(1)

    def __getitem__(self, chosen: np.ndarray) -> "Boxes":
        return Boxes(self.corners[chosen], self.class_scores[chosen], self.extras[chosen])


def overlap(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the intersection over union of boxes that broadcast. Equal boxes have 1, even without an area."""
    first, second = first.astype(np.float64), second.astype(np.float64)
    sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    shared = np.prod(np.maximum(sides, 0), -1)
    areas = [np.prod(np.maximum(box[..., 2:] - box[..., :2], 0), -1) for box in (first, second)]
    return np.where((first == second).all(-1), 1, shared / np.maximum(areas[0] + areas[1] - shared, 1e-300))


def suppressed(boxes: Boxes, most_overlap: float) -> Boxes:
    """Returns what greedy NMS keeps within each class."""
    left, kept = np.argsort(-boxes.scores, kind="stable")[:_MOST_CANDIDATES], list[int]()
    while len(left) and len(kept) < _MOST_BOXES:
        best, left = left[0], left[1:]
        kept.append(best)
        is_near = overlap(boxes.corners[best], boxes.corners[left]) > most_overlap
        left = left[~is_near | (boxes.classes[left] != boxes.classes[best])]
    return boxes[np.array(kept, int)]


def match_boxes(ours: Boxes, theirs: Boxes, threshold: float, least_overlap: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the pairs of one class that overlap enough, and of which at least one box is over the threshold."""
    overlaps = overlap(ours.corners[:, None], theirs.corners[None])
    allowed = (overlaps >= least_overlap) & (ours.classes[:, None] == theirs.classes)
    return pair_nearest(1 - overlaps, allowed & (np.maximum(ours.scores[:, None], theirs.scores) >= threshold))


def pair_nearest(distances: np.ndarray, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows and the columns of pairs. The nearest go first, and nothing is used twice."""
    pairs: dict[int, int] = {}
    taken: set[int] = set()
    for row, other in np.argwhere(allowed)[np.argsort(distances[allowed], kind="stable")].tolist():
        if row not in pairs and other not in taken:
            pairs[row] = other
            taken.add(other)
    return np.array(list(pairs), int), np.array(list(pairs.values()), int)
