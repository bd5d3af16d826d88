"""The model's outputs against golden: pooled, and in the channels that a pooled norm hides."""

import math
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property

import numpy as np

from reports.records.measures import Missing
from reports.records.trace import OutputReport
from tracer.core.errors import CannotRun
from tracer.core.protocols import Arrays
from tracer.metrics.comparing import Reference, is_numeric
from tracer.metrics.stats import Sums, largest, largest_of, total

# A channel is looked at alone if it is this much smaller than the output's largest value, and is mostly not zero.
_SMALL_CHANNEL = 1 / 32
_DEAD_CHANNEL = 2.0**-24  # under FP32's own step at the largest value, it is rounding residue and carries nothing
_FEWEST_VALUES = 16
_MOST_CHANNELS = 4096
# Its values do not tell an embedding from class scores, but its name often does.
_EMBEDDING = re.compile("embed|pooler|pooled|hidden|feature", re.IGNORECASE)
_MARGINS_KEPT = 4
_CHANNEL_NOISE = 0.1  # a small channel always carries more of the noise; under this it counts as healthy


@dataclass(frozen=True)
class _Channels:
    """Sums along one axis, a column for each index."""

    sums: np.ndarray  # squared error, squared reference, non-zero values, values
    peaks: np.ndarray


@dataclass(frozen=True)
class OutputSums:
    sums: Sums
    axes: Mapping[int, _Channels] = field(default_factory=dict)
    agreeing: int = 0
    rows: int = 0
    # Samples with much error and a weak output. Such a one is near a decision, where every unit's loss tells most.
    worst_margins: tuple[tuple[float, int], ...] = ()

    def __add__(self, other: "OutputSums") -> "OutputSums":
        axes = {
            axis: _Channels(ours.sums + theirs.sums, np.maximum(ours.peaks, theirs.peaks))
            for axis, ours in self.axes.items()
            if (theirs := other.axes.get(axis)) is not None and theirs.peaks.shape == ours.peaks.shape
        }
        worst_margins = largest(self.worst_margins + other.worst_margins, _MARGINS_KEPT)
        return OutputSums(
            self.sums + other.sums, axes, self.agreeing + other.agreeing, self.rows + other.rows, worst_margins
        )

    @cached_property
    def small_channel(self) -> tuple[float, str] | None:
        found = []
        for axis, channels in self.axes.items():
            errors, powers, nonzero, counts = channels.sums
            small = (channels.peaks < _SMALL_CHANNEL * channels.peaks.max()) & (powers > 0)
            small &= channels.peaks > _DEAD_CHANNEL * channels.peaks.max()
            small &= (nonzero > counts / 2) & (counts >= _FEWEST_VALUES)
            if small.any():
                sizes = np.where(small, np.sqrt(errors / np.where(small, powers, 1)), 0)
                found.append((float(sizes.max()), f"axis {axis}, index {int(sizes.argmax())}"))
        return max(found, default=None) if not self.sums.is_broken else None

    def figures(self, name: str) -> OutputReport:
        comparison = self.sums.figures()
        size, where = self.small_channel or (None, None)
        return OutputReport(
            name=name,
            agreement=self.agreeing / self.rows if self.rows and not self.sums.shapes else None,
            small_channel=where,
            small_channel_rel_l2=size,
            **{item.name: getattr(comparison, item.name) for item in fields(comparison)},
        )


@dataclass(frozen=True)
class Scores:
    """All outputs of one run, or of several batches of it."""

    outputs: Mapping[str, OutputSums] = field(default_factory=dict)
    failure: str | None = None  # the run did not reach its outputs

    def __add__(self, other: "Scores") -> "Scores":
        merged = {
            name: sums + other.outputs[name] if name in other.outputs else sums for name, sums in self.outputs.items()
        }
        return Scores({**other.outputs, **merged}, self.failure or other.failure)

    @cached_property
    def worst(self) -> tuple[float, str | None]:
        """The largest error of any output or small channel, and where that is."""
        if self.failure:
            return math.inf, None
        found: list[tuple[float, str | None]] = [(output.sums.size, name) for name, output in self.outputs.items()]
        for name, output in self.outputs.items():
            if output.small_channel and output.small_channel[0] >= _CHANNEL_NOISE:
                found.append((output.small_channel[0], f"{name} ({output.small_channel[1]})"))
        return max(found, key=lambda entry: entry[0], default=(0.0, None))

    @property
    def size(self) -> float:
        return self.worst[0]

    @property
    def resized(self) -> float:
        """Tells apart runs that all change an output's shape."""
        return sum(output.sums.resized for output in self.outputs.values())

    @property
    def missing(self) -> Missing | None:
        if math.isfinite(self.size):
            return None
        return "shape_mismatch" if self.failure or any(o.sums.shapes for o in self.outputs.values()) else "not_finite"

    def figures(self) -> tuple[OutputReport, ...]:
        return tuple(output.figures(name) for name, output in self.outputs.items())


