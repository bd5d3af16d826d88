"""A document as one page that opens offline and loads nothing."""

import base64
import hashlib
import json
import math
import re
import zlib
from collections.abc import Iterable, Iterator
from functools import lru_cache
from importlib.resources import files
from itertools import groupby

from reports import document as doc
from reports.names import shorten
from reports.render.charts import chart
from reports.render.markup import Child, Markup, join, tag
from reports.render.pictures import pictures
from reports.text import count, number, percent, printable

# Each level has a sign of its own, so that colour is never the only cue.
_SIGNS: dict[doc.Level, str] = {"good": "✓", "warn": "!", "bad": "✕"}
# Rows past these are in the page but not laid out until they are asked for.
_FIRST_ROWS = 25
_FIRST_UNITS = 8
_NAME_WIDTH = 44
_SPACES = re.compile(r"( +)")
_FLAG = re.compile(r"(?<!\S)(--[a-z][a-z0-9-]{0,24})")


def to_html(document: doc.Document) -> str:
    script = "\n".join(map(_asset, ("table.js", "buttons.js", "panel.js")))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; style-src 'unsafe-inline'; media-src data:; img-src data:; script-src 'sha256-{digest}'"
    )
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", document.title),
        tag("style", Markup(_asset("page.css"))),
    )
    # Panels wait as text, since a large model has thousands. They are much alike, so they compress well.
    in_a_panel = _Drawing(())
    panels = [join(in_a_panel.blocks(blocks)) for blocks in document.panels.values()]
    stored = base64.b64encode(zlib.compress(json.dumps(panels).encode())).decode()
    body = (
        tag("main", _Drawing(document.panels).blocks(document.blocks)),
        tag("dialog", id="panel", aria_label="One unit"),
        tag("script", stored, id="panels", type="text/plain"),
        tag("script", Markup(script)),
    )
    return "<!DOCTYPE html>\n" + tag("html", head, tag("body", body), lang="en") + "\n"


class _Drawing:
    def __init__(self, with_panels: Iterable[str]) -> None:
        self.keys = {name: key for key, name in enumerate(with_panels)}
        self.labels = shorten(self.keys, _NAME_WIDTH)

    def blocks(self, blocks: Iterable[doc.Block]) -> Iterator[Child]:
        return map(self.block, blocks)

    def block(self, block: doc.Block) -> Child:
        match block:
            case doc.Paragraph() if block.text:
                return tag("p", self.inline(block.text), class_=block.tone or None)
            case doc.Bullets():
                return tag("ul", (tag("li", self.inline(item)) for item in block.items))
            case doc.Facts():
                return tag("dl", ((tag("dt", self.inline(a)), tag("dd", self.inline(b))) for a, b in block.entries))
            case doc.Code():
                return _code(block)
            case doc.Table():
                return self.table(block), self.block(doc.Paragraph(block.caption, "quiet"))
            case doc.Chart():
                return chart(block, self.keys)
            case doc.Pictures():
                return pictures(block)
            case doc.HistogramChart() if block.bins:
                return _histogram(block)
            case doc.Headline():
                heading = tag("h1", tag("span", _SIGNS[block.level], class_="sign", aria_hidden="true"), block.title)
                inner = self.blocks([doc.Paragraph(block.summary), *block.lines, *block.blocks])
                return tag("header", tag("p", block.subject, class_="subject"), heading, inner, data_level=block.level)
            case doc.Section():
                heading = tag("h2", self.inline(block.title)) if block.title else Markup()
                return tag("section", heading, self.blocks(block.blocks))
            case doc.Card():
                tags = ((" ", tag("span", text, class_="tag")) for text in block.tags)
                return tag("article", tag("h3", self.inline(block.title), tags), self.blocks(block.blocks))
            case doc.Details():
                summary = tag("summary", self.inline(block.summary))
                return tag("details", summary, self.blocks(block.blocks), open=block.open)
        return None

    def inline(self, inline: doc.Inline) -> Child:
        match inline:
            case str():
                return _with_whole_flags(inline)
            case tuple():
                return [self.inline(part) for part in inline]
            case doc.Name(text, tone, unit):
                if not unit or text not in self.labels:
                    return tag("code", text, class_=tone or None)
                if text not in self.keys:
                    return tag("code", self.labels[text], title=text)
                return tag("button", self.labels[text], class_="name", data_key=self.keys[text], title=text)
            case doc.Value(bar=float() | int() as bar):
                return tag("span", inline.text, class_="bar", style=f"--bar:{min(max(bar, 0), 1):.0%}")
            case doc.Span() | doc.Value():
                words = _with_whole_flags(inline.text)
                return tag("span", words, class_=inline.tone) if inline.tone else words
            case doc.Units():
                names = [(self.inline(doc.Name(name, unit=True)), " ") for name in inline.names]
                rest = names[_FIRST_UNITS:]
                more = tag("details", tag("summary", count(len(rest), "more unit")), rest) if rest else None
                return tag("div", names[:_FIRST_UNITS], more, class_="units")
            case doc.More():
                return tag("button", inline.text, class_="rest"), tag("span", self.inline(inline.rest), hidden=True)
            case doc.Audio():
                return tag("audio", controls=True, src=f"data:audio/wav;base64,{base64.b64encode(inline.wav).decode()}")

    def table(self, table: doc.Table) -> Markup:
        columns = table.columns
        for column in columns:
            if column.units and not self.keys:
                self.labels |= shorten(column.units, _NAME_WIDTH)
        ordered = [any(_order(cell) is not None for cell in column.cells) for column in columns]
        sorts = table.length > 1 and any(ordered)
        groups = [
            tag("th", tag("div", group) if group else None, colspan=len(list(members)), class_="group")
            for group, members in groupby(columns, key=lambda column: column.group)
        ]
        headings = (
            _heading(column, sorts and bool(column.heading) and (column.words or has_order), _style(table, column))
            for column, has_order in zip(columns, ordered, strict=True)
        )
        head = tag("thead", tag("tr", groups) if len(groups) > 1 else None, tag("tr", headings))
        body = tag("tbody", (self.row(table, index) for index in range(table.length)))
        grid = tag("div", tag("table", head, body), class_="scroll")
        if not table.long:
            return tag("div", grid, class_="short")
        search = tag("input", type="search", placeholder="Filter", aria_label="Filter the table")
        more = tag("p", tag("output"), " ", tag("button", "Show more", class_="more"), class_="quiet")
        return tag("div", search, grid, more, class_="long", data_rows=_FIRST_ROWS)

    def row(self, table: doc.Table, index: int) -> Markup:
        cells = []
        for column in table.columns:
            cell = column.cells[index]
            content = self.inline(cell)
            if table.remarks and doc.plain(table.remarks[index]) and _style(table, column) == "words names":
                content = (content, tag("small", self.inline(table.remarks[index])))
            cells.append(tag("td", content, class_=_style(table, column), data_order=_order(cell)))
        keywords = table.keywords[index] if table.keywords else None
        return tag("tr", cells, data_keywords=keywords, hidden=table.long and index >= _FIRST_ROWS)


