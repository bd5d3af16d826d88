"""What every way of losing bits has in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

# "preactivation" lies between an operation and the activation that is fused into it.
Role = Literal["input", "weight", "bias", "preactivation", "output"]


@dataclass(frozen=True)
class Grid:
    """The representable values around a tensor. Each field broadcasts against that tensor."""

    low: np.ndarray
    high: np.ndarray
    step: np.ndarray
    smallest_normal: float | None = None  # None where the steps are even and one scale sets them all


@dataclass(frozen=True)
class Encoding:
    """How a rounder holds its values."""

    bits: int  # of one value in memory, without its share of the scales
    # "static": the scales are fixed. "dynamic": they are fitted to each tensor. "block": the format has its own.
    scaling: Literal["none", "static", "dynamic", "block"] = "none"
    is_integer: bool = False
    block_size: int = 0  # neighbours that share a scale; 0 per tensor or per channel
    static_scales: int = 0
    largest_block_sum: float | None = None  # where it also stores the sum of each block
    joins_rows: bool = False  # what it makes of one row depends on the others, though each has scales of its own

    @property
    def depends_on_batch(self) -> bool:
        """Whether, for an activation, a sample's result depends on the samples beside it."""
        return self.joins_rows or (self.scaling == "dynamic" and not self.block_size)


class Rounder(Protocol):
    """Rounds float32 values to a format and back. Rounders are immutable and hashable."""

    @property
    def label(self) -> str:
        """A few words for a report, such as "uint8 per tensor"."""

    @property
    def significant_bits(self) -> int:
        """How many bits the largest value keeps."""

    @property
    def encoding(self) -> Encoding: ...

    def round(self, x: np.ndarray) -> np.ndarray:
        """A new float32 array of the values that the format holds for `x`."""

    def grid(self, x: np.ndarray) -> Grid:
        """The range and the spacing that `x` meets."""


class Fitting(ABC):
    """A rounder that takes its scales from the values that it meets."""

    @abstractmethod
    def fit(self, x: np.ndarray) -> Rounder:
        """The same format, with its scales fixed for `x`."""

    def round(self, x: np.ndarray) -> np.ndarray:
        return self.fit(x).round(x)

    def grid(self, x: np.ndarray) -> Grid:
        return self.fit(x).grid(x)


def label_for(rounder: Rounder, role: str) -> str:
    """A weight's scales are fitted once and stored, so only an activation is called dynamic."""
    is_dynamic = rounder.encoding.scaling == "dynamic" and role not in ("weight", "bias")
    return f"dynamic {rounder.label}" if is_dynamic else rounder.label
