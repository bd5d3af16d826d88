"""Settings that a user typed, as `name:key=value,key=value` or as a TOML table, read with errors that name the fix."""

import math
import re
import tomllib
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import TypeVar

T = TypeVar("T")
Word = TypeVar("Word", bound=str)

_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


class RecipeError(ValueError):
    """A recipe that cannot be read or written. The message names the cause and the fix."""


def plain(word: str) -> str:
    """One spelling for words that differ in letter case, or in `-` and `_`."""
    return word.strip().lower().replace("-", "_")


def quoted(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def unknown(what: str, word: str, known: Iterable[str]) -> str:
    """A sentence for a word that is not among the known ones."""
    spellings = {plain(choice): choice for choice in known}
    close = get_close_matches(plain(word)[:80], spellings, n=1)
    guess = f" Did you mean {spellings[close[0]]!r}?" if close else ""
    choices = f"Use one of: {', '.join(spellings.values())}." if spellings else "Leave it out."
    return f"unknown {what} {quoted(word)}.{guess} {choices}"


def look_up(word: str, table: Mapping[str, T]) -> T | None:
    return next((value for key, value in table.items() if plain(key) == plain(word)), None)


class Options:
    """Ask for each key that you know, then call `finish`, which refuses the rest."""

    def __init__(self, where: str, items: Iterable[tuple[str, object]]) -> None:
        self.where = where
        self._values: dict[str, object] = {}
        self._asked: dict[str, None] = {}
        for key, value in items:
            if plain(key) in self._values:
                raise self.error(f"{quoted(key)} is given twice. Keep one.")
            self._values[plain(key)] = value

    def error(self, message: str) -> RecipeError:
        return RecipeError(f"{self.where}: {message}")

    def has(self, key: str) -> bool:
        self._asked[key] = None
        return key in self._values

    def value(self, key: str, default: object = None) -> object:
        return self._values[key] if self.has(key) else default

    def text(self, key: str, default: str = "") -> str:
        value = self.value(key, default)
        if not isinstance(value, str):
            raise self._wrong(key, "text in quotes")
        return value

    def texts(self, key: str) -> tuple[str, ...]:
        """A list of texts, or one alone."""
        value = self.value(key, [])
        values = [value] if isinstance(value, str) else value
        if not isinstance(values, list) or not all(isinstance(item, str) and item for item in values):
            raise self._wrong(key, "a text in quotes, or a list of them")
        if self.has(key) and not values:
            raise self.error(f"{key} is empty. Name at least one, or leave the key out.")
        return tuple(values)

    def flag(self, key: str, default: bool = False) -> bool:
        found = _FLAGS.get(plain(str(self.value(key, default))))
        if found is None:
            raise self._wrong(key, "true or false")
        return found

    def number(self, key: str, default: float) -> float:
        try:
            found = float(str(self.value(key, default)))
        except ValueError:
            found = math.nan
        if not math.isfinite(found):
            raise self._wrong(key, "a number, such as 99.99")
        return found

    def whole(self, key: str, default: int, low: int, high: int) -> int:
        if not self.has(key):
            return default
        text = str(self.value(key)).strip()
        if not re.fullmatch(r"[+-]?[0-9]{1,18}(\.0)?", text) or not low <= float(text) <= high:
            raise self._wrong(key, f"a whole number from {low} to {high}")
        return int(text.removesuffix(".0"))

    def choice(self, key: str, choices: Iterable[Word], default: Word) -> Word:
        if not self.has(key):
            return default
        word, table = str(self.value(key)), {str(choice): choice for choice in choices}
        found = look_up(word, table)
        if found is None:
            raise self.error(unknown(key, word, table))
        return found

    def finish(self) -> None:
        for key in self._values:
            if key not in self._asked:
                raise self.error(unknown("key", key, self._asked))

    def _wrong(self, key: str, wanted: str) -> RecipeError:
        return self.error(f"{key} is {quoted(self._values[key])}. It must be {wanted}.")


class _InlineOptions(Options):
    """With commas taken, `+` joins the items of a list."""

    def texts(self, key: str) -> tuple[str, ...]:
        return tuple(part.strip() for text in super().texts(key) for part in text.split("+"))


def parse_options(text: str, where: str = "") -> tuple[str, Options]:
    """The name and the options of `name:key=value,key=value`. `where` starts any error message."""
    name, _, rest = text.partition(":")
    where = where or quoted(text)
    items = []
    for item in filter(str.strip, rest.split(",")):
        key, _, value = item.partition("=")
        if not key.strip() or not value.strip():
            raise RecipeError(f"{where}: {quoted(item)} is not key=value. Write name:key=value,key=value.")
        items.append((key, value.strip()))
    return name.strip(), _InlineOptions(where, items)


def parse_toml(text: str, where: str, newest: int, enough: str) -> Options:
    """The top table of a file whose version is at most `newest`. `enough` says how little nesting it needs."""
    try:
        entries = tomllib.loads(text)
    except ValueError as error:
        raise RecipeError(f"{where} is not valid TOML: {error}. Put text in straight quotes, one key a line.") from None
    except RecursionError:
        raise RecipeError(f"{where} is nested too deeply. {enough}") from None
    table = Options(where, entries.items())
    if (version := table.whole("version", newest, 1, 10**6)) > newest:
        raise table.error(f"version {version} is newer than this release reads ({newest}). Upgrade the tracer.")
    return table
