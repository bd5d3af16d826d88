"""The classes that an output picks, against those of FP32 and against labels."""

import math

import numpy as np

# Counts for one sample. "right_golden" are the labels that FP32 gets right.
DECISIONS = ("decisions", "agreeing", "in_top5", "labelled", "right_golden", "right")


class Decisions:
    """Of one golden output. An integer is a decision by itself, and floats are scores along a class axis."""

    def __init__(self, golden: np.ndarray, rows: int, labels: np.ndarray | None) -> None:
        self._rows, self._axis, self._classes = rows, None, math.inf
        self.wanted: np.ndarray | None = golden
        if golden.dtype.kind == "f":
            self._axis = 1 if golden.ndim >= 4 and golden.shape[1] > 1 else -1
            if golden.ndim == 0 or golden.shape[self._axis] < 2 or golden.shape == (rows,) or not golden.size:
                self.wanted = None
                return
            self.wanted, self._classes = golden.argmax(self._axis), golden.shape[self._axis]
            if labels is not None and labels.shape == golden.shape and golden.ndim == 2:
                labels = labels.argmax(1)  # one-hot
        assert self.wanted is not None
        fits = labels is not None and labels.dtype.kind in "iu" and labels.size == self.wanted.size
        self._labels = labels.reshape(rows, -1) if labels is not None and fits else None

    def count(self, got: np.ndarray, into: np.ndarray) -> None:
        """Fills the DECISIONS of each row."""
        if self.wanted is None or not self.wanted.size:
            return
        chosen = got if self._axis is None else got.argmax(self._axis)
        agrees = in_top5 = chosen == self.wanted
        if self._axis is not None:
            # A tie counts against the run, or a constant output would hold every class in its top five.
            level = np.take_along_axis(got, np.expand_dims(self.wanted, self._axis), self._axis)
            in_top5 = agrees | ((got >= level).sum(self._axis) <= 5)
        wanted, chosen, agrees, in_top5 = (
            np.reshape(a, (self._rows, -1)) for a in (self.wanted, chosen, agrees, in_top5)
        )
        into["decisions"], into["agreeing"], into["in_top5"] = wanted.shape[1], agrees.sum(1), in_top5.sum(1)
        if self._labels is None:
            return
        if self._labels.max() >= self._classes:
            into["labelled"] = math.nan  # a label past the last class: these labels are not for this output
            return
        known = np.ones(wanted.shape, bool) if self._axis is None else self._labels >= 0  # -100 marks padding
        into["labelled"], into["right_golden"] = known.sum(1), (wanted == self._labels).sum(1)
        into["right"] = (chosen == self._labels).sum(1)
