"""A target's constants: their codes, their format, and the float values that they stand for."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from emulators.affine import Affine, IntFormat
from emulators.floats import rounder_for_dtype
from emulators.rounder import Rounder
from emulators.scaled import ScaledFloat

Scaled = Affine | ScaledFloat

_CACHE_BYTES = 768 * 2**20


@dataclass(frozen=True, eq=False)
class Weight:
    """Decoded on demand: as floats, a quantized model's weights are several times its size."""

    shape: tuple[int, ...]
    decode: Callable[[], np.ndarray]
    rounder: Rounder | None = None

    @staticmethod
    def plain(array: np.ndarray) -> "Weight":
        rounder = rounder_for_dtype(array.dtype)
        return Weight(array.shape, lambda: array if rounder is None else array.astype(np.float32), rounder)

    @staticmethod
    def coded(codes: np.ndarray, rounder: Scaled) -> "Weight":
        return Weight(codes.shape, lambda: np.asarray(rounder.dequantize(codes)), rounder)

    def rounded_by(self, rounder: Rounder) -> "Weight":
        return Weight(self.shape, lambda: rounder.round(self.decode()), rounder)

    def transposed(self, order: Sequence[int] | None = None) -> "Weight":
        axes = list(order or reversed(range(len(self.shape))))
        rounder = self.rounder
        if isinstance(rounder, Affine | ScaledFloat) and rounder.axis is not None:
            rounder = replace(rounder, axis=axes.index(rounder.axis % len(axes)))
            if rounder.block_size:
                rounder = replace(rounder, scale=rounder.scale.transpose(axes))
            if isinstance(rounder, Affine) and rounder.block_size and rounder.zero_point.size > 1:
                rounder = replace(rounder, zero_point=rounder.zero_point.transpose(axes))
        shape = tuple(self.shape[axis] for axis in axes)
        return Weight(shape, lambda: np.ascontiguousarray(self.decode().transpose(axes)), rounder)


class WeightCache:
    """Keeps decoded weights until it is full. Every batch reads them all in turn, so evicting would not help."""

    def __init__(self, model_bytes: int = 0) -> None:
        self._arrays: dict[object, np.ndarray] = {}
        # Holding a small part of a very large model gains little, where memory is scarcest.
        self._room = _CACHE_BYTES if model_bytes < 2 * _CACHE_BYTES else _CACHE_BYTES // 8
        self._lock = threading.Lock()

    def get(self, key: object, make: Callable[[], np.ndarray]) -> np.ndarray:
        if (array := self._arrays.get(key)) is not None:
            return array
        array = make()
        with self._lock:
            if key not in self._arrays and array.nbytes <= self._room:
                self._arrays[key] = array
                self._room -= array.nbytes
        return array

    def values(self, weight: Weight) -> np.ndarray:
        return self.get(weight, weight.decode)


def scaled_rounder(
    dtype: np.dtype,
    scale: np.ndarray,
    zero_point: np.ndarray | None,
    axis: int | None,
    block_size: int = 0,
    saturate: bool = True,
) -> Scaled | None:
    """The rounder behind codes of this type, or None for a type that is no number format."""
    scale = np.asarray(scale, np.float32)
    if scale.size == 1 and (zero_point is None or zero_point.size == 1):
        axis, block_size = None, 0
    if (element := rounder_for_dtype(dtype, saturate)) is not None:
        return ScaledFloat(element, scale, axis, block_size)
    if "int" not in dtype.name:
        return None
    number_format = IntFormat(int(dtype.name.rpartition("int")[2]), signed=not dtype.name.startswith("u"))
    offset = np.zeros((), np.int32) if zero_point is None else zero_point.astype(np.int32)
    return Affine(number_format, scale, offset, axis, block_size)


def block_weight(
    packed: np.ndarray,
    scales: np.ndarray,
    zero_points: np.ndarray | None,
    rows: int,
    columns: int,
    bits: int,
    block_size: int,
) -> Weight:
    """The [K, N] weight of a MatMulNBits, which stores it by columns, in blocks along K, low bits first."""
    blocks = -(-rows // block_size)

    def unpack(array: np.ndarray, count: int) -> np.ndarray:
        fields = array.reshape(columns, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8) & (2**bits - 1)
        return np.ascontiguousarray(fields.reshape(columns, -1)[:, :count].T)

    if zero_points is None:
        offsets = np.asarray(2 ** (bits - 1))
    elif zero_points.dtype == np.uint8:
        offsets = unpack(zero_points, blocks)
    else:
        offsets = zero_points.reshape(columns, blocks).T
    scale = scales.reshape(columns, blocks).T.astype(np.float32)
    rounder = Affine(IntFormat(bits, signed=False), scale, offsets, axis=0, block_size=block_size)
    # One scale a channel, or one for the whole weight, is stored by repeating it.
    zero = np.broadcast_to(offsets, scale.shape)
    if (scale == scale[0, 0]).all() and (zero == zero[0, 0]).all():
        rounder = Affine(rounder.format, np.asarray(scale[0, 0]), np.asarray(zero[0, 0]))
    elif blocks > 1 and (scale == scale[0]).all() and (zero == zero[0]).all():
        rounder = Affine(rounder.format, scale[0], zero[0], axis=1)
    return Weight((rows, columns), lambda: rounder.dequantize(unpack(packed, rows)), rounder)


def same_grid(first: Rounder, second: Rounder) -> bool:
    """Whether rounding by one and then the other is the same as rounding once."""
    if isinstance(first, Affine) and isinstance(second, Affine):
        # An int8 and a uint8 whose zero points lie 128 apart hold the same values.
        offsets = [rounder.zero_point.astype(np.float64) - rounder.format.low for rounder in (first, second)]
        spans = {rounder.format.high - rounder.format.low for rounder in (first, second)}
        return len(spans) == 1 and _same_scale(first, second) and _all_equal(*offsets)
    if isinstance(first, ScaledFloat) and isinstance(second, ScaledFloat):
        return first.rounder.format == second.rounder.format and _same_scale(first, second)
    return first == second


def _same_scale(first: Scaled, second: Scaled) -> bool:
    return (first.axis, first.block_size) == (second.axis, second.block_size) and _all_equal(first.scale, second.scale)


def _all_equal(first: np.ndarray, second: np.ndarray) -> bool:
    comparable = first.size == second.size or 1 in (first.size, second.size)
    return comparable and bool(np.all(first.ravel() == second.ravel()))
