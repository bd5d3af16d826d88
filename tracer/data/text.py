"""Text files as users save them: plain lines, JSON Lines, or a table with a column of text."""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tracer.core.errors import InputError
from tracer.core.files import read_text
from tracer.data.tables import TABLE_SUFFIXES, is_label_name, read_named

TEXT_SUFFIXES = (".txt", ".jsonl", *TABLE_SUFFIXES)

_PAIRS = (
    *(("text", "text_pair"), ("question", "context"), ("sentence1", "sentence2")),
    *(("premise", "hypothesis"), ("query", "passage"), ("query", "document")),
    *(("question1", "question2"), ("question", "sentence"), ("text1", "text2"), ("text_a", "text_b")),
)
_IMAGE_PARTS = ("image", "image_url")
_SINGLES = ("text", "content", "sentence", "prompt", "review", "comment", "tweet", "message", "question", "query")


@dataclass(frozen=True)
class Passage:
    """One sample: a text, a pair of texts, or the turns of a chat."""

    line: int
    text: str = ""
    pair: str | None = None
    chat: tuple[dict[str, Any], ...] = ()  # a turn's content is a text, or a list of texts and images
    is_prompt: bool = False  # the chat waits for the model's answer
    label: str | None = None

    @property
    def images(self) -> list[str]:
        """The files that the chat names."""
        parts = (part for turn in self.chat if isinstance(turn.get("content"), list) for part in turn["content"])
        return [image_of(part) for part in parts if part["type"] != "text"]


def image_of(part: dict[str, Any]) -> str:
    given = next((part[key] for key in ("image", "path", "url", "image_url") if key in part), "")
    return str(given.get("url", "") if isinstance(given, dict) else given).removeprefix("file://")


def text_of(turn: dict[str, Any]) -> str:
    content = turn.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


@dataclass(frozen=True)
class TextFile:
    """A file of text, which is parsed at most once."""

    path: Path

    @cached_property
    def passages(self) -> list[Passage]:
        """One for each line that is not blank."""
        file = self.path
        if file.suffix.lower() in TABLE_SUFFIXES:
            return _from_table(file)
        lines = [(number, line.strip()) for number, line in enumerate(_read(file).split("\n"), 1) if line.strip()]
        if file.suffix.lower() == ".jsonl":
            return [_from_json(number, line, file) for number, line in lines]
        return [Passage(number, line) for number, line in lines]

    @property
    def is_plain(self) -> bool:
        return self.path.suffix.lower() == ".txt"

    @property
    def chats(self) -> list[Passage]:
        return [one for one in self.passages if one.chat] if self.path.suffix.lower() == ".jsonl" else []

    def running_text(self, chat_text: Callable[[Passage], str]) -> str:
        """`chat_text` puts a chat through the model's template, which ends it too."""
        if self.is_plain:
            return _read(self.path)
        parts = (
            chat_text(one) if one.chat else "\n\n".join(filter(None, (one.text, one.pair))) + "\n\n"
            for one in self.passages
        )
        return "".join(parts).removesuffix("\n\n")


def _read(file: Path) -> str:
    if not (text := read_text(file, "data file")).strip():
        raise InputError(f"{file} holds only blank lines. Give some text.")
    return text


def _text_names(names: Collection[str]) -> tuple[str, ...]:
    """Returns the name of the text, or those of a pair, among the columns or fields of a sample."""
    others = [name for name in names if not is_label_name(name) and name not in ("", "id", "idx", "index")]
    known = (*_PAIRS, *((name,) for name in _SINGLES))
    return next((one for one in known if all(name in names for name in one)), tuple(others) if len(others) == 1 else ())


def is_known_text(names: Sequence[str]) -> bool:
    return len(found := _text_names(names)) == 2 or any(name in _SINGLES for name in found)


def is_text_header(names: Sequence[str]) -> bool:
    return is_known_text(names) or bool(_text_names(names) and any(map(is_label_name, names)))


def _from_table(file: Path) -> list[Passage]:
    if (table := read_named(file, is_text_header)) is None:
        raise InputError(
            f"Cannot tell which column of {file} holds the text. Add a header that names it 'text'. "
            "A table of numbers goes in as a .npy file."
        )
    if not table.rows:
        raise InputError(f"{file} has a header and no rows. Give some text.")
    first, *second = map(table.column, _text_names(table.header))
    labels = [table.column(name) for name in table.header if is_label_name(name)]
    for (line, _), text in zip(table.rows, first, strict=True):
        if not text:
            raise InputError(f"Line {line} of {file} has no text. Remove it.")
    return [
        Passage(line, first[at], second[0][at] if second else None, label=labels[0][at] if len(labels) == 1 else None)
        for at, (line, _) in enumerate(table.rows)
    ]


def _from_json(number: int, line: str, file: Path) -> Passage:
    try:
        value = json.loads(line)
        json.dumps(value, ensure_ascii=False).encode()  # half a surrogate pair is valid JSON, and no text
    except (ValueError, RecursionError) as error:
        raise InputError(f"Line {number} of {file} is not JSON ({error}). Write one object a line.") from None
    if isinstance(value, str):
        return Passage(number, value)
    fields = value if isinstance(value, dict) else {}
    if _is_chat(fields.get("messages")):
        return Passage(number, chat=tuple(fields["messages"]))
    texts = {key.casefold(): text for key, text in fields.items() if isinstance(text, str)}
    if names := _text_names(texts) or tuple(texts if len(texts) == 1 else ()):
        labels = [_spelled(one) for key, one in fields.items() if is_label_name(key) and key.casefold() not in names]
        pair = texts[names[1]] if len(names) == 2 else None
        return Passage(number, texts[names[0]], pair, label=labels[0] if len(labels) == 1 else None)
    raise InputError(f'Cannot tell the text on line {number} of {file}. Write it as {{"text": "..."}}.')


def _spelled(label: Any) -> str:
    """Returns a JSON label as a table would hold it: null is an empty cell, and true and false are 1 and 0."""
    return "" if label is None else str(int(label) if isinstance(label, bool) else label).strip()


def _is_chat(turns: Any) -> bool:
    return (
        isinstance(turns, list)
        and bool(turns)
        and all(isinstance(turn, dict) and "role" in turn and _has_content(turn) for turn in turns)
    )


def _has_content(turn: dict[str, Any]) -> bool:
    if not isinstance(content := turn.get("content"), list):
        return isinstance(content, str) or (content is None and "tool_calls" in turn)
    return all(
        isinstance(part, dict)
        and (isinstance(part.get("text"), str) if part.get("type") == "text" else part.get("type") in _IMAGE_PARTS)
        for part in content
    )
