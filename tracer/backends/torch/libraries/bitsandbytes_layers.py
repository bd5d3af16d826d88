"""bitsandbytes: `Linear4bit` (NF4 and FP4) and `Linear8bitLt` (LLM.int8), once they have run."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from emulators.affine import INT8, DynamicAffine
from emulators.codebook import Codebook
from emulators.granularity import WHOLE_AXIS
from emulators.rounder import Encoding
from tracer.backends.torch.libraries.layer import StoredWeight


@dataclass(frozen=True)
class _WithoutOutliers(DynamicAffine):
    """A column that reaches the threshold in any row stays in float."""

    threshold: float = 0.0

    @property
    def encoding(self) -> Encoding:
        return replace(super().encoding, joins_rows=bool(self.threshold))

    def round(self, x: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            half = x.astype(np.float16).astype(np.float32)  # the codes are taken from that
        is_large = np.abs(half) >= (self.threshold or np.inf)
        is_kept = is_large.reshape(-1, x.shape[-1]).any(0)
        return np.where(is_kept, x, self.fit(np.where(is_large, 0, half)).round(half))


def read(layer: Any) -> StoredWeight | None:
    kinds = {kind.__name__ for kind in type(layer).__mro__ if kind.__module__.startswith("bitsandbytes.")}
    if "Linear4bit" in kinds and (state := layer.weight.quant_state) is not None:
        levels = tuple(sorted(set(state.code.tolist())))
        format = Codebook(state.quant_type, levels, -1, state.blocksize)
        # Its compute type may be narrower than its inputs'.
        return StoredWeight(lambda: _four_bits(layer), format, kernel="bitsandbytes Linear4bit", spare_roundings=1)
    if "Linear8bitLt" in kinds and layer.state.CB is not None and layer.state.SCB is not None:
        state = layer.state
        return StoredWeight(
            lambda: state.CB.float() * (state.SCB.float()[:, None] / 127),
            DynamicAffine(INT8, True, -1),
            _WithoutOutliers(INT8, True, -1, WHOLE_AXIS, threshold=state.threshold),
            kernel="bitsandbytes Linear8bitLt",
            spare_roundings=1,
        )
    return None


def _four_bits(layer: nn.Module) -> torch.Tensor:
    from bitsandbytes import functional

    weight: Any = layer.weight
    codes, state = weight.data, weight.quant_state
    if vars(state).get("packing_format_for_cpu"):  # its first run on a CPU with bf16 lays the codes out anew
        state = copy.copy(state)
        state.original_nested = False  # or the scales would be quantized a second time
        codes, state = functional._convert_weight_packed_for_cpu_inverse(codes, state)
        state.absmax = state.absmax.T.reshape(-1).float()
    return functional.dequantize_4bit(codes, state).float().reshape(state.shape)
