"""HTML and SVG elements. A plain string is always escaped; only what `tag` returns is markup."""

import html
from collections.abc import Iterable
from typing import TypeAlias

from reports.text import printable

_VOID = ("input", "meta")


class Markup(str):
    """Text that is safe to put in a page as it is."""


Child: TypeAlias = "str | Iterable[Child] | None"


def tag(name: str, /, *children: Child, **attributes: str | float | None) -> Markup:
    """`class_` gives class and `data_x` gives data-x. An attribute that is None or False is left out."""
    opening = name
    for key, value in attributes.items():
        if value is not None and value is not False:
            opening += f' {key.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
    return Markup(f"<{opening}>" if name in _VOID else f"<{opening}>{''.join(map(join, children))}</{name}>")


def join(child: Child) -> str:
    if child is None:
        return ""
    if isinstance(child, str):
        return child if isinstance(child, Markup) else html.escape(printable(child), quote=False)
    return "".join(map(join, child))


def _attribute(value: str | float) -> str:
    if isinstance(value, str):
        return html.escape(printable(value))
    return "" if value is True else f"{value:.6g}"
