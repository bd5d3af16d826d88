"""The classes that an output picks, against those of FP32 and against labels."""

import math
from functools import cached_property

import numpy as np

# Counts for one sample. "right_golden" are the labels that FP32 gets right.
DECISIONS = ("decisions", "agreeing", "in_top5", "labelled", "right_golden", "right")


def has_decisions(golden: np.ndarray, rows: int, axis: int) -> bool:
    """An integer is a decision by itself, and floats are scores along a class axis."""
    if golden.dtype.kind != "f":
        return golden.size > 0
    return golden.size > 0 and golden.ndim > 0 and golden.shape[axis] > 1 and golden.shape != (rows,)


class Decisions:
    """Of one golden output that has them. `kept` broadcasts over it."""

    def __init__(
        self, golden: np.ndarray, rows: int, axis: int, kept: np.ndarray | None, labels: np.ndarray | None
    ) -> None:
        self._rows, self._axis = rows, axis if golden.dtype.kind == "f" else None
        # Where the classes are positions, as in question answering, padding is no class.
        self._classes = kept if kept is not None and self._axis is not None and kept.shape[axis] > 1 else None
        self._wanted = self._chosen(self._scores(golden))
        counted = np.ones(self._wanted.shape, bool)
        if kept is not None and self._classes is None:
            counted &= kept if self._axis is None else kept.squeeze(axis)
        self._counted = counted.reshape(rows, -1)
        if labels is not None and self._axis is not None and labels.shape == golden.shape and golden.ndim == 2:
            labels = labels.argmax(1)  # one-hot
        fits = labels is not None and labels.dtype.kind in "iu" and labels.size == self._wanted.size
        self._labels = labels.reshape(rows, -1) if labels is not None and fits else None
        self._golden = golden
        self._class_count = math.inf if self._axis is None else golden.shape[axis]

    @cached_property
    def margins(self) -> np.ndarray:
        """The smallest lead of FP32's top class in each row. It is 0 for indices, which show none."""
        if self._axis is None:
            return np.zeros(self._rows)
        ranked = np.partition(np.moveaxis(self._scores(self._golden), self._axis, -1), -2)
        leads = (ranked[..., -1] - ranked[..., -2]).reshape(self._counted.shape)
        return np.min(leads, 1, where=self._counted, initial=np.inf)

    def _scores(self, values: np.ndarray) -> np.ndarray:
        return values if self._classes is None else np.where(self._classes, values, -np.inf)

    def _chosen(self, scores: np.ndarray) -> np.ndarray:
        return scores if self._axis is None else scores.argmax(self._axis)

    def count(self, got: np.ndarray, into: np.ndarray, with_top5: bool) -> None:
        """Fills the DECISIONS of each row."""
        scores = self._scores(got)
        chosen = self._chosen(scores)
        agrees = in_top5 = chosen == self._wanted
        if self._axis is not None and with_top5:
            # A tie counts against the run, or a constant output would hold every class in its top five.
            level = np.take_along_axis(scores, np.expand_dims(self._wanted, self._axis), self._axis)
            in_top5 = agrees | ((scores >= level).sum(self._axis) <= 5)
        into["decisions"], into["agreeing"], into["in_top5"] = map(self._sum, (self._counted, agrees, in_top5))
        if self._labels is None:
            return
        if self._labels.max() >= self._class_count:
            into["labelled"] = math.nan  # a label past the last class: these labels are not for this output
            return
        labels = self._labels.reshape(chosen.shape)
        known = np.ones(labels.shape, bool) if self._axis is None else labels >= 0  # -100 marks padding
        into["labelled"], into["right_golden"], into["right"] = map(
            self._sum, (known, self._wanted == labels, chosen == labels)
        )

    def _sum(self, flags: np.ndarray) -> np.ndarray:
        return (np.reshape(flags, self._counted.shape) & self._counted).sum(1)
