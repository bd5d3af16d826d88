"""The places where a plan can act, and what the rounding points become when it does."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from emulators.affine import DynamicAffine
from emulators.floats import FloatRounder
from emulators.rounder import Rounder
from reports.records.plan import Part, Remedy
from tracer.core.protocols import Point, Unit

Points = Mapping[str, Sequence[Point]]


@dataclass(frozen=True)
class QuantizerGroup:
    """Rounding points of one unit that stay or go together.

    A 16-bit operator has one type for all that it reads and writes, so its group is the whole unit. An integer one
    has a group for each activation, and one for the operation itself: its weights, its bias and its kernel.
    """

    unit: str
    part: Part
    positions: tuple[int, ...]  # among the unit's points
    tensor: str | None = None  # of an activation


@dataclass(frozen=True, eq=False)
class Width:
    """One way to store a layer's weights."""

    name: str
    size_bytes: int
    points: Points  # by unit: what it rounds. Where there are none, it loses nothing.
    kl: float | None = None  # in place of points, where its backend has estimated that from gradients


@dataclass(frozen=True, eq=False)
class Layer:
    """Units whose weights get one width. No unit is the first of two layers."""

    units: tuple[str, ...]
    widths: tuple[Width, ...]  # the first is how the case has it


@dataclass(frozen=True, eq=False)
class Fix:
    group: QuantizerGroup
    remedy: Remedy = "float"
    replacements: Mapping[int, Point] = field(default_factory=dict)  # by position; all others go for "float"
    layer: Layer | None = None  # for "bits", with the width that it gets
    width: Width | None = None

    @property
    def added_bytes(self) -> int:
        """By its width."""
        return self.width.size_bytes - self.layer.widths[0].size_bytes if self.layer and self.width else 0

    @property
    def is_operation_in_float(self) -> bool:
        """Such an operation has no use for rounded inputs of its own, so they go too."""
        return self.remedy == "float" and self.group.part in ("unit", "operation")


Plan = frozenset[Fix]  # at most one for each group


def with_fixes(plan: Plan, fixes: Iterable[Fix]) -> Plan:
    """A later fix replaces an earlier one of its group. One at an input of an operation in float is left out."""
    joined = {fix.group: fix for fix in (*plan, *fixes)}.values()
    covered = {fix.group.unit for fix in joined if fix.is_operation_in_float}
    return frozenset(fix for fix in joined if fix in plan or fix.group.part != "input" or fix.group.unit not in covered)


@dataclass(frozen=True)
class Revision:
    """A plan, unit by unit."""

    points: Mapping[str, Sequence[Point | None]]  # only of units where one changed; None for a point that is gone
    in_float: frozenset[str]  # units that run as in the FP32 model


class Layout:
    def __init__(self, units: Sequence[Unit], points: Points, divisible: bool) -> None:
        """Without `divisible`, only whole units can be kept."""
        self.units = {unit.name: unit for unit in units}
        self.points, self.divisible = points, divisible
        self.groups = {unit.name: _groups(unit, points.get(unit.name), divisible) for unit in units}
        self._readers: dict[str, list[str]] = defaultdict(list)
        for name, own in points.items():
            for tensor in dict.fromkeys(point.tensor for point in own if point.role == "input" and not point.owned):
                self._readers[tensor].append(name)

    def in_float(self, units: Iterable[str]) -> list[Fix]:
        return [Fix(group) for name in units for group in self.groups[name]]

    def revise(self, fixes: Collection[Fix]) -> Revision:
        revised: dict[str, list[Point | None]] = {}
        in_float = {fix.group.unit for fix in fixes if fix.is_operation_in_float}
        pending: list[tuple[str, int, Point | None]] = [
            (fix.group.unit, position, fix.replacements.get(position))
            for fix in fixes
            for position in fix.group.positions
            if fix.remedy == "float" or position in fix.replacements
        ]
        inputs = (group for unit in in_float for group in self.groups[unit] if group.part == "input")
        pending += [(group.unit, position, None) for group in inputs for position in group.positions]
        # MatMulNBits rounds its input in blocks itself, so that rounding goes when other weights replace the kernel.
        pending += [
            (fix.group.unit, position, None)
            for fix in fixes
            for position, point in enumerate(self.points[fix.group.unit] if fix.remedy == "int8" else ())
            if point.role == "input" and isinstance(point.rounder, DynamicAffine) and point.rounder.block_size
        ]
        while pending:
            unit, position, point = pending.pop()
            points = revised.setdefault(unit, list(self.points[unit]))
            if points[position] is not None:
                points[position] = point
                if self.groups[unit][0].part != "unit":
                    pending += self._followers(
                        unit, self.points[unit][position], None if point is None else point.rounder
                    )
        return Revision(revised, frozenset(in_float))

    def _followers(self, unit: str, changed: Point, rounder: Rounder | None) -> Iterator[tuple[str, int, Point | None]]:
        """A tensor's readers see its new rounding, and so does the output of a unit that only moves values."""
        is_output = changed.role == "output"
        if not is_output and len({point.tensor for point in self.points[unit] if point.role != "output"}) > 1:
            rounder = None  # the other parts need another range
        for name in self._readers.get(changed.tensor, ()) if is_output else [unit]:
            for position, point in enumerate(self.points[name]):
                reads_it = point.role == "input" and point.tensor == changed.tensor
                if not point.owned and (reads_it if is_output else point.role == "output"):
                    yield name, position, None if rounder is None else replace(point, rounder=rounder)


def _groups(unit: Unit, points: Sequence[Point] | None, divisible: bool) -> list[QuantizerGroup]:
    points = points or ()
    if not divisible or any(isinstance(point.rounder, FloatRounder) for point in points):
        return [QuantizerGroup(unit.name, "unit", tuple(range(len(points))))]
    parts: dict[tuple[Part, str | None], list[int]] = {("operation", None): []}
    for position, point in enumerate(points):
        key: tuple[Part, str | None] = ("operation", None)
        if point.role == "output" and point.tensor in unit.outputs:
            key = ("output", point.tensor)
        elif point.role == "input" and point.tensor in unit.inputs:
            key = ("input", point.tensor)
        if point.owned:
            parts.setdefault(key, []).append(position)
    return [QuantizerGroup(unit.name, part, tuple(positions), tensor) for (part, tensor), positions in parts.items()]
