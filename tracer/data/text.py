"""Text files as users save them: plain lines, or JSON Lines."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracer.core.errors import InputError
from tracer.core.files import require_file

TEXT_SUFFIXES = (".txt", ".jsonl")
MAX_TEXT_BYTES = 256 << 20

_PAIRS = (
    *(("text", "text_pair"), ("question", "context"), ("sentence1", "sentence2")),
    *(("premise", "hypothesis"), ("query", "passage")),
)
_IMAGE_PARTS = ("image", "image_url")
_SINGLES = ("text", "content", "sentence", "prompt")


@dataclass(frozen=True)
class Passage:
    """One sample: a text, a pair of texts, or the turns of a chat."""

    line: int
    text: str = ""
    pair: str | None = None
    chat: tuple[dict[str, Any], ...] = ()  # a turn's content is a text, or a list of texts and images
    is_prompt: bool = False  # the chat waits for the model's answer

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


def read_passages(file: Path) -> list[Passage]:
    """One for each line that is not blank."""
    lines = [(number, line.strip()) for number, line in enumerate(_read(file).split("\n"), 1) if line.strip()]
    if file.suffix.lower() == ".jsonl":
        return [_from_json(number, line, file) for number, line in lines]
    return [Passage(number, line) for number, line in lines]


def read_chats(file: Path) -> list[Passage]:
    return [one for one in read_passages(file) if one.chat] if file.suffix.lower() == ".jsonl" else []


def read_running_text(file: Path, chat_text: Callable[[Passage], str]) -> str:
    """`chat_text` puts a chat through the model's template, which ends it too."""
    if file.suffix.lower() != ".jsonl":
        return _read(file)
    parts = (
        chat_text(one) if one.chat else "\n\n".join(filter(None, (one.text, one.pair))) + "\n\n"
        for one in read_passages(file)
    )
    return "".join(parts).removesuffix("\n\n")


def _read(file: Path) -> str:
    if require_file(file, "data file").stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{file} passes the limit of {MAX_TEXT_BYTES >> 20} MiB for text. Give a part of it.")
    content = file.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"Line {line} of {file} is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{file} holds zero bytes, so it is not UTF-8 text. Save the file as UTF-8.")
    if not text.strip():
        raise InputError(f"{file} holds only blank lines. Give some text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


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
    for first, second in _PAIRS:
        if first in texts and second in texts:
            return Passage(number, texts[first], texts[second])
    for name in (*_SINGLES, *(texts if len(texts) == 1 else ())):
        if name in texts:
            return Passage(number, texts[name])
    raise InputError(f'Cannot tell the text on line {number} of {file}. Write it as {{"text": "..."}}.')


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
