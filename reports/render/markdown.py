"""A document as Markdown, for a pull request. All text goes through `prose` or `code`, so that it stays text."""

import re
from collections.abc import Iterable, Iterator

from reports import document as doc
from reports.text import printable

# Anywhere: inline markup, maths and table cells. At the start: lists, headings and rules. And bare links.
_ACTIVE = re.compile(r"[\\`*\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|:(?=//)|(?<=www)\.")
_LIST_NUMBER = re.compile(r"^(\d+)([.)])(?= |$)")


def to_markdown(document: doc.Document) -> str:
    return "\n\n".join(filter(None, _parts(document.blocks, depth=3))) + "\n"


def prose(text: str) -> str:
    return _LIST_NUMBER.sub(r"\1\\\2", _ACTIVE.sub(r"\\\g<0>", printable(text).strip()))


def code(name: str) -> str:
    text = printable(name)
    if text and text == text.strip() and not {"`", "|"} & set(text):
        return f"`{text}`"
    # A code span cannot hold every such name inside a table, and character references can.
    return "<code>" + "".join(char if char.isalnum() else f"&#{ord(char)};" for char in text) + "</code>"


def _inline(inline: doc.Inline) -> str:
    match inline:
        case tuple():
            return " ".join(filter(None, map(_inline, inline)))
        case doc.Name():
            return code(inline.text)
        case doc.Units():
            return doc.plain(doc.Units([code(name) for name in inline.names], inline.more))
    return prose(doc.plain(inline))


def _parts(blocks: Iterable[doc.Block], depth: int) -> Iterator[str]:
    for block in blocks:
        match block:
            case doc.Paragraph():
                text = _inline(block.text)
                yield f"> {text}" if text and block.tone == "warn" else text
            case doc.Bullets():
                yield "\n".join(f"- {_inline(item)}" for item in block.items)
            case doc.Facts():
                yield "\n".join(f"- **{_inline(label)}:** {_inline(text)}" for label, text in block.entries)
            case doc.Code():
                # Indented, since a name could close a fence. The title ends any list, which would take the indent.
                yield f"{prose(block.title or 'Run')}:"
                yield "\n".join(f"    {printable(line)}" for line in block.lines)
            case doc.Table():
                yield from (_table(block), _inline(block.caption))
            case doc.Headline():
                yield from (f"## {prose(block.title)}", block.subject and code(block.subject), prose(block.summary))
                yield from _parts([*block.lines, *block.blocks], depth)
            case doc.Section():
                yield f"{'#' * depth} {_inline(block.title)}" if block.title else ""
                yield from _parts(block.blocks, depth + 1 if block.title else depth)
            case doc.Card():
                yield from _parts(
                    [doc.Section(block.title, [doc.Paragraph(" · ".join(block.tags)), *block.blocks])], depth
                )
            case doc.Details():
                yield from _parts([doc.Section(block.summary, block.blocks)], depth)


def _table(table: doc.Table) -> str:
    columns = [*table.columns]
    if any(map(doc.plain, table.remarks)):
        columns.append(doc.Column("note", table.remarks, words=True))
    rows = [
        [prose(f"{column.group} {column.heading}") for column in columns],
        [":--" if column.words else "--:" for column in columns],
        *([_inline(column.cells[index]) for column in columns] for index in range(table.length)),
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
