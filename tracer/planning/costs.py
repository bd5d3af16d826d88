"""What a plan costs: multiply-accumulates in float, and bytes."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from emulators.matching import op_family
from reports.records.plan import CostKind, Remedy
from tracer.core.case import Case
from tracer.core.protocols import Point, Step, Unit
from tracer.planning.groups import Fix, Layout

Shapes = Sequence[tuple[int, ...]]

# The cost that was not asked for still counts a little, or a 100 MB embedding would be free: it multiplies nothing.
_OTHER_COST = 0.2
# So does each change, which makes the plan short, and puts a remedy before float where neither costs anything.
_UNIT_COST = 0.001
_FIX_COST: Mapping[Remedy, float] = {"range": 1e-4, "unsigned": 1e-4, "per_channel": 2e-4, "16bit": 3e-4, "float": 4e-4}
_NO_MACS = ("gather", "add", "sub", "mul", "div", "where", "layernorm", "batchnorm", "concat", "prelu", "expand")
_CONVOLUTIONS = ("conv", "convtranspose")


@dataclass(frozen=True)
class Size:
    macs: int = 0
    weights: int = 0  # values
    rounded: Mapping[str, int] = field(default_factory=dict)  # values, by the tensor of each weight point


def measure_sizes(case: Case, samples: tuple[int, ...], weights_of: Callable[[Step], Shapes]) -> dict[str, Size]:
    """On one batch. A unit in a branch that it does not take counts as nothing."""
    sizes = {}

    def visit(step: Step) -> None:
        shapes = weights_of(step)
        constants = [point for point in case.setup.points.get(step.unit.name, ()) if point.is_constant]
        counts = {point.tensor: step.exact(point).size for point in constants}
        sizes[step.unit.name] = Size(_count_macs(step, shapes), sum(map(math.prod, shapes)), counts)

    case.model.golden(case.data.load(samples), visit)
    return sizes


def _count_macs(step: Step, weights: Shapes) -> int:
    inputs, outputs = (
        [value.shape for value in side.values() if isinstance(value, np.ndarray) and value.dtype.kind == "f"]
        for side in (step.inputs, step.outputs)
    )
    family, matrices = op_family(step.unit.op), [shape for shape in weights if len(shape) > 1]
    if not inputs or not outputs or not all(map(math.prod, (inputs[0], outputs[0]))) or family in _NO_MACS:
        return 0
    if family in _CONVOLUTIONS and matrices:
        walked = inputs[0] if family == "convtranspose" else outputs[0]
        return math.prod(walked) * math.prod(max(matrices, key=math.prod)[1:])
    if matrices and inputs[0]:
        # Each weight meets each row once. Where the weight is the left operand, the rows are columns.
        width = next((size for size in reversed(inputs[0]) if any(size in shape for shape in matrices)), inputs[0][-1])
        return math.prod(inputs[0]) // width * sum(map(math.prod, matrices))
    if family in ("matmul", "einsum") and inputs[0]:
        return math.prod(outputs[0]) * inputs[0][-1]
    if family in ("attention", "multiheadattention") and len(inputs) > 2 and len(inputs[1]) > 1:
        return 2 * math.prod(inputs[0]) * inputs[1][-2]
    return 0


@dataclass(frozen=True)
class Price:
    in_float: frozenset[str]  # the units whose MatMuls and Convs it moves to float
    added_bytes: int


class Costs:
    def __init__(self, layout: Layout, sizes: Mapping[str, Size], kind: CostKind) -> None:
        self._layout, self._sizes = layout, sizes
        self.macs = sum(size.macs for size in sizes.values())
        self.bytes = 4 * sum(size.weights for size in sizes.values())
        self._per_mac = (1 if kind == "macs" else _OTHER_COST) / max(self.macs, 1)
        self._per_byte = (1 if kind == "bytes" else _OTHER_COST) / max(self.bytes, 1)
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
            self._prices[fix] = Price(in_float, self._added_bytes(fix))
        return self._prices[fix]

    def _macs(self, unit: str) -> int:
        return self._sizes.get(unit, Size()).macs

    def _added_bytes(self, fix: Fix) -> int:
        if fix.remedy != "float":
            return sum(5 * (point.rounder.encoding.static_scales - 1) for point in fix.replacements.values())
        size = self._sizes.get(fix.group.unit, Size())
        if fix.group.unit not in self._layout.points:
            return 3 * size.weights
        points = (self._layout.points[fix.group.unit][position] for position in fix.group.positions)
        return sum(size.rounded.get(point.tensor, 0) * (32 - point.rounder.encoding.bits) // 8 for point in points)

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
        return self.price(fix).added_bytes * self._per_byte + _FIX_COST[fix.remedy]

    def extra(self, fix: Fix, in_float: Collection[str], kept: Collection[str]) -> float:
        """What it adds to a plan that has these units' MACs in float and changes these units."""
        macs = sum(self._macs(unit) for unit in self.price(fix).in_float if unit not in in_float)
        return macs * self._per_mac + self.own(fix) + _UNIT_COST * (fix.group.unit not in kept)

    def of(self, fixes: Collection[Fix]) -> float:
        macs, units = sum(map(self._macs, self.in_float(fixes))), {fix.group.unit for fix in fixes}
        return macs * self._per_mac + math.fsum(map(self.own, fixes)) + _UNIT_COST * len(units)


def loses_its_kernel(unit: Unit, points: Sequence[Point], revised: Sequence[Point | None]) -> bool:
    """An integer Conv reads and writes 8 bits. A MatMul can write floats too."""
    needed = ("input", "output") if op_family(unit.op) in _CONVOLUTIONS else ("input",)
    return any(
        was.role in needed if now is None else now.rounder.significant_bits > was.rounder.significant_bits
        for was, now in zip(points, revised, strict=True)
    )
