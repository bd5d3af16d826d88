"""Recipes: ordered rules that give each rounding point its format, and the recipes that have a name."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import get_args

from emulators.affine import INT8, UINT4, DynamicAffine
from emulators.arithmetic import EXACT, Arithmetic, Fidelity
from emulators.blocks import BlockFloat, Microscaled, Nvfp4
from emulators.codebook import NF4
from emulators.floats import BF16, E2M1, E3M2, E4M3, E5M2, FP16, TF32, FloatFormat, FloatRounder
from emulators.granularity import WHOLE_AXIS
from emulators.matching import name_matches, op_family
from emulators.rounder import Role, Rounder, label_for
from emulators.scaled import DynamicScaledFloat
from emulators.two_term import TwoTerm

ROLES: tuple[Role, ...] = get_args(Role)
LINEAR_OPS = ("MatMul", "Conv", "ConvTranspose")
KV_CACHE = "KVCache"  # in a rule's operations: the keys and values that attention reads
NOT_CHECKED = "not checked on hardware"


@dataclass(frozen=True)
class Rule:
    """Formats for the units that match. A role set to None stays in FP32; one left out goes on to the next rule."""

    rounders: Mapping[Role, Rounder | None]
    name: str = "*"  # a pattern
    ops: tuple[str, ...] = ()  # none means all
    arithmetic: Arithmetic | None = None  # None goes on to the next rule
    units: frozenset[str] = frozenset()  # exact names; none means all

    def matches(self, name: str, op: str) -> bool:
        return (
            (not self.units or name in self.units)
            and name_matches(name, self.name)
            and (not self.ops or op_family(op) in map(op_family, self.ops))
        )

    @property
    def label(self) -> str:
        parts = (
            f"name {self.name}" if self.name != "*" else "",
            f"units {', '.join(sorted(self.units))}" if self.units else "",
            f"ops {', '.join(self.ops)}" if self.ops else "",
        )
        return "; ".join(filter(None, parts)) or "all units"


@dataclass(frozen=True)
class Recipe:
    name: str
    rules: tuple[Rule, ...]
    description: str = ""
    notice: str = ""  # a limit that a report must show
    base: str = ""  # the named recipe, with its options, that this one is or builds on
    base_rules: int = 0  # how many of the last rules come from it

    @property
    def own_rules(self) -> tuple[Rule, ...]:
        return self.rules[: len(self.rules) - self.base_rules]

    def rule(self, name: str, op: str, role: Role) -> Rule | None:
        """The first rule that matches the unit and speaks of the role."""
        return next((rule for rule in self.rules if role in rule.rounders and rule.matches(name, op)), None)

    def rounder(self, name: str, op: str, role: Role) -> Rounder | None:
        """The format of one point, or None for FP32."""
        rule = self.rule(name, op, role)
        return rule.rounders[role] if rule else None

    def arithmetic(self, name: str, op: str) -> Arithmetic | None:
        """How a unit's MatMul or Conv is computed, or None where it is exact or the unit has none."""
        if op_family(op) not in map(op_family, LINEAR_OPS):
            return None
        found = next((rule.arithmetic for rule in self.rules if rule.arithmetic and rule.matches(name, op)), EXACT)
        return None if found.is_exact else found

    def unmatched(self, units: Iterable[tuple[str, str]]) -> list[str]:
        """What the user's rules ask for that none of these (name, op) pairs is: most likely a typing mistake."""
        units = list(units)
        names = {name for name, _ in units}
        missing = []
        for rule in self.own_rules:
            if not any(rule.matches(name, op) for name, op in units):
                missing.append(rule.label)
            elif rule.units - names:
                missing.append(Rule({}, units=rule.units - names).label)
        return missing

    @property
    def rounds_cache(self) -> bool:
        return any(op_family(op) == op_family(KV_CACHE) for rule in self.rules for op in rule.ops)

    def keeping(self, units: Iterable[str]) -> "Recipe":
        """This recipe with the units of exactly these names left in FP32."""
        kept = Rule(dict.fromkeys(ROLES), arithmetic=EXACT, units=frozenset(units))
        return replace(self, rules=(kept, *self.rules)) if kept.units else self


def everywhere(rounder: Rounder) -> Recipe:
    return Recipe(label_for(rounder, "input"), (Rule(dict.fromkeys(ROLES, rounder)),))


def _named(name: str, description: str, *rules: Rule, notice: str = NOT_CHECKED) -> Recipe:
    return Recipe(name, rules, description, notice, base=name, base_rules=len(rules))


def _cast(format: FloatFormat, arithmetic: Arithmetic | None = None) -> Rule:
    return Rule(dict.fromkeys(ROLES, FloatRounder(format)), arithmetic=arithmetic)


