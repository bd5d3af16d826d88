"""The parts of a trace that only a language model has."""

from dataclasses import dataclass, replace
from typing import Literal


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


@dataclass(frozen=True, kw_only=True)
class PositionKl:
    """The mean KL of the tokens from `start` up to `stop` in their samples."""

    start: int
    stop: int
    kl: float


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """The last tokens of some samples, run one by one on the target's own cache."""

    samples: int
    steps: int  # in each
    kl: float | None  # None where the logits are not finite, or a step failed
    prefill_kl: float | None  # of the same tokens, in one run with those before them


Ending = Literal["stop", "length", "loop"]  # at a stop token; at the limit; at the limit, repeating itself


@dataclass(frozen=True, kw_only=True)
class Continuation:
    text: str
    tokens: int
    ending: Ending


@dataclass(frozen=True, kw_only=True)
class Generation:
    """What both models write greedily after one prompt, or for one audio clip."""

    sample: int
    prompt: str
    expected: Continuation  # FP32's
    got: Continuation
    parts_at: int | None = None  # the first token that differs; None if none does
    shared: str = ""  # the text before that token
    fault: Literal["loops", "does_not_stop"] | None = None  # of the target, where FP32 has no such fault

    def without_users_text(self) -> "Generation":
        """What a model writes repeats its prompt or its clip, so that goes too."""
        return replace(
            self, prompt="", shared="", expected=replace(self.expected, text=""), got=replace(self.got, text="")
        )
