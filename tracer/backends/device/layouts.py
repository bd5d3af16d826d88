"""Brings a device's tensor into the model's layout: channels last, padded to tiles, or with other axes of size 1."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

AS_IT_IS = ""
_UNRELATED = 0.9  # a rel-L2 from which a crop is more likely a tensor of the wrong size
_CLEARLY_BETTER = 0.3


def readings(got: np.ndarray, shape: tuple[int, ...]) -> Iterator[tuple[str, np.ndarray]]:
    """Each way in which `got` can be a tensor of this shape, with its name."""
    rank = len(shape)
    while got.ndim > rank and got.shape[0] == 1:
        got = got[0]
    if [size for size in got.shape if size != 1] == [size for size in shape if size != 1]:
        yield AS_IT_IS, got.reshape(shape)
    got = got.reshape((1,) * (rank - got.ndim) + got.shape)
    if got.ndim != rank or not rank:
        return
    orders = {AS_IT_IS: got}
    if rank >= 3:
        orders |= {"channels last (NHWC)": np.moveaxis(got, -1, 1), "channels first (NCHW)": np.moveaxis(got, 1, -1)}
    for name, array in orders.items():
        if array.shape == shape and name:
            yield name, array
        elif array.shape != shape and all(has >= needs for has, needs in zip(array.shape, shape, strict=True)):
            yield f"{name} and padded".removeprefix(" and "), array[tuple(map(slice, shape))]
    rows, positions = got.reshape(-1, got.shape[-1]), math.prod(shape) // max(shape[min(1, rank - 1)], 1)
    if rank >= 4 and len(rows) == got.shape[-2] >= positions and rows.shape[1] >= shape[1]:
        pixels = rows[:positions, : shape[1]].reshape(shape[0], *shape[2:], shape[1])
        yield "one row a pixel (NHWC, flattened)", np.moveaxis(pixels, -1, 1)


def fitting_layouts(got: np.ndarray, golden: np.ndarray) -> dict[str, float]:
    """Those that `got` may have, each with its error."""
    errors = {name: _error(array, golden) for name, array in reversed(list(readings(got, golden.shape)))}
    return {name: error for name, error in errors.items() if error < _UNRELATED or "padded" not in name}


def axis_order(layout: str) -> str:
    return layout.removesuffix("padded").removesuffix(" and ")


def shared_order(tensors: Iterable[Mapping[str, float]]) -> str | None:
    """The order of axes that most tensors clearly have, by their shape or values. Each is its `fitting_layouts`."""
    votes: Counter[str] = Counter()
    for errors in filter(None, tensors):
        best = min(errors, key=errors.__getitem__)
        rivals = (error for name, error in errors.items() if axis_order(name) != axis_order(best))
        if errors[best] < _CLEARLY_BETTER * min(rivals, default=math.inf):
            votes[axis_order(best)] += 1
    leaders = votes.most_common(2)
    return leaders[0][0] if leaders and (len(leaders) == 1 or leaders[0][1] > leaders[1][1]) else None


def choose_layout(errors: Mapping[str, float], order: str | None = None) -> str:
    """The dump's order, if the tensor can have it: a faulty one with as many channels as columns does not tell."""
    errors = {name: error for name, error in errors.items() if axis_order(name) == order} or errors
    best = min(errors, key=errors.__getitem__, default=AS_IT_IS)
    return best if best and errors[best] < _CLEARLY_BETTER * errors.get(AS_IT_IS, math.inf) else AS_IT_IS


def in_layout(got: np.ndarray, shape: tuple[int, ...], layout: str) -> np.ndarray:
    """A tensor that cannot be read so keeps its shape, which shows as a fault."""
    return np.array(next((array for name, array in readings(got, shape) if name == layout), got), order="C")


def _error(got: np.ndarray, golden: np.ndarray) -> float:
    got, golden = got.astype(np.float64), golden.astype(np.float64)
    finite = np.isfinite(got) & np.isfinite(golden)
    return float(np.linalg.norm(got[finite] - golden[finite]) / (np.linalg.norm(golden[finite]) or 1))
