"""Writing to whatever the terminal, file or pipe turns out to be."""

import os
from typing import TextIO

from rich.console import Console

from reports.document import Document
from reports.render.terminal import lines_of

PIPED_WIDTH = 100
_NARROWEST = 40

# One cell each, so that columns stay aligned.
_ASCII = str.maketrans("…·→─█▏∞•│", "*->-#|I*|")


def write(document: Document, stream: TextIO) -> None:
    """In colour on a terminal, and as plain text in a pipe or under NO_COLOR."""
    console = Console(file=stream)
    width = console.width if stream.isatty() or "COLUMNS" in os.environ else PIPED_WIDTH
    if console.is_terminal and not os.environ.get("NO_COLOR") and not console.legacy_windows:
        with console.capture() as captured:
            for line in lines_of(document, max(width, _NARROWEST)):
                console.print(line, soft_wrap=True)
        write_text(captured.get(), stream)
    else:
        write_text(plain_text(document, width), stream)


def plain_text(document: Document, width: int = PIPED_WIDTH) -> str:
    return "".join(line.plain.rstrip() + "\n" for line in lines_of(document, max(width, _NARROWEST)))


def write_text(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    if not encoding.lower().startswith("utf"):
        text = text.translate(_ASCII)
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except BrokenPipeError:
        # The reader has all that it wants, as with `| head`. Python would complain again when it flushes at exit.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