def _operands(rounder: Rounder) -> Rule:
    return Rule({"input": rounder, "weight": rounder}, ops=LINEAR_OPS)


def _bf16_with(weight: Rounder) -> tuple[Rule, Rule]:
    """A MatMul's or Conv's bias and fused activation act on its accumulator; all else is bf16."""
    return Rule({"weight": weight, "bias": None, "preactivation": None}, ops=LINEAR_OPS), _cast(BF16)


def _tenstorrent(weight: Rounder, fidelity: Fidelity) -> tuple[Rule, Rule]:
    arithmetic = Arithmetic(fidelity, FloatRounder(BF16, "away", flush_to_zero=True))
    return Rule({"weight": weight}, ops=LINEAR_OPS, arithmetic=arithmetic), _cast(BF16)


def _layers(weight: Rounder, activations: Rounder) -> tuple[Rule, Rule, Rule]:
    """As servers of language models run them: fused attention keeps its operands in float."""
    return (
        Rule({"weight": weight}, ops=("MatMul",)),
        Rule({"input": None}, ops=("Attention",)),
        Rule({"input": activations}, ops=("MatMul",)),
    )


_FP8 = FloatRounder(E4M3, saturate=True)
_INT8_ROWS = DynamicAffine(INT8, True, -1, WHOLE_AXIS, full_range=True)

NAMED_RECIPES = {
    recipe.name: recipe
    for recipe in (
        _named("bf16", "Every tensor in bfloat16, sums in FP32", _cast(BF16), notice=""),
        _named("fp16", "Every tensor in float16, sums in FP32", _cast(FP16), notice=""),
        _named("tf32", "MatMul and Conv operands in TF32, ties away", _operands(FloatRounder(TF32, "away"))),
        _named(
            "bf16-one-term",
            "bf16 tensors; a MatMul's or Conv's bias and fused activation in FP32",
            *_bf16_with(FloatRounder(BF16)),
        ),
        _named(
            "bf16-two-term",
            "As bf16-one-term, with each weight the sum of two bf16 values",
            *_bf16_with(TwoTerm(FloatRounder(BF16))),
        ),
        *(
            _named(
                f"{format.name}-accumulate",
                f"As {format.name}, with products summed in {format.name} too",
                _cast(format, Arithmetic(accumulator=FloatRounder(format))),
            )
            for format in (BF16, FP16)
        ),
        *(
            _named(
                format.name,
                f"MatMul and Conv operands in {format.name}, saturating, with one scale a tensor",
                _operands(DynamicScaledFloat(FloatRounder(format, saturate=True))),
            )
            for format in (E4M3, E5M2)
        ),
        *(
            _named(
                name,
                f"MatMul and Conv operands in {format.name}, with a power of two for each 32",
                _operands(Microscaled(FloatRounder(format))),
            )
            for name, format in (("mxfp8", E4M3), ("mxfp6", E3M2), ("mxfp4", E2M1))
        ),
        _named("nvfp4", "MatMul and Conv operands in fp4-e2m1, with an fp8 scale for each 16", _operands(Nvfp4())),
        _named(
            "w8a8",
            "int8 weights per channel, and int8 activations per token",
            *_layers(replace(_INT8_ROWS, block_size=0), _INT8_ROWS),
            notice="",
        ),
        _named(
            "fp8-channel",
            "fp8-e4m3 weights per channel, and fp8-e4m3 activations per token",
            *_layers(DynamicScaledFloat(_FP8, -1), DynamicScaledFloat(_FP8, -1, WHOLE_AXIS)),
        ),
        _named("nf4", "MatMul weights in NF4 with group size 64", Rule({"weight": NF4}, ops=("MatMul",)), notice=""),
        *(
            _named(f"kv-{name}", f"The KV cache in {name}, {scales}", Rule({"input": rounder}, ops=(KV_CACHE,)))
            for name, scales, rounder in (
                ("fp8", "with one scale a tensor", DynamicScaledFloat(_FP8)),
                ("int8", "with a scale for each token and head", _INT8_ROWS),
                ("int4", "with group size 32", DynamicAffine(UINT4, False, -1, 32)),
            )
        ),
        _named(
            "tt-bf16",
            "Tenstorrent: bf16 tensors, HiFi4, 16-bit accumulator",
            *_tenstorrent(FloatRounder(BF16), "HiFi4"),
        ),
        _named(
            "tt-bfloat8_b",
            "Tenstorrent: bfloat8_b weights, bf16 activations, HiFi2, 16-bit accumulator",
            *_tenstorrent(BlockFloat(8), "HiFi2"),
        ),
        _named(
            "tt-bfloat4_b",
            "Tenstorrent: bfloat4_b weights, bf16 activations, LoFi, 16-bit accumulator",
            *_tenstorrent(BlockFloat(4), "LoFi"),
        ),
    )
}
