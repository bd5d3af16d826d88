"""What a plan costs: multiply-accumulates in float, bytes, or time."""

import math
import time
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from emulators.matching import op_family
from reports.records.plan import CostKind, Remedy
from tracer.core.case import Case
from tracer.core.protocols import Point, Shapes, Step, Unit
from tracer.planning.groups import Fix, Layout

# Bytes count a little where they were not asked for, or a 100 MB embedding would be free. So do multiplications.
# To double an int8 file, a quarter of FP32's bytes, then weighs as much as 15% of the multiplications in float,
# which add about half as much of FP32's time.
_OTHER_COST: Mapping[CostKind, float] = {"macs": 0.6, "bytes": 0.2, "latency": 0.3}
# So does each change, which makes the plan short, and puts a remedy before float where neither costs anything.
_UNIT_COST = 0.001
_FIX_COST: Mapping[Remedy, float] = {
    "bits": 0.0,
    **{"range": 1e-4, "unsigned": 1e-4, "per_channel": 2e-4, "int8": 2e-4, "dynamic": 3e-4},
    **{"16bit": 3e-4, "float": 4e-4},
}
_UNSIGNED_SLOWDOWN = 0.5  # of float's, for uint8 weights: ResNet-50 with VNNI has 0.64
_LEAST_SLOWDOWN = 0.2  # of its FP32 time, that a unit is taken to lose with its integer kernel
_NO_MACS = ("gather", "add", "sub", "mul", "div", "where", "layernorm", "batchnorm", "concat", "prelu", "expand")
_CONVOLUTIONS = ("conv", "convtranspose")


@dataclass(frozen=True)
class Size:
    macs: int = 0
    weights: int = 0  # values
    rounded: Mapping[str, int] = field(default_factory=dict)  # values, by the tensor of each weight point
    seconds: float = 0.0  # in FP32
    converting: float = 0.0  # seconds to quantize and dequantize what it reads and writes


def measure_sizes(
    case: Case, samples: tuple[int, ...], weights_of: Callable[[Step], Shapes], runs: int = 1
) -> dict[str, Size]:
    """On one batch. A unit in a branch that it does not take counts as nothing. Its time is the least of the runs."""
    sizes, start = dict[str, Size](), 0.0

    def visit(step: Step) -> None:
        nonlocal start
        seconds, shapes = time.perf_counter() - start, weights_of(step)
        constants = [point for point in case.setup.points.get(step.unit.name, ()) if point.is_constant]
        counts = {point.tensor: step.exact(point).size for point in constants}
        seconds = min(seconds, sizes[step.unit.name].seconds) if step.unit.name in sizes else seconds
        sizes[step.unit.name] = Size(_count_macs(step, shapes), sum(map(math.prod, shapes)), counts, seconds)
        if runs > 1 and case.setup.points.get(step.unit.name):
            sizes[step.unit.name] = replace(sizes[step.unit.name], converting=_time_conversions(step))
        start = time.perf_counter()

    batch = case.data.load(samples)
    for _ in range(runs):
        start = time.perf_counter()
        case.model.golden(batch, visit)
    return sizes


def _time_conversions(step: Step) -> float:
    """A float unit between integer ones needs them. For a first Conv they take as long as the Conv itself."""
    start = time.perf_counter()
    for value in (*step.inputs.values(), *step.outputs.values()):
        if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.ndim:
            np.rint(np.moveaxis(value, step.unit.channel_axis, -1), order="C")
    return time.perf_counter() - start


def _count_macs(step: Step, weights: Shapes) -> int:
    inputs, outputs = (
        [value.shape for value in side.values() if isinstance(value, np.ndarray) and value.dtype.kind == "f"]
        for side in (step.inputs, step.outputs)
    )
    family, matrices = op_family(step.unit.op), [shape for shape in weights if len(shape) > 1]
    if not inputs or not all(map(math.prod, (inputs[0], *outputs[:1]))) or family in _NO_MACS:
        return 0
    if family in _CONVOLUTIONS and matrices and outputs:
        walked = inputs[0] if family == "convtranspose" else outputs[0]
        return math.prod(walked) * math.prod(max(matrices, key=math.prod)[1:])
    if matrices and inputs[0]:
        # Each weight meets each row once. Where the weight is the left operand, the rows are columns.
        width = next((size for size in reversed(inputs[0]) if any(size in shape for shape in matrices)), inputs[0][-1])
        return math.prod(inputs[0]) // width * sum(map(math.prod, matrices))
    if family in ("matmul", "einsum") and inputs[0] and outputs:
        return math.prod(outputs[0]) * inputs[0][-1]
    if family in ("attention", "multiheadattention") and len(inputs) > 2 and len(inputs[1]) > 1:
        return 2 * math.prod(inputs[0]) * inputs[1][-2]
    return 0


@dataclass(frozen=True)
class Price:
    in_float: frozenset[str]  # the units whose MatMuls and Convs it moves to float
    added_bytes: int
    unfused: frozenset[str] = frozenset()  # all that lose an integer kernel: an Add or a pooling has one too


