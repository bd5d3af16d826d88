"""What each output of a model is for, and which positions are padding. That decides how errors are judged."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from reports.records.measures import ImpactMeasure, TaskKind

# What computes an output. "selection" picks rows by their values, as NonMaxSuppression does.
Head = Literal["linear", "softmax", "sigmoid", "normalization", "selection", "other"]
Pooling = Literal["mean", "cls", "last"]
Spell = Callable[[Sequence[int]], str]  # turns token ids into text


@dataclass(frozen=True)
class Declared:
    """What a model's own files say that it is for."""

    source: str = ""  # the file that says so
    kind: TaskKind | None = None
    width: int | None = None  # of the output that this is about: its classes, or the length of its vectors
    pooling: Pooling | None = None
    blank: int | None = None  # of a CTC head
    names: tuple[str, ...] = ()  # of the classes, or of a CTC head's tokens


@dataclass(frozen=True)
class Structure:
    """What a backend can tell of a model's outputs from its graph, its calls and its files."""

    heads: Mapping[str, Head] = field(default_factory=dict)
    vocabularies: frozenset[int] = frozenset()  # the rows of each table that integers look up
    declared: Declared = Declared()


@dataclass(frozen=True)
class BoxLayout:
    """Where a detector's candidates lie in its outputs, before any threshold."""

    boxes: str  # the output whose first four columns they are
    is_centred: bool  # centre and size, and not two corners
    classes: range  # the columns of the class scores, in the output that has this layout
    objectness: int | None = None
    activation: Literal["none", "sigmoid", "softmax"] = "none"
    needs_nms: bool = True
    are_boxes_transposed: bool = False  # [columns, candidates]


@dataclass(frozen=True)
class Task:
    """One way to read an output."""

    kind: TaskKind = "tensor"
    reason: str = ""
    measure: ImpactMeasure = "rel_l2"  # of its smooth loss
    limit: float = 0.0  # the smooth loss that is as bad as the usual tolerance is for a tensor
    is_trained: bool = False  # its scores decide clearly, so the KL is only a guard
    is_guess: bool = False  # it may be a plain tensor, so it is held to rel-L2 as well
    is_judged: bool = True  # False for a cache beside the logits, which only has to be finite
    axis: int = -1  # of the classes, the columns, or the detected rows
    token_axis: int | None = None
    is_probabilities: bool = False
    token_ids: str | None = None  # the input that holds the tokens that it predicts, or its query
    pooling: Pooling | None = None
    blank: int | None = None
    layout: BoxLayout | None = None  # None for a detector's final rows
    spreads: tuple[float, ...] = ()  # the standard deviation of each column, on the first samples
    settings: Mapping[str, float] = field(default_factory=dict, hash=False)  # thresholds, by their name in --task
    names: tuple[str, ...] = field(default=(), repr=False)
    rivals: tuple["Task", ...] = ()  # other readings that fit, where this one is a guess
    is_plausible: bool = True  # False for a rival that only the shape allows, which cannot excuse a loss

    @property
    def has_norms(self) -> bool:
        """Token ids are names, so their norms mean nothing."""
        return self.measure != "wer"

    @property
    def option(self) -> str:
        """What a user types to choose this reading."""
        return f"--task {self.kind}" + (f" --pooling {self.pooling}" if self.pooling else "")


@dataclass(frozen=True)
class Padding:
    input: str
    kept: float  # the mask's value at a position that counts

    def positions(self, feed: Mapping[str, np.ndarray]) -> np.ndarray | None:
        """Returns those that count, as [rows, tokens], or None where all do."""
        mask = feed.get(self.input)
        kept = None if mask is None or mask.ndim != 2 else mask == self.kept
        return None if kept is None or kept.all() else kept


@dataclass(frozen=True)
class Tasks:
    outputs: Mapping[str, Task] = field(default_factory=dict)
    padding: Padding | None = None
    spell: Spell | None = None  # for a transcript that a decoder gives as token ids

    def of(self, output: str) -> Task:
        return self.outputs.get(output, Task())

    def positions(self, feed: Mapping[str, np.ndarray]) -> np.ndarray | None:
        return None if self.padding is None else self.padding.positions(feed)