class GoldenOutputs:
    """One batch's golden outputs, ready to judge any number of other runs."""

    def __init__(self, outputs: Arrays, samples: tuple[int, ...]) -> None:
        self._outputs = {name: _Output(name, value, samples) for name, value in _flattened(outputs).items()}

    def judge(self, outputs: Arrays | CannotRun) -> Scores:
        if isinstance(outputs, CannotRun):
            return Scores(failure=str(outputs))
        got = _flattened(outputs)
        return Scores({name: output.judge(got[name]) for name, output in self._outputs.items() if name in got})


def _flattened(outputs: Arrays) -> dict[str, np.ndarray]:
    return {name: array for name, value in outputs.items() if (array := as_array(value)) is not None}


def as_array(value: object) -> np.ndarray | None:
    """The numbers in a tensor, a sequence of tensors or a sequence of maps. Strings count by a checksum."""
    if isinstance(value, dict):
        return np.asarray(list(value.values()), np.float32)
    if isinstance(value, list):
        parts = [array for item in value if (array := as_array(item)) is not None]
        if len({part.shape for part in parts}) == 1:
            return np.stack(parts)
        return np.concatenate([part.reshape(-1) for part in parts]) if parts else None
    if not isinstance(value, np.ndarray) or is_numeric(value):
        return value if isinstance(value, np.ndarray) else None
    return np.array([zlib.crc32(str(item).encode()) for item in value.flat], np.int64).reshape(value.shape)


class _Output:
    def __init__(self, name: str, values: np.ndarray, samples: tuple[int, ...]) -> None:
        self._reference = Reference(values, samples, channel_axis=1 if values.ndim == 4 else -1)
        is_table = values.dtype.kind == "f" and values.ndim == 2 and values.shape[1] > 1
        self._is_scores = is_table and not _EMBEDDING.search(name)
        self._axes: dict[int, _Channels] = {}
        if values.dtype.kind != "f" or not values.size or not math.isfinite(sum(self._reference.extremes)):
            return
        # Rare classes are small by nature, and rounding them to zero does no harm.
        if values.min() >= 0 and any(np.allclose(values.sum(axis), 1, atol=1e-3) for axis in range(1, values.ndim)):
            return
        for axis in range(1, values.ndim):
            if 1 < values.shape[axis] <= _MOST_CHANNELS:
                others = tuple(other for other in range(values.ndim) if other != axis)
                counts = np.full(values.shape[axis], values.size // values.shape[axis])
                sums = np.stack([0.0 * counts, _squares_along(values, axis), np.count_nonzero(values, others), counts])
                self._axes[axis] = _Channels(sums, np.abs(values).max(others))

    def judge(self, got: np.ndarray) -> OutputSums:
        expected = self._reference.values
        sums = self._reference.compare(got)
        if sums.shapes:
            return OutputSums(sums)
        axes = {}
        if self._axes and not sums.is_broken:
            with np.errstate(over="ignore"):
                difference = got - expected
            for axis, channels in self._axes.items():
                axes[axis] = _Channels(np.vstack([_squares_along(difference, axis), channels.sums[1:]]), channels.peaks)
        worst_margins = () if sums.is_broken else self._worst_margins(got)
        if not self._is_scores:
            return OutputSums(sums, axes, worst_margins=worst_margins)
        agreeing = (got.argmax(1) == expected.argmax(1)) & ~np.isnan(got).any(1)
        return OutputSums(sums, axes, int(agreeing.sum()), len(agreeing), worst_margins)

    def _worst_margins(self, got: np.ndarray) -> tuple[tuple[float, int], ...]:
        samples, expected = self._reference.samples, self._reference.values
        if not samples or not expected.size or expected.dtype.kind != "f":
            return ()
        with np.errstate(all="ignore"):
            errors, powers = (_squares_along(a.reshape(len(samples), -1), 0) for a in (got - expected, expected))
            # rel-L2 over the output's own rms, which does not depend on the length of a sample
            frailty = np.sqrt(errors * (expected.size / len(samples))) / powers
        return largest_of(np.where(np.isfinite(frailty), frailty, 0), samples, _MARGINS_KEPT)


def _squares_along(values: np.ndarray, axis: int) -> np.ndarray:
    rows = values.reshape(math.prod(values.shape[:axis]), values.shape[axis], -1)
    return np.einsum("oci,oci->c", rows, rows, dtype=np.float64)


def compare_taps(expected: Arrays, got: Arrays) -> Sums:
    """Pooled over the taps that both have."""
    references, others = _flattened(expected), _flattened(got)
    return total(Reference(value).compare(others[name]) for name, value in references.items() if name in others)
