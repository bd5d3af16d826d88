"""The worst samples of a run, with FP32's answer beside the target's. They hold the user's data."""

from dataclasses import dataclass

from reports.records.measures import ImpactMeasure, TaskKind


@dataclass(frozen=True)
class Word:
    text: str
    is_changed: bool = False  # the other side has no such word here
    is_spare: bool = False  # one of the rest of a long list, which is shown only on request


@dataclass(frozen=True, kw_only=True)
class Marking:
    """A box, or a point if it has no size. Its coordinates are shares of the image's width and height."""

    left: float
    top: float
    right: float
    bottom: float
    label: str = ""
    is_changed: bool = False


@dataclass(frozen=True, kw_only=True)
class Answer:
    words: tuple[Word, ...] = ()
    markings: tuple[Marking, ...] = ()
    overlay: str | None = None  # a mask to lay over the image, as a PNG in base64


@dataclass(frozen=True, kw_only=True)
class Example:
    sample: int
    output: str
    task: TaskKind
    measure: ImpactMeasure
    loss: float | None  # None if the output is broken
    golden: Answer
    target: Answer
    text: str = ""  # the sample's own, where it is text
    image: str | None = None  # the sample's own, as a PNG in base64
    aspect: float = 1.0  # the image's height over its width
    losses_by_position: tuple[float, ...] = ()
