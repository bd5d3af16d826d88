"""A recipe says "per channel" or "per block" without knowing a tensor's layout. A front end supplies the axes."""

from dataclasses import replace

from emulators.affine import DynamicAffine
from emulators.blocks import BlockFloat, Microscaled, Nvfp4
from emulators.codebook import Codebook
from emulators.rounder import Rounder
from emulators.scaled import DynamicScaledFloat

_SCALED = (DynamicAffine, DynamicScaledFloat, Microscaled, Nvfp4, Codebook)


def for_weight(rounder: Rounder, channel_axis: int, reduction_axis: int) -> Rounder:
    """Gives each output channel its scale, and lays blocks along the axis that is summed over.

    Tenstorrent's blocks run along the last axis of a [K, N] weight, which is that of the output channels.
    """
    if isinstance(rounder, BlockFloat):
        return replace(rounder, axis=channel_axis)
    if isinstance(rounder, _SCALED) and rounder.axis is not None:
        return replace(rounder, axis=reduction_axis if rounder.block_size else channel_axis)
    return rounder


def for_activation(rounder: Rounder, channel_axis: int) -> Rounder:
    """Lays channels and blocks along `channel_axis`: for a MatMul's or Conv's operand, the summed axis."""
    return for_weight(rounder, channel_axis, channel_axis)
