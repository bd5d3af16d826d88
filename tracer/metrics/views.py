"""The parts from which each task shows one sample's answer: marked words, and small PNG images."""

import base64
import difflib
import struct
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from reports.records.examples import Answer, Word
from tracer.core.protocols import Arrays
from tracer.core.tasks import Spell, Task

Answers = tuple[Answer, Answer]  # FP32's, and the run's
LONGEST_SIDE = 256  # pixels; twenty images of noise then stay under 5 MB
MOST_ITEMS = 8


@dataclass(frozen=True)
class ViewedSample:
    """One sample of a batch, and what the run made of it."""

    at: int  # its place in the batch
    got: np.ndarray  # the run's output for the whole batch
    outputs: Arrays
    row: int  # its place in the details of the whole data set
    details: np.ndarray | None
    name_of: Callable[[int], str]  # names the sample in another row of those
    spell: Spell
    image_size: tuple[int, int] | None  # the height and width of its input


def class_name(task: Task, index: int) -> str:
    return task.names[index] if 0 <= index < len(task.names) else f"class {index}"


def listed(items: Iterable[tuple[str, bool]]) -> tuple[Word, ...]:
    """Returns a few items with dots between them, and then the rest. Those that differ are taken first."""
    every = [(text, bool(is_changed)) for text, is_changed in items]
    order = sorted(range(len(every)), key=lambda at: not every[at][1])
    first = [part for at in sorted(order[:MOST_ITEMS]) for part in (Word("·"), Word(*every[at]))][1:]
    return (*first, *(Word(*every[at], is_spare=True) for at in order[MOST_ITEMS:]))


def compared(ours: Sequence[str], theirs: Sequence[str]) -> Answers:
    """Marks the words that one text has and the other lacks."""
    blocks = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()

    def marked(words: Sequence[str], side: int) -> Answer:
        kept = {at for block in blocks for at in range(block[side], block[side] + block.size)}
        return Answer(words=tuple(Word(word, at not in kept) for at, word in enumerate(words)))

    return marked(ours, 0), marked(theirs, 1)


def png(pixels: np.ndarray) -> str:
    """Returns an RGB image, or an RGBA mask of a few colours, as a PNG in base64, thinned out to a page's size."""
    scale = min(LONGEST_SIDE / max(pixels.shape[:2]), 1)
    rows, columns = (
        np.linspace(0, size - 1, max(round(size * scale), 1)).round().astype(int) for size in pixels.shape[:2]
    )
    pixels = pixels[rows][:, columns].astype(np.uint8)
    palette: tuple[bytes, ...] = ()
    if pixels.shape[2] == 4:
        packed, places = np.unique(np.ascontiguousarray(pixels).view(np.uint32), return_inverse=True)
        colours, pixels = packed.view(np.uint8).reshape(-1, 4), places.astype(np.uint8)
        palette = b"PLTE" + colours[:, :3].tobytes(), b"tRNS" + colours[:, 3].tobytes()
    header = struct.pack(">IIBBBBB", len(columns), len(rows), 8, 3 if palette else 2, 0, 0, 0)
    lines = np.pad(pixels.reshape(len(rows), -1), ((0, 0), (1, 0)))  # each starts with a 0, for no filter
    chunks = (b"IHDR" + header, *palette, b"IDAT" + zlib.compress(lines.tobytes()), b"IEND")
    body = b"".join(struct.pack(">I", len(one) - 4) + one + struct.pack(">I", zlib.crc32(one)) for one in chunks)
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + body).decode()
