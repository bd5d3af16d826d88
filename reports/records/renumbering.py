"""Gives a record's samples the numbers that they have in the user's data."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from functools import cache
from typing import Any, TypeVar

Value = TypeVar("Value")


def renumbered(value: Value, position: Callable[[int], int]) -> Value:
    def walk(item: Any, name: str) -> Any:
        if name == "sample":
            return position(item)
        if name == "worst_samples":
            return tuple(replace(worst, index=position(worst.index)) for worst in item)
        if isinstance(item, tuple) and item and is_dataclass(item[0]):
            parts = tuple(walk(one, "") for one in item)
            return item if all(new is old for new, old in zip(parts, item, strict=True)) else parts
        kind: type = type(item)
        if not (keys := _field_names(kind)):
            return item
        # Most parts of a record name no sample, and are kept as they are.
        changes = {key: new for key in keys if (new := walk(old := getattr(item, key), key)) is not old}
        return replace(item, **changes) if changes else item

    return walk(value, "")


@cache
def _field_names(kind: type) -> tuple[str, ...]:
    return tuple(one.name for one in fields(kind)) if is_dataclass(kind) else ()
