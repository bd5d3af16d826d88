"""Remedies that cost less than float, as other rounders for a group's points."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from emulators.affine import INT8, UINT8, Affine, DynamicAffine, IntFormat
from emulators.arithmetic import can_saturate
from emulators.calibration import Calibrator
from emulators.matching import op_family
from reports.records.plan import Remedy
from tracer.core.case import Case
from tracer.core.errors import CannotRun
from tracer.core.protocols import Point, Step
from tracer.planning.groups import Fix, QuantizerGroup

_VALUES_A_BATCH = 2**15
_HEADROOM = 1.25  # other samples reach further
_GAP = 16  # between the smallest value of a mask and the largest of the rest
_MASK_DEPTH = 8  # a softmax gives what lies this far under the rest a weight of 0.0003
_LARGEST_BIAS_CODE = 2**30


class _Values:
    """What a tensor holds on the search's samples, in flat memory."""

    def __init__(self) -> None:
        self.calibrator = Calibrator("percentile", skip_masks=False)
        self.picked: list[np.ndarray] = []

    def update(self, values: np.ndarray) -> None:
        flat = values[np.isfinite(values)] if not np.isfinite(values).all() else values.ravel()
        if flat.size:
            some = flat[np.random.default_rng(0).integers(flat.size, size=min(flat.size, _VALUES_A_BATCH))]
            self.calibrator.update(some)
            self.picked.append(np.append(some, [flat.min(), flat.max()]))

    def ranges(self, may_clip: bool) -> Iterator[tuple[float, float]]:
        """Which is best depends on what follows, so each is tried."""
        if not self.picked:
            return
        values = np.concatenate(self.picked)
        yield _with_headroom(values.min(), values.max())
        if may_clip:
            yield _with_headroom(*self.calibrator.range())
        sizes = np.unique(np.abs(values[values != 0])).astype(np.float64)
        gaps = np.flatnonzero(sizes[1:] > _GAP * sizes[:-1])
        if gaps.size and gaps[-1] > len(sizes) // 2:
            rest = values[np.abs(values) <= sizes[gaps[-1]]]
            low, high = _with_headroom(rest.min(), rest.max())
            yield low - _MASK_DEPTH if values.min() < rest.min() else low, high


def _with_headroom(low: float, high: float) -> tuple[float, float]:
    return _HEADROOM * float(low), _HEADROOM * float(high)


def propose(
    case: Case,
    groups: Sequence[QuantizerGroup],
    wanted: Collection[Remedy],
    batches: Sequence[tuple[int, ...]],
    may_clip: bool = True,
) -> list[Fix]:
    """Every remedy that applies to these groups. A group may get several ranges.

    One that clips looks harmless on most samples and ruins a few, so it needs a trial on many.
    """
    points = case.setup.points
    fixes: list[Fix] = []
    activations = {
        group: _Values()
        for group in groups
        if group.tensor and len(group.positions) == 1 and _is_plain_byte(points[group.unit][group.positions[0]])
    }
    operations = {group.unit: group for group in groups if group.part == "operation" and group.positions}

    def visit(step: Step) -> None:
        if group := operations.pop(step.unit.name, None):
            fixes.extend(_for_weights(step, group, points[group.unit], wanted))
        for group, values in activations.items() if "range" in wanted else ():
            if group.unit == step.unit.name:
                values.update(step.exact(points[group.unit][group.positions[0]]))

    for batch in batches if "range" in wanted else batches[:1]:
        try:
            case.model.golden(case.data.load(batch), visit)
        except CannotRun:
            continue
    for group, values in activations.items():
        (position,) = group.positions
        point = points[group.unit][position]
        assert isinstance(point.rounder, Affine)
        format = point.rounder.format
        for ends in dict.fromkeys(values.ranges(may_clip)):
            fixes.append(Fix(group, "range", {position: replace(point, rounder=_fitted(format, *ends))}))
        if "dynamic" in wanted and _only_matmuls_read(case, point.tensor):
            fixes.append(Fix(group, "dynamic", {position: replace(point, rounder=DynamicAffine(UINT8))}))
        if "16bit" in wanted:
            grid = point.rounder.grid(np.zeros(1, np.float32))
            wide = _fitted(IntFormat(16, format.signed), grid.low.item(), grid.high.item())
            fixes.append(Fix(group, "16bit", {position: replace(point, rounder=wide)}))
    return fixes


