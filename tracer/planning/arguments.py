"""Checks what a user asks of a plan, before any work starts."""

import math
import re
from collections.abc import Iterable
from typing import get_args

from reports.records.plan import CostKind, Remedy
from tracer.core.errors import InputError

REMEDIES: tuple[Remedy, ...] = get_args(Remedy)
_COSTS: tuple[CostKind, ...] = get_args(CostKind)
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


def read_remedies(given: str | Iterable[str]) -> tuple[Remedy, ...]:
    texts = [given] if isinstance(given, str) else given
    names = [re.sub(r"[-_ ]", "", name.lower()) for text in texts for name in re.split(r"[,;+]", text) if name.strip()]
    known = {remedy.replace("_", ""): remedy for remedy in REMEDIES}
    unknown = [name for name in names if name not in (*known, "all")]
    if unknown or not names:
        problem = f"There is no remedy {unknown[0]!r}" if unknown else "No remedy is named"
        raise InputError(f"{problem}. Give all, or a list of: {', '.join(REMEDIES)}.")
    return tuple(remedy for name, remedy in known.items() if name in names or "all" in names)


def read_cost(given: str) -> CostKind:
    for kind in _COSTS:
        if kind == given.strip().lower():
            return kind
    raise InputError(f"There is no cost {given!r}. Choose from: {', '.join(_COSTS)}.")


def read_seconds(given: str | float) -> float:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(s|m|min|h|)", given.strip().lower()) if isinstance(given, str) else None
    seconds = float(match[1]) * _SECONDS[match[2]] if match else math.nan if isinstance(given, str) else given
    if not 0 < seconds < math.inf:
        raise InputError(f"The time budget is {given}. Give seconds above 0, or a time such as 10m or 1h.")
    return seconds
