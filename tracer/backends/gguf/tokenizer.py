"""A file's own tokenizer, as llama.cpp runs it, and whether it gives the model's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn

from gguf import Keys, TokenType

from tracer.analysis.tokens import as_numbers
from tracer.backends.gguf.file import GgufFile
from tracer.backends.gguf.llama_cpp import LlamaCpp
from tracer.backends.hf.processor import HubProcessor
from tracer.backends.hf.sources import Source
from tracer.backends.hf.texts import TextSettings
from tracer.core.errors import CannotRun, InputError
from tracer.data.raw import TextModel, Tokens
from tracer.data.text import Passage

_NAMED = {"bos_token": Keys.Tokenizer.BOS_ID, "eos_token": Keys.Tokenizer.EOS_ID}  # all that llama.cpp gives a template
_STOPS = (Keys.Tokenizer.EOS_ID, Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID)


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
        text = self.chat_text(passage) if passage.chat else "\n".join(filter(None, (passage.text, passage.pair)))
        ids = self._ids(text, not (passage.chat and self.text_settings.templates))
        return {"input_ids": ids[:longest]}, len(ids[:longest]) < len(ids)

    def token_stream(self, text: str) -> Sequence[int]:
        return self._ids(text, False)

    def spell(self, ids: Sequence[int]) -> str:
        return self._llama.spell(self._file, ids)

    @cached_property
    def text_settings(self) -> TextSettings:
        return text_settings_of(self._file, self._llama)

    def chat_text(self, passage: Passage) -> str:
        return self.text_settings.chat_text(passage)

    def image(self, file: Path) -> NoReturn:
        raise InputError(f"{self._file.label} is a language model, and the data is images or audio. Give text.")

    def audio(self, file: Path) -> NoReturn:
        self.image(file)

    def chat_with_images(self, passage: Passage, folder: Path) -> NoReturn:
        self.image(folder)


def text_settings_of(file: GgufFile, llama: LlamaCpp | None) -> TextSettings:
    """Without llama.cpp, only the template and the stop tokens can be compared."""
    metadata, key = file.metadata, Keys.Tokenizer.CHAT_TEMPLATE
    vocabulary = dict(enumerate(metadata.get(Keys.Tokenizer.LIST, ())))
    kinds = enumerate(metadata.get(Keys.Tokenizer.TOKEN_TYPE, ()))
    return TextSettings(
        encode=None if llama is None else partial(llama.tokenize, file),
        spell=as_numbers if llama is None else partial(llama.spell, file),
        vocabulary=vocabulary,
        merges=metadata.get(Keys.Tokenizer.MERGES, ()),
        special_ids=frozenset(token for token, kind in kinds if kind == TokenType.CONTROL),
        templates={
            name.removeprefix(key)[1:] or "default": text
            for name, text in metadata.items()
            if (name == key or name.startswith(f"{key}.")) and text
        },
        named_tokens={name: vocabulary[metadata[at]] for name, at in _NAMED.items() if metadata.get(at) in vocabulary},
        stop_ids=frozenset(metadata[at] for at in _STOPS if at in metadata),
        implied_stop_ids=frozenset() if llama is None else llama.stop_ids(file),
        is_converted=True,
    )
