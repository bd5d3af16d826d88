"""The emulator's rounders on tensors, and what becomes of attention masks in 16 bits."""

from functools import partial
from typing import Any

import torch

from emulators.floats import BF16, FP16, FloatRounder
from emulators.rounder import Rounder
from tracer.backends.device.masks import MASK
from tracer.backends.torch.deferred import Deferred
from tracer.backends.torch.structure import is_plain, laid_out_like, to_array

ROUNDER_OF_DTYPE: dict[torch.dtype, Rounder] = {torch.bfloat16: FloatRounder(BF16), torch.float16: FloatRounder(FP16)}
DTYPE_OF_ROUNDER = {rounder: dtype for dtype, rounder in ROUNDER_OF_DTYPE.items()}


def round_tensor(tensor: torch.Tensor, rounder: Rounder, spares_masks: bool) -> torch.Tensor:
    """A new float32 tensor. Any other type passes as it is."""
    if tensor.dtype != torch.float32 or not tensor.numel() or not is_plain(tensor):
        return tensor
    if isinstance(tensor, Deferred):
        rounding = partial(round_tensor, rounder=rounder, spares_masks=spares_masks)
        return rounding(tensor.whole()) if _spans_positions(rounder, tensor) else tensor.then(rounding)
    if isinstance(rounder, FloatRounder) and rounder in DTYPE_OF_ROUNDER:
        rounded = tensor.to(DTYPE_OF_ROUNDER[rounder]).float()
    else:
        rounded = laid_out_like(tensor, torch.from_numpy(rounder.round(to_array(tensor))).to(tensor.device))
    if spares_masks and tensor.amin() <= MASK:
        return torch.where(tensor <= MASK, tensor, rounded)
    return rounded


def _spans_positions(rounder: Rounder, tensor: torch.Tensor) -> bool:
    is_along_rows = getattr(rounder, "axis", None) in (None, -1, tensor.ndim - 1)
    return rounder.encoding.depends_on_batch or not is_along_rows


def narrowed(tensor: torch.Tensor, dtype: torch.dtype, spares_masks: bool) -> torch.Tensor:
    """A copy in `dtype`, as a model of that type would hold it."""
    if isinstance(tensor, Deferred):
        return tensor.then(partial(narrowed, dtype=dtype, spares_masks=spares_masks))
    result = tensor.to(dtype, copy=True)
    if spares_masks and tensor.numel() and tensor.amin() <= MASK:
        return result.masked_fill_((tensor <= MASK) & tensor.isfinite(), torch.finfo(dtype).min)
    return result


def is_mask_value(value: Any) -> bool:
    return isinstance(value, float) and -float("inf") < value <= MASK
