"""The quantization arguments of compressed-tensors, as rounders. A checkpoint and a live module have the same."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from emulators.affine import Affine, DynamicAffine, IntFormat
from emulators.blocks import Nvfp4
from emulators.floats import E2M1, E2M3, E4M3, FloatRounder
from emulators.granularity import WHOLE_AXIS
from emulators.rounder import Rounder
from emulators.scaled import DynamicScaledFloat, ScaledFloat
from tracer.backends.torch.libraries.rounders import PerHead, RoundedMicroscaled, StaticNvfp4
from tracer.backends.torch.structure import to_array
from tracer.core.protocols import Origin

_ELEMENTS = {8: E4M3, 6: E2M3, 4: E2M1}


class Unreadable(Exception):
    """The message is a clause on what a checkpoint or a layer holds."""


@dataclass(frozen=True)
class QuantizationArgs:
    """The fields have the library's names and defaults."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str = "tensor"
    group_size: int = 0
    block_structure: tuple[int, ...] = ()
    dynamic: bool | str = False
    is_microscaled: bool = False

    @staticmethod
    def of(given: Mapping[str, Any] | None) -> "QuantizationArgs | None":
        if not given:
            return None
        group, block = given.get("group_size") or 0, given.get("block_structure") or ()
        found = QuantizationArgs(
            num_bits=int(given.get("num_bits", 8)),
            type=str(given.get("type", "int")).lower(),
            symmetric=bool(given.get("symmetric", True)),
            strategy=given.get("strategy") or ("group" if group > 0 else "channel" if group else "tensor"),
            group_size=max(group, 0),
            block_structure=tuple(map(int, block.split("x") if isinstance(block, str) else block)),
            dynamic=given.get("dynamic") or False,
            is_microscaled=given.get("type") == "float" and str(given.get("scale_dtype")).endswith("uint8"),
        )
        if not (found.num_bits in _ELEMENTS if found.type == "float" else found.type == "int" and found.num_bits <= 16):
            raise Unreadable(f"values of the type {found.type} in {found.num_bits} bits")
        return found

    @property
    def element(self) -> FloatRounder:
        return FloatRounder(_ELEMENTS[self.num_bits], saturate=True)

    @property
    def block_size(self) -> int:
        return self.block_structure[-1] if self.block_structure else self.group_size

    def fitted(self) -> Rounder:
        """With scales that come from the values."""
        axis, block = {"tensor": (None, 0), "token": (-1, WHOLE_AXIS)}.get(self.strategy, (-1, self.block_size))
        if self.type == "int":
            return DynamicAffine(IntFormat(self.num_bits, True), self.symmetric, axis, block, full_range=True)
        if self.is_microscaled:
            return RoundedMicroscaled.to_nearest(self.element, block, 3 if self.num_bits == 6 else 1)
        return Nvfp4(block) if self.strategy == "tensor_group" else DynamicScaledFloat(self.element, axis, block)

    def of_activations(self, tensors: Mapping[str, torch.Tensor], side: str) -> tuple[Rounder, Origin | None]:
        """`side` starts the names of its scales, as "input" or "k" does. Raises Unreadable."""
        if self.strategy == "tensor_group" and (name := f"{side}_global_scale") in tensors:
            return StaticNvfp4(float(1 / tensors[name].float().max()), self.group_size), calibrated(name)
        if self.dynamic is True or self.strategy == "token":
            return self.fitted(), None
        if (name := f"{side}_scale") not in tensors:
            raise Unreadable(f"static scales in its config, and no {name}")
        scale = to_array(tensors[name].float()).reshape(-1)
        if scale.size > 1 and self.strategy not in ("tensor", "attn_head"):
            raise Unreadable(f"a static {name} for each {self.strategy}")
        # A server that fuses several layers takes the largest of their scales.
        scale = scale if self.strategy == "attn_head" else scale.max(keepdims=True)
        zero_point = tensors.get(f"{side}_zero_point", torch.zeros(1)).float()
        rounder = (
            ScaledFloat(self.element, scale)
            if self.type == "float"
            else Affine(IntFormat(self.num_bits, True), scale, np.asarray(to_array(zero_point)))
        )
        return PerHead(rounder) if scale.size > 1 else rounder, calibrated(name)


def calibrated(scale: str) -> Origin:
    advice = f"Calibrate {scale} again, on data like this and with min-max, or use a scheme with dynamic scales."
    return Origin(f"a quantizer with the checkpoint's {scale}", {"clipping": advice, "underflow": advice})
