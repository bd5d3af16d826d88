"""Runs several passes over a large array piece by piece, so that all but the first find it in the cache."""

from collections.abc import Callable

import numpy as np

_PIECE = 1 << 18  # smaller ones have threads queue for the interpreter between passes


def as_float32(x: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(x, np.float32)


def in_pieces(fill: Callable[[np.ndarray, np.ndarray], None], x: np.ndarray) -> np.ndarray:
    """A new float32 array like `x`, written by `fill(source, out)` on flat pieces. Floating-point flags are silent."""
    x = as_float32(x)
    out = np.empty(x.shape, np.float32)
    source, flat = x.ravel(), out.reshape(-1)
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, _PIECE):
            fill(source[start : start + _PIECE], flat[start : start + _PIECE])
    return out
