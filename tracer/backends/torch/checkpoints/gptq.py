"""The layouts of GPTQ and AWQ, which AutoRound writes too. Both hold a weight as [inputs, outputs]."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from emulators.affine import DynamicAffine, IntFormat
from tracer.backends.torch.checkpoints.method import Method, SavedLayer
from tracer.backends.torch.libraries.layer import StoredWeight
from tracer.backends.torch.libraries.packing import dequantize, required, unpack_codes
from tracer.backends.torch.libraries.schemes import Unreadable

_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # where in a word each of eight neighbouring outputs lies
_READ = ("gptq", "gptq_v2", "gemm", "auto_round", "auto_round:auto_gptq", "auto_round:gptqmodel", "auto_round:auto_awq")


class Gptq(Method):
    def __init__(self, settings: Mapping[str, Any], method: str) -> None:
        if method == "awq":
            layout = settings.get("version") or settings.get("format") or "gemm"
        elif method == "gptq":
            layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        else:
            layout = settings.get("packing_format") or settings.get("backend") or "auto_round:auto_gptq"
        if (layout := str(layout).lower()) not in _READ:
            raise Unreadable(f"weights in the layout {layout}")
        self._is_awq = layout in ("gemm", "auto_round:auto_awq")
        # The first version of the format stores each zero point less one.
        self._zero_offset = int(layout in ("gptq", "auto_round:auto_gptq"))
        self._is_symmetric = bool(settings.get("sym", not self._is_awq))
        self._is_reordered = bool(settings.get("desc_act", method == "gptq"))
        is_uniform = not (settings.get("dynamic") or settings.get("extra_config"))
        self._stated = (settings.get("bits"), settings.get("group_size")) if is_uniform else (None, None)

    def weight(self, layer: SavedLayer) -> StoredWeight | None:
        if (words := layer.tensors.get("qweight")) is None:
            return None
        rows, columns = layer.shape[::-1] if "Conv1D" in layer.kinds else layer.shape
        bits = 32 * words.shape[1] // rows if self._is_awq else 32 * len(words) // columns
        count = len(required(layer.tensors, "scales"))
        stated_bits, size = self._stated
        size = columns if size == -1 else size or math.ceil(columns / count)
        if (stated_bits or bits, math.ceil(columns / size)) != (bits, count):
            raise Unreadable(f"{bits}-bit codes in {count} groups a row, which is not what its config says")
        format = DynamicAffine(IntFormat(bits, True), self._is_symmetric, -1, size if count > 1 else 0, True)
        return StoredWeight(partial(self._values, layer, (rows, columns), bits, size), format)

    def _values(self, layer: SavedLayer, shape: tuple[int, ...], bits: int, size: int) -> torch.Tensor:
        tensors, (rows, columns) = layer.tensors, shape
        zeros = unpack_codes(required(tensors, "qzeros"), bits, rows)
        if self._is_awq:
            if bits != 4:
                raise Unreadable(f"AWQ codes of {bits} bits")
            codes, zeros = (
                one.unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1)
                for one in (unpack_codes(tensors["qweight"], bits, rows), zeros)
            )
            codes = codes.T.contiguous()
        else:
            codes = unpack_codes(tensors["qweight"].T, bits, columns)
        zeros = (zeros.int() + self._zero_offset) % 2**bits
        groups = tensors.get("g_idx") if self._is_reordered else None
        values = dequantize(codes, tensors["scales"].T, zeros.T, (1, size), groups)
        return values.T.contiguous() if "Conv1D" in layer.kinds else values
