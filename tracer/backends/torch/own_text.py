"""An encoder-decoder's data, with the text that FP32 writes for each sample as its decoder's input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tracer.backends.torch.binding import Binding
from tracer.backends.torch.decoding import ModuleDecoder
from tracer.backends.torch.loading import LoadedModule
from tracer.backends.torch.runner import Runner
from tracer.core.decoding import DECODER_INPUT, MOST_TOKENS
from tracer.core.errors import CannotRun, unusable_data
from tracer.core.progress import Progress
from tracer.core.protocols import Arrays
from tracer.data import Dataset
from tracer.data.datasets import Store

_NOTE = "The decoder reads FP32's own greedy text, and each sample runs by itself."


@dataclass(frozen=True)
class _WithText:
    store: Store
    texts: Mapping[int, np.ndarray]  # by row
    fixed_batch: int | None = 1

    @property
    def count(self) -> int:
        return self.store.count

    def read(self, rows: Sequence[int]) -> Arrays:
        feed = {name: one for name, one in self.store.read(rows).items() if not name.startswith("decoder_")}
        return feed | {DECODER_INPUT: self.texts[rows[0]]}


def with_own_text(source: LoadedModule, data: Dataset, progress: Progress) -> Dataset:
    decoder, texts = ModuleDecoder(Runner(source.module, Binding((), {}), source.device, widened=source.narrow)), {}
    for sample, row in enumerate(data.positions):
        progress("FP32's text", sample, len(data))
        try:
            tokens, has_stopped = decoder.generate(data.load((sample,)).feed, MOST_TOKENS)
        except CannotRun as error:
            raise unusable_data((sample,), error) from None
        texts[row] = np.array([tokens[:-1] if has_stopped else tokens])
    return replace(data, store=_WithText(data.store, texts), notes=(*data.notes, _NOTE))
