"""What a plan needs of PyTorch: a unit's weights, and a module that is really cast with a plan applied."""

import torch
from torch import nn

from emulators.recipes import Recipe
from tracer.backends.torch.casting import apply_recipe
from tracer.backends.torch.model import TorchModel
from tracer.backends.torch.runner import Runner as ModuleRunner
from tracer.backends.torch.spooling import mapped
from tracer.backends.torch.steps import TorchStep
from tracer.backends.torch.widths.weights import is_weight_only, with_rounded_weights
from tracer.core.errors import InputError
from tracer.core.protocols import Model, Runner, Shapes, Step


def weight_shapes(step: Step) -> Shapes:
    assert isinstance(step, TorchStep)
    given = step.call.arguments.tensors()
    weights = [given[slot] for slot, source in step.entry.inputs.items() if source.kind == "weight" and slot in given]
    if step.call.module is not None:
        weights += step.call.module.parameters()
    return [tuple(weight.shape) for weight in weights]


def apply_checked(module: nn.Module, recipe: Recipe) -> nn.Module:
    """A plan for another module, or for this one inside a wrapper, would keep nothing and say nothing."""
    paths = {path for path, _ in module.named_modules()} | {type(module).__name__.lower()}
    for unit in sorted(unit for rule in recipe.rules for unit in rule.units):
        name = unit.partition("#")[0].removesuffix("()")
        owner, _, op = name.rpartition(".")
        spaces = (torch, torch.Tensor, nn.functional, torch.ops.aten)
        is_function = any(hasattr(space, op) or hasattr(space, f"__{op}__") for space in spaces)
        if name not in paths and not (owner in paths and is_function):
            raise InputError(f"The plan keeps {unit!r}, which this module lacks. Give the module that it was made for.")
    return with_rounded_weights(module, recipe) if is_weight_only(recipe) else apply_recipe(module, recipe)


def cast_runner(model: Model, recipe: Recipe) -> Runner:
    assert isinstance(model, TorchModel)
    return ModuleRunner(
        apply_recipe(model.source.in_fp32(), recipe, mapped).eval(), model.runner.binding, model.source.device
    ).outputs
