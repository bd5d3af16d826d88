"""Gives a record's samples the numbers that they have in the user's data."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

Value = TypeVar("Value")


def renumbered(value: Value, position: Callable[[int], int]) -> Value:
    def walk(item: Any, name: str) -> Any:
        if name == "sample":
            return position(item)
        if name == "worst_samples":
            return tuple(replace(worst, index=position(worst.index)) for worst in item)
        if isinstance(item, tuple) and item and is_dataclass(item[0]):
            return tuple(walk(one, "") for one in item)
        if is_dataclass(item) and not isinstance(item, type):
            return replace(item, **{one.name: walk(getattr(item, one.name), one.name) for one in fields(item)})
        return item

    return walk(value, "")
