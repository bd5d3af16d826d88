"""A histogram whose bins are the top bits of a float32, so that it never has to be binned again."""

import numpy as np

from emulators.pieces import as_float32

_DROPPED_BITS = 14  # leaves 9 of the mantissa: a bin is at most 0.2% of its values wide
_BINS = 1 << (32 - _DROPPED_BITS)
_SIGN = _BINS // 2
_FIRST_NOT_FINITE = 0x7F800000 >> _DROPPED_BITS
_PIECE = 1 << 20


class Histogram:
    """Counts of finite values. The same values give the same counts in any order and any batches."""

    def __init__(self) -> None:
        # Only bins in use are kept: some thousands for a real tensor.
        self._keys = np.empty(0, np.int32)
        self._counts = np.empty(0, np.int64)

    def update(self, x: np.ndarray) -> None:
        bits = as_float32(x).ravel("K").view(np.uint32)
        counts = np.zeros(_BINS, np.int64)
        for start in range(0, bits.size, _PIECE):
            counts += np.bincount(bits[start : start + _PIECE] >> _DROPPED_BITS, minlength=_BINS)
        counts.reshape(2, _SIGN)[:, _FIRST_NOT_FINITE:] = 0
        counts[self._keys] += self._counts
        self._keys = np.flatnonzero(counts != 0).astype(np.int32)
        self._counts = counts[self._keys]

    def bins(self, magnitudes: bool = False) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Lower edges, upper edges and counts of the bins in use, rising, in float64. Zero's bin has no width."""
        size = self._keys.astype(np.int64) % _SIGN
        signed = size if magnitudes else np.where(self._keys >= _SIGN, -size, size)
        order, place = np.unique(signed, return_inverse=True)
        inner, outer = (np.sign(order) * _edge(np.abs(order) + side) for side in (0, 1))
        return np.minimum(inner, outer), np.maximum(inner, outer), np.bincount(place, self._counts, len(order))


def _edge(key: np.ndarray) -> np.ndarray:
    edge = (key << _DROPPED_BITS).astype(np.uint32).view(np.float32)
    return np.minimum(edge, np.finfo(np.float32).max).astype(np.float64)
