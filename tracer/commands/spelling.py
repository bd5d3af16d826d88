"""A call of a public function as the shell command that does the same, for a report to offer."""

import os
import shlex
from collections.abc import Iterable, Iterator
from typing import Any


def command_line(command: str, model: Any, **options: Any) -> str | None:
    """`options` are the function's keywords. None if one holds a live object, which a shell cannot name."""
    words = ["tracer", command, model, *(word for name, value in options.items() for word in _words(name, value))]
    if not all(isinstance(word, str | os.PathLike) for word in words):
        return None
    return shlex.join(map(os.fspath, words))


def unlike(name: str, given: Iterable[Any]) -> str:
    """A name for a command's output that none of the paths among its arguments has."""
    taken = {os.path.basename(value) for value in given if isinstance(value, str | os.PathLike)}
    while name in taken:
        name = f"more-{name}"
    return name


def _words(name: str, value: Any) -> Iterator[Any]:
    values: Iterable[Any]
    if name == "session_options":
        name, values = "session_option", [f"{key}={entry}" for key, entry in (value or {}).items()]
    else:
        values = value if name in ("custom_ops", "keep", "goal") and isinstance(value, list | tuple) else [value]
    for one in values:
        if one is not None:
            yield from (f"--{name.replace('_', '-')}", str(one) if isinstance(one, int) else one)
