"""Which values share a scale: the whole tensor, each index of an axis, or each block along an axis."""

import numpy as np

WHOLE_AXIS = 2**31 - 1  # a block size that makes one block of each row, as per-token scales do


def describe(axis: int | None, block_size: int, block_words: str = "per block of") -> str:
    if axis is None:
        return "per tensor"
    if block_size == WHOLE_AXIS:
        return "per row"
    return f"{block_words} {block_size}" if block_size else "per channel"


def spread(parameter: np.ndarray, shape: tuple[int, ...], axis: int | None, block_size: int) -> np.ndarray:
    """A scale or zero point as float32, shaped to broadcast against a tensor of `shape`."""
    parameter = np.asarray(parameter, np.float32)
    if axis is None or parameter.size == 1:
        return parameter.reshape(())
    if block_size and parameter.shape[axis] == 1:
        return parameter
    if block_size:
        return parameter.repeat(np.diff([*range(0, shape[axis], block_size), shape[axis]]), axis)
    return parameter.reshape([-1 if other == axis % len(shape) else 1 for other in range(len(shape))])


def extreme(pick: np.ufunc, x: np.ndarray, axis: int | None, block_size: int) -> np.ndarray:
    """For each group that shares a scale, what `pick` chooses among its values and zero."""
    if axis is None or x.ndim == 0:
        return np.asarray(pick.reduce(x, axis=None, initial=0))
    if block_size:
        return pick(pick.reduceat(x, np.arange(0, x.shape[axis], block_size), axis), 0)
    return pick.reduce(x, axis=tuple(other for other in range(x.ndim) if other != axis % x.ndim), initial=0)


def largest_finite(x: np.ndarray, axis: int | None, block_size: int) -> np.ndarray:
    """Each group's largest magnitude, leaving out NaN and infinity."""
    size = np.abs(x)
    largest = extreme(np.maximum, size, axis, block_size)
    if np.isfinite(largest).all():
        return largest
    return extreme(np.maximum, np.where(np.isfinite(size), size, 0), axis, block_size)
