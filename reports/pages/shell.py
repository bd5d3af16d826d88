"""What every page shares: its frame, its verdict, sections and tables."""

import base64
import hashlib
import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import groupby

from reports.pages.markup import Child, Markup, tag
from reports.text import BROKEN, MISSING_MARKS, count, printable
from reports.wording.verdict import Level

# Each level has a sign of its own, so that colour is never the only cue.
_SIGNS: dict[Level, str] = {"good": "✓", "warn": "!", "bad": "✕"}
# Rows past these are in the page but not laid out until they are asked for.
_FIRST_ROWS = 25
_GAPS = re.compile(r"([ \n]+)")


@dataclass(frozen=True)
class Column:
    heading: str
    group: str = ""  # a heading above it, shared with its neighbours
    words: bool = False  # it holds text, which the filter searches
    rising: bool = False  # a first click sorts it from small to large, as text always is


@dataclass(frozen=True)
class Cell:
    content: Child
    order: float | None = None  # what it sorts by; None sorts last, and a column of text sorts by its text


def figure_cell(text: str) -> Cell:
    """For an error that is already written out. It sorts as it reads, with a broken one above any number."""
    if text in (MISSING_MARKS[why] for why in BROKEN):
        return Cell(text, math.inf)
    return Cell(text, float(found[0]) if (found := re.search(r"\d.*", text)) else None)


def page(title: str, *body: Child, scripts: Sequence[str] = (), data: object = None) -> str:
    """`scripts` names files of this package, which find `data` as JSON in the element #data."""
    script = "\n".join(_asset(name) for name in ("table.js", "copy.js", *scripts))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; media-src data:; script-src 'sha256-{digest}'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Markup(_asset("page.css"))),
    )
    # With no "<" in it, the JSON cannot end its element.
    stored = Markup(json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"))
    tail = (tag("script", stored, id="data", type="application/json"), tag("script", Markup(script)))
    return "<!DOCTYPE html>\n" + tag("html", head, tag("body", tag("main", body), tail), lang="en") + "\n"


def banner(level: Level, title: str, subject: str, *lines: Child) -> Markup:
    heading = tag("h1", tag("span", _SIGNS[level], class_="sign", aria_hidden="true"), title)
    return tag("header", tag("p", subject, class_="subject"), heading, lines, class_=f"card {level}")


def section(title: str, *content: Child) -> Markup:
    return tag("section", tag("h2", title), content)


def remark(text: str) -> Markup | None:
    return tag("p", text, class_="quiet") if text.strip() else None


def bullet_section(title: str, lines: Sequence[str]) -> Markup | None:
    return section(title, tag("ul", (tag("li", line) for line in lines))) if lines else None


def folded(items: Sequence[Child], shown: int, noun: str) -> list[Child]:
    """The first items, and the rest behind a click."""
    if len(items) <= shown:
        return list(items)
    more = tag("summary", count(len(items) - shown, f"more {noun}"), class_="quiet")
    return [*items[:shown], tag("details", more, items[shown:])]


def code_block(text: str) -> Markup:
    """Text to copy. A long line wraps on the screen only, and never inside a flag or a path."""
    pieces = (Markup(piece) if index % 2 else tag("span", piece) for index, piece in enumerate(_GAPS.split(text)))
    return tag("div", tag("pre", tag("code", pieces)), tag("button", "Copy", type="button"), class_="copy")


def commands(titled: Iterable[tuple[str, str]]) -> list[Child]:
    return [(tag("h3", title, class_="fix"), code_block(printable(line))) for title, line in titled]


def definitions(entries: Iterable[tuple[str, Child]]) -> Markup:
    return tag("dl", ((tag("dt", label), tag("dd", content)) for label, content in entries))


def table(headings: Sequence[str], rows: Iterable[Sequence[Child]], words: int = 1) -> Markup:
    """A short table whose first `words` columns hold text, and the others figures."""

    def line(name: str, cells: Sequence[Child]) -> Markup:
        return tag("tr", (tag(name, cell, class_="words" if 0 < at < words else None) for at, cell in enumerate(cells)))

    head, body = tag("thead", line("th", headings)), tag("tbody", (line("td", row) for row in rows))
    return tag("div", tag("table", head, body, class_="short"), class_="scroll")


def long_table(columns: Sequence[Column], rows: Iterable[Sequence[Cell]]) -> Markup:
    """A table to sort and filter."""
    kinds = ["words" if column.words else None for column in columns]
    groups = [
        tag("th", tag("div", group) if group else None, colspan=len(list(members)), class_="group")
        for group, members in groupby(columns, key=lambda column: column.group)
    ]
    head = (
        tag("th", tag("button", column.heading, type="button"), class_=kind, data_rising=column.rising or column.words)
        for column, kind in zip(columns, kinds, strict=True)
    )
    body = (
        tag(
            "tr",
            (
                tag("td", cell.content, class_=kind, data_order=_order(cell.order))
                for cell, kind in zip(row, kinds, strict=True)
            ),
            hidden=index >= _FIRST_ROWS,
        )
        for index, row in enumerate(rows)
    )
    return tag(
        "div",
        tag("input", type="search", placeholder="Filter", aria_label="Filter the table"),
        tag("div", tag("table", tag("thead", tag("tr", groups), tag("tr", head)), tag("tbody", body)), class_="scroll"),
        tag("p", tag("output"), " ", tag("button", "Show more", type="button", class_="more"), class_="quiet"),
        class_="long",
        data_rows=_FIRST_ROWS,
    )


def _order(value: float | None) -> str | float | None:
    return value if value is None or math.isfinite(value) else "Infinity"


def _asset(name: str) -> str:
    return files("reports.pages").joinpath(name).read_text("utf-8")
