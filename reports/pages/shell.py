"""What every page shares: its frame, its verdict, sections and tables."""

import base64
import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import groupby

from reports.pages.markup import Child, Markup, tag
from reports.wording.verdict import Level

# Each level has a sign of its own, so that colour is never the only cue.
_SIGNS: dict[Level, str] = {"good": "✓", "warn": "!", "bad": "✕"}
# Rows past these are in the page but not laid out until they are asked for.
_FIRST_ROWS = 25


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


def page(title: str, *body: Child, scripts: Sequence[str] = (), data: object = None) -> str:
    """`scripts` names files of this package, which find `data` as JSON in the element #data."""
    script = "\n".join(_asset(name) for name in ("table.js", *scripts))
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


def definitions(entries: Iterable[tuple[str, Child]]) -> Markup:
    return tag("dl", ((tag("dt", label), tag("dd", content)) for label, content in entries))


def table(headings: Sequence[str], rows: Iterable[Sequence[Child]]) -> Markup:
    """A short table whose first column holds names."""
    head = tag("thead", tag("tr", (tag("th", heading) for heading in headings)))
    body = tag("tbody", (tag("tr", (tag("td", cell) for cell in row)) for row in rows))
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
