"""torchao: the weight is a tensor subclass, which also says how activations are quantized."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import nn

from emulators.affine import INT8, UINT4, Affine, DynamicAffine, IntFormat
from emulators.blocks import Microscaled, Nvfp4
from emulators.floats import E2M1, E4M3, E5M2, FloatRounder
from emulators.granularity import WHOLE_AXIS
from emulators.rounder import Rounder
from emulators.scaled import DynamicScaledFloat
from tracer.backends.torch.libraries.layer import StoredWeight, granularity
from tracer.backends.torch.libraries.packing import dequantize, unpack_fp4
from tracer.backends.torch.libraries.rounders import RoundedMicroscaled, StaticNvfp4
from tracer.backends.torch.structure import to_array

_ELEMENTS = {torch.float8_e4m3fn: E4M3, torch.float8_e5m2: E5M2, getattr(torch, "float4_e2m1fn_x2", None): E2M1}
_UNSCALED_SUM = (
    "This kernel multiplies by the integer codes and scales the sum afterwards, so in fp16 the sum can overflow where "
    "the result would not. Run the model in bf16, or quantize these weights in groups."
)


def read(layer: nn.Module) -> StoredWeight | None:
    weight: Any = dict(layer.named_parameters(recurse=False)).get("weight")
    kind = type(weight).__name__
    if not type(weight).__module__.startswith("torchao.") or kind not in _READERS | _PACKED:
        return None
    if kind in _PACKED:
        form = _PACKED[kind](weight) if weight.ndim == 2 else None
        return form and replace(form, input_scale=vars(weight).get("act_pre_scale"), kernel=f"torchao {kind}")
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


def _int4(weight: Any) -> StoredWeight | None:
    """As the CPU's tinygemm kernel has it. Only that kernel knows the order of its codes, so it multiplies them out."""
    if weight.act_mapping_type is not None:
        return None
    group = weight.block_size[1]

    def values() -> torch.Tensor:
        parameters = weight.scale_and_zero.float()
        ones = torch.stack((torch.ones_like(parameters[..., 0]), torch.zeros_like(parameters[..., 0])), -1)
        codes = torch.ops.aten._weight_int4pack_mm_for_cpu(torch.eye(weight.shape[1]), weight.qdata, group, ones)
        scale, offset = parameters.repeat_interleave(group, 0).unbind(-1)
        return (codes * scale + offset).T[: weight.shape[0]].contiguous()

    return StoredWeight(cache(values), DynamicAffine(UINT4, False, -1, group))


def _small_floats(weight: Any) -> torch.Tensor:
    is_fp4 = weight.qdata.shape[-1] < weight.shape[-1]
    codes = unpack_fp4(weight.qdata) if is_fp4 else weight.qdata
    scale, (rows, columns) = weight.scale, codes.shape
    if weight.is_swizzled_scales:
        from torchao.prototype.mx_formats.utils import from_blocked

        scale = from_blocked(scale, rows, columns // weight.block_size)
    return dequantize(codes, scale.reshape(rows, -1), block=(1, weight.block_size))


def _microscaled(weight: Any) -> StoredWeight | None:
    settings = weight.act_quant_kwargs
    if weight.elem_dtype not in _ELEMENTS or (settings is not None and settings.elem_dtype not in _ELEMENTS):
        return None
    activations: Rounder | None = None
    if settings is not None:
        element, size = FloatRounder(_ELEMENTS[settings.elem_dtype]), settings.block_size
        activations = {
            "FLOOR": Microscaled(element, size),
            "RCEIL": Microscaled(element, size, "ceil"),
            "CEIL": RoundedMicroscaled(element, size, threshold=1 + 2.0**-21),
            "EVEN": RoundedMicroscaled.to_nearest(element, size, element.format.mantissa_bits),
        }[settings.scaling_mode.name]
    format = Microscaled(FloatRounder(_ELEMENTS[weight.elem_dtype]), weight.block_size)
    return StoredWeight(lambda: _small_floats(weight), format, activations)


def _nvfp4(weight: Any) -> StoredWeight:
    settings = weight.act_quant_kwargs
    activations: Rounder | None = None
    whole = 1.0 if weight.per_tensor_scale is None else float(weight.per_tensor_scale)
    if settings is not None:
        scale = 1.0 if weight.act_per_tensor_scale is None else float(weight.act_per_tensor_scale)
        static = StaticNvfp4(scale, settings.block_size, 2.0**E4M3.min_exponent)
        activations = Nvfp4(settings.block_size) if settings.use_dynamic_per_tensor_scale else static
    return StoredWeight(lambda: _small_floats(weight) * whole, Nvfp4(weight.block_size), activations)


_READERS = {"Int8Tensor": _int8, "IntxUnpackedToInt8Tensor": _intx, "Float8Tensor": _float8}
_PACKED = {"Int4OpaqueTensor": _int4, "MXTensor": _microscaled, "NVFP4Tensor": _nvfp4}
