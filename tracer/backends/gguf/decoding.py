"""A GGUF file in llama.cpp, run whole or one token at a time."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from tracer.backends.gguf.file import GgufFile
from tracer.backends.gguf.llama_cpp import LlamaCpp
from tracer.backends.gguf.pairing import EMBEDDING
from tracer.core.decoding import Decoder
from tracer.core.long_logits import LongLogits, is_long, pieces_of
from tracer.core.protocols import Arrays, Batch
from tracer.core.spool import Spool, Spooled

_KEPT_BYTES = 256 * 2**20


def texts_in(batch: Batch) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each row, with the positions that are no padding and their tokens."""
    ids = batch.feed.get("input_ids", next(iter(batch.feed.values())))
    mask = batch.feed.get("attention_mask", np.ones_like(ids))
    for row, (tokens, kept) in enumerate(zip(ids, mask != 0, strict=True)):
        if kept.any():
            yield row, kept, tokens[kept]


class FileDecoder(Decoder):
    def __init__(self, llama: LlamaCpp, file: GgufFile, vocabulary: int = 0) -> None:
        """`vocabulary` is the model's, to which a converter may have added or from which it may have dropped rows."""
        self._llama, self._file = llama, file
        self._width = vocabulary or file.tensors[EMBEDDING].shape[0]
        self._kept: dict[bytes, np.ndarray] = {}  # by the tokens; a trace asks for its first windows several times
        self._room = _KEPT_BYTES if llama.is_slow_for(file) else 0

    def outputs(self, batch: Batch) -> Arrays:
        ids = batch.feed.get("input_ids", next(iter(batch.feed.values())))
        if is_long(shape := (*ids.shape, self._width)):
            return {"logits": self._long_logits(batch, shape)}
        logits = np.zeros((*ids.shape, self._width), np.float32)
        for row, kept, tokens in texts_in(batch):
            if (found := self._kept.get(tokens.tobytes())) is None:
                found = self._llama.prefill(self._file, tokens)
                if found.nbytes <= self._room:
                    self._kept[tokens.tobytes()], self._room = found, self._room - found.nbytes
            logits[row, slice(None) if kept.all() else kept] = self._fitted(found)
        return {"logits": logits}

    def _long_logits(self, batch: Batch, shape: tuple[int, ...]) -> np.ndarray:
        """llama.cpp runs a piece at a time, and each token's logits wait in a spool."""
        spool, kept_logits = Spool(), dict[tuple[int, int], Spooled]()
        for row, kept, tokens in texts_in(batch):
            parts = [tokens[piece] for piece in pieces_of((1, len(tokens), self._width))]
            found = (one for part in self._llama.prefill_in_parts(self._file, parts) for one in self._fitted(part))
            kept_logits |= {
                (row, at): spool.keep(one) for at, one in zip(np.flatnonzero(kept).tolist(), found, strict=True)
            }

        def at(positions: np.ndarray) -> np.ndarray:
            logits = np.zeros((shape[0], len(positions), self._width), np.float32)
            for row, place in np.ndindex(logits.shape[:2]):
                if read := kept_logits.get((row, int(positions[place]))):
                    logits[row, place] = read()
            return logits

        return LongLogits(shape, at).as_array()

    def _fitted(self, logits: np.ndarray) -> np.ndarray:
        """A token that the file lacks is as unlikely as any."""
        lacking = self._width - logits.shape[-1]
        return logits[..., : self._width] if lacking <= 0 else np.pad(logits, ((0, 0), (0, lacking)), "minimum")

    def prefill(self, feed: Arrays, count: int) -> np.ndarray:
        rows = ((self._kept.get(ids.tobytes()), ids) for ids in feed["input_ids"])
        found = (self._llama.prefill(self._file, ids, count) if kept is None else kept[-count:] for kept, ids in rows)
        return np.stack(list(map(self._fitted, found)))

    def decode(self, feed: Arrays, count: int) -> np.ndarray:
        return np.stack([self._fitted(self._llama.decode(self._file, ids, count)) for ids in feed["input_ids"]])

    @cached_property
    def _stop_ids(self) -> frozenset[int]:
        return self._llama.stop_ids(self._file)

    def generate(self, feed: Arrays, most: int) -> tuple[list[int], bool]:
        tokens = self._llama.generate(self._file, feed["input_ids"][0], most)
        return tokens, tokens[-1] in self._stop_ids
