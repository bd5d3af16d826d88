"""A unit as someone else's code gets it: a callback, or a script that reads a capture."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np

from tracer.core.protocols import Arrays
from tracer.data.arrays import to_array


@dataclass(frozen=True)
class UnitCall:
    """The first argument of a callback."""

    name: str
    op: str  # a leaf's class, a torch function, or an ONNX operator
    function: Callable[..., Any]  # computes the unit from the callback's other arguments
    module: Any = None  # in PyTorch, the leaf module or the block; None for a functional unit
    attributes: Mapping[str, Any] = field(default_factory=dict)  # in ONNX, those of the node


@dataclass(frozen=True)
class Operands:
    inputs: Arrays  # by position or keyword
    weights: Arrays
    settings: Mapping[str, Any]


@runtime_checkable
class OpenStep(Protocol):
    """A step that can be run by other hands."""

    def hand_to(self, callback: Callable[..., Any]) -> Arrays | None:
        """The taps in the callback's result, or None if it skips the unit. The callback gets copies."""

    def operands(self) -> Operands: ...


def as_numbers(value: Any) -> np.ndarray:
    """An array of a device's result, with floats of every width as float32."""
    array = np.asarray(to_array(value, "the result"))
    return array.astype(np.float32) if array.dtype.kind in "fV" else array
