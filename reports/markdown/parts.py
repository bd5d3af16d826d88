"""The pieces of a Markdown report. Users' text goes through `prose` or `code`, so that it stays text."""

import re
from collections.abc import Iterable, Sequence

from reports.text import printable

# Anywhere: inline markup, maths and table cells. At the start: lists, headings and rules. And bare links.
_ACTIVE = re.compile(r"[\\`*\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|:(?=//)|(?<=www)\.")
_LIST_NUMBER = re.compile(r"^(\d+)([.)])(?= |$)")


def prose(text: str) -> str:
    return _LIST_NUMBER.sub(r"\1\\\2", _ACTIVE.sub(r"\\\g<0>", printable(text).strip()))


def code(name: str) -> str:
    text = printable(name)
    if text and text == text.strip() and not {"`", "|"} & set(text):
        return f"`{text}`"
    # A code span cannot hold every such name inside a table, and character references can.
    return "<code>" + "".join(char if char.isalnum() else f"&#{ord(char)};" for char in text) + "</code>"


def code_block(text: str) -> str:
    """Indented, since a name could close a fence."""
    return "\n".join(f"    {printable(line)}" for line in text.split("\n"))


def commands(titled: Iterable[tuple[str, str]]) -> str:
    return "\n\n".join(f"{prose(title)}:\n\n{code_block(printable(line))}" for title, line in titled)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], words: Sequence[int] = (0,)) -> str:
    """The cells are Markdown already. The columns in `words` align left, and the others right."""
    rule = [":--" if index in words else "--:" for index in range(len(headings))]
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, rule, *rows))


def bullets(title: str, lines: Sequence[str], limit: int = 20) -> str:
    more = [f"and {len(lines) - limit:,} more"] if len(lines) > limit else []
    return f"### {title}\n\n" + "\n".join(f"- {prose(line)}" for line in [*lines[:limit], *more]) if lines else ""


def document(*parts: str) -> str:
    return "\n\n".join(filter(None, parts)) + "\n"
