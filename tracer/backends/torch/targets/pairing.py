"""Pairs the parts and weights of a user's target module with the model's, by path."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import nn

from tracer.backends.torch.intercept import CallLayout, modules_by_path
from tracer.backends.torch.libraries import read_layer
from tracer.backends.torch.libraries.float_layers import format_in
from tracer.backends.torch.libraries.layer import STORED, StoredWeight
from tracer.backends.torch.model import TorchModel
from tracer.backends.torch.rounding import ROUNDER_OF_DTYPE
from tracer.backends.torch.structure import is_float
from tracer.backends.torch.targets.weight_uses import WeightUse, weight_uses

# A 16-bit kernel rounds its scales, its sum and the scaled sum.
_NARROW_ROUNDINGS = 3
_DEEPEST_WRAPPER = 3


@dataclass
class UnitPairing:
    stored: dict[str, StoredWeight] = field(default_factory=dict)  # the weights that are more than cast
    quantized: set[str] = field(default_factory=set)  # paths of the leaves that a library runs
    unread: dict[str, str] = field(default_factory=dict)  # by path: a sentence on why its weight cannot be read
    differences: dict[str, str] = field(default_factory=dict)  # by path: a clause


def inner_module(model: CallLayout, target: nn.Module) -> nn.Module | None:
    """The part of the target that has the model's paths: all of it, or what it wraps. None if no part has most."""
    wanted = model.leaves - {""}
    parts = [part for path, part in modules_by_path(target).items() if path.count(".") < _DEEPEST_WRAPPER]
    if not wanted:
        return next((part for part in parts if isinstance(part, type(model.root))), parts[0])
    best = max(parts, key=lambda part: len(wanted & modules_by_path(part).keys()))
    return best if 2 * len(wanted & modules_by_path(best).keys()) > len(wanted) else None


def pair_weights(model: TorchModel, modules: Mapping[str, nn.Module]) -> UnitPairing:
    pairing, ours = UnitPairing(), model.runner.layout.modules
    for use in {use.name: use for use in weight_uses(model)}.values():
        path, _, name = use.name.rpartition(".")
        if (layer := modules.get(path)) is None:
            continue
        theirs = _tensors(layer)
        if (form := read_layer(layer, name)) is not None:
            if any(tensor.dtype in ROUNDER_OF_DTYPE for tensor in theirs.values()) or STORED in vars(layer):
                form = replace(form, spare_roundings=form.spare_roundings + _NARROW_ROUNDINGS)
            pairing.stored[use.name] = form
            pairing.quantized.add(path)
        elif (tensor := theirs.get(name)) is not None and _is_dense(tensor) and tensor.shape == use.tensor.shape:
            if not torch.equal(tensor, use.tensor.to(tensor)):
                pairing.stored[use.name] = _as_floats(use, tensor)
        elif use.is_matrix:
            held = type(layer if tensor is None or type(tensor) is nn.Parameter else tensor).__name__
            pairing.unread[path] = f"The target holds {use.name} in a {held}, whose format cannot be read."
        elif tensor is None and type(layer) is type(ours[path]):
            pairing.differences[path] = f"it lacks {use.name}"
        if name == "weight" and "bias" in theirs and "bias" not in _tensors(ours[path]) and theirs["bias"].any():
            pairing.differences[path] = "it has a bias, and the model has none"
    return pairing


def _tensors(layer: nn.Module) -> dict[str, torch.Tensor]:
    return dict((*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)))


def _is_dense(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, nn.Parameter) and is_float(tensor) and tensor.element_size() > 1


def _as_floats(use: WeightUse, tensor: torch.Tensor) -> StoredWeight:
    values = partial(torch.Tensor.float, tensor.detach())
    for dtype, rounder in ROUNDER_OF_DTYPE.items():  # it may have passed through 16 bits
        if not use.is_matrix or torch.equal(tensor, use.tensor.to(dtype).to(tensor)):
            return StoredWeight(values, rounder)
    rows = use.rows(tensor.detach())
    return StoredWeight(values, format_in(rows))
