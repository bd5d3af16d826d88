"""A language model as it is served: one token at a time, on a cache of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tracer.core.protocols import Arrays

DECODER_INPUT = "decoder_input_ids"  # of an encoder-decoder
MOST_TOKENS = 224  # that one writes for a sample: half of Whisper's context, and more than it needs for 30 seconds
Written = tuple[Sequence[int], bool]  # tokens, and whether a stop token has ended them


@dataclass(frozen=True)
class DecodeGap:
    """A unit that, on the same inputs, gives another result in a decode step than in prefill."""

    unit: str
    error: float  # rel-L2
    cache_error: float = 0.0  # of the keys or values that it reads from the cache, where it is attention
    cached: str = ""  # which of the two that is
    key_offset: float = 0.0  # the largest mean of a channel of the keys, over the size of a typical one


class Decoder(Protocol):
    """A feed has `input_ids` as [rows, tokens], without padding. The methods raise CannotRun."""

    def prefill(self, feed: Arrays, count: int) -> np.ndarray:
        """The logits of the last `count` positions, from one run of all tokens."""

    def decode(self, feed: Arrays, count: int) -> np.ndarray:
        """The same, where each of those tokens is run by itself."""

    def generate(self, feed: Arrays, most: int) -> Written:
        """The greedy tokens after one row, and whether the last is one of its own stop tokens.

        An encoder-decoder gives all of its decoder's tokens.
        """

    def gaps(self, feed: Arrays, count: int) -> Sequence[DecodeGap]:
        """For one row. Empty where its units cannot be watched."""
        return ()
