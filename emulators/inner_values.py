"""The values inside an fp16 kernel: what fp16's range, and its precision, make of the kernel's result.

The result itself always comes from the framework's FP32 kernel, and is changed only by what goes wrong inside.
"""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from emulators.arithmetic import Linear, Reduction, chunks
from emulators.floats import FP16, FloatRounder
from emulators.kernel_facts import MOST_POOLS_IN_LANES, POOL_LANES, REDUCTION_LANES, SOFTMAX_LANES, KernelFact
from emulators.rounder import Encoding, Grid

INSIDE = " (inside)"  # after a kernel's result, the name of its inner value

_HALF = FloatRounder(FP16)
_OVERFLOW = 65520.0  # the smallest value that rounds to infinity
_SMALLEST_NORMAL = 2.0**FP16.min_exponent
_COARSE_CHUNK = 32
_SAMPLED_SUMS = 512  # they give the size of a kernel's error to within about 5%
# The estimate decides a pass, so it errs on the high side. Without this factor, it was 0.75 to 1.3 times WebGPU's
# output error on the networks of tests/benchmarks/fp16_kernels.py.
_CAUTION = 1.3


class InnerValues(ABC):
    """Those of one call of a kernel."""

    @property
    @abstractmethod
    def leave_range(self) -> bool:
        """Whether fp16's range changes the result."""

    @abstractmethod
    def extremes(self) -> np.ndarray:
        """The inner value that decides each result. A single number is the count that a mean is divided by."""

    @abstractmethod
    def with_range(self, result: np.ndarray) -> np.ndarray:
        """The result of a kernel that is exact but for fp16's range."""

    @abstractmethod
    def with_precision(self, result: np.ndarray) -> np.ndarray:
        """The result of a kernel that rounds to fp16 at every step."""


@dataclass(frozen=True)
class InnerRounder:
    """The rounding point inside a kernel. A front end that meets it hands the kernel's result to `applied`."""

    fact: KernelFact
    loses_precision: bool = False  # without it, only fp16's range counts

    label = "fp16 inside the kernel"
    encoding = Encoding(FP16.bits)
    significant_bits = _HALF.significant_bits

    def round(self, x: np.ndarray) -> np.ndarray:
        return _HALF.round(x)

    def grid(self, x: np.ndarray) -> Grid:
        return _HALF.grid(x)

    def applied(self, inner: InnerValues | None, result: np.ndarray) -> np.ndarray:
        if inner is None or not result.size:
            return result
        with np.errstate(all="ignore"):
            if inner.leave_range:
                return np.asarray(inner.with_range(result), result.dtype)
            if not self.loses_precision:
                return result
            errors = np.where(np.isfinite(result), inner.with_precision(result) - result, 0)
            return np.asarray(result + _CAUTION * errors, result.dtype)


@dataclass(frozen=True)
class SumKind:
    """A kernel that sums along some axes."""

    terms: Callable[[np.ndarray], np.ndarray] | None  # from rows of its input; None for the values themselves
    # The result, from the exact one, the sums as they are held, and the exact sums.
    finish: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
    divides: bool = False  # by the number of terms, which it holds in fp16 too
    lanes: int = REDUCTION_LANES


def _centred_squares(rows: np.ndarray) -> np.ndarray:
    return np.square(rows - rows.mean(1, keepdims=True))


def _softmax_terms(rows: np.ndarray) -> np.ndarray:
    return np.exp(rows - rows.max(1, keepdims=True))


def _each(function: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]:
    return lambda result, held, _: function(held).reshape(result.shape)


def _scaled(power: float) -> Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]:
    def finish(result: np.ndarray, held: np.ndarray, exact: np.ndarray) -> np.ndarray:
        factor = np.where(held == exact, 1, held / exact) ** power
        return result * (factor.reshape(result.shape) if factor.size == result.size else factor)

    return finish


PLAIN_SUM = SumKind(None, _each(np.positive))
PLAIN_MEAN = SumKind(None, _each(np.positive), divides=True)
L1_NORM = SumKind(np.abs, _each(np.positive))
L2_NORM = SumKind(np.square, _each(np.sqrt))
SUM_OF_SQUARES = SumKind(np.square, _each(np.positive))
LOG_SUM = SumKind(None, _each(np.log))
LOG_SUM_EXP = SumKind(np.exp, _each(np.log))
VARIANCES = SumKind(_centred_squares, _scaled(1))
DEVIATIONS = SumKind(_centred_squares, _scaled(0.5))
OVER_L2_NORM = SumKind(np.square, _scaled(-0.5))
OVER_DEVIATION = SumKind(_centred_squares, _scaled(-0.5))
SOFTMAXES = SumKind(_softmax_terms, _scaled(-1), lanes=SOFTMAX_LANES)
LOG_SOFTMAXES = SumKind(_softmax_terms, lambda result, held, exact: result - np.log(held / exact), lanes=SOFTMAX_LANES)


