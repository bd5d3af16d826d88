"""Reads the tensors that a device has saved."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tracer.backends.device import MANIFEST
from tracer.backends.device.calls import as_numbers
from tracer.backends.device.codes import as_codes
from tracer.backends.device.layouts import choose_layout, fitting_layouts, in_layout, shared_order
from tracer.backends.device.manifest import GOLDEN
from tracer.backends.device.masks import with_golden_masks
from tracer.backends.device.pairing import TapPairing
from tracer.core.errors import CannotRun, InputError, unusable_data
from tracer.core.protocols import Arrays, Batch, Data, Model, Step
from tracer.data import Dataset
from tracer.data.arrays import Array
from tracer.data.readers import read_file

MAX_FILES = 5_000_000
_MOST_PAIRS = 3
ABSENT = "the dump has no file for it"
_SAMPLE_FOLDER = re.compile(r"(?:(?:sample|batch)[_-]?(?=\d)|(?=\d{4}))(\d{1,9})", re.IGNORECASE)


def is_free_running(mode: str | None) -> bool:
    spelt = re.sub(r"[\W_]", "", str(mode).casefold())
    if spelt not in ("teacherforced", "freerunning"):
        raise InputError(
            f"{'A dump does not show how it was made' if mode is None else f'There is no dump mode {mode!r}'}. Give "
            "--dump-mode teacher-forced if each unit got FP32's inputs, or --dump-mode free-running if the device "
            "ran the whole model."
        )
    return spelt == "freerunning"


def samples_in(source: Any) -> int | None:
    """Up to the last sample folder. Stacked arrays cannot be counted without the model."""
    path = Path(os.path.expanduser(source))
    matches = (_SAMPLE_FOLDER.fullmatch(entry.name) for entry in (_entries(path) if path.is_dir() else ()))
    return max((int(match[1]) + 1 for match in matches if match), default=None)


def sample_folder(sample: int) -> str:
    return f"{sample:04d}"


@dataclass(frozen=True)
class _Singly:
    """A store that feeds the smallest batches that the model takes, each as one sample."""

    data: Dataset
    batches: Sequence[tuple[int, ...]]
    fixed_batch = 1

    @property
    def count(self) -> int:
        return len(self.batches)

    def read(self, rows: Sequence[int]) -> Arrays:
        return self.data.load(self.batches[rows[0]]).feed


def singly(data: Dataset) -> Dataset:
    """A tap need not have a sample axis, so taps are stored, and read back, one run of the model at a time."""
    store = _Singly(data, data.split(range(len(data)), 1))
    return replace(data, store=store, positions=tuple(range(store.count)), total=store.count, origins=None)


class Dump:
    """Either one folder a sample, or one array a tap with the samples stacked."""

    def __init__(self, source: Any, model: Model, data: Data) -> None:
        self.label = os.fspath(source)
        path = Path(os.path.expanduser(source))
        self._stacked: dict[str, Any] = {}
        self._by_sample: dict[int, dict[str, Path]] = {}
        if not path.is_dir():
            arrays = read_file(path, "dump")
            self._stacked = arrays if isinstance(arrays, dict) else {}
        elif folders := [(m, entry) for entry in _entries(path) if (m := _SAMPLE_FOLDER.fullmatch(entry.name))]:
            inner = GOLDEN if (folders[0][1] / GOLDEN).is_dir() and (path / MANIFEST).is_file() else ""
            self._by_sample = {int(match[1]): _arrays_under(folder / inner) for match, folder in folders}
            if min(self._by_sample) == 1:  # read from 0, each sample would meet another's results
                raise InputError(
                    f"The sample folders of the dump {self.label} start at 1, and samples count from 0. Number them "
                    f"from 0 or, if the first sample is left out, add an empty folder {sample_folder(0)}."
                )
        if path.is_dir() and not any(self._by_sample.values()):
            self._by_sample, self._stacked = {}, _arrays_under(path)
        names = list(dict.fromkeys(name for files in (self._stacked, *self._by_sample.values()) for name in files))
        if not names:
            raise InputError(f"The dump {self.label} holds no .npy files. Save each unit's output as <name>.npy.")
        first = min((at for at, files in self._by_sample.items() if files and at < len(data)), default=0)
        batch = data.load(data.split([first], 1)[0])
        try:
            self._pairing = TapPairing(names, lambda name, shape: self._array(name, first, shape), model, batch)
        except CannotRun as error:
            raise unusable_data(batch.origins, error) from None
        self._files, self.of_blocks = self._pairing.files, self._pairing.of_blocks
        if not self._files:
            raise InputError(
                f"No file of the dump {self.label}, such as {min(names)!r}, is named after a unit, such as "
                f"{model.units[0].name!r}, or has the values of one. Check that the device ran on this data. "
                "The manifest of `tracer capture` lists the names."
            )
        self._layouts = self._choose_layouts(model, batch)
        self._read: set[int] = set()

    def _choose_layouts(self, model: Model, batch: Batch) -> dict[str, str]:
        """The tensors of one rank share their order of axes."""
        by_rank: dict[int, dict[str, dict[str, float]]] = defaultdict(dict)

        def visit(step: Step) -> None:
            with suppress(CannotRun):
                for tap, got in self._as_saved(step).items():
                    by_rank[step.outputs[tap].ndim][tap] = fitting_layouts(got, step.outputs[tap])

        model.golden(batch, visit)
        self._orders = {rank: shared_order(taps.values()) for rank, taps in by_rank.items()}
        return {tap: choose_layout(taps[tap], self._orders[rank]) for rank, taps in by_rank.items() for tap in taps}

    def has(self, tap: str) -> bool:
        return tap in self._files

    def file_of(self, tap: str) -> str:
        return self._files[tap]

    def taps(self, step: Step) -> Arrays:
        """The dump's values for a unit's outputs, in the model's layout. Raises CannotRun."""
        found = {}
        for tap, got in self._as_saved(step).items():
            golden = step.outputs[tap]
            if tap not in self._layouts:  # the first sample did not have it
                self._layouts[tap] = choose_layout(fitting_layouts(got, golden), self._orders.get(golden.ndim))
            found[tap] = in_layout(got, golden.shape, self._layouts[tap])
        if not found:
            raise CannotRun(f"{ABSENT} on some samples" if any(map(self.has, step.unit.outputs)) else ABSENT)
        self._read.add(step.samples[0])
        return with_golden_masks(step, found)

    def _as_saved(self, step: Step) -> dict[str, np.ndarray]:
        found = {}
        for tap in filter(self.has, step.unit.outputs):
            golden = step.outputs.get(tap)
            if not isinstance(golden, np.ndarray):
                continue
            if (got := self._array(self._files[tap], step.samples[0], golden.shape)) is None:
                continue
            if golden.dtype.kind == "f" and got.dtype.kind != "f":
                raise CannotRun(f"the dump holds it as {got.dtype}; save the values as floats, not codes or bits")
            if got.dtype.kind == "f" and tap in self._pairing.encoded:
                got = self._pairing.encoded[tap].encode(got)
            found[tap] = as_codes(got, golden.dtype) if tap in self._pairing.of_codes else got
        return found

    def _array(self, name: str, sample: int, shape: tuple[int, ...]) -> np.ndarray | None:
        source = (self._by_sample.get(sample, {}) if self._by_sample else self._stacked).get(name)
        if source is None:
            return None
        array: Array = read_file(source, "dump file") if isinstance(source, Path) else source
        values = array[...] if self._by_sample else _sample_of(array, sample, shape)
        if values is not None and values.dtype.kind not in "fiub":
            raise InputError(f"{name!r} in {self.label} holds {values.dtype} values. Save numbers.")
        return None if values is None else as_numbers(values)

    def notes(self) -> list[str]:
        """Once every sample has been read."""
        notes = []
        for layout, count in Counter(filter(None, self._layouts.values())).items():
            example = next(tap for tap, name in self._layouts.items() if name == layout)
            notes.append(f"The dump holds {count} tensors {layout}, such as {example}. They were read so: no fault.")
        if by_value := self._pairing.by_value:
            pairs = ", ".join(f"{file!r} with {tap}" for tap, file in list(by_value.items())[:_MOST_PAIRS])
            notes.append(f"{len(by_value)} files of the dump were paired by their values and order, such as {pairs}.")
        if strays := self._pairing.strays:
            notes.append(f"{len(strays)} files of the dump match no one unit, such as {strays[0]!r}.")
        return notes

    def missing_samples(self, samples: int) -> list[str]:
        """A sentence if there are any, once every sample has been read."""
        if len(self._read) >= samples:
            return []
        return [
            f"The dump has only {len(self._read)} of the {samples} samples. The others add none of the device's "
            "error, so impacts and the outputs' error look too small. Trace only the dump's, with --samples."
        ]


