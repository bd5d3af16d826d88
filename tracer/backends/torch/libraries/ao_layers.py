"""torch.ao.quantization, eager and FX: converted layers hold packed weights, and prepared ones quantize in float."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.ao.nn.intrinsic import _FusedModule
from torch.ao.quantization import FakeQuantizeBase

from emulators.affine import INT8, INT32, UINT4, UINT8, Affine, ClippedFormat, DynamicAffine, IntFormat
from emulators.floats import FP16, FloatRounder
from emulators.rounder import Rounder
from tracer.backends.torch.structure import to_array

_CODES = {
    **dict.fromkeys((torch.quint8, torch.uint8), UINT8),
    **dict.fromkeys((torch.qint8, torch.int8), INT8),
    torch.qint32: INT32,
    torch.quint4x2: UINT4,
}
# These do more than a product and a ReLU, or hold several weights.
_UNREAD_WORDS = ("Add", "Tanh", "LinearLeakyReLU", "LSTM", "GRU", "RNN", "Bag", "Attention")


@dataclass(frozen=True)
class AoWeight:
    values: torch.Tensor  # dequantized, in FP32
    rounder: Rounder
    bias: torch.Tensor | None
    activations: Rounder | None = None  # what a dynamic layer makes of its input


def is_converted(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith(("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quantized"))


def is_fake_quantizer(layer: nn.Module) -> bool:
    return isinstance(layer, FakeQuantizeBase)


def is_on(fake_quantizer: Any) -> bool:
    return bool(fake_quantizer.fake_quant_enabled[0])


def uses_ao(module: nn.Module) -> bool:
    """Whether it is converted, or prepared with fake quantizers."""
    return any(is_converted(part) or is_fake_quantizer(part) for part in module.modules())


def is_ao_layer(layer: nn.Module) -> bool:
    """Whether it runs as one kernel, whatever modules it holds."""
    is_container = type(layer).__name__.endswith("Functional") or "PackedParams" in type(layer).__name__
    return (is_converted(layer) and not is_container) or isinstance(layer, _FusedModule) or is_prepared(layer)


def is_prepared(layer: nn.Module) -> bool:
    return "weight_fake_quant" in layer._modules


def ends_in_relu(layer: nn.Module) -> bool:
    name = type(layer).__name__
    return is_ao_layer(layer) and "ReLU" in name and not name.startswith(("ReLU", "PReLU")) and "Leaky" not in name


def is_unread(layer: nn.Module) -> bool:
    return is_converted(layer) and any(word in type(layer).__name__ for word in _UNREAD_WORDS)


def grid_of(tensor: torch.Tensor) -> Affine:
    """The scales of a quantized tensor."""
    if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        return Affine(_CODES[tensor.dtype], np.asarray(tensor.q_scale(), np.float32), np.asarray(tensor.q_zero_point()))
    scales, zero_points = to_array(tensor.q_per_channel_scales()), to_array(tensor.q_per_channel_zero_points())
    return Affine(_CODES[tensor.dtype], scales.astype(np.float32), zero_points, tensor.q_per_channel_axis())


def fake_grid(quantizer: Any) -> Affine:
    observer = quantizer.activation_post_process
    codes = ClippedFormat.of(_CODES.get(quantizer.dtype, INT32), observer.quant_min, observer.quant_max)
    scales, zero_points = to_array(quantizer.scale).copy(), to_array(quantizer.zero_point).copy()
    if scales.size == 1:
        return Affine(codes, scales.reshape(()), zero_points.reshape(()))
    return Affine(codes, scales, zero_points, quantizer.ch_axis)


def float_weights(layer: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The weight and bias of a float, fused or prepared layer, with any BatchNorm of a prepared one folded in."""
    if is_prepared(layer) and "bn" in layer._modules:
        layer = layer.to_float()
    if isinstance(layer, nn.Sequential) and len(layer) and not is_prepared(layer):
        return float_weights(layer[0])
    bias = getattr(layer, "bias", None)
    return layer.weight.detach(), None if bias is None else bias.detach()


def read_weight(layer: Any) -> AoWeight | None:
    """None for a layer without a quantized matrix or kernel."""
    if is_prepared(layer):
        if not is_fake_quantizer(layer.weight_fake_quant) or not is_on(layer.weight_fake_quant):
            return None
        (weight, bias), grid = float_weights(layer), fake_grid(layer.weight_fake_quant)
        return AoWeight(torch.from_numpy(grid.round(to_array(weight))), grid, bias)
    if not is_converted(layer) or is_unread(layer) or not callable(getattr(layer, "weight", None)):
        return None
    weight, bias = layer.weight(), layer.bias() if hasattr(layer, "bias") else None
    if not weight.is_quantized:
        return AoWeight(weight.detach().float(), FloatRounder(FP16), bias)
    activations = None
    if ".dynamic." in type(layer).__module__:  # all engines but QNNPACK use 7 bits, so that no sum saturates
        activations = DynamicAffine(UINT8 if torch.backends.quantized.engine == "qnnpack" else IntFormat(7, False))
    return AoWeight(weight.dequantize(), grid_of(weight), bias, activations)


def packed_bytes(module: nn.Module) -> int:
    """The size of the weights that are neither parameters nor buffers."""
    packing = (part for part in module.modules() if is_converted(part) and callable(getattr(part, "weight", None)))
    weights: list[Any] = [part.weight() for part in packing]  # type: ignore[operator]
    return sum(weight.nbytes if weight.is_quantized else 2 * weight.numel() for weight in weights)
