"""A plan as rules in front of a recipe."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from emulators.affine import Affine, DynamicAffine
from emulators.recipes import Recipe, Rule
from emulators.rounder import Role, Rounder
from tracer.planning.groups import Fix, Layout


def as_recipe(base: Recipe, layout: Layout, fixes: Sequence[Fix]) -> Recipe:
    """A recipe holds no scales, so a tensor that got a better range is left in float by it."""
    wishes: dict[str, dict[Role, Rounder | None]] = defaultdict(dict)
    whole: list[str] = []
    for fix in fixes:
        group, unit = fix.group, layout.units[fix.group.unit]
        rounder = next((_unscaled(point.rounder) for point in fix.replacements.values()), None)
        if group.part == "unit":
            whole += {unit.name, *unit.nodes} if layout.divisible else [unit.name]
        elif group.part == "operation":
            wishes[unit.name] |= {"weight": rounder} if rounder else dict.fromkeys(("input", "weight", "bias"))
        else:
            for name in {unit.name, *(unit.nodes if group.part == "output" else ())}:
                wishes[name][group.part] = None if fix.remedy in ("range", "dynamic") else rounder
    alike = defaultdict(list)
    for name, rounders in wishes.items():
        alike[tuple(sorted(rounders.items(), key=lambda entry: entry[0]))].append(name)
    rules = tuple(Rule(dict(rounders), units=frozenset(names)) for rounders, names in alike.items())
    return replace(base, name="plan", description="", rules=(*rules, *base.rules)).keeping(whole)


def _unscaled(rounder: Rounder) -> Rounder:
    if not isinstance(rounder, Affine):
        return rounder
    is_weight = rounder.format.bits == 8
    return DynamicAffine(rounder.format, symmetric=is_weight, axis=None if rounder.axis is None else -1)
