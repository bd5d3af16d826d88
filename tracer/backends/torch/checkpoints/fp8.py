"""`quant_method: fp8`, as DeepSeek, Qwen, Mistral and AutoFP8 write it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tracer.backends.torch.checkpoints.compressed import cache_roundings
from tracer.backends.torch.checkpoints.method import AttentionScheme, Method, SavedLayer
from tracer.backends.torch.libraries.layer import StoredWeight
from tracer.backends.torch.libraries.packing import dequantize, powers_of_two, required
from tracer.backends.torch.libraries.schemes import QuantizationArgs

_PER_TENSOR = QuantizationArgs(type="float")


class Fp8(Method):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._block = tuple(settings.get("weight_block_size") or ())
        self._is_static = settings.get("activation_scheme") == "static"

    def weight(self, layer: SavedLayer) -> StoredWeight | None:
        codes = layer.tensors.get("weight")
        if codes is None or codes.element_size() > 1:
            return None
        # Despite its name, the first is the factor that the codes are multiplied by.
        scale = required(layer.tensors, "weight_scale_inv", "weight_scale")
        scale = powers_of_two(scale) if scale.dtype == torch.uint8 else scale
        strategy = "block" if self._block else "channel" if scale.numel() > 1 else "tensor"
        weights = replace(_PER_TENSOR, strategy=strategy, block_structure=self._block)
        dynamic = replace(weights, strategy="block" if self._block else "token", dynamic=True)
        side = "activation" if "activation_scale" in layer.tensors else "input"
        activations, origin = (_PER_TENSOR if self._is_static else dynamic).of_activations(layer.tensors, side)
        values = partial(dequantize, codes, scale, block=self._block)
        return StoredWeight(values, weights.fitted(), activations, origin=origin)

    def attention(self, layer: SavedLayer) -> AttentionScheme:
        """A checkpoint has these scales only if it is meant for a cache in fp8."""
        tensors = layer.tensors
        if "kv_scale" in tensors:
            tensors = dict.fromkeys(("k_scale", "v_scale"), tensors["kv_scale"])
        cache = _PER_TENSOR if "k_scale" in tensors else None
        return AttentionScheme(cache_roundings(replace(layer, tensors=tensors), cache))
