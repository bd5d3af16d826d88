"""What an adapter reads from one quantized layer."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from emulators.floats import BF16, FloatRounder
from emulators.granularity import WHOLE_AXIS
from emulators.rounder import Rounder


@dataclass(frozen=True)
class StoredWeight:
    """A target's form of a weight. Its rounders are as in a recipe, before they get their axes."""

    values: Callable[[], torch.Tensor]  # dequantized, in FP32, and laid out as the model's
    format: Rounder  # names the format, and tells how much error is to be expected; it need not give those values
    activations: Rounder | None = None  # what the kernel makes of its other operand
    results: Rounder | None = None  # and of its result
    input_scale: torch.Tensor | None = None  # the layer multiplies its input by this first
    kernel: str = ""
    spare_roundings: int = 0  # how often a correct kernel rounds besides
    runtime_hint: str | None = None  # a known fault of this kernel, and the way round it

    @staticmethod
    def unchanged(weight: torch.Tensor) -> "StoredWeight":
        return StoredWeight(weight.detach().float, FloatRounder(BF16))

    def input_factor(self, arriving: torch.Tensor | None) -> torch.Tensor | None:
        """What its product reads over the model's input, if the layer gets `arriving` times that."""
        own = None if self.input_scale is None else self.input_scale.detach().float().cpu().reshape(-1)
        return own if arriving is None else arriving if own is None else own * arriving


def granularity(shape: tuple[int, ...], block: tuple[int, ...]) -> tuple[int | None, int]:
    """The axis and the block size of a rounder, from the shape of the values that share a scale."""
    if block == shape:
        return None, 0
    return -1, block[-1] if block[-1] < shape[-1] or len(shape) < 2 else 0 if block[0] == 1 else WHOLE_AXIS
