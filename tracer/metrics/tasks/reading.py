"""What a task fills in: how to recognize an output, decode it, compare two answers, and limit the loss."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple

import numpy as np

from reports.records.examples import Answer
from tracer.core.protocols import Arrays
from tracer.core.tasks import Spell, Task
from tracer.metrics.limits import Limit
from tracer.metrics.losses import Losses, one_less
from tracer.metrics.probing import ProbedOutput
from tracer.metrics.views import MOST_ITEMS, Answers, ViewedSample, listed

Settings = Mapping[str, Any]

# One class in one sample: its pixels, labels or boxes in FP32, in both runs, and in either.
CLASS_OVERLAP = np.dtype([("class", np.int32), *((name, np.float32) for name in ("golden", "both", "either"))])
# The overlap with FP32 under which a class has all but vanished, and the samples that must hold it to tell.
WORST_CLASS, _FEWEST_WITH_CLASS = 0.3, 5


class Likelihood(IntEnum):
    POSSIBLE = 0  # only the shape allows it
    PLAUSIBLE = 1  # the values fit it too
    FALLBACK = 2
    LIKELY = 3
    CERTAIN = 4  # the last operators or the structure allow nothing else


class Clue(NamedTuple):
    likelihood: Likelihood
    reason: str
    settings: Settings | None = None  # for `fit`


@dataclass(frozen=True)
class GoldenOutput:
    """One output of FP32 on one batch, with all that a task may need beside it."""

    name: str
    values: np.ndarray
    outputs: Arrays
    feed: Arrays
    samples: tuple[int, ...]  # one for each row of the scores; it is (-1,) if the output cannot be cut into samples
    kept: np.ndarray | None = None  # broadcasts over the values, and is False at padding
    labels: np.ndarray | None = None
    spell: Spell | None = None
    for_any_goal: bool = False  # also count what the task's own limits do not ask for
    start: int = 0  # the first position, where these are a piece of a long window

    def fold(self, values: np.ndarray) -> np.ndarray:
        """Returns the sum for each row of values that are in the order of the samples."""
        return np.reshape(values, (len(self.samples), -1)).sum(1)


class Reading:
    """FP32's answers for one batch, decoded once, to compare any number of runs with.

    A run's answers are counted in the row of their sample. `answers` and `changed` give the task's main measure, and
    the root of `loss` over `weight` is its smooth loss, unless it has columns of its own for those.
    """

    main: ClassVar[str | None] = None  # the measure that `answers` and `changed` give
    measures: ClassVar[tuple[str, ...]] = ()  # its others, which need several samples or some answers
    columns: ClassVar[tuple[str, ...]] = ()
    defaults: ClassVar[Settings] = {}  # of the settings that --task takes
    counts_top_class: ClassVar[bool] = False
    most_details: ClassVar[float] = math.inf  # that are kept

    def __init__(self, golden: GoldenOutput, task: Task) -> None:
        self.golden, self.task = golden, task

    @classmethod
    def clue(cls, output: ProbedOutput) -> Clue | None:
        """Says how likely this task is for an output that nobody has named a task for."""
        return None

    @classmethod
    def fit(cls, output: ProbedOutput, settings: Settings) -> Task | None:
        """Works out how to read the output, or returns None if its shape does not allow this task."""
        raise NotImplementedError

    @classmethod
    def limits(cls, task: Task, tolerance: float) -> list[Limit]:
        raise NotImplementedError

    def comparable(self, got: np.ndarray) -> np.ndarray:
        """Returns the run's values as they are compared with FP32's one by one."""
        return got

    def compare(self, got: np.ndarray, outputs: Arrays, rows: np.ndarray) -> np.ndarray | None:
        """Fills the rows. Returns any details that a measure over the whole data set needs."""
        return None

    def view(self, sample: ViewedSample) -> Answers:
        """Returns FP32's answer and the run's for a reader. By default those are the values that differ most."""
        ours, theirs = (
            values.reshape(len(self.golden.samples), -1)[sample.at] for values in (self.golden.values, sample.got)
        )
        gaps = np.abs(np.subtract(theirs, ours, dtype=np.float64)) / self._scales(ours.size)
        places = np.sort(np.argsort(-gaps, kind="stable")[: MOST_ITEMS // 2])
        first, second = (
            Answer(words=listed((f"[{at}] {side[at]:.5g}", gaps[at] == gaps.max() > 0) for at in places))
            for side in (ours, theirs)
        )
        return first, second

    def _scales(self, count: int) -> np.ndarray:
        is_by_column = self.task.spreads and self.task.axis == -1
        return np.resize(self.task.spreads, count) if is_by_column else np.ones(count)

    @classmethod
    def losses(cls, task: Task, measure: str, rows: np.ndarray, details: np.ndarray | None) -> Losses | None:
        """Returns None for a measure that is not this task's."""
        if measure != cls.main:
            return None
        return Losses(rows["changed"], rows["answers"], one_less, "share")


def class_overlaps(golden: np.ndarray, both: np.ndarray, either: np.ndarray) -> np.ndarray:
    """Returns a CLASS_OVERLAP for each class that either run has, from counts as [samples, classes]."""
    present = either > 0
    found = np.zeros(np.count_nonzero(present), CLASS_OVERLAP)
    found["class"] = np.nonzero(present)[1]
    found["golden"], found["both"], found["either"] = golden[present], both[present], either[present]
    return found


def worst_class(overlaps: np.ndarray) -> float | None:
    """Returns the least intersection over union of a class that FP32 finds often enough to tell."""
    samples, both, either = (
        np.bincount(overlaps["class"], side) for side in (overlaps["golden"] > 0, overlaps["both"], overlaps["either"])
    )
    common = samples >= _FEWEST_WITH_CLASS
    return float((both[common] / either[common]).min()) if common.any() else None
