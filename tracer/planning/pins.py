"""What the user has decided already: units to keep in float, and units to leave alone."""

from collections.abc import Sequence

from emulators.matching import name_matches
from emulators.recipes import Recipe
from emulators.rounder import Role
from tracer.core.errors import InputError
from tracer.core.protocols import Unit
from tracer.planning.groups import Fix, Layout


def matching_units(units: Sequence[Unit], patterns: Sequence[str], flag: str) -> list[str]:
    """A pattern names a unit, one of its nodes, or a block that holds it."""
    found: dict[str, None] = {}
    for pattern in patterns:
        hits = [unit.name for unit in units if pattern == unit.name] or [
            unit.name
            for unit in units
            if any(name_matches(name, pattern.rstrip("/") or pattern) for name in (unit.name, *unit.nodes, *unit.scope))
        ]
        if not hits:
            raise InputError(
                f"{flag} {pattern!r} matches no unit. Give a whole name as `tracer trace --all` lists them, such as "
                f"{units[len(units) // 2].name!r}; * stands for any text."
            )
        found.update(dict.fromkeys(hits))
    return list(found)


def kept_by(recipe: Recipe, layout: Layout) -> list[Fix]:
    """The groups that a recipe's own rules put in FP32."""
    own = Recipe(recipe.name, recipe.own_rules)
    if missing := own.unmatched((node, unit.op) for unit in layout.units.values() for node in unit.nodes):
        raise InputError(f"In the recipe {recipe.name}, no unit matches: {'; '.join(missing)}. Is it this model's?")
    fixes = []
    for unit in layout.units.values():
        for group in layout.groups[unit.name]:
            role: Role = "input" if group.part == "input" else "output" if group.part == "output" else "weight"
            rule = own.rule(unit.name, unit.op, role)
            if rule is not None and rule.rounders[role] is None:
                fixes.append(Fix(group))
    return fixes
