"""Matching a user's arrays to a model's inputs: by name, by element type and by shape."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracer.core.errors import InputError
from tracer.core.protocols import InputSpec
from tracer.data.arrays import Array, RawFeed, format_shape, to_array

Shape = tuple[int, ...]
_NAMES_SHOWN = 8


def match_inputs(feed: RawFeed, specs: Sequence[InputSpec], where: str) -> list[tuple[InputSpec, Array]]:
    """Each input with its array. Arrays that no input asks for, such as labels, are left out."""
    if not feed:
        raise InputError(f"{where} holds no arrays. Save one for each input of the model.")
    if isinstance(feed, dict) and list(feed) == [f"arr_{index}" for index in range(len(feed))]:
        feed = feed if any(spec.name in feed for spec in specs) else tuple(feed.values())  # np.savez with no names
    if isinstance(feed, tuple):
        specs = specs or [InputSpec("input" if len(feed) == 1 else f"input_{index}") for index in range(len(feed))]
        if len(feed) < len(specs):
            raise InputError(
                f"{where} has {len(feed)} unnamed array{'s' * (len(feed) > 1)}, but the model takes "
                f"{_list_names([spec.name for spec in specs])}. Save them by name: np.savez(file, **arrays)."
            )
        values = list(feed)
    else:
        specs = specs or [InputSpec(name) for name in feed]
        values = [feed[_find_name(spec, specs, feed, where)] for spec in specs]
    pairs = [(spec, to_array(value, f"{spec.name!r} in {where}")) for spec, value in zip(specs, values, strict=False)]
    if all(0 in array.shape for _, array in pairs):  # one empty input among others is an empty key-value cache
        spec, array = pairs[0]
        raise InputError(f"{where} is empty: {spec.name!r} has shape {format_shape(array.shape)}. Save some samples.")
    return pairs


def _find_name(spec: InputSpec, specs: Sequence[InputSpec], feed: dict[str, Any], where: str) -> str:
    if spec.name in feed:
        return spec.name
    if len(specs) == len(feed) == 1:
        return next(iter(feed))
    wanted = [other.name for other in specs]
    spare = [name for name in feed if name not in wanted]
    alike = [name for name in spare if _loosely(name) == _loosely(spec.name)]
    rivals = [name for name in wanted if name not in feed and _loosely(name) == _loosely(spec.name)]
    if len(alike) == len(rivals) == 1:
        return alike[0]
    if len(specs) == 1 and spec.shape:  # images beside their labels: all other arrays hold one value a sample
        wide = [name for name, value in feed.items() if math.prod(getattr(value, "shape", ())[1:]) > 1]
        if len(wide) == 1 and len(spec.shape) > 1:
            return wide[0]
    raise InputError(
        f"{where} has no array for the model's input {spec.name!r}. It holds {_list_names(list(feed))}, and the "
        f"model takes {_list_names(wanted)}. Save each array under the name of its input."
    )


def _loosely(name: str) -> str:
    return re.sub(r":0$", "", name.strip().casefold())  # TensorFlow exports end their names with ":0"


def _list_names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more


def fits(shape: Sequence[int], wanted: Sequence[int | None]) -> bool:
    return len(shape) == len(wanted) and all(want in (None, size) for size, want in zip(shape, wanted, strict=True))


def fit_whole(shape: Shape, spec: InputSpec) -> Shape | None:
    """The shape in which the model takes this array uncut, with a missing batch axis put back."""
    if spec.shape is None or fits(shape, spec.shape):
        return shape
    if fits((1, *shape), spec.shape):
        return (1, *shape)
    return () if shape == (1,) and spec.shape == () else None


def shape_error(shape: Shape, spec: InputSpec, where: str) -> InputError:
    wanted = spec.shape or ()
    batched = shape if len(shape) == len(wanted) else (1, *shape)
    fix = "Save it in that shape."
    if len(batched) == len(wanted) >= 3 and fits((batched[-1], *batched[1:-1]), wanted[1:]):
        fix = f"It looks channels-last (NHWC), and the model wants NCHW: save np.moveaxis(x, -1, {1 - len(wanted)})."
    elif len(batched) == len(wanted) >= 3 and fits((*batched[2:], batched[1]), wanted[1:]):
        fix = f"It looks channels-first (NCHW), and the model wants NHWC: save np.moveaxis(x, {1 - len(wanted)}, -1)."
    else:
        for axis in range(1, len(wanted)):
            if wanted[axis] == 1 and shape and fits((*shape[1:axis], 1, *shape[axis:]), wanted[1:]):
                fix = f"An axis of size 1 is missing: save np.expand_dims(x, {axis})."
    return InputError(
        f"{spec.name!r} in {where} has shape {format_shape(shape)}, but the model takes {format_shape(wanted)}. {fix}"
    )


def cast(values: np.ndarray, spec: InputSpec, where: str) -> np.ndarray:
    """`values` in the type that the model wants. Only the last bits of a float may be lost."""
    given = values.dtype.newbyteorder("=") if not values.dtype.isnative else values.dtype
    wanted = np.dtype(spec.dtype if spec.dtype is not None else np.float32 if given == np.float64 else given)
    what = f"{spec.name!r} in {where}"
    if (given.kind in "USO") != (wanted.kind in "USO") or (given.kind in "cmM" and given.kind != wanted.kind):
        found = "text" if given.kind in "USO" else f"{given} values"
        raise InputError(f"{what} holds {found}, but the model takes {wanted}. Save what the model itself is fed.")
    if wanted.kind in "USO":
        return values.astype(str).astype(object)
    if given.kind not in "biu" and np.isnan(values).any():
        raise InputError(f"{what} holds NaN. Remove or fix those samples: the FP32 model is no reference on them.")
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(wanted, order="C")  # always a copy: a model may write to its inputs
    if given != wanted:
        lost = result != values if wanted.kind in "biu" else np.isfinite(values) & ~np.isfinite(result)
        if lost.any():
            raise InputError(
                f"{what} holds {values[lost].flat[0]}, which the model's {wanted} input cannot hold. "
                f"Check that it is the right array, and save it as {wanted}."
            )
    return result


def cast_notes(dtype: np.dtype, spec: InputSpec) -> list[str]:
    """A warning for a cast that is exact, and yet often a mistake."""
    if dtype == np.uint8 and spec.dtype is not None and np.dtype(spec.dtype).kind == "f":
        return [f"{spec.name!r} is uint8 and was cast to {spec.dtype} as it is, with no scaling or normalizing."]
    return []
