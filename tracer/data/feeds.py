"""Feeds that are never cut or joined: each is one sample, and their shapes may differ."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tracer.core.errors import InputError
from tracer.core.protocols import Arrays, InputSpec
from tracer.data.arrays import RawFeed, is_array
from tracer.data.fitting import cast, cast_notes, fit_whole, match_inputs, shape_error
from tracer.data.readers import read_file, read_tensor_folder


def as_feed(value: Any, where: str) -> RawFeed:
    if isinstance(value, Mapping):
        return {str(name): item for name, item in value.items()}
    if is_array(value):
        return (value,)
    if isinstance(value, list | tuple):
        if value and isinstance(value[0], Mapping) and not any(isinstance(item, Mapping) for item in value[1:]):
            return as_feed(value[0], where)  # (inputs, labels), as a DataLoader yields them
        if isinstance(value, tuple) or any(map(is_array, value)):
            return tuple(value)
        if not any(isinstance(item, Mapping) for item in value):
            return (value,)  # nested lists of numbers
    raise InputError(
        f"{where} is a {type(value).__name__}, not one feed. Give a dict of arrays by input name, or a tuple of them."
    )


class Feeds:
    fixed_batch = 1

    def __init__(self, feeds: Sequence[RawFeed | Path], specs: Sequence[InputSpec], where: str) -> None:
        """A path stands for a file or a folder of tensors, read when it is needed."""
        self._feeds = feeds
        self._specs = specs
        self._where = where
        self.count = len(feeds)
        self.notes: list[str] = []

    def read(self, rows: Sequence[int]) -> Arrays:
        return self._read(rows[0])[0]

    def check(self, rows: Sequence[int]) -> None:
        self.notes = list(dict.fromkeys(note for row in rows for note in self._read(row)[1]))

    def _read(self, row: int) -> tuple[Arrays, list[str]]:
        feed, where = self._feeds[row], f"feed {row} of {self._where}"
        if isinstance(feed, Path):
            where = str(feed)
            feed = self._read_tensors(feed) if feed.is_dir() else as_feed(read_file(feed), where)
        arrays, notes = {}, []
        for spec, array in match_inputs(feed, self._specs, where):
            shape = fit_whole(array.shape, spec)
            if shape is None:
                raise shape_error(array.shape, spec, where)
            arrays[spec.name] = cast(array[...].reshape(shape), spec, where)
            notes += cast_notes(array.dtype, spec)
        return arrays, notes

    def _read_tensors(self, folder: Path) -> RawFeed:
        feed = read_tensor_folder(folder)
        # The files are numbered in the order of the model's inputs; the names inside are often out of date.
        if isinstance(feed, dict) and self._specs and not any(spec.name in feed for spec in self._specs):
            return tuple(feed.values())
        return feed
