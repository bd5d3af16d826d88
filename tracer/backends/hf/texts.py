"""All that lies between a user's text and a model's tokens, whether it comes from a folder or from a GGUF file."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tracer.backends.hf.sources import library, quietly
from tracer.core.errors import InputError
from tracer.data.text import Passage, text_of

Chat = Sequence[Mapping[str, Any]]


class TemplateRefusal(Exception):
    """A chat template raised an error. The message is its own."""


@dataclass(frozen=True, eq=False)
class TextSettings:
    encode: Callable[[str, bool], Sequence[int]] | None  # with or without its start and end tokens; None if none runs
    spell: Callable[[Sequence[int]], str]
    vocabulary: Mapping[int, str]
    merges: Sequence[str] = ()
    special_ids: frozenset[int] = frozenset()
    templates: Mapping[str, str] = field(default_factory=dict)  # by name, where the usual one is "default"
    named_tokens: Mapping[str, str] = field(default_factory=dict)  # such as "bos_token", which templates read
    stop_ids: frozenset[int] = frozenset()  # that its files name
    implied_stop_ids: frozenset[int] = frozenset()  # that its runtime knows by their names
    is_converted: bool = False  # from a folder, by a converter that keeps only what its runtime needs

    def render(self, chat: Chat, with_prompt: bool = False, name: str = "default", **more: Any) -> str:
        """Raises TemplateRefusal."""
        library()
        from transformers.utils.chat_template_utils import render_jinja_template

        template = self.templates.get(name) or self.templates.get("default") or next(iter(self.templates.values()))
        try:
            with quietly():
                texts, _ = render_jinja_template(
                    [list(chat)], chat_template=template, add_generation_prompt=with_prompt, **self.named_tokens, **more
                )
        except Exception as error:  # a template is a program, and may fail in any way
            raise TemplateRefusal(" ".join(str(error).split())[:240].rstrip(".")) from None
        return texts[0]

    def chat_text(self, passage: Passage) -> str:
        """Without a template, the turns follow each other on lines of their own."""
        if not self.templates:
            return "".join(f"{text_of(turn)}\n" for turn in passage.chat)
        chat = [
            turn | {"content": text_of(turn)} if isinstance(turn.get("content"), list) else turn
            for turn in passage.chat
        ]
        try:
            return self.render(chat, passage.is_prompt)
        except TemplateRefusal as error:
            raise refused_chat(passage.line, error) from None

    def named(self, token: int) -> str:
        return f"{self.vocabulary[token]!r} ({token})" if token in self.vocabulary else str(token)


def refused_chat(line: int, error: Exception) -> InputError:
    return InputError(
        f"The model's chat template refuses the chat on line {line} of the data: {error}. Change or remove that chat."
    )


def ids_in(given: Any) -> frozenset[int]:
    """A configuration gives one token, a list of them, or None."""
    return frozenset(given if isinstance(given, list | tuple) else [] if given is None else [given])


def settings_of_tokenizer(tokenizer: Any) -> TextSettings:
    backend, template = getattr(tokenizer, "backend_tokenizer", None), tokenizer.chat_template
    merges = json.loads(backend.to_str())["model"].get("merges", ()) if backend else ()
    added = (token for token, one in tokenizer.added_tokens_decoder.items() if one.special)
    return TextSettings(
        encode=lambda text, is_whole: tokenizer(text, add_special_tokens=is_whole, verbose=False)["input_ids"],
        spell=lambda ids: tokenizer.decode(list(ids), clean_up_tokenization_spaces=False),
        vocabulary={token: text for text, token in tokenizer.get_vocab().items()},
        merges=[merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
        special_ids=frozenset((*tokenizer.all_special_ids, *added)),
        templates=template if isinstance(template, dict) else {"default": template} if template else {},
        named_tokens={name: one for name, one in tokenizer.special_tokens_map.items() if isinstance(one, str)},
    )