@dataclass(frozen=True, eq=False)
class AxisSums(InnerValues):
    kind: SumKind
    x: np.ndarray
    axes: tuple[int, ...]
    lanes: int | None = None  # in place of the kind's

    @cached_property
    def _axes(self) -> list[int]:
        return sorted({axis % self.x.ndim for axis in self.axes}) if self.x.ndim else []

    @cached_property
    def _count(self) -> int:
        return math.prod(self.x.shape[axis] for axis in self._axes)

    @cached_property
    def _terms(self) -> np.ndarray:
        """A row for each sum."""
        rows = np.moveaxis(self.x, self._axes, range(-len(self._axes), 0)).reshape(-1, self._count)
        with np.errstate(all="ignore"):
            return rows if self.kind.terms is None else self.kind.terms(rows)

    @property
    def _is_too_long(self) -> bool:
        return self.kind.divides and self._count >= _OVERFLOW

    @cached_property
    def _peaks(self) -> np.ndarray:
        """Terms of both signs may cancel only late, whether they are added in order or in lanes."""
        terms = self._terms
        peaks = terms.sum(1)
        if self.kind.terms is None and (doubtful := np.abs(terms).sum(1) >= _OVERFLOW).any():
            levels = [np.cumsum(terms[doubtful], 1), *_partial_sums(terms[doubtful], self.lanes or self.kind.lanes)]
            sums = np.concatenate([level.reshape(len(level), -1) for level in levels], 1)
            peaks[doubtful] = np.take_along_axis(sums, np.abs(sums).argmax(1, keepdims=True), 1)[:, 0]
        return peaks

    @cached_property
    def _underflows(self) -> np.ndarray:
        """Marks the sums of which a noticeable part is lost with terms that are too small for fp16."""
        lost = np.zeros(len(self._terms), bool)
        if self.kind.terms in (np.square, np.exp) and (tiny := self._terms.max(1) < _SMALLEST_NORMAL).any():
            exact = self._peaks[tiny]
            lost[tiny] = np.abs(_HALF.round(self._terms[tiny]).sum(1) - exact) > exact * 2.0**-FP16.mantissa_bits
        return lost

    @cached_property
    def leave_range(self) -> bool:
        if self.kind.terms is _softmax_terms and self._count < _OVERFLOW:  # no term is above 1
            return False
        with np.errstate(all="ignore"):
            return bool(self._is_too_long or (np.abs(self._peaks) >= _OVERFLOW).any() or self._underflows.any())

    def extremes(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            if self._is_too_long and not (np.abs(self._peaks) >= _OVERFLOW).any():
                return np.asarray(self._count, np.float32)
            largest = np.finfo(np.float32).max
            return np.where(self._underflows, self._terms.max(1), np.clip(self._peaks, -largest, largest))

    def _finished(self, result: np.ndarray, held: np.ndarray) -> np.ndarray:
        shape = [1 if axis in self._axes else size for axis, size in enumerate(self.x.shape)]
        if self.kind.divides:
            held = held / (np.inf if self._is_too_long else self._count)
        return self.kind.finish(result, held.reshape(shape), self._terms.sum(1).reshape(shape))

    def with_range(self, result: np.ndarray) -> np.ndarray:
        held = self._terms.sum(1)
        held[self._underflows] = _HALF.round(self._terms[self._underflows]).sum(1)
        return self._finished(result, _overflowed(held, self._peaks))

    def with_precision(self, result: np.ndarray) -> np.ndarray:
        return self._finished(result, _summed_in_fp16(self._terms, self.lanes or self.kind.lanes))


def pool_lanes(results: int, window: int) -> int:
    return POOL_LANES if results <= MOST_POOLS_IN_LANES and window >= POOL_LANES else 1


def pool_sums(x: np.ndarray, result: np.ndarray, window: tuple[int, ...]) -> InnerValues:
    """The inner values of an average pool over the last axes."""
    size = math.prod(window)
    if result.shape[-len(window) :] == (1,) * len(window) and x.shape[-len(window) :] == window:
        return AxisSums(PLAIN_MEAN, x, tuple(range(-len(window), 0)), pool_lanes(result.size, size))
    return WindowSums(x, result, size)


@dataclass(frozen=True, eq=False)
class WindowSums(InnerValues):
    x: np.ndarray
    means: np.ndarray
    size: int

    @cached_property
    def leave_range(self) -> bool:
        return bool((np.abs(self.extremes()) >= _OVERFLOW).any())

    def extremes(self) -> np.ndarray:
        return np.asarray(self.size, np.float32) if self.size >= _OVERFLOW else self.means * np.float32(self.size)

    def with_range(self, result: np.ndarray) -> np.ndarray:
        return _overflowed(result * (self.size < _OVERFLOW), self.means * np.float32(self.size))

    def with_precision(self, result: np.ndarray) -> np.ndarray:
        generator = _generator(result)
        starts = generator.integers(self.x.size, size=(_SAMPLED_SUMS, 1))
        terms = self.x.take(starts + np.arange(self.size), mode="wrap")
        lanes = pool_lanes(result.size, self.size)
        return result + _like_sampled_errors(terms, lanes, np.abs(terms.sum(1)), result, np.abs(result), generator)


@dataclass(frozen=True, eq=False)
class RunningSums(InnerValues):
    """A cumulative sum. Its inner values are its results, so only their precision is news."""

    x: np.ndarray
    axis: int
    is_reversed: bool = False

    leave_range = False

    def extremes(self) -> np.ndarray:
        return self.x.sum(self.axis, keepdims=True)

    def with_range(self, result: np.ndarray) -> np.ndarray:
        return result

    def with_precision(self, result: np.ndarray) -> np.ndarray:
        x = np.flip(self.x, self.axis) if self.is_reversed else self.x
        errors = np.cumsum(x.astype(np.float16), self.axis) - np.cumsum(x, self.axis)
        return result + (np.flip(errors, self.axis) if self.is_reversed else errors)


@dataclass(frozen=True, eq=False)
class Exponentials(InnerValues):
    """Softplus, as log(1 + exp(x)), and what is built on it."""

    x: np.ndarray
    finish: Callable[[np.ndarray], np.ndarray] = np.positive  # the result, from the softplus

    @cached_property
    def leave_range(self) -> bool:
        return bool((self.x >= math.log(_OVERFLOW)).any())

    def extremes(self) -> np.ndarray:
        return np.exp(np.minimum(self.x, np.float32(88)))  # float32's own exponential overflows past that

    def with_range(self, result: np.ndarray) -> np.ndarray:
        """The Neural Engine gives 0 there."""
        return np.where(self.x >= math.log(_OVERFLOW), 0, result)

    def with_precision(self, result: np.ndarray) -> np.ndarray:
        return np.where(self.x < 0, self.finish(np.log(_HALF.round(1 + self.extremes()))), result)


@dataclass(frozen=True, eq=False)
class ProductSums(InnerValues):
    """A MatMul or Conv whose every output is summed term by term."""

    linear: Linear  # the FP32 kernel without bias and gain; it must accept a shorter summed axis
    x: np.ndarray
    w: np.ndarray
    reduction: Reduction
    gain: float = 1.0  # by which the finished sum is multiplied

    @property
    def _axes(self) -> tuple[int, int]:
        return (self.reduction.x_axis if self.x.ndim > 1 else 0), (self.reduction.w_axis if self.w.ndim > 1 else 0)

    @property
    def _depth(self) -> int:
        return self.x.shape[self._axes[0]] // self.reduction.groups

    @property
    def _window(self) -> int:
        return math.prod(self.w.shape[self.w.ndim - self.reduction.window_axes :])

    @cached_property
    def _peaks(self) -> np.ndarray | None:
        """The running sums that are furthest from 0. None where a bound shows that none can overflow."""
        x, w = self.x, self.w
        if not x.size or not w.size:
            return None
        largest = float(max(x.max(), -x.min())) * float(max(w.max(), -w.min()))
        # An operand that is not finite has spoilt the result already.
        if not _OVERFLOW <= largest * self._depth * self._window < math.inf:
            return None
        if self.linear(np.abs(x), np.abs(w)).max() < _OVERFLOW:
            return None
        total = peaks = np.zeros((), np.float32)
        for left, right in chunks(x, w, self.reduction, _COARSE_CHUNK):
            may_cross = (np.abs(total) + self.linear(np.abs(left), np.abs(right)) >= _OVERFLOW) & (
                np.abs(peaks) < _OVERFLOW
            )
            for pair in chunks(left, right, self.reduction, 1) if may_cross.any() else [(left, right)]:
                if pair[1].any():
                    total = total + self.linear(*pair)
                    peaks = np.where(np.abs(total) > np.abs(peaks), total, peaks)
        return peaks

    @property
    def leave_range(self) -> bool:
        return self._peaks is not None and bool((np.abs(self._peaks) >= _OVERFLOW).any())

    def extremes(self) -> np.ndarray:
        return np.atleast_1d(self.linear(self.x, self.w) if self._peaks is None else self._peaks)

    def with_range(self, result: np.ndarray) -> np.ndarray:
        return result if self._peaks is None else _overflowed(result, self._peaks * math.copysign(1, self.gain))

    def with_precision(self, result: np.ndarray) -> np.ndarray:
        """Summing every output in fp16 would take a thousand times the kernel's time, so a sample of sums is."""
        if not self.x.size or not self.w.size:
            return result
        totals = self.linear(self.x, self.w)
        sizes = _typical_running_sum(totals, self.linear(np.square(self.x), np.square(self.w)))
        terms = self._sampled_terms(generator := _generator(totals))
        sampled_sizes = _typical_running_sum(terms.sum(1), np.square(terms).sum(1))
        return result + self.gain * _like_sampled_errors(terms, 1, sampled_sizes, totals, sizes, generator)

    def _sampled_terms(self, generator: np.random.Generator) -> np.ndarray:
        """Rows of products in the kernel's order. Neighbouring positions of the input stand for a window."""
        depth, window = self._depth, self._window
        x, w = (np.moveaxis(operand, axis, -1) for operand, axis in zip((self.x, self.w), self._axes, strict=True))

        def rows(operand: np.ndarray, starts: np.ndarray) -> np.ndarray:
            operand = np.atleast_2d(operand)
            places = (starts[:, None] + np.arange(window)) % math.prod(operand.shape[:-1])
            picked = operand[np.unravel_index(places, operand.shape[:-1])].reshape(len(starts), window, -1, depth)
            groups = generator.integers(picked.shape[2], size=len(starts))
            return picked[np.arange(len(starts)), :, groups].reshape(len(starts), -1)

        x_starts = generator.integers(x.size // x.shape[-1], size=_SAMPLED_SUMS)
        w_starts = window * generator.integers(w.size // w.shape[-1] // window, size=_SAMPLED_SUMS)
        return rows(x, x_starts) * rows(w, w_starts)


def einsum_reduction(equation: str) -> Reduction | None:
    """The summed axes of an Einsum that is a plain product of two operands."""
    given, arrow, kept = equation.replace(" ", "").partition("->")
    left, comma, right = given.partition(",")
    summed = [label for label in left if label in right and label != "." and not (arrow and label in kept)]
    if not comma or "," in right or len(summed) != 1 or right.count(summed[0]) > 1:
        return None

    def axis(labels: str) -> int:
        at = labels.index(summed[0])
        return at - len(labels) if "." in labels[:at] else at

    return Reduction(axis(left), axis(right))


def _overflowed(values: np.ndarray, peaks: np.ndarray) -> np.ndarray:
    return np.where(np.abs(peaks) >= _OVERFLOW, np.copysign(np.float32(np.inf), peaks), values)


def _partial_sums(terms: np.ndarray, lanes: int) -> list[np.ndarray]:
    """In the type of the terms: each lane's running sums, and then each level of the tree over the lanes."""
    padded = np.pad(terms, ((0, 0), (0, -terms.shape[1] % lanes))).reshape(len(terms), -1, lanes)
    levels = [np.cumsum(padded, 1, terms.dtype)]
    sums = levels[0][:, -1]
    while (half := sums.shape[1] // 2) > 0:
        levels.append(sums := sums[:, :half] + sums[:, half:])
    return levels


def _summed_in_fp16(terms: np.ndarray, lanes: int) -> np.ndarray:
    lanes = min(lanes, 1 << (terms.shape[1] - 1).bit_length())  # further lanes would only add zeros
    return _partial_sums(terms.astype(np.float16), lanes)[-1].reshape(len(terms), -1)[:, -1].astype(np.float32)


def _typical_running_sum(totals: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """The root mean square of a random walk that ends at the total. Each rounding error is in proportion to it."""
    return np.sqrt(np.square(totals) / 3 + squares / 6)


def _like_sampled_errors(
    terms: np.ndarray,
    lanes: int,
    sampled_sizes: np.ndarray,
    totals: np.ndarray,
    sizes: np.ndarray,
    generator: np.random.Generator,
) -> np.ndarray:
    """Errors for all `totals`, with the gain and the scatter that fp16 gives the sums of these rows of terms.

    A sum that dwarfs its terms stops growing, which is the gain. The scatter is in proportion to each sum's size.
    """
    exact = terms.sum(1)
    errors = _summed_in_fp16(terms, lanes) - exact
    usable = np.isfinite(errors) & (sampled_sizes > 0)
    if not usable.any():
        return np.zeros_like(totals)
    exact, errors, sampled_sizes = (values[usable].astype(np.float64) for values in (exact, errors, sampled_sizes))
    gain = float(errors @ exact / (exact @ exact)) if exact.any() else 0.0
    scatter = float(np.linalg.norm(errors - gain * exact) / np.linalg.norm(sampled_sizes))
    return gain * totals + scatter * sizes * generator.standard_normal(totals.shape, np.float32)


def _generator(values: np.ndarray) -> np.random.Generator:
    """The same values get the same errors in every run, and two layers get different ones."""
    return np.random.default_rng(zlib.crc32(values.flat[:: values.size // 64 + 1].tobytes()))
