"""Finds the tap that each file of a dump holds: by its name where that tells, and else by its values."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from tracer.backends.device.codes import Coding, is_codes
from tracer.backends.device.layouts import readings
from tracer.backends.device.naming import match_modules, match_names
from tracer.core.protocols import Batch, Model, Step

Reader = Callable[[str, tuple[int, ...]], np.ndarray | None]  # a file's sample, for a tap of this shape

_SKETCH = 4096  # values of a tensor that are compared
_LEAST_CORRELATION, _SIGMAS = 0.5, 5  # for a pair by values alone; chance gives 5 sigmas once in three million


class _Tap(NamedTuple):
    shape: tuple[int, ...]
    is_float: bool
    sketch: np.ndarray


class _Fit(NamedTuple):
    distance: float  # 0 for the same values
    is_alike: bool  # beyond chance


class TapPairing:
    def __init__(self, files: Sequence[str], read: Reader, model: Model, batch: Batch) -> None:
        """`files` are in the dump's own order."""
        self._read = read
        self._taps: dict[str, _Tap] = {}
        self._codings: dict[str, Coding] = {}
        self._ops = {tap: unit.op for unit in model.units for tap in unit.outputs}
        self.of_codes: set[str] = set()  # taps
        self._sketches = cache(self._sketches_of)
        model.golden(batch, self._visit)
        self._positions = {tap: position for position, tap in enumerate(self._taps)}
        self.files = match_names(files, model.units)  # by tap
        self.of_blocks: set[str] = set()  # taps whose file may stand for more than one unit
        self.encoded: dict[str, Coding] = {}  # taps of codes whose file has floats
        used = set(self.files.values())
        for file, taps in match_modules(files, self.files, model.units).items():
            if tap := self._closest(file, taps):
                self._pair_module(file, tap)
                used.add(file)
        self.strays = [file for file in files if file not in used]
        # Among named files, a stray one is more likely a tensor that the model does not have.
        self.by_value = self._pair_by_value(files, batch) if len(self.strays) > len(used) else {}
        self.files |= self.by_value
        self.of_blocks |= set(self.by_value)
        self.strays = sorted(set(self.strays) - set(self.by_value.values()))
        self._move_to_codes()

    def _visit(self, step: Step) -> None:
        if coding := Coding.of(step):
            self._codings[coding.floats] = coding
        for tap, values in step.outputs.items():
            if isinstance(values, np.ndarray) and values.size and values.dtype.kind in "fiub":
                self._taps[tap] = _tap(values)
                if is_codes(values):
                    self.of_codes.add(tap)

    def _sketches_of(self, file: str, shape: tuple[int, ...]) -> list[_Tap]:
        values = self._read(file, shape)
        return [] if values is None else [_tap(array) for _, array in readings(values, shape)]

    def _fits(self, file: str, taps: Iterable[str]) -> dict[str, _Fit]:
        """With those of the taps that it can be read as."""
        known = {tap: self._taps[tap] for tap in taps if tap in self._taps}
        fits = {tap: self._fit(file, golden) for tap, golden in known.items()}
        return {tap: fit for tap, fit in fits.items() if fit is not None}

    def _fit(self, file: str, golden: _Tap) -> _Fit | None:
        ways = (got for got in self._sketches(file, golden.shape) if got.is_float == golden.is_float)
        return min((_compare(got.sketch, golden.sketch) for got in ways), default=None)

    def _closest(self, file: str, taps: Iterable[str]) -> str | None:
        fits = self._fits(file, taps)
        return min(fits, key=fits.__getitem__, default=None)

    def _pair_module(self, file: str, tap: str) -> None:
        named = next((other for other, name in self.files.items() if name == file), None)
        if named is not None:
            del self.files[named]
        elif tap not in self.files:
            self.of_blocks.add(tap)
        self.files.setdefault(tap, file)

    def _pair_by_value(self, order: Sequence[str], batch: Batch) -> dict[str, str]:
        inputs = [_tap(values) for values in batch.feed.values() if values.size and values.dtype.kind in "fiub"]
        files = [file for file in self.strays if not any(self._is_copy(file, one) for one in inputs)]
        fits = {file: self._fits(file, self._taps) for file in files}
        best = {file: min(found, key=found.__getitem__) for file, found in fits.items() if found}
        paired: dict[str, str] = {}
        for file in sorted(best, key=lambda file: fits[file][best[file]]):
            if fits[file][best[file]].is_alike and best[file] not in self.files:
                paired.setdefault(best[file], file)
        return paired | self._pair_by_order(order, self.files | paired, fits)

    def _is_copy(self, file: str, golden: _Tap) -> bool:
        fit = self._fit(file, golden)
        return fit is not None and fit.is_alike and fit.distance < 1e-3

    def _pair_by_order(
        self, order: Sequence[str], paired: Mapping[str, str], fits: Mapping[str, Mapping[str, _Fit]]
    ) -> dict[str, str]:
        """After a large fault the values say nothing. Then a file goes to the next tap of its shape that is made
        like those of the other files, if these are in execution order."""
        positions = {file: self._positions[tap] for tap, file in paired.items() if tap in self._positions}
        known = [positions[file] for file in order if file in positions]
        if not known or known != sorted(known):
            return {}
        found, start, ops = {}, -1, {self._ops[tap] for tap in paired if tap in self._ops}
        for at, file in enumerate(order):
            stop = next((positions[later] for later in order[at:] if later in positions), math.inf)
            between = [tap for tap in fits.get(file, ()) if start < self._positions[tap] < stop]
            between = [tap for tap in between if self._ops[tap] in ops or len(between) == 1]
            unpaired = next((n for n, later in enumerate(order[at:]) if later in positions), len(order) - at)
            if file in positions:
                start = positions[file]
            elif 0 < len(between) <= unpaired:  # with more taps than files, the choice would be a guess
                found[between[0]], start = file, self._positions[between[0]]
        return found

    def _move_to_codes(self) -> None:
        """A device has no float result before a quantizer. What it dumps under that name is the quantized one."""
        for tap, coding in self._codings.items():
            if tap not in self.files or coding.codes in self.files or coding.codes not in self._taps:
                continue
            values = self._read(self.files[tap], self._taps[tap].shape)
            if values is not None and (is_codes(values) or coding.holds(values)):
                self.files[coding.codes] = self.files.pop(tap)
                self.encoded[coding.codes] = coding
        self.of_blocks |= {coding.codes for coding in self._codings.values()}


@cache
def _picks(size: int) -> np.ndarray:
    return np.arange(size) if size <= _SKETCH else np.random.default_rng(0).integers(size, size=_SKETCH)


def _tap(values: np.ndarray) -> _Tap:
    return _Tap(values.shape, values.dtype.kind == "f", values.flat[_picks(values.size)].astype(np.float64))


def _compare(got: np.ndarray, golden: np.ndarray) -> _Fit:
    """By correlation, which a wrong scale or zero point leaves as it is. The error only breaks ties."""
    finite = np.isfinite(got) & np.isfinite(golden)
    got, golden = got[finite], golden[finite]
    if len(got) < 4 or not np.ptp(got) or not np.ptp(golden):
        return _Fit(2.0, False)
    correlation = min(float(np.corrcoef(got, golden)[0, 1]), 1 - 1e-12)
    error = float(np.linalg.norm(got - golden) / np.linalg.norm(golden))
    is_alike = correlation > _LEAST_CORRELATION and math.atanh(correlation) * math.sqrt(len(got) - 3) > _SIGMAS
    return _Fit(1 - correlation + 1e-3 * min(error, 1.0), is_alike)
