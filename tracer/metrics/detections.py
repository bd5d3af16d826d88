"""Pairs the rows that two runs have detected, in any order and of any number."""

from collections.abc import Mapping, Sequence

import numpy as np

_LEAST_OVERLAP = 0.5  # intersection over union, as in PASCAL VOC
_NEAR = 0.1  # of a column's largest value


def match_rows(
    golden: Mapping[str, np.ndarray], got: Mapping[str, np.ndarray], axes: Mapping[str, int]
) -> tuple[np.ndarray, np.ndarray, int]:
    """The rows of golden and of the run that match, and the rows of both. The outputs are columns of one table."""
    ours, theirs = (_table([(side[name], axis) for name, axis in axes.items()]) for side in (golden, got))
    nothing = np.zeros(0, int)
    if not ours.size or not theirs.size or ours.shape[1] != theirs.shape[1]:
        return nothing, nothing, len(ours) + len(theirs)
    distances = np.zeros((len(ours), len(theirs)))
    box = _box_columns([(golden[name], axis) for name, axis in axes.items()], ours)
    for column in (column for column in range(ours.shape[1]) if column not in box):
        a, b = ours[:, column, None], theirs[None, :, column]
        is_class = (a == np.rint(a)).all() and (b == np.rint(b)).all()
        # Classes and indices must be equal.
        distances = np.maximum(
            distances, 2.0 * (a != b) if is_class else np.abs(a - b) / (_NEAR * np.abs(a).max() or 1)
        )
    if box:
        distances = np.maximum(distances, (1 - _overlap(ours[:, box], theirs[:, box])) / (1 - _LEAST_OVERLAP))
    pairs: dict[int, int] = {}
    taken: set[int] = set()
    near = np.argwhere(distances <= 1)
    for row, other in near[np.argsort(distances[near[:, 0], near[:, 1]], kind="stable")].tolist():
        if row not in pairs and other not in taken:
            pairs[row] = other
            taken.add(other)
    return np.array(list(pairs), int), np.array(list(pairs.values()), int), len(ours) + len(theirs)


def _columns(value: np.ndarray, axis: int) -> np.ndarray:
    rows = np.moveaxis(value, axis, 0)
    return rows.reshape(len(rows), int(np.prod(rows.shape[1:]))).astype(np.float64)


def _table(parts: Sequence[tuple[np.ndarray, int]]) -> np.ndarray:
    columns = [_columns(*part) for part in parts]
    return np.hstack(columns) if len({len(part) for part in columns}) == 1 else np.zeros((max(map(len, columns)), 0))


def _box_columns(parts: Sequence[tuple[np.ndarray, int]], table: np.ndarray) -> list[int]:
    """Four neighbours in one output that are two corners in every row."""
    start = 0
    for value, axis in parts:
        width = _columns(value, axis).shape[1]
        for first in range(start, start + width - 3) if value.dtype.kind == "f" else ():
            if (table[:, first + 2 : first + 4] > table[:, first : first + 2]).all() and np.ptp(table[:, first]) + (
                len(table) == 1
            ) > 0:
                return list(range(first, first + 4))
        start += width
    return []


def _overlap(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    a, b = ours[:, None], theirs[None]
    shared = np.prod(np.maximum(np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]), 0), -1)
    areas = [np.prod(np.maximum(box[..., 2:] - box[..., :2], 0), -1) for box in (a, b)]
    return shared / (areas[0] + areas[1] - shared)
