"""Weights that were quantized and then stored as floats. Only their values tell the format."""

from dataclasses import dataclass

import torch

from emulators.affine import DynamicAffine, IntFormat
from emulators.rounder import Rounder

_GROUP_SIZES = (128, 64, 32, 16)
_ROWS = 64
_MOST_LEVELS = 256


@dataclass(frozen=True)
class _Untold(DynamicAffine):
    """With five bits or more, a small group's values are nearly all different, as chance values are."""

    @property
    def label(self) -> str:
        return "a format that its values do not reveal"


def format_in(rows: torch.Tensor) -> Rounder:
    """The coarsest that holds a weight, given as a row for each channel."""
    rows, width = rows[:: max(1, len(rows) // _ROWS)], rows.shape[1]
    found: list[Rounder] = []
    for size in (rows.numel(), width, *(size for size in _GROUP_SIZES if size < width and not width % size)):
        levels = int((rows.reshape(-1, size).sort(1).values.diff(dim=1) != 0).sum(1).max()) + 1
        if levels <= min(size // 2, _MOST_LEVELS):
            codes = IntFormat(max((levels - 1).bit_length(), 2), True)
            found.append(DynamicAffine(codes, True, None if size > width else -1, size if size < width else 0, True))
    # Eight bits may as well be fp8, which is coarser than int8.
    coarse = [rounder for rounder in found if rounder.significant_bits < 7]
    return min(coarse, key=lambda rounder: rounder.significant_bits, default=_Untold(IntFormat(5, True), True, -1, 32))
