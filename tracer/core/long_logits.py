"""The logits of a long window, which are computed a few positions at a time.

With 2,048 tokens and a vocabulary of 150,000, one copy of them takes 1.2 GB, and a comparison needs several.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

MOST_WHOLE, PIECE = 2**26, 2**24  # values: of the largest logits that are held whole, and of a piece of larger ones
SAMPLED_POSITIONS = 32


def is_long(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and math.prod(shape) > MOST_WHOLE


def pieces_of(shape: tuple[int, ...]) -> list[np.ndarray]:
    """The positions of each piece."""
    step = max(1, PIECE // (shape[0] * shape[2]))
    return np.split(np.arange(shape[1]), range(step, shape[1], step))


class LongLogits(NDArrayOperatorsMixin):
    """An array of [rows, positions, vocabulary]. Code that does not know it gets the whole, and the right result."""

    ndim, dtype = 3, np.dtype(np.float32)

    def __init__(self, shape: tuple[int, ...], at: Callable[[np.ndarray], np.ndarray], origin: object = None) -> None:
        """`at` gives the values at some positions, and may raise CannotRun. `origin` is the framework's own form."""
        self.shape, self.at, self.origin = shape, at, origin
        self.size = math.prod(shape)
        self.nbytes = self.size * self.dtype.itemsize
        self.sampled_positions = np.unique(np.linspace(0, shape[1] - 1, SAMPLED_POSITIONS).round().astype(int))

    @cached_property
    def sample(self) -> np.ndarray:
        """What stands for it as a unit's tap. A verdict counts every position."""
        return self.at(self.sampled_positions)

    def as_array(self) -> np.ndarray:
        """Returns itself, under the type that it stands in for."""
        return cast(np.ndarray, self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        whole = np.empty(self.shape, dtype or self.dtype)
        for positions in pieces_of(self.shape):
            whole[:, positions] = self.at(positions)
        return whole

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*map(whole, inputs), **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[key]

    def __len__(self) -> int:
        return self.shape[0]

    def __reduce__(self) -> Any:
        return np.asarray, (np.asarray(self),)


def whole(values: Any) -> Any:
    return np.asarray(values) if isinstance(values, LongLogits) else values


def sampled(values: np.ndarray) -> np.ndarray:
    return values.sample if isinstance(values, LongLogits) else values


def sampled_like(reference: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The part of `values` that goes with `sampled(reference)`."""
    if not isinstance(reference, LongLogits) or np.shape(values) != reference.shape:
        return whole(values)
    return values.sample if isinstance(values, LongLogits) else values[:, reference.sampled_positions]


def at_positions(values: np.ndarray | LongLogits, positions: np.ndarray) -> np.ndarray:
    """It takes a mask that broadcasts over the positions, too."""
    if isinstance(values, LongLogits):
        return values.at(positions)
    return values if values.shape[1] == 1 else values.take(positions, 1)
