"""Rounds weights as GPTQ does: each one's error is made up for by those that are not rounded yet.

The inputs of a layer are correlated, so most of the error can be moved to where they have little energy.
"""

from collections.abc import Callable

import numpy as np

_COLUMNS_AT_ONCE = 64


def compensated(
    rows: np.ndarray, moment: np.ndarray, round_column: Callable[[int, np.ndarray], np.ndarray]
) -> np.ndarray:
    """Returns the rounded weights. `rows` is [..., outputs, inputs], and `moment` the inputs' damped second moment.

    `round_column` gets the position of an input, and the weights that would best serve for it.
    """
    upper = np.linalg.cholesky(moment[..., ::-1, ::-1])[..., ::-1, ::-1]
    feedback = (upper / np.diagonal(upper, axis1=-2, axis2=-1)[..., None, :]).astype(np.float32).mT.copy()
    columns = np.ascontiguousarray(rows.mT, np.float32)
    errors, rounded = np.zeros_like(columns), np.empty_like(columns)
    for start in range(0, moment.shape[-1], _COLUMNS_AT_ONCE):
        block = slice(start, min(start + _COLUMNS_AT_ONCE, moment.shape[-1]))
        wanted = columns[..., block, :] + feedback[..., block, :start] @ errors[..., :start, :]
        for at in range(start, block.stop):
            added = feedback[..., at, None, start:at] @ errors[..., start:at, :]
            rounded[..., at, :] = round_column(at, wanted[..., at - start, :] + added[..., 0, :])
            errors[..., at, :] = columns[..., at, :] - rounded[..., at, :]
    return rounded.mT
