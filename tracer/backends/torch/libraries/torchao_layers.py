"""torchao: the weight is a tensor subclass, which also says how activations are quantized."""

from typing import Any

import numpy as np
import torch
from torch import nn

from emulators.affine import INT8, Affine, DynamicAffine, IntFormat
from emulators.floats import E4M3, E5M2, FloatRounder
from emulators.granularity import WHOLE_AXIS
from emulators.rounder import Rounder
from emulators.scaled import DynamicScaledFloat
from tracer.backends.torch.libraries.layer import StoredWeight, granularity
from tracer.backends.torch.structure import to_array

_UNSCALED_SUM = (
    "This kernel multiplies by the integer codes and scales the sum afterwards, so in fp16 the sum can overflow where "
    "the result would not. Run the model in bf16, or quantize these weights in groups."
)


def read(layer: nn.Module) -> StoredWeight | None:
    weight: Any = dict(layer.named_parameters(recurse=False)).get("weight")
    kind = type(weight).__name__
    if not type(weight).__module__.startswith("torchao.") or kind not in _READERS:
        return None
    format, activations = _READERS[kind](weight, granularity(tuple(weight.shape), tuple(weight.block_size)))
    scales_last = kind == "Int8Tensor" and weight.dtype == torch.float16 and not format.encoding.block_size
    return StoredWeight(
        values=lambda: _dequantized(weight),
        format=format,
        activations=activations,
        input_scale=vars(weight).get("act_pre_scale"),
        kernel=f"torchao {kind}",
        runtime_hint=_UNSCALED_SUM if scales_last else None,
    )


def _dequantized(weight: Any) -> torch.Tensor:
    """From the codes, and not by the library's own routine, which is part of what is checked."""
    blocks = [(size // block, block) for size, block in zip(weight.shape, weight.block_size, strict=True)]
    values = weight.qdata.float().reshape([size for pair in blocks for size in pair])
    shape = [size for count, _ in blocks for size in (count, 1)]
    if (zero_point := vars(weight).get("zero_point")) is not None:
        values -= zero_point.reshape(shape)
    return values.mul_(weight.scale.reshape(shape)).reshape(weight.shape)


def _integers(weight: Any, bits: int, scales: tuple[int | None, int]) -> Rounder:
    is_symmetric = weight.zero_point is None or not weight.zero_point.any()
    return DynamicAffine(IntFormat(bits, True), is_symmetric, *scales, full_range=True)


def _of_activations(settings: Any) -> tuple[int | None, int]:
    return (None, 0) if type(settings.granularity).__name__ == "PerTensor" else (-1, WHOLE_AXIS)


def _int8(weight: Any, scales: tuple[int | None, int]) -> tuple[Rounder, Rounder | None]:
    format, settings = _integers(weight, 7 if weight.reduce_range else 8, scales), weight.act_quant_kwargs
    if settings is None:
        return format, None
    codes = IntFormat(7 if settings.reduce_range else 8, True)
    if weight.act_quant_scale is not None and weight.act_quant_scale.numel() == 1:
        zero_point = np.zeros(1) if weight.act_quant_zero_point is None else to_array(weight.act_quant_zero_point)
        return format, Affine(codes, to_array(weight.act_quant_scale), zero_point)
    is_symmetric = settings.mapping_type.name != "ASYMMETRIC"
    return format, DynamicAffine(codes, is_symmetric, *_of_activations(settings), full_range=True)


def _intx(weight: Any, scales: tuple[int | None, int]) -> tuple[Rounder, Rounder | None]:
    format = _integers(weight, int(str(weight.target_dtype).removeprefix("torch.int")), scales)
    return format, None if weight.activation_quantization is None else DynamicAffine(INT8, False, -1, WHOLE_AXIS)


def _float8(weight: Any, scales: tuple[int | None, int]) -> tuple[Rounder, Rounder | None]:
    element = FloatRounder(E5M2 if weight.qdata.dtype == torch.float8_e5m2 else E4M3, saturate=True)
    settings = weight.act_quant_kwargs
    activations = None if settings is None else DynamicScaledFloat(element, *_of_activations(settings))
    return DynamicScaledFloat(element, *scales), activations


_READERS = {"Int8Tensor": _int8, "IntxUnpackedToInt8Tensor": _intx, "Float8Tensor": _float8}
