"""Works out where a detector keeps its boxes and scores, and reads them from there."""

import numpy as np

from tracer.core.protocols import Arrays
from tracer.core.tasks import BoxLayout, Task
from tracer.metrics.boxes import Boxes
from tracer.metrics.distributions import probabilities, sigmoid
from tracer.metrics.probing import ProbedOutput

_FEWEST_CANDIDATES = 10
_FOUND, _EMPTY = 0.25, 0.1  # scores that count as an object here, and as none
_MOSTLY_EMPTY = 0.5  # the share of a raw head's candidates that hold no object is well over this
_MOST_QUERIES = 1000  # DETR's kin have 100 to 900 and need no NMS; anchors come in thousands
_ROW_WIDTHS = range(4, 8)  # a box, and perhaps its score, class and image


def find_layout(output: ProbedOutput, is_asked: bool) -> tuple[BoxLayout, int] | None:
    """Returns the layout of an output that holds class scores, and the axis of its columns.

    Unless the task `is_asked` for, most candidates must be empty, as in a real detector.
    """
    if output.rank != 3 or not output.is_regular or output.model.token_ids is not None:
        return None
    # There are nearly always more candidates than columns.
    for axis in (2, 1) if output.shape[1] >= output.shape[2] else (1, 2):
        if output.shape[3 - axis] >= (1 if is_asked else _FEWEST_CANDIDATES):
            layout = _beside_boxes(output, axis) or _with_boxes(output, axis)
            if layout is not None:
                scores = _class_scores(output.table(axis), layout).max(1)
                if is_asked or np.mean(scores < _EMPTY) > _MOSTLY_EMPTY:
                    return layout, axis
    return None


def _is_centred(boxes: np.ndarray) -> bool | None:
    """Returns None if the four columns are no boxes."""
    if np.mean(boxes[:, 2:] >= boxes[:, :2]) > 0.98 and np.ptp(boxes[:, :2]) > 0:
        return False
    return True if np.mean(boxes[:, 2:] > 0) > 0.98 and np.mean(boxes[:, :2] >= 0) > 0.9 else None


def _with_boxes(output: ProbedOutput, axis: int) -> BoxLayout | None:
    """A YOLO head: a box, perhaps an objectness, the class scores, and perhaps more."""
    if output.shape[axis] < 5 or (is_centred := _is_centred((table := output.table(axis))[:, :4])) is None:
        return None
    is_score = (table.min(0) >= 0) & (table.max(0) <= 1)
    end = 4 + int(np.append(is_score[4:], False).argmin())
    # In one table of scores, the first four columns would pass for boxes, but would be mostly near 0 like the rest.
    if end == 4 or (is_score[:4].all() and np.median(table[:, :2]) < _FOUND) or output.sums_to_one(axis):
        return None
    first, rest = table[:, 4], table[:, 5:end].max(1, initial=0)
    # Beside an objectness, a class has a high score wherever there is an object, and often where there is none.
    fired = rest[first > _FOUND]
    has_objectness = end > 5 and (
        np.median(rest) > 4 * max(np.median(first), 0.01) or (fired.size and np.median(fired) > _FOUND)
    )
    if (
        output.declared.kind == "detections"
        and end - 4 - len(output.declared.names) in (0, 1)
        and output.declared.names
    ):
        has_objectness = end - 4 > len(output.declared.names)
    classes = range(5 if has_objectness else 4, end)
    return BoxLayout(output.name, is_centred, classes, 4 if has_objectness else None, are_boxes_transposed=axis == 1)


