"""Arrays that wait in a temporary file, so that memory grows neither with a model's depth nor with the samples.

The system keeps the file in its cache while there is room, and so a spool is about as quick as a copy.
"""

import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import IO

import numpy as np

from tracer.core.long_logits import LongLogits

_HELD_BYTES = 8 * 2**20  # so that a small job needs no file
_MOST_SPARE, _LARGEST_SPARE = 3, 2**30
# Writing over a file's cached pages is ten times quicker than making new ones.
_spare: list[IO[bytes]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_spare.clear)

Spooled = Callable[[], np.ndarray]  # each call gives a new copy


class Spool:
    """It lasts as long as any of its arrays is wanted. What the disk has no room for stays in memory."""

    def __init__(self, held_bytes: int = _HELD_BYTES) -> None:
        self._room, self._lock = held_bytes, threading.Lock()
        self._file: IO[bytes] | None = None
        self.size = 0  # of what is in the file

    def keep(self, array: np.ndarray) -> Spooled:
        """Takes the array's values as they are now."""
        if isinstance(array, LongLogits):
            return array.as_array
        return (self.write(array) if array.nbytes > self._room else None) or self._hold(array)

    def _hold(self, array: np.ndarray) -> Spooled:
        self._room = max(self._room - array.nbytes, 0)
        return array.copy().copy

    def write(self, array: np.ndarray) -> Spooled | None:
        """Returns None if the disk does not take it."""
        with self._lock, suppress(OSError):
            if self._file is None:
                self._file = _new_file()
                weakref.finalize(self, _release, self._file, os.getpid())
            start, rest = self._file.seek(self.size), _bytes_of(np.ascontiguousarray(array))
            while rest:  # One call moves at most 2 GB.
                rest = rest[self._file.write(rest) :]
            self.size += array.nbytes
            return partial(self._read, start, array.shape, array.dtype)
        return None

    def _read(self, start: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        assert self._file is not None
        rest = _bytes_of(array := np.empty(shape, dtype))
        with self._lock:
            self._file.seek(start)
            while rest:
                if not (count := self._file.readinto(rest)):  # type: ignore[attr-defined]
                    raise OSError("a temporary file was cut short")
                rest = rest[count:]
        return array


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _new_file() -> IO[bytes]:
    with suppress(IndexError):
        return _spare.pop()
    return tempfile.TemporaryFile(prefix="tracer-", buffering=0)


def _release(file: IO[bytes], owner: int) -> None:
    if owner == os.getpid() and len(_spare) < _MOST_SPARE and os.fstat(file.fileno()).st_size <= _LARGEST_SPARE:
        _spare.append(file)
    else:
        file.close()