def _sample_of(array: Array, sample: int, shape: tuple[int, ...]) -> np.ndarray | None:
    if not array.shape or not shape:
        return array[...] if not array.shape and not sample else array[sample, ...] if _has(array, sample) else None
    if len(array.shape) > len(shape) and (array.shape[0] > 1 or shape[0] != 1):  # np.stack, not np.concatenate
        return array[sample, ...] if _has(array, sample) else None
    pairs = zip(array.shape, shape, strict=False)
    grown = [axis for axis, (has, needs) in enumerate(pairs) if has != needs] if len(array.shape) == len(shape) else []
    # Not every tensor has its samples first. One that differs in a later axis alone may be padded instead.
    axis = grown[0] if len(grown) == 1 and shape[0] != 1 and shape[grown[0]] == 1 else 0
    if (sample + 1) * shape[axis] > array.shape[axis]:
        return None
    return array[(slice(None),) * axis + (slice(sample * shape[axis], (sample + 1) * shape[axis]),)]


def _has(array: Array, sample: int) -> bool:
    return bool(array.shape) and sample < array.shape[0]


def _entries(folder: Path) -> list[Path]:
    try:
        return [entry for entry in folder.iterdir() if entry.is_dir()]
    except OSError as error:
        raise InputError(f"The dump {folder} cannot be read: {error.strerror}. Check its rights.") from None


def _arrays_under(folder: Path) -> dict[str, Path]:
    """A name with slashes may have become folders. Names are in order, with numbers by their value."""
    found = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            if name.lower().endswith(".npy") and not name.startswith("."):
                file = Path(parent, name)
                found[file.relative_to(folder).as_posix()[: -len(".npy")]] = file
        if len(found) > MAX_FILES:
            raise InputError(f"The dump {folder} has over {MAX_FILES:,} files, which is the limit. Check the path.")
    return dict(sorted(found.items(), key=lambda item: re.sub(r"\d+", lambda digits: digits[0].zfill(12), item[0])))
