"""From what a user gives to the workshop that can change it: an ONNX target is edited, all else gets a recipe."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from emulators.options import RecipeError
from emulators.recipe_files import recipe_to_toml
from emulators.recipes import NAMED_RECIPES, ROLES, Recipe, Rule
from reports.records.provenance import Provenance
from tracer.backends.device.dumps import is_dump
from tracer.backends.onnx.align.target import OnnxTarget
from tracer.backends.onnx.edit.plan_backend import OnnxPlanBackend, constant_shapes
from tracer.backends.onnx.golden.model import OnnxModel
from tracer.backends.onnx.quantize import needs_calibration, read_recipe
from tracer.backends.onnx.runtimes.providers import runtime_of
from tracer.core.case import Case
from tracer.core.errors import InputError
from tracer.core.files import StrPath, atomic_output
from tracer.core.protocols import Step
from tracer.inputs import Request, is_device, is_module, open_case
from tracer.planning.backend import PlanBackend
from tracer.planning.costs import Shapes
from tracer.planning.recipe_backend import RecipeBackend
from tracer.planning.trials import Runner

_ALL_FP32 = Recipe("fp32", (Rule(dict.fromkeys(ROLES)),))
_LEAKED = "The target was calibrated on all of the data, the held-out samples too. --calibration-data keeps them apart."


@dataclass(frozen=True)
class Opened:
    case: Case
    provenance: Provenance
    backend: PlanBackend
    start: Recipe | None = None  # a plan to apply to the target before the search


def open_plan_backend(request: Request, scratch: Path, output: Path | None) -> Opened:
    has_file = request.target is not None and not is_device(request.target)
    if is_dump(request.target):
        raise InputError("A dump cannot be run again with other units in float. Plan with a callback, or a --recipe.")
    if has_file and is_module(request.model):
        raise InputError("To mend an ONNX target, give the FP32 ONNX model that it was made from, not the module.")
    recipe = None if request.recipe is None else read_recipe(request.recipe)
    if has_file and recipe is not None and not recipe.own_rules:
        raise InputError(
            "An ONNX target carries its own formats. With --target, --recipe takes only a saved plan to start from."
        )
    wants_recipe = output is not None and output.suffix.lower() == ".toml"
    if has_file and wants_recipe:
        raise InputError(
            "The mended target is an ONNX model. Give --output fixed.onnx, and --save-recipe for a recipe."
        )
    if is_module(request.model):
        from tracer.backends.torch.plan_backend import is_cast

        request = replace(request, emulate=request.target is None and recipe is not None and not is_cast(recipe))
    elif wants_recipe and request.target is None:
        request = replace(request, emulate=True)
    case, provenance = open_case(replace(request, recipe=None if has_file else recipe))
    if isinstance(case.setup.target, OnnxTarget):
        return _editing(request, case, provenance, recipe, scratch, output)
    if output is not None and not wants_recipe:
        why = [note for note in case.setup.notes if note.startswith("No target runs")]
        advice = f"There is no ONNX model to edit here, so the plan is a recipe. Give --output {output.stem}.toml."
        raise InputError(" ".join([*why, advice]))
    store = partial(_store, scratch / "plan.toml")
    publish = partial(_publish, scratch / "plan.toml", output)
    held_to = recipe or NAMED_RECIPES.get(case.setup.recipe, _ALL_FP32)  # a callback's, if it was given none
    backend = RecipeBackend(case, held_to, store, publish, *_hooks(case, request))
    return Opened(case, provenance, backend)


def _editing(
    request: Request, case: Case, provenance: Provenance, recipe: Recipe | None, scratch: Path, output: Path | None
) -> Opened:
    built = recipe if request.target is None else None
    runtime = runtime_of(request.provider, request.session_options)
    backend = OnnxPlanBackend(case, case.setup.target_source, runtime, scratch, output, built)
    if built is not None and needs_calibration(built) and request.calibration_data is None:
        notes = tuple(note for note in case.setup.notes if "calibrated on" not in note)
        case = replace(case, setup=replace(case.setup, notes=(*notes, _LEAKED)))
    return Opened(case, provenance, backend, None if built else recipe)


def _hooks(case: Case, request: Request) -> tuple[Callable[[Step], Shapes], Callable[[Recipe], Runner] | None]:
    if isinstance(case.model, OnnxModel):
        return partial(constant_shapes, case.model), None
    from tracer.backends.torch.plan_backend import cast_runner, weight_shapes

    is_cast = request.target is None and case.setup.target is not None
    return weight_shapes, partial(cast_runner, case.model) if is_cast else None


def _store(path: Path, recipe: Recipe) -> Recipe:
    try:
        write_recipe(recipe_to_toml(recipe), path)
    except RecipeError as error:
        raise InputError(str(error)) from None
    return read_recipe(path)


def _publish(stored: Path, output: Path | None) -> None:
    if output is not None:
        write_recipe(stored.read_text("utf-8"), output)


def write_recipe(text: str | None, path: StrPath) -> None:
    if text is None:
        raise InputError(f"No recipe describes this target, so {path} was not written. The model itself was.")
    with atomic_output(path) as temporary:
        temporary.write_text(text, "utf-8")
