"""compressed-tensors, once a first run has unpacked the checkpoint: each layer carries its scheme."""

from typing import Any

import numpy as np
import torch
from torch import nn

from emulators.affine import Affine, DynamicAffine, IntFormat
from emulators.floats import E2M1, E4M3, FloatRounder
from emulators.granularity import WHOLE_AXIS
from emulators.rounder import Rounder
from emulators.scaled import DynamicScaledFloat, ScaledFloat
from tracer.backends.torch.libraries.layer import StoredWeight
from tracer.backends.torch.structure import to_array


def read(layer: Any) -> StoredWeight | None:
    scheme = vars(layer).get("quantization_scheme")
    if scheme is None or scheme.weights is None or not isinstance(layer, nn.Linear | nn.Embedding):
        return None
    if {one.type for one in (scheme.weights, scheme.input_activations) if one is not None} - {"int", "float"}:
        return None
    return StoredWeight(
        values=lambda: _weight(layer),
        format=_fitted(scheme.weights),
        activations=_of_activations(layer, "input", scheme.input_activations),
        results=_of_activations(layer, "output", scheme.output_activations),
        kernel="compressed-tensors",
    )


def unread_settings(module: nn.Module) -> tuple[str, ...]:
    """A sentence for each kind of scheme that lies on no layer."""
    others = (part for part in module.modules() if not isinstance(part, nn.Linear | nn.Embedding))
    if any("quantization_scheme" in vars(part) for part in others):
        return ("The checkpoint quantizes attention or its KV cache, which is not emulated. Try --recipe kv-fp8.",)
    return ()


def _weight(layer: Any) -> torch.Tensor:
    """A layer that was calibrated and not saved yet still has its float weight, and quantizes it in each run."""
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    return forward_quantize(layer, layer.weight.data, "weight", layer.quantization_scheme.weights).float()


def _element(settings: Any) -> FloatRounder:
    return FloatRounder(E4M3 if settings.num_bits == 8 else E2M1, saturate=True)


def _fitted(settings: Any) -> Rounder:
    block = settings.block_structure[-1] if settings.block_structure else max(settings.group_size or 0, 0)
    axis, block = {"tensor": (None, 0), "token": (-1, WHOLE_AXIS)}.get(settings.strategy, (-1, block))
    if settings.type == "float":
        return DynamicScaledFloat(_element(settings), axis, block)
    return DynamicAffine(IntFormat(settings.num_bits, True), settings.symmetric, axis, block, full_range=True)


def _of_activations(layer: nn.Module, side: str, settings: Any) -> Rounder | None:
    if settings is None or settings.dynamic or settings.strategy != "tensor":
        return settings and _fitted(settings)
    stored = {name: to_array(tensor) for name, tensor in layer.named_parameters() if name.startswith(side)}
    if settings.type == "float":
        return ScaledFloat(_element(settings), stored[f"{side}_scale"])
    zero_point = stored.get(f"{side}_zero_point", np.zeros(1))
    return Affine(IntFormat(settings.num_bits, True), stored[f"{side}_scale"], zero_point)
