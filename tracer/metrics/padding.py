"""Finds the input that marks padding, and lays it over tensors so that those positions are left out."""

import re
from collections.abc import Iterator

import numpy as np

from tracer.core.errors import CannotRun, InputError
from tracer.core.protocols import Arrays, Batch, Data, Runner
from tracer.core.tasks import Padding
from tracer.metrics.comparing import GoldenTensor, as_arrays

_SCANNED_SAMPLES = 256
_UNCHANGED = 1e-4  # rel-L2; a masked position can reach the others only through rounding
_MASK, _INVERTED = re.compile("mask|pad", re.IGNORECASE), re.compile("pad", re.IGNORECASE)


def along(kept: np.ndarray | None, shape: tuple[int, ...], axis: int | None) -> np.ndarray | None:
    """`kept` is [rows, tokens]. It is shaped to broadcast over a tensor that has its tokens on `axis`."""
    if kept is None or axis is None or axis >= len(shape) or shape[0] != len(kept) or shape[axis] > kept.shape[1]:
        return None
    # With a cache, the mask covers the earlier tokens too.
    own = kept[:, kept.shape[1] - shape[axis] :]
    return own.reshape([size if at in (0, axis) else 1 for at, size in enumerate(shape)])


def over_tap(kept: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray | None:
    """The same for a tensor inside the model, where only sizes tell the axes. Attention scores lose their queries."""
    if kept is None or len(shape) < 2:
        return None
    rows, tokens = kept.shape
    if len(shape) == 2:
        return kept.reshape(-1, 1) if shape[0] == rows * tokens else None
    if shape[:2] == (tokens, rows) and rows != tokens:
        return kept.T.reshape(shape[:2] + (1,) * (len(shape) - 2))
    return along(kept, shape, shape.index(tokens, 1) if tokens in shape[1:] else None)


def find_padding(data: Data, golden: Runner, asked: str | None) -> Padding | None:
    """`asked` is an input's name, or "none". By default, a mask is an input that is seen to hide positions."""
    first = data.load(data.split([0], 1)[0]).feed
    if asked is not None and asked not in first:
        if asked.strip().casefold() == "none":
            return None
        raise InputError(f"--mask {asked} is no input. Give none, or one of: {', '.join(first)}.")
    if asked is not None and first[asked].ndim != 2:
        raise InputError(f"--mask {asked} has shape {list(first[asked].shape)}. Give an input of [batch, tokens].")
    for name in [asked] if asked else [name for name in first if _may_be_mask(name, first)]:
        example = next((batch for batch in _scanned(data) if len(np.unique(batch.feed[name])) > 1), None)
        if padding := _reading_of(name, example, first[name], golden, is_asked=asked is not None):
            return padding
    return None


def _scanned(data: Data) -> Iterator[Batch]:
    return map(data.load, data.split(range(min(len(data), _SCANNED_SAMPLES)), 1))


def _may_be_mask(name: str, feed: Arrays) -> bool:
    mask = feed[name]
    if mask.ndim != 2 or mask.shape[1] < 2 or mask.dtype.kind not in "fiub" or len(np.unique(mask)) > 2:
        return False
    others = (value.shape for other, value in feed.items() if other != name and value.ndim > 1)
    return any(shape[0] == len(mask) and shape[1] <= mask.shape[1] for shape in others)


def _reading_of(name: str, example: Batch | None, first: np.ndarray, golden: Runner, is_asked: bool) -> Padding | None:
    """`example` is a batch in which the input has two values."""
    is_named = is_asked or bool(_MASK.search(name))
    if example is None:  # later samples may have padding
        return Padding(name, float(first.flat[0])) if is_named else None
    mask = example.feed[name]
    values = sorted(map(float, np.unique(mask)), reverse=not _INVERTED.search(name))
    if len(values) != 2:
        if is_asked:
            raise InputError(f"--mask {name} holds {len(values)} different values. A mask has two, such as 1 and 0.")
        return None
    # Padding lies at one end of a row.
    if not is_asked and (np.count_nonzero(mask[:, 1:] != mask[:, :-1], 1) > 1).any():
        return None
    if is_named and set(values) == {0, 1} and "attention" in name.casefold():
        return Padding(name, 1)
    proven = next((value for value in values if _hides(Padding(name, value), example, golden)), None)
    return Padding(name, values[0] if proven is None else proven) if is_named or proven is not None else None


def _hides(padding: Padding, batch: Batch, golden: Runner) -> bool:
    """Whether other values at the hidden positions leave the rest of the outputs as they are."""
    kept = padding.positions(batch.feed)
    assert kept is not None
    changed = dict(batch.feed)
    for name, value in batch.feed.items():
        if name != padding.input and value.shape[:2] == kept.shape:
            stand_in = value[np.arange(len(value)), kept.argmax(1)][:, None]
            changed[name] = np.where(along(kept, value.shape, 1), value, stand_in)  # type: ignore[arg-type]
    if all(np.array_equal(changed[name], value) for name, value in batch.feed.items()):
        return False
    try:
        before, after = as_arrays(golden(batch)), as_arrays(golden(Batch(batch.samples, changed)))
    except CannotRun:
        return False
    shown = {name: along(kept, v.shape, 1) if v.shape[:2] == kept.shape else None for name, v in before.items()}
    return all(
        GoldenTensor(value, kept=shown[name]).compare(after[name]).size < _UNCHANGED for name, value in before.items()
    )
