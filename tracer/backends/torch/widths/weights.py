"""A module's weights in the formats of a weight-only recipe."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from emulators.affine import Affine, DynamicAffine
from emulators.axes import for_weight
from emulators.floats import FloatRounder
from emulators.recipes import Recipe
from emulators.rounder import Rounder
from tracer.backends.torch.loading import copy_of
from tracer.backends.torch.rounding import DTYPE_OF_ROUNDER, round_tensor
from tracer.backends.torch.spooling import Placing
from tracer.backends.torch.structure import is_float, to_array


def is_weight_only(recipe: Recipe) -> bool:
    rounded = {role for rule in recipe.rules for role, rounder in rule.rounders.items() if rounder is not None}
    is_exact = all(rule.arithmetic is None or rule.arithmetic.is_exact for rule in recipe.rules)
    return is_exact and "weight" in rounded and rounded <= {"weight", "bias"}


def is_transposed(owner: nn.Module) -> bool:
    """transformers' Conv1D is a Linear that holds its weight as [inputs, outputs]."""
    return type(owner).__name__ == "Conv1D"


def as_rows(owner: nn.Module, weight: torch.Tensor) -> torch.Tensor:
    """A row for each output channel, of each expert."""
    if is_transposed(owner):
        return weight.T
    return weight.flatten(1) if isinstance(owner, nn.modules.conv._ConvNd) else weight.reshape(-1, weight.shape[-1])


def fitted(rows: torch.Tensor, rounder: DynamicAffine, half: torch.dtype | None) -> Affine:
    """With its scales as they are stored: in the type `half`, if there is one."""
    laid = for_weight(rounder, 0, -1)
    assert isinstance(laid, DynamicAffine)
    affine = laid.fit(to_array(rows))
    if half is None:
        return affine
    smallest = torch.finfo(half).smallest_normal * torch.finfo(half).eps
    return replace(affine, scale=to_array(torch.from_numpy(np.array(affine.scale)).clamp(min=smallest).to(half)))


def rounded(owner: nn.Module, weight: torch.Tensor, rounder: Rounder, half: torch.dtype | None) -> torch.Tensor:
    """In FP32, and in the weight's layout."""
    if isinstance(rounder, FloatRounder):
        return round_tensor(weight.detach().float(), rounder, False)
    rows = as_rows(owner, weight.detach()).float().contiguous()
    laid = fitted(rows, rounder, half) if isinstance(rounder, DynamicAffine) else for_weight(rounder, 0, -1)
    rows = round_tensor(rows, laid, False)
    return rows.T.contiguous() if is_transposed(owner) else rows.reshape(weight.shape)


def with_rounded_weights(module: nn.Module, recipe: Recipe, place: Placing = torch.detach) -> nn.Module:
    """A copy in the module's own types, whose weights hold what the formats would give back."""
    blanket = recipe.rounder("", "", "weight")
    half = DTYPE_OF_ROUNDER.get(blanket) if blanket else None  # the scales are stored as the other floats are
    found: dict[tuple[int, torch.Size], tuple[nn.Module, Rounder]] = {}
    for path, owner in module.named_modules():
        for name, weight in owner.named_parameters(recurse=False):
            unit, op = path or type(owner).__name__.lower(), type(owner).__name__
            if weight.ndim > 2 and not isinstance(owner, nn.modules.conv._ConvNd):  # stacked experts
                unit, op = f"{path}.grouped_mm", "MatMul"
            elif isinstance(owner, nn.Linear | nn.Embedding):
                op = "Linear" if isinstance(owner, nn.Linear) else "Embedding"
            rounder = recipe.rounder(unit, op, "bias" if name.startswith("bias") else "weight")
            is_due = rounder is not None and is_float(weight) and (weight.ndim > 1 or isinstance(rounder, FloatRounder))
            # A tied weight takes the coarsest format of its readers.
            key = weight.data_ptr(), weight.shape
            if rounder and is_due and (key not in found or rounder.encoding.bits < found[key][1].encoding.bits):
                found[key] = owner, rounder

    def changed(tensor: torch.Tensor) -> torch.Tensor:
        owner, rounder = found.get((tensor.data_ptr(), tensor.shape), (module, None))
        return place(tensor.clone() if rounder is None else rounded(owner, tensor, rounder, half).to(tensor.dtype))

    return copy_of(module, changed)