class Costs:
    def __init__(
        self, layout: Layout, sizes: Mapping[str, Size], kind: CostKind, latency_ratio: float | None = None
    ) -> None:
        """Costs are shares of the FP32 model's. `latency_ratio` is the time of the model as it is, over FP32's."""
        self._layout, self._sizes, self._kind = layout, sizes, kind
        self.macs = sum(size.macs for size in sizes.values())
        self.bytes = 4 * sum(size.weights for size in sizes.values())
        self._per_byte = (1 if kind == "bytes" else _OTHER_COST[kind]) / max(self.bytes, 1)
        if kind == "latency":
            # The time that the model saves now is taken to be saved evenly, by its MatMuls and Convs.
            total = sum(size.seconds for size in sizes.values() if size.macs) or 1
            saved = max(1 - (latency_ratio or 1), _LEAST_SLOWDOWN)
            self._slower = {name: saved * size.seconds / total for name, size in sizes.items()}
            self._in_float = {name: self._slower[name] + size.converting / total for name, size in sizes.items()}
        else:
            per_mac = (1 if kind == "macs" else _OTHER_COST[kind]) / max(self.macs, 1)
            self._in_float = {name: per_mac * size.macs for name, size in sizes.items()}
        self._prices: dict[Fix, Price] = {}
        self._already = frozenset(
            name for name, points in layout.points.items() if all(point.role == "output" for point in points)
        )

    def price(self, fix: Fix) -> Price:
        if fix not in self._prices:
            layout, revision = self._layout, self._layout.revise([fix])
            moved = {
                name
                for name, revised in revision.points.items()
                if loses_its_kernel(layout.units[name], layout.points[name], revised)
            }
            in_float = frozenset(name for name in moved | revision.in_float if self._macs(name)) - self._already
            unfused = {
                name
                for name, revised in revision.points.items()
                if not self._macs(name) and loses_its_kernel(None, layout.points[name], revised)
            }
            self._prices[fix] = Price(in_float, self._added_bytes(fix), in_float | unfused)
        return self._prices[fix]

    def _macs(self, unit: str) -> int:
        return self._sizes.get(unit, Size()).macs

    def _added_bytes(self, fix: Fix) -> int:
        if fix.width is not None:
            return fix.added_bytes
        size = self._sizes.get(fix.group.unit, Size())
        if fix.group.unit not in self._layout.points:
            return 3 * size.weights
        added = 0
        for position in fix.group.positions if fix.remedy == "float" else fix.replacements:
            was, now = self._layout.points[fix.group.unit][position], fix.replacements.get(position)
            if count := size.rounded.get(was.tensor, 0) if was.is_constant else 0:
                added += (4 * count if now is None else _stored_bytes(now, count)) - _stored_bytes(was, count)
        return max(added, 0)

    def in_float(self, fixes: Collection[Fix]) -> frozenset[str]:
        return frozenset().union(*(self.price(fix).in_float for fix in fixes))

    def mac_share(self, units: Collection[str]) -> float:
        return sum(map(self._macs, units)) / max(self.macs, 1)

    def float_mac_share(self, fixes: Collection[Fix]) -> float:
        """With what the target had in float to begin with."""
        return self.mac_share(self.in_float(fixes) | self._already)

    def added_bytes(self, fixes: Collection[Fix]) -> int:
        return sum(self.price(fix).added_bytes for fix in fixes)

    def own(self, fix: Fix) -> float:
        """The part of a fix's cost that it shares with no other."""
        is_slower = self._kind == "latency" and fix.group.part == "operation" and fix.remedy != "float"
        slowdown = _UNSIGNED_SLOWDOWN * self._slower.get(fix.group.unit, 0) if is_slower else 0
        return self.price(fix).added_bytes * self._per_byte + _FIX_COST[fix.remedy] + slowdown

    def shares(self, fix: Fix) -> dict[Hashable, float]:
        """The parts that a plan pays once, however many of its fixes need them."""
        shares: dict[Hashable, float] = {} if fix.width else {("changed", fix.group.unit): _UNIT_COST}
        units = self.price(fix).unfused if self._kind == "latency" else self.price(fix).in_float
        shares.update((("in float", unit), self._in_float.get(unit, 0)) for unit in sorted(units))
        return shares

    def of(self, fixes: Collection[Fix]) -> float:
        shares = {key: cost for fix in fixes for key, cost in self.shares(fix).items()}
        return math.fsum([*shares.values(), *map(self.own, fixes)])


def _stored_bytes(weight: Point, count: int) -> int:
    encoding = weight.rounder.encoding
    return count * encoding.bits // 8 + 4 * encoding.static_scales


def loses_its_kernel(unit: Unit | None, points: Sequence[Point], revised: Sequence[Point | None]) -> bool:
    """An integer Conv reads and writes 8 bits. A MatMul can write floats too. None stands for any other operation."""
    needed = ("input", "output") if unit is None or op_family(unit.op) in _CONVOLUTIONS else ("input",)
    return any(
        was.role in needed if now is None else now.rounder.significant_bits > max(was.rounder.significant_bits, 8)
        for was, now in zip(points, revised, strict=True)
    )
