"""A file's own tokenizer, as llama.cpp runs it, and whether it gives the model's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any

from gguf import Keys

from tracer.backends.gguf.file import GgufFile
from tracer.backends.gguf.llama_cpp import LlamaCpp
from tracer.backends.hf.processor import HubProcessor
from tracer.backends.hf.sources import Source
from tracer.core.errors import CannotRun, InputError
from tracer.core.protocols import Arrays
from tracer.data.raw import Processor, TextModel, Tokens
from tracer.data.text import Passage

_COMPARED_CHARACTERS = 200_000
_PIECE = 2_000  # characters


@dataclass(frozen=True)
class _InFile(Source):
    name: str = ""

    def load(self, what: str, from_pretrained: Any, **options: Any) -> Any:
        return super().load(what, from_pretrained, gguf_file=self.name, **options)


def transformers_reading(file: GgufFile, config: Any) -> HubProcessor:
    """It does not know all of llama.cpp's ways to split words, so it serves only where llama.cpp is missing."""
    return HubProcessor(_InFile(file.label, str(file.paths[0].parent), name=file.paths[0].name), config)


class FileProcessor:
    """The `Processor` of tracer.data.raw."""

    def __init__(self, file: GgufFile, llama: LlamaCpp) -> None:
        self._file, self._llama = file, llama

    def _ids(self, text: str, with_special: bool) -> list[int]:
        try:
            return self._llama.tokenize(self._file, text, with_special)
        except CannotRun as error:
            raise InputError(f"The tokenizer of {self._file.label} does not run: {error}. Give --processor.") from None

    @cached_property
    def text_model(self) -> TextModel:
        first = self._ids("a", True)[0]
        return TextModel(
            longest=self._file.setting(Keys.LLM.CONTEXT_LENGTH),
            is_causal=True,
            first_id=None if first == self._ids("a", False)[0] else first,
        )

    def tokenize(self, passage: Passage, longest: int | None) -> tuple[Tokens, bool]:
        parts = (passage.text, passage.pair, *(turn["content"] for turn in passage.chat))
        ids = self._ids("\n".join(filter(None, parts)), True)
        return {"input_ids": ids[:longest]}, len(ids[:longest]) < len(ids)

    def token_stream(self, text: str) -> Sequence[int]:
        return self._ids(text, False)

    def spell(self, ids: Sequence[int]) -> str:
        return self._llama.spell(self._file, ids)

    def image(self, file: Path) -> Arrays:
        raise InputError(f"{self._file.label} is a language model, and the data is images. Give text.")


def other_tokens(file: GgufFile, llama: LlamaCpp, model: Processor, text: str) -> str | None:
    """A clause on how the file's tokenizer differs from the model's on this text, if it does. Raises CannotRun."""
    starts = range(0, min(len(text), _COMPARED_CHARACTERS), _PIECE)
    pieces = list(filter(None, (text[start : start + _PIECE].strip() for start in starts)))
    pairs = [
        (list(model.tokenize(Passage(0, piece), None)[0]["input_ids"]), llama.tokenize(file, piece, True))
        for piece in pieces
    ]
    if not (differing := [(ours, theirs) for ours, theirs in pairs if ours != theirs]):
        return None
    ours, theirs = differing[0]
    at = next(at for at, (one, other) in enumerate(zip_longest(ours, theirs)) if one != other)
    ours, theirs = ours[at : at + 3], theirs[at : at + 3]
    return (
        f"its tokenizer gives other tokens in {len(differing)} of {len(pairs)} pieces of the text: first {theirs} "
        f"({llama.spell(file, theirs)!r}), where the model's gives {ours} ({model.spell(ours)!r})"
    )
