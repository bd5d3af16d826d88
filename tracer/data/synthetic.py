"""Seeded random inputs, for a model that comes with no data."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tracer.core.errors import InputError
from tracer.core.protocols import Arrays, InputSpec
from tracer.data.arrays import format_shape
from tracer.data.datasets import Dataset, Sampling
from tracer.data.fitting import Shape, fits

DEFAULT_SAMPLES = 8
MAX_SAMPLES = 1_000_000
MAX_VALUES_IN_A_FEED = 1 << 30


def parse_shapes(texts: Iterable[str]) -> dict[str, Shape]:
    """Reads options such as `pixels=1x3x224x224`. A shape with no name is stored under ""."""
    shapes = {}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        parts = re.split(r"\s*[xX,\u00d7]\s*|\s+", sizes.strip(" []()").rstrip(","))
        if not all(re.fullmatch(r"[0-9]{1,12}", part) for part in parts):
            raise InputError(f"Cannot read the shape {text!r}. Write it as NAME=1x3x224x224, with every size given.")
        if name.strip() in shapes:
            raise InputError(f"The shape of {name.strip()!r} is given twice. Keep one.")
        shapes[name.strip()] = tuple(map(int, parts))
    return shapes


def random_data(
    specs: Sequence[InputSpec],
    shapes: Mapping[str, Sequence[int]] | None = None,
    samples: int | None = None,
    seed: int = 0,
) -> Dataset:
    """Standard normal floats, and integers of 0 or 1, which are valid as token ids, masks and flags alike.

    One sample is one feed of the given shapes. A free first axis needs no shape: it is that of the other inputs, or 1.
    """
    count = Sampling(samples).count or DEFAULT_SAMPLES
    if count > MAX_SAMPLES or seed < 0:
        raise InputError(f"Random data takes a seed of 0 or more and at most {MAX_SAMPLES:,} samples.")
    specs = specs or [InputSpec(name or "input") for name in shapes or {}]
    if not specs:
        raise InputError("The model does not say what inputs it takes. Give each as --shape NAME=1x3x224x224.")
    given = {_input_named(name, specs): tuple(shape) for name, shape in (shapes or {}).items()}
    free = [spec.name for spec in specs if spec.shape and spec.shape[0] is None]
    batch = next((given[name][0] for name in free if given.get(name)), 1)
    inputs = tuple(_settle(spec, given.get(spec.name), batch) for spec in specs)
    is_batched = all(spec.shape and spec.shape[0] is None for spec in specs) and all(
        shape[0] == 1 for _, _, shape in inputs
    )
    store = _Random(inputs, seed, count, None if is_batched else 1)
    note = "The inputs are random. They prove little: real data has other ranges, and so other errors."
    return Dataset(f"random inputs (seed {seed})", store, tuple(range(count)), count, notes=(note,))


def _input_named(name: str, specs: Sequence[InputSpec]) -> str:
    names = [spec.name for spec in specs]
    alike = [name] if name in names else [other for other in names if not name or other.casefold() == name.casefold()]
    if len(alike) != 1:
        raise InputError(f"--shape names no input of the model ({name!r}). Name one of: {', '.join(names)}.")
    return alike[0]


def _settle(spec: InputSpec, shape: Shape | None, batch: int) -> tuple[str, np.dtype, Shape]:
    if shape is None:
        if spec.shape is None or None in spec.shape[1:]:
            sizes = "x".join(str(size or ("N" if axis else 1)) for axis, size in enumerate(spec.shape or (1, None)))
            raise InputError(f"Input {spec.name!r} has free axes. Give their sizes: --shape {spec.name}={sizes}.")
        shape = tuple(batch if size is None else size for size in spec.shape)
    elif spec.shape is not None and not fits(shape, spec.shape):
        raise InputError(
            f"--shape gives {spec.name!r} the shape {format_shape(shape)}, but the model takes "
            f"{format_shape(spec.shape)}. Change only the free axes."
        )
    if math.prod(shape) > MAX_VALUES_IN_A_FEED or shape[:1] == (0,):
        raise InputError(
            f"Shape {format_shape(shape)} of {spec.name!r} is empty or passes {MAX_VALUES_IN_A_FEED:,} values. "
            "Give another --shape."
        )
    dtype = np.dtype(np.float32 if spec.dtype is None else spec.dtype)
    if dtype.kind in "USO":
        raise InputError(f"Input {spec.name!r} takes text, which cannot be drawn at random. Give real data.")
    return spec.name, dtype, shape


@dataclass(frozen=True)
class _Random:
    inputs: tuple[tuple[str, np.dtype, Shape], ...]
    seed: int
    count: int
    fixed_batch: int | None

    def read(self, rows: Sequence[int]) -> Arrays:
        feeds = [self._draw(row) for row in rows]
        return feeds[0] if len(feeds) == 1 else {name: np.concatenate([f[name] for f in feeds]) for name in feeds[0]}

    def _draw(self, row: int) -> Arrays:
        generator = np.random.default_rng([self.seed, row])  # a sample is the same in whatever batch it comes
        feed = {}
        for name, dtype, shape in self.inputs:
            if dtype.kind in "biu":  # but bytes are pixels, and take their whole range
                low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype in (np.uint8, np.int8) else (0, 1)
                feed[name] = np.asarray(generator.integers(low, high, shape, endpoint=True), dtype)
            else:
                feed[name] = np.asarray(generator.standard_normal(shape, np.float32), dtype)
        return feed
