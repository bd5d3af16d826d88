"""What each output of a model is for, and which positions are padding. That decides how errors are judged."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from reports.records.measures import ImpactMeasure, TaskKind

# What computes an output. "selection" picks rows by their values, as NonMaxSuppression does.
Head = Literal["linear", "softmax", "normalization", "selection", "other"]


@dataclass(frozen=True)
class Structure:
    """What a backend can tell of a model's outputs from its graph or its calls."""

    heads: Mapping[str, Head] = field(default_factory=dict)
    vocabularies: frozenset[int] = frozenset()  # the rows of each table that integers look up


@dataclass(frozen=True)
class Task:
    kind: TaskKind = "tensor"
    reason: str = ""
    measure: ImpactMeasure = "rel_l2"  # that its impact is taken in
    limit: float = 0.0  # the KL or cosine distance that is as bad as the usual tolerance is for a tensor
    is_trained: bool = False  # its scores decide clearly, so a changed class is a changed answer
    is_guess: bool = False  # it may be a plain tensor, so it is held to rel-L2 as well
    is_judged: bool = True  # False for a cache beside the logits, which only has to be finite
    axis: int = -1  # of the classes, or of the detected rows
    token_axis: int | None = None
    is_probabilities: bool = False
    token_ids: str | None = None  # the input whose next token it predicts


@dataclass(frozen=True)
class Padding:
    input: str
    kept: float  # the mask's value at a position that counts

    def positions(self, feed: Mapping[str, np.ndarray]) -> np.ndarray | None:
        """Those that count, as [rows, tokens]. None where all do."""
        mask = feed.get(self.input)
        kept = None if mask is None or mask.ndim != 2 else mask == self.kept
        return None if kept is None or kept.all() else kept


@dataclass(frozen=True)
class Tasks:
    outputs: Mapping[str, Task] = field(default_factory=dict)
    padding: Padding | None = None

    def of(self, output: str) -> Task:
        return self.outputs.get(output, Task())

    def positions(self, feed: Mapping[str, np.ndarray]) -> np.ndarray | None:
        return None if self.padding is None else self.padding.positions(feed)
