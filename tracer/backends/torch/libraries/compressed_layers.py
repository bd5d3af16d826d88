"""compressed-tensors in a live module, once a first run has unpacked it: each layer carries its scheme."""

from typing import Any

import torch
from torch import nn

from tracer.backends.torch.libraries.layer import StoredWeight
from tracer.backends.torch.libraries.schemes import QuantizationArgs, Unreadable


def read(layer: Any) -> StoredWeight | None:
    scheme = vars(layer).get("quantization_scheme")
    if scheme is None or scheme.weights is None or not isinstance(layer, nn.Linear | nn.Embedding):
        return None
    tensors = dict(layer.named_parameters(recurse=False))
    try:
        weights, inputs, outputs = (
            QuantizationArgs.of(one and one.model_dump(mode="json"))
            for one in (scheme.weights, scheme.input_activations, scheme.output_activations)
        )
        activations, origin = inputs.of_activations(tensors, "input") if inputs else (None, None)
        results = outputs.of_activations(tensors, "output")[0] if outputs else None
    except Unreadable:
        return None
    assert weights is not None
    return StoredWeight(
        lambda: _weight(layer), weights.fitted(), activations, results, kernel="compressed-tensors", origin=origin
    )


def _weight(layer: Any) -> torch.Tensor:
    """A layer that was calibrated and not saved yet still has its float weight, and quantizes it in each run."""
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    return forward_quantize(layer, layer.weight.data, "weight", layer.quantization_scheme.weights).float()
