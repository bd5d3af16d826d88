"""Gives the holes in the C heap back to the system.

Each block frees tensors and leaves a few small records behind. glibc puts those into the freed space, where the next
block's tensors then no longer fit. Left alone, the heap grows by about a block's size with every block.
"""

import ctypes
import mmap
import platform
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tracer.backends.torch.structure import unwatched

_SLACK = 64 * 2**20  # Less would have the next block fault the same pages in again.
_STATISTICS = Path("/proc/self/statm")


def _held_bytes() -> int:
    _, resident, of_files, *_ = _STATISTICS.read_bytes().split()
    return (int(resident) - int(of_files)) * mmap.PAGESIZE


class HeapTrimmer:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" and _STATISTICS.exists() else None
        self._least = 0  # that was held since the last trim

    def check(self) -> None:
        if self._libc is None:
            return
        if (held := _held_bytes()) > self._least + _SLACK:
            self._libc.malloc_trim(0)
            self._least = _held_bytes()
        else:
            self._least = min(self._least, held)


_TRIMMER = HeapTrimmer()


@contextmanager
def trimming(blocks: Sequence[nn.Module]) -> Iterator[None]:
    """While it lasts, the heap is looked at after each of these, and when a gradient comes back to one."""

    @unwatched()
    def after(_: nn.Module, __: Any, result: Any) -> None:
        _TRIMMER.check()
        if isinstance(result, torch.Tensor) and result.requires_grad:
            result.register_hook(lambda _: _TRIMMER.check())

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(after))
        yield