def _with_whole_flags(text: str) -> Child:
    """A browser would break a line after the dashes of a flag."""
    if "--" not in text:
        return text
    return [tag("span", part, class_="flag") if at % 2 else part for at, part in enumerate(_FLAG.split(text))]


def _style(table: doc.Table, column: doc.Column) -> str | None:
    """The first column of names, or else of words, is marked, so that it can stay in view."""
    named = (one for one in table.columns if one.units or (one.cells and isinstance(one.cells[0], doc.Name)))
    return None if not column.words else "words names" if column is next(named, table.columns[0]) else "words"


def _heading(column: doc.Column, sorts: bool, style: str | None) -> Markup:
    content = tag("button", column.heading, data_rising=column.rising or column.words) if sorts else column.heading
    return tag("th", content, class_=style)


def _order(cell: doc.Inline) -> str | float | None:
    if not isinstance(cell, doc.Value) or cell.order is None:
        return None
    return cell.order if math.isfinite(cell.order) else "-Infinity" if cell.order < 0 else "Infinity"


def _code(code: doc.Code) -> Child:
    """A long line wraps on the screen only, and inside a flag or a path only if that is wider still."""
    lines = (
        join(piece if index % 2 else tag("span", piece) for index, piece in enumerate(_SPACES.split(line)))
        for line in code.lines
    )
    box = tag("div", tag("pre", tag("code", Markup("\n".join(lines)))), tag("button", "Copy"), class_="copy")
    return tag("h3", code.title, class_="good") if code.title else None, box


def _histogram(histogram: doc.HistogramChart) -> Markup:
    """Its numbers only, which the panel's script draws: the pictures of all units would take many megabytes."""
    total = sum(entry.count for entry in histogram.bins) or 1
    grid = histogram.grid or [("held", None)] * len(histogram.bins)
    bins = [
        [_edge(entry.low), _edge(entry.high), entry.count, percent(entry.count / total), *met]
        for entry, met in zip(histogram.bins, grid, strict=True)
    ]
    data = {"format": histogram.format and printable(histogram.format), "bins": bins}
    return tag("div", json.dumps(data, separators=(",", ":")), class_="histogram", hidden=True)


@lru_cache(maxsize=1024)
def _edge(value: float) -> str:
    """All histograms share their edges, and a large model has hundreds of thousands."""
    return number(value, 2)


def _asset(name: str) -> str:
    return files("reports.render").joinpath(name).read_text("utf-8")
