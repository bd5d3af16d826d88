"""Arrays whose first axis is the samples: which of them are cut, and which all samples share."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tracer.core.errors import InputError
from tracer.core.protocols import Arrays, InputSpec
from tracer.data.arrays import Array, RawFeed, format_shape
from tracer.data.fitting import cast, cast_notes, fit_whole, fits, match_inputs, shape_error

_CHECKED_VALUES_AT_ONCE = 1 << 20


class _Use(enum.Enum):
    ROWS = enum.auto()  # a batch is some of its rows
    ITEMS = enum.auto()  # it has one axis more than the input, so each row is a whole value
    SHARED = enum.auto()  # every batch gets all of it
    REPEATED = enum.auto()  # its one row goes to each sample of a batch


@dataclass
class _Column:
    spec: InputSpec
    array: Array
    use: _Use

    @property
    def length(self) -> int:
        return self.array.shape[0]

    @property
    def fixed_batch(self) -> int | None:
        if self.use is _Use.ITEMS:
            return 1
        return self.spec.shape[0] if self.use is _Use.ROWS and self.spec.shape else None

    def take(self, rows: Sequence[int]) -> np.ndarray:
        if self.use is _Use.SHARED:
            return self.array[...]
        if self.use is _Use.ITEMS:
            return self.array[rows[0], ...]
        return self.array[list(rows) if self.use is _Use.ROWS else [0] * len(rows)]


class Stacked:
    def __init__(self, feed: RawFeed, specs: Sequence[InputSpec], where: str) -> None:
        self._where = where
        self.notes: list[str] = []
        self._columns = [self._read_column(spec, array) for spec, array in match_inputs(feed, specs, where)]
        self._find_shared()
        cut = self._cut_columns()
        self.count = cut[0].length if cut else 1
        if self.count == 0 or any(column.length != self.count for column in cut):
            lengths = ", ".join(f"{column.spec.name!r} has {column.length}" for column in cut)
            raise InputError(
                f"The arrays in {where} do not hold the same samples: {lengths}. Give each one row a sample, "
                "or save one feed a file in a folder, where nothing is cut."
            )
        sizes = {column.spec.name: column.fixed_batch for column in cut if column.fixed_batch}
        if len(set(sizes.values())) > 1:
            raise InputError(
                f"{where} cannot be cut into batches: the inputs' first axes are fixed at different sizes ({sizes}). "
                "Save one feed a file in a folder, where nothing is cut."
            )
        self.fixed_batch = next(iter(sizes.values()), None)

    def read(self, rows: Sequence[int]) -> Arrays:
        return {column.spec.name: cast(column.take(rows), column.spec, self._where) for column in self._columns}

    def check(self, rows: Sequence[int]) -> None:
        per_sample = sum(math.prod(column.array.shape[1:]) for column in self._cut_columns())
        step = self.fixed_batch or max(1, _CHECKED_VALUES_AT_ONCE // max(per_sample, 1))
        for start in range(0, len(rows), step):
            some = rows[start : start + step]
            try:
                self.read(some)
            except InputError:
                self._blame_sample(some)
                raise

    def _blame_sample(self, rows: Sequence[int]) -> None:
        for row in rows:
            for column in self._cut_columns():
                cast(column.take([row]), column.spec, f"sample {row} of {self._where}")

    def _cut_columns(self) -> list[_Column]:
        return [column for column in self._columns if column.use in (_Use.ROWS, _Use.ITEMS)]

    def _read_column(self, spec: InputSpec, array: Array) -> _Column:
        self.notes += cast_notes(array.dtype, spec)
        shape, wanted = array.shape, spec.shape
        if wanted is None:
            return _Column(spec, array, _Use.ROWS if shape else _Use.SHARED)
        if shape and wanted and fits(shape[1:], wanted[1:]):
            return _Column(spec, array, _Use.ROWS)
        whole = fit_whole(shape, spec)
        if whole is not None:
            if shape and whole:
                self.notes.append(f"{spec.name!r} has no batch axis, so {format_shape(shape)} is taken as one sample.")
            return _Column(spec, array[...].reshape(whole), _Use.ROWS if whole else _Use.SHARED)
        if shape and fits(shape[1:], wanted):
            return _Column(spec, array, _Use.ITEMS)
        raise shape_error(shape, spec, self._where)

    def _find_shared(self) -> None:
        cut = self._cut_columns()
        if not cut:
            return
        # The samples are counted on an input that must be cut, if there is one, and on the one of highest rank.
        lead = max(cut, key=lambda c: (not _fits_uncut(c) and c.length != 1, len(c.array.shape) > 1, _is_free(c)))
        for column in cut:
            is_vector = len(column.array.shape) == 1
            if column is lead:
                continue
            if _fits_uncut(column):
                if column.length != lead.length or (is_vector and lead.fixed_batch != column.length):
                    column.use = _Use.SHARED
            elif column.length != lead.length and column.spec.shape is None:
                if column.length == 1 or (is_vector and len(lead.array.shape) > 1):
                    self._share(column, _Use.SHARED)
            elif column.length == 1 != lead.length:
                self._share(column, _Use.REPEATED if column.use is _Use.ROWS else _Use.SHARED)
        if _fits_uncut(lead) and any(column.use is _Use.SHARED for column in cut):
            # Every input fits as it is, and their first axes differ: nothing shows that one of them is a batch.
            for column in cut:
                column.use = _Use.SHARED

    def _share(self, column: _Column, use: _Use) -> None:
        self.notes.append(f"All samples share {column.spec.name!r}, of shape {format_shape(column.array.shape)}.")
        if column.use is _Use.ITEMS:
            column.array = column.array[0, ...]
        column.use = use


def _fits_uncut(column: _Column) -> bool:
    """Whether the model fixes the first axis at just this array's length."""
    return column.use is _Use.ROWS and column.fixed_batch == column.length


def _is_free(column: _Column) -> bool:
    return column.fixed_batch is None