def _is_plain_byte(point: Point) -> bool:
    return isinstance(point.rounder, Affine) and point.rounder.format.bits == 8 and point.rounder.axis is None


def _only_matmuls_read(case: Case, tensor: str) -> bool:
    """Only a MatMul with a weight has a fast kernel for a dynamic scale."""
    readers = [unit for unit in case.model.units if tensor in unit.inputs]
    return bool(readers) and all(unit.op == "MatMul" and len(unit.inputs) == 1 for unit in readers)


def _fitted(format: IntFormat, low: float, high: float) -> Affine:
    low, high = min(low, 0.0), max(high, 0.0)
    scale = np.float32((high - low) / (format.high - format.low)) or np.float32(1)
    zero_point = min(round(format.low - low / float(scale)), format.high)
    return Affine(format, np.asarray(scale), np.asarray(zero_point, np.int32))


def _for_weights(
    step: Step, group: QuantizerGroup, points: Sequence[Point], wanted: Collection[Remedy]
) -> Iterator[Fix]:
    family = op_family(step.unit.op)
    weights = [at for at in group.positions if points[at].role == "weight"]
    weights = [at for at in weights if points[at].channel_axis is not None or family == "gather"]
    # A subclass of Point lies in the target's own nodes, and has no FP32 weight to start again from.
    if len(weights) != 1 or family not in ("conv", "matmul", "gather") or type(points[weights[0]]) is not Point:
        return
    point = points[weights[0]]
    old = point.rounder
    if not isinstance(old, Affine) or point.stored is None:
        return
    if "int8" in wanted and old.format.bits < 8:
        yield from _by_channel(step, group, points, weights[0], "int8")
    if old.format.bits != 8 or old.block_size or family == "gather":
        return
    if "int8" in wanted and old.format == INT8 and not can_saturate(old.quantize(point.stored())):
        yield from _by_channel(step, group, points, weights[0], "int8")
    if "unsigned" in wanted and old.format == INT8:
        shifted = replace(old, format=UINT8, zero_point=old.zero_point.astype(np.int32) + 128)
        yield Fix(group, "unsigned", {weights[0]: replace(point, rounder=shifted)})
    if "per_channel" in wanted and old.axis is None:
        yield from _by_channel(step, group, points, weights[0], "per_channel")


def _by_channel(step: Step, group: QuantizerGroup, points: Sequence[Point], at: int, remedy: Remedy) -> Iterator[Fix]:
    """Unsigned, since weights that fill their 8 bits saturate the signed kernels of CPUs without VNNI."""
    point = points[at]
    assert isinstance(point.rounder, Affine)
    if (exact := step.exact(point)).ndim > 1:
        fitted = DynamicAffine(UINT8, symmetric=True, axis=(point.channel_axis or 0) % exact.ndim).fit(exact)
        scale = np.maximum(fitted.scale.ravel(), _smallest_scales(step, points, point.rounder, fitted.scale.size))
        rounder = replace(fitted, scale=scale.astype(np.float32), zero_point=np.full(scale.size, 128, np.int32))
        yield Fix(group, remedy, {at: replace(point, rounder=rounder, stored=None)})


def _smallest_scales(step: Step, points: Sequence[Point], weight: Affine, channels: int) -> np.ndarray:
    """A bias's scale is the input's times the weight's, so a nearly dead channel would push it out of int32."""
    for point in points:
        if point.role == "bias" and isinstance(point.rounder, Affine) and (bias := step.exact(point)).size == channels:
            input_scale = point.rounder.scale.min() / weight.scale.min()
            return np.abs(bias).ravel() / input_scale / (_LARGEST_BIAS_CODE / 256)
    return np.zeros(1)
