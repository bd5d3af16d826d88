"""What an adapter reads from one quantized layer."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from emulators.floats import BF16, FloatRounder
from emulators.granularity import WHOLE_AXIS
from emulators.rounder import Rounder
from tracer.backends.torch.basis import Basis
from tracer.backends.torch.rounding import round_tensor
from tracer.core.protocols import Origin

STORED = "stored_weights"  # an attribute of a layer that knows its own: its StoredWeights by name


@dataclass(frozen=True, eq=False)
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
    origin: Origin | None = None  # what sets the range of its activations
    weight_origin: Origin | None = None  # what chose its format
    # Where the target rotates what the product reads or writes. `values` are then in that basis.
    input_basis: Basis = field(default_factory=Basis)
    output_basis: Basis = field(default_factory=Basis)

    @staticmethod
    def unchanged(weight: torch.Tensor) -> "StoredWeight":
        return StoredWeight(weight.detach().float, FloatRounder(BF16))

    def input_factor(self, arriving: torch.Tensor | None) -> torch.Tensor | None:
        """What its product reads over the model's input, if the layer gets `arriving` times that."""
        own = None if self.input_scale is None else self.input_scale.detach().float().cpu().reshape(-1)
        return own if arriving is None else arriving if own is None else own * arriving

    def unrotated(self, rows: torch.Tensor) -> torch.Tensor:
        """From the target's basis to the model's, for a row for each output channel."""
        rows = self.input_basis.transposed.into(rows)
        return self.output_basis.back(rows.T).T if self.output_basis else rows

    def rotated(self, rows: torch.Tensor) -> torch.Tensor:
        rows = self.input_basis.inverse.transposed.into(rows)
        return self.output_basis.into(rows.T).T.contiguous() if self.output_basis else rows


@dataclass(frozen=True, eq=False)
class OperandRounding:
    """What a target does to an operand between its layers, such as the keys that its cache holds."""

    name: str  # as in "keys"
    rounder: Rounder
    basis: Basis = field(default_factory=Basis)
    own: Callable[[torch.Tensor], torch.Tensor] | None = None  # in place of the rounder, which then names the format
    origin: Origin | None = None

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        held = self.basis.into(tensor.float())
        held = round_tensor(held, self.rounder, False) if self.own is None else self.own(held)
        return self.basis.back(held).to(tensor.dtype)


def granularity(shape: tuple[int, ...], block: tuple[int, ...]) -> tuple[int | None, int]:
    """The axis and the block size of a rounder, from the shape of the values that share a scale."""
    if block == shape:
        return None, 0
    return -1, block[-1] if block[-1] < shape[-1] or len(shape) < 2 else 0 if block[0] == 1 else WHOLE_AXIS
