"""Which recipes ONNX Runtime's quantizers can build."""

from emulators.affine import INT4, INT8, INT16, UINT4, UINT8, UINT16, DynamicAffine
from emulators.floats import FP16, FloatRounder
from emulators.granularity import WHOLE_AXIS
from emulators.recipes import Recipe
from emulators.rounder import Role, Rounder
from tracer.core.recipes import ACTIVATIONS, BUILDERS, REDUCED, settings_of


def is_buildable(recipe: Recipe) -> bool:
    """Whether ONNX Runtime can run this recipe. Others can only be emulated."""
    return obstacle(recipe) is None


def needs_calibration(recipe: Recipe) -> bool:
    return is_buildable(recipe) and (settings_of(recipe).family == "int8" or settings_of(recipe).smooth > 0)


def obstacle(recipe: Recipe) -> str | None:
    """Why a recipe cannot be built, if so."""
    family = recipe.base.partition(":")[0]
    if family not in BUILDERS:
        return f"only {', '.join(BUILDERS)} and recipes based on them run on ONNX Runtime's CPU provider"
    for rule in recipe.rules:
        if rule.arithmetic and not rule.arithmetic.is_exact:
            return "ONNX Runtime has no setting for a fidelity or an accumulator"
        for role, rounder in rule.rounders.items():
            if rounder is not None and not _can_hold(family, role, rounder):
                return f"the {family} builder cannot make a {role} {rounder.label}"
    return None


def _can_hold(family: str, role: Role, rounder: Rounder) -> bool:
    if family == "fp16":
        return rounder == FloatRounder(FP16)
    if not isinstance(rounder, DynamicAffine):
        return False
    if family.endswith("-weights"):
        formats = (INT4, UINT4, INT8, UINT8)
        return role == "weight" and rounder.format in formats and rounder.block_size != WHOLE_AXIS
    if role == "weight":
        wide = (INT16, UINT16) if family == "int8" else ()
        return rounder.format in (INT8, UINT8, REDUCED, *wide) and not rounder.block_size
    if family == "int8-dynamic":
        return role == "input" and rounder == DynamicAffine(UINT8)
    return rounder.format in ACTIVATIONS.values() and rounder.axis is None