def _beside_boxes(output: ProbedOutput, axis: int) -> BoxLayout | None:
    """Scores for the boxes of another output, as DETR and SSD have them."""
    count, width = output.shape[3 - axis], output.shape[axis]
    for other in output.model.outputs.values():
        is_fitting = other.rank == 3 and sorted(other.shape[1:]) == sorted((count, 4))
        if other is output or not is_fitting or not other.is_regular or (width == 4 and output.is_named("box")):
            continue
        is_transposed = other.shape[2] != 4
        if (is_centred := _is_centred(other.table(1 if is_transposed else 2))) is None:
            continue
        if output.head == "normalization" or output.is_named("hidden|embed|feature"):
            return None
        table = output.table(axis)
        tops = np.bincount(table.argmax(1), minlength=width) / len(table)
        is_softmax = width > 1 and output.sums_to_one(axis)
        # A class that most candidates pick with a high score is "no object".
        is_sure = np.median(table.max(1)) > (0.5 if output.is_within_0_and_1 else 0)
        has_background = is_softmax or (width > 1 and is_sure and max(tops[0], tops[-1]) > _MOSTLY_EMPTY / 2)
        classes = range(width) if not has_background else range(1, width) if tops[0] > tops[-1] else range(width - 1)
        return BoxLayout(
            other.name,
            is_centred,
            classes,
            activation="none" if output.is_within_0_and_1 else "softmax" if has_background else "sigmoid",
            needs_nms=count > _MOST_QUERIES or output.is_within_0_and_1,
            are_boxes_transposed=is_transposed,
        )
    return None


def _class_scores(columns: np.ndarray, layout: BoxLayout) -> np.ndarray:
    if layout.activation != "none":
        columns = probabilities(columns) if layout.activation == "softmax" else sigmoid(columns)
    scores = columns[..., layout.classes.start : layout.classes.stop]
    return scores if layout.objectness is None else scores * columns[..., layout.objectness, None]


def candidates(outputs: Arrays, name: str, task: Task) -> list[Boxes]:
    """Returns all candidates of each image."""
    layout = task.layout
    assert layout is not None
    columns, boxes = np.moveaxis(outputs[name], task.axis, 2), outputs[layout.boxes]
    boxes = (boxes.swapaxes(1, 2) if layout.are_boxes_transposed else boxes)[..., :4]
    if layout.is_centred:
        boxes = np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)
    extras = columns[..., layout.classes.stop if layout.boxes == name else columns.shape[2] :]
    return [Boxes(*image) for image in zip(boxes, _class_scores(columns, layout), extras, strict=True)]


def is_final_rows(output: ProbedOutput) -> bool:
    """Whether it is a table, or a part of one, with two corners, a score and a class in each row."""
    if output.rank not in (2, 3) or output.model.token_ids is not None or output.is_text:
        return False
    is_stacked = output.rank == 2 and output.shape[1] in (6, 7) and output.shape[0] != 1
    leading = output.shape[: 1 if is_stacked else 2]
    parts = [one for one in output.model.outputs.values() if one.shape[: len(leading)] == leading and one.rank <= 3]
    if not np.prod(leading) or sum(one.values[0].size for one in parts) // np.prod(leading) not in (6, 7):
        return False
    table = np.hstack([one.values[0].reshape(int(np.prod(leading)), -1) for one in parts])
    table = table[table.any(1)]
    box = box_columns(table)
    if len(table) < 2 or not box or score_column(table, box) is None:
        return False
    return any((table[:, at] == np.rint(table[:, at])).all() for at in range(table.shape[1]) if at not in box)


def box_columns(table: np.ndarray) -> list[int]:
    """Returns four neighbouring columns that are two corners in every row but those of padding."""
    for first in range(table.shape[1] - 3):
        boxes = table[:, first : first + 4]
        boxes = boxes[(boxes != boxes[:, :1]).any(1)]
        is_varied = len(boxes) == 1 or (len(boxes) > 1 and np.ptp(boxes, axis=0)[:2].all())
        if is_varied and (boxes[:, 2:] >= boxes[:, :2]).all():
            return list(range(first, first + 4))
    return []


def score_column(table: np.ndarray, box: list[int]) -> int | None:
    is_score = (table.min(0, initial=0) >= -1) & (table.max(0, initial=0) <= 1) & (table != np.rint(table)).any(0)
    return next((int(at) for at in np.flatnonzero(is_score) if at not in box), None)


def row_axis(output: ProbedOutput) -> int:
    """Returns the axis along which an output lists its final rows."""
    shapes = [value.shape for value in output.values if value.ndim == output.rank]
    varying = [axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    if varying or output.rank == 1:
        return varying[0] if varying else 0
    tables = (one.shape[:2] for one in output.model.outputs.values() if one.rank == 3)
    if output.shape[-1] in _ROW_WIDTHS and output.shape not in tables:
        return output.rank - 2
    return next((axis for axis, size in enumerate(output.shape) if size != 1), output.rank - 1)
