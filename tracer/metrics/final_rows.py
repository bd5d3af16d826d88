"""Pairs the final rows of two runs of a detector, in any order and of any number."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tracer.metrics.box_layouts import box_columns, score_column
from tracer.metrics.boxes import TIE, Boxes, overlap, pair_nearest

_NEAR = 0.1  # of a column's largest value
_MOST_CLASSES = 2**15


@dataclass(frozen=True)
class RowPairs:
    golden: np.ndarray
    got: np.ndarray
    unmatched: int  # the rows of either run that count and have no partner
    overlaps: np.ndarray  # of the pairs, if they have boxes


@np.errstate(all="ignore")
def match_rows(
    golden: Mapping[str, np.ndarray],
    got: Mapping[str, np.ndarray],
    axes: Mapping[str, int],
    settings: Mapping[str, float],
) -> RowPairs:
    """The outputs are columns of one table. Rows under the threshold do not count, and nor does padding."""
    ours, theirs = (_table([_columns(side[name], axis) for name, axis in axes.items()]) for side in (golden, got))
    if ours.shape[1] != theirs.shape[1] or not ours.shape[1]:
        has_values = any(side[name].size for side in (golden, got) for name in axes)
        return RowPairs(np.zeros(0, int), np.zeros(0, int), len(ours) + len(theirs) if has_values else 0, np.zeros(0))
    known = ours if ours.any() else theirs
    is_float = np.concatenate(
        [[golden[name].dtype.kind == "f"] * _columns(golden[name], axis).shape[1] for name, axis in axes.items()]
    )
    box = box_columns(np.where(is_float, known, np.nan))
    score = score_column(known, box) if box else None
    levels = [np.ones(len(side)) if score is None else side[:, score] for side in (ours, theirs)]
    threshold = max(settings["score"], 1e-9)
    allowed = np.minimum(levels[0][:, None], levels[1]) >= (1 - TIE) * threshold
    allowed &= np.maximum(levels[0][:, None], levels[1]) >= threshold
    overlaps = overlap(ours[:, None, box], theirs[None, :, box]) if box else np.ones(allowed.shape)
    allowed &= overlaps >= settings["iou"]
    distances = 1 - overlaps
    for column in sorted({*range(ours.shape[1])} - {*box, score}):
        a, b = ours[:, column, None], theirs[None, :, column]
        if (a == np.rint(a)).all() and (b == np.rint(b)).all():  # classes and indices must be equal
            allowed &= a == b
        else:
            gaps = np.abs(a - b) / (_NEAR * np.abs(a).max(initial=0) or 1)
            allowed, distances = allowed & (gaps <= 1), np.maximum(distances, gaps / 2)
    rows, others = pair_nearest(distances, allowed)
    unmatched = sum(
        np.count_nonzero(np.delete(side, paired) >= threshold)
        for side, paired in zip(levels, (rows, others), strict=True)
    )
    return RowPairs(rows, others, int(unmatched), overlaps[rows, others] if box else np.zeros(0))


def boxes_in(outputs: Mapping[str, np.ndarray], axes: Mapping[str, int]) -> Boxes:
    """Returns the rows as boxes to draw, or none if they hold no corners."""
    table = _table([_columns(outputs[name], axis) for name, axis in axes.items()])
    if not (box := box_columns(table)):
        return Boxes(np.zeros((0, 4)), np.zeros((0, 1)), np.zeros((0, 0)))
    score = score_column(table, box)
    is_class = (table == np.rint(table)).all(0) & (table.min(0) >= 0) & (table.max(0) < _MOST_CLASSES)
    column = max((at for at in np.flatnonzero(is_class) if at not in box), default=None)
    classes = np.zeros(len(table), int) if column is None else table[:, column].astype(int)
    scores = np.zeros((len(table), classes.max() + 1))
    scores[np.arange(len(table)), classes] = 1 if score is None else table[:, score]
    return Boxes(table[:, box], scores, table[:, :0])[np.flatnonzero(scores.any(1))]


def _columns(value: np.ndarray, axis: int) -> np.ndarray:
    rows = np.moveaxis(value, axis, 0)
    return rows.reshape(len(rows), int(np.prod(rows.shape[1:]))).astype(np.float64)


def _table(columns: list[np.ndarray]) -> np.ndarray:
    return np.hstack(columns) if len({len(part) for part in columns}) == 1 else np.zeros((max(map(len, columns)), 0))
