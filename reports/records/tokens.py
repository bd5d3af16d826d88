"""The parts of a trace that only a language model has."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class WorstToken:
    """A position with a large KL. Without a tokenizer, the texts are token ids in brackets."""

    sample: int
    position: int
    kl: float
    context: str  # the last tokens up to it
    expected: str  # the next token that FP32 ranks first
    chosen: str  # and the one that the target does


@dataclass(frozen=True, kw_only=True)
class MassiveActivation:
    """A channel in which the FP32 model holds a value far above all others, in one sample."""

    unit: str  # where it arises
    channel: int
    position: int
    peak: float
    typical: float  # the median magnitude in that tensor
    units: int = 1  # that hold it
