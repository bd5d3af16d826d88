"""Lays rounding points over a module's units: from a recipe's rules, or from the types of a really cast run."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from emulators.axes import for_activation, for_weight
from emulators.floats import FloatRounder
from emulators.matching import is_activation, op_family
from emulators.recipes import KV_CACHE, LINEAR_OPS, Recipe, Rule
from emulators.rounder import Role, Rounder
from emulators.summing import Summing
from tracer.analysis.risks import some_of
from tracer.backends.torch import operations
from tracer.backends.torch.basis import Basis
from tracer.backends.torch.catalog import Catalog, Entry, Operation, TensorSource
from tracer.backends.torch.kernels import INNER
from tracer.backends.torch.rounding import ROUNDER_OF_DTYPE
from tracer.core.protocols import Point

CACHE_SLOTS = {"1": "keys", "key": "keys", "2": "values", "value": "values"}


class Site(NamedTuple):
    """A tensor going into or out of one of a unit's operations, or with no operation, of the unit itself.

    On the side "product", it goes into the products inside the operation, and the slot is its origin.
    The side "inside" is the value that an fp16 kernel holds on the way to its result.
    """

    operation: Hashable
    side: Literal["in", "out", "product", "inside"]
    slot: str


@dataclass(frozen=True, eq=False, kw_only=True)
class TorchPoint(Point):
    site: Site
    spares_masks: bool
    # In place of the rounder, which then only names the format: what a target makes of the tensor that gets here.
    own: Callable[[torch.Tensor], torch.Tensor] | None = None
    basis: Basis = field(default_factory=Basis)  # in which the target rounds it, and in which its values are shown


@dataclass
class CastTypes:
    """What a cast copy of the module was seen to do."""

    dtypes: dict[Hashable, dict[Site, torch.dtype]] = field(default_factory=dict)  # by unit
    dtype_arguments: dict[Hashable, dict[str, torch.dtype]] = field(default_factory=dict)
    autocast: dict[Hashable, torch.dtype | None] = field(default_factory=dict)  # where the unit is called
    autocast_units: set[Hashable] = field(default_factory=set)  # in which autocast narrows an FP32 operand
    stored: dict[str, torch.dtype] = field(default_factory=dict)  # of parameters and buffers, by name
    adapts_masks: bool = True  # False where it asks for FP32's smallest value in any type


def lay_points(catalog: Catalog, recipe: Recipe | None, types: CastTypes) -> dict[str, list[Point]]:
    """With a recipe, `types` only tells where the model itself asks for FP32. Without, it is the recipe."""
    layer = _LayerFormats(catalog, recipe, types)
    entries = (entry for entry in catalog if recipe is not None or entry.key in types.dtypes)
    return {entry.unit.name: layer.points(entry) for entry in entries}


def unrounded_products(catalog: Catalog, recipe: Recipe) -> tuple[str, ...]:
    """A sentence for each way in which products that the recipe speaks of stay exact."""
    roles: tuple[Role, ...] = ("input", "weight")
    missed: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for name, kernels in catalog.unseen.items():
        if any(recipe.rounder(name, op, role) for op in LINEAR_OPS for role in roles):
            missed["Not rounded"][name or "code outside all units"] |= kernels
    for entry in catalog:
        name = entry.unit.name
        for operation in entry.operations:
            if (inner := operation.inner) is None:
                continue
            wanted = ((role, recipe.rounder(name, op, role)) for op in LINEAR_OPS for role in roles)
            # A rule for every operation rounds the operands before they go in.
            if inner.closed and any(one and one != recipe.rounder(name, "", role) for role, one in wanted):
                missed["Not rounded"][name] |= inner.closed
            elif (arithmetic := recipe.arithmetic(name, "matmul")) and (inner.exact_sums or arithmetic.saturate_pairs):
                missed["Summed in FP32"][name] |= inner.exact_sums or {operation.op}
    return tuple(
        f"{what}: any matrix product that {', '.join(sorted(set().union(*units.values())))} computes in "
        f"{some_of(list(units))}."
        for what, units in missed.items()
    )


def cache_slots(operation: Operation) -> list[str]:
    """Those of the keys and values, as a cache holds them: after the rotary embedding."""
    is_attention = operation.op == "scaled_dot_product_attention"
    return [slot for slot in operation.operands if slot in CACHE_SLOTS] if is_attention else []


def is_blanket(rule: Rule) -> bool:
    return rule.name == "*" and not rule.ops and not rule.units


class _LayerFormats:
    def __init__(self, catalog: Catalog, recipe: Recipe | None, types: CastTypes) -> None:
        self._recipe, self._types = recipe, types
        self._written_as: dict[str, Rounder | None] = {}
        self._fused: set[str] = set()  # taps between a MatMul or Conv and its activation
        self._readers: dict[str, list[str]] = defaultdict(list)
        for entry in catalog:
            for name in entry.unit.inputs:
                self._readers[name].append(entry.unit.op)
        for name in catalog.outputs.values():
            self._readers[name].append("")

    def _rule(self, entry: Entry, op: str, role: Role, is_operand: bool = False) -> Rule | None:
        """A rule may name the leaf's class or a function inside it. The operand of any product is a MatMul's too."""
        rules = (rule for rule in self._recipe.rules if role in rule.rounders) if self._recipe else ()
        ops = (entry.unit.op, op, "matmul") if is_operand else (entry.unit.op, op)
        return next((rule for rule in rules if any(rule.matches(entry.unit.name, one) for one in ops)), None)

    def _rounder(self, entry: Entry, op: str, role: Role, site: Site, is_operand: bool = False) -> Rounder | None:
        dtypes = self._types.dtypes.get(entry.key, {})
        if self._recipe is None:
            # What only another branch passes has the type of the rest.
            return ROUNDER_OF_DTYPE.get(dtypes.get(site) or next(iter(dtypes.values()), torch.float32))
        rule = self._rule(entry, op, role, is_operand)
        if rule is None or (dtypes.get(site) == torch.float32 and is_blanket(rule)):
            return None
        return rule.rounders[role]

    def _stored_as(self, entry: Entry, op: str, role: Role, weight: str) -> Rounder | None:
        if (dtype := self._types.stored.get(weight)) is None or self._recipe is None:
            return None if dtype is None else ROUNDER_OF_DTYPE.get(dtype)
        rule = self._rule(entry, op, role)
        return rule.rounders[role] if rule and is_blanket(rule) else None

    def _point(self, name: str, role: Any, rounder: Rounder, site: Site, **more: Any) -> TorchPoint:
        spares_masks = self._types.adapts_masks and isinstance(rounder, FloatRounder)
        return TorchPoint(name, role, rounder, site=site, spares_masks=spares_masks, **more)

    def points(self, entry: Entry) -> list[Point]:
        found: list[Point] = []
        held: dict[str, Rounder | None] = {}  # what each tensor has been rounded to within the unit
        main = entry.operations[0].op if len(entry.operations) == 1 else entry.unit.op
        for slot, source in entry.inputs.items():
            site, written = Site(None, "in", slot), self._written_as.get(source.name)
            rounder = written if source.name in self._fused else self._rounder(entry, main, "input", site)
            # Other formats depend on the layout, which only the operation knows.
            if source.kind != "weight" and isinstance(rounder, FloatRounder) and entry.operations:
                found.append(self._point(source.name, "input", rounder, site, owned=written != rounder))
                held[source.name] = rounder
        read = {source.name for operation in entry.operations for source, _ in operation.operands.values()}
        returned = set(entry.origins.values()) - read
        for operation in entry.operations:
            found += self._operand_points(entry, operation, held)
            found += self._result_points(entry, operation, held, returned)
        return found + self._output_points(entry, held)

    def _operand_points(self, entry: Entry, operation: Operation, held: dict[str, Rounder | None]) -> list[Point]:
        found: list[Point] = []
        product, operands = operation.product, dict(operation.operands)
        origins = operation.inner.origins if operation.inner and self._recipe else set()
        if INNER in origins:
            operands[INNER] = TensorSource(f"{entry.unit.name}/{operation.op} (inner operands)", "other"), 2
        for slot, (source, rank) in operands.items():
            is_bias = slot == product.bias if product else source.name.rpartition(".")[2].startswith("bias")
            role: Role = "input" if source.kind != "weight" else "bias" if is_bias else "weight"
            site = Site(operation.key, "in", slot)
            typed = site._replace(slot=next(iter(operands))) if slot == INNER else site
            rounder = self._rounder(entry, operation.op, role, typed, slot in origins)
            if rounder is None and source.kind == "weight":  # `.float()` does not undo how a weight is stored
                rounder = self._stored_as(entry, operation.op, role, source.name)
            if rounder is None or rounder == held.get(source.name) or source.name in self._fused:
                continue
            summed, channels = entry.unit.channel_axis if role == "input" else -1, 0
            if slot == INNER or (slot in origins and not isinstance(rounder, FloatRounder)):
                site, summed, rank = site._replace(side="product"), -1, 2  # only the kernel knows the layout
            elif product is not None and slot == product.x:
                summed, channels = product.reduction.x_axis, 0 if product.reduction.window_axes else -2
            elif product is not None and slot == product.w:
                summed, channels = product.reduction.w_axis, product.channel_axis
            if rank > 1:
                rounder = for_activation(rounder, summed) if role == "input" else for_weight(rounder, channels, summed)
            owned = self._written_as.get(source.name) != rounder
            axis = channels if role == "weight" and rank > 1 else None
            found.append(self._point(source.name, role, rounder, site, owned=owned, channel_axis=axis))
        for slot in cache_slots(operation) if self._recipe and self._recipe.rounds_cache else ():
            assert self._recipe is not None
            if rounder := self._recipe.rounder(entry.unit.name, KV_CACHE, "input"):
                name = f"{entry.unit.name} ({CACHE_SLOTS[slot]})"
                site, is_keys = Site(operation.key, "in", slot), CACHE_SLOTS[slot] == "keys"
                found.append(self._point(name, "input", rounder, site, is_keys=is_keys))
        for slot, number in operation.numbers.items():
            rounder = self._rounder(entry, operation.op, "weight", site := Site(operation.key, "in", slot))
            if isinstance(rounder, FloatRounder) and rounder.round(np.array(number, np.float32)) != np.float32(number):
                found.append(self._point(f"the number {number:g}", "weight", rounder, site))
        op = "matmul" if origins else operation.op
        if (product or origins) and self._recipe and (arithmetic := self._recipe.arithmetic(entry.unit.name, op)):
            name = f"{next(iter(operation.results.values()), entry.unit.name)} (sum)"
            site = Site(operation.key, "out", next(iter(operation.results), ""))
            found.append(self._point(name, "accumulator", Summing(arithmetic), site))
        return found

    def _result_points(
        self, entry: Entry, operation: Operation, held: dict[str, Rounder | None], returned: set[str]
    ) -> list[Point]:
        found: list[Point] = []
        for slot, name in operation.results.items():
            site = Site(operation.key, "out", slot)
            rounder = self._rounder(entry, operation.op, "output", site)
            sources = {held.get(source.name) for source, _ in operation.operands.values()}
            if op_family(operation.op) in operations.MOVES and sources == {rounder}:
                held[name] = rounder
            elif isinstance(rounder, FloatRounder) and name not in returned:
                held[name] = rounder
                found.append(self._point(name, "input", rounder, site))
        return found

    def _output_points(self, entry: Entry, held: Mapping[str, Rounder | None]) -> list[Point]:
        found: list[Point] = []
        for slot, tap in entry.outputs.items():
            origin, site = entry.origins.get(slot, ""), Site(None, "out", slot)
            writer = next((operation for operation in entry.operations if origin in operation.results.values()), None)
            op = writer.op if writer else entry.unit.op
            role: Role = "output"
            rounder = self._rounder(entry, op, role, site)
            readers = self._readers[tap.name]
            is_fusible = writer is not None and writer.product and len(readers) == 1 and is_activation(readers[0])
            rule = self._rule(entry, op, "preactivation") if is_fusible else None
            if rule is not None and rule.rounders["preactivation"] != rounder:
                role, rounder = "preactivation", rule.rounders["preactivation"]
                self._fused.add(tap.name)
            if tap.is_float and rounder is not None:
                rounder = self._written_as[tap.name] = for_activation(rounder, entry.unit.channel_axis)
                found.append(self._point(tap.name, role, rounder, site, owned=held.get(origin) != rounder))
        return found
