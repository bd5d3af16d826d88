"""Text for a terminal. All of it goes through `styled`, so none of it acts or is read as markup."""

from collections.abc import Iterable, Iterator, Mapping

from rich.console import Console
from rich.text import Text

from reports.document import Inline, Name, Span, Tone, Units, Value, plain
from reports.text import printable

_STYLES: dict[Tone, str] = {"quiet": "dim", "strong": "bold", "good": "green", "warn": "yellow", "bad": "bold red"}
_WRAPPER = Console(color_system=None)


def styled(inline: Inline, tone: Tone = "", bold: bool = False, labels: Mapping[str, str] | None = None) -> Text:
    """`labels` has shorter names for units."""
    text = Text()
    match inline:
        case tuple():
            for part in inline:
                text.append_text(styled(part, labels=labels))
        case Name():
            label = (labels or {}).get(inline.text, inline.text)
            text.append(printable(label), _STYLES.get(inline.tone, "" if labels else "cyan"))
        case Span() | Value():
            text.append(printable(inline.text), _STYLES.get(inline.tone))
        case _:
            text.append(printable(plain(inline)), "cyan" if isinstance(inline, Units) else None)
    text.stylize_before(_STYLES.get(tone, ""))
    if bold:
        text.stylize("bold")
    return text


def wrapped(text: Text, width: int) -> list[Text]:
    """No lines for no text."""
    return list(text.wrap(_WRAPPER, width, overflow="fold")) if text else []


def indented(lines: Iterable[Text], by: int) -> Iterator[Text]:
    return (Text(" " * by) + line for line in lines)
