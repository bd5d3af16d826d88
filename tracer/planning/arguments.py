"""Checks what a user asks of a plan, before any work starts."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from emulators.recipes import Recipe
from reports.records.plan import CostKind, Remedy
from tracer.core.errors import InputError
from tracer.metrics.goals import Goal

REMEDIES: tuple[Remedy, ...] = tuple(remedy for remedy in get_args(Remedy) if remedy != "bits")
_COSTS: tuple[CostKind, ...] = get_args(CostKind)
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_BYTES = {"b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_BITS = ("bit", "bits", "bpw")


@dataclass(frozen=True)
class Budget:
    amount: float
    is_bits: bool = False  # for each weight of the FP32 model, and otherwise bytes

    def in_bytes(self, count_weights: Callable[[], int]) -> int:
        return int(self.amount * count_weights() / 8 if self.is_bits else self.amount)


@dataclass(frozen=True)
class PlanOptions:
    goals: Sequence[Goal]  # on the outputs
    remedies: Sequence[Remedy] = ("float",)
    cost: CostKind = "macs"
    keep: Sequence[str] = ()
    keep_low: Sequence[str] = ()
    deadline: float | None = None  # of the whole command, on time.monotonic
    saved: Recipe | None = None  # an earlier plan, whose own rules are pins
    budget: Budget | None = None
    latency_goal: Goal | None = None
    output: Path | None = None
    saves_recipe: bool = False
    asked: Collection[str] = ()  # which of `cost` and `remedies` the user gave

    @property
    def suffix(self) -> str:
        return self.output.suffix.lower() if self.output else ""

    def by_default(self, **defaults: Any) -> "PlanOptions":
        """Returns the options with these values for those that the user did not give."""
        return replace(self, **{name: value for name, value in defaults.items() if name not in self.asked})


def read_budget(given: str | float) -> Budget:
    text = given.strip().lower() if isinstance(given, str) else f"{given:f}b"
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)[ -]?([a-z]+)", text)
    if match and float(match[1]) > 0 and match[2] in (*_BYTES, *_BITS):
        return Budget(float(match[1]) * _BYTES.get(match[2], 1), match[2] in _BITS)
    raise InputError(f"The budget is {given}. Give a size such as 130MB, or bits for each weight, such as 4.5bit.")


def read_remedies(given: str | Iterable[str]) -> tuple[Remedy, ...]:
    texts = [given] if isinstance(given, str) else given
    names = [re.sub(r"[-_ ]", "", name.lower()) for text in texts for name in re.split(r"[,;+]", text) if name.strip()]
    known = {remedy.replace("_", ""): remedy for remedy in REMEDIES}
    unknown = [name for name in names if name not in (*known, "all")]
    if unknown or not names:
        problem = f"There is no remedy {unknown[0]!r}" if unknown else "No remedy is named"
        raise InputError(f"{problem}. Give all, or a list of: {', '.join(REMEDIES)}.")
    # A dynamic scale is only given when it is named, since an NPU has none.
    return tuple(remedy for name, remedy in known.items() if name in names or ("all" in names and remedy != "dynamic"))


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
