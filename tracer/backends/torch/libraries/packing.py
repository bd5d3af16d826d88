"""Codes and scales as checkpoints store them."""

import math
from collections.abc import Mapping

import torch

from tracer.backends.torch.libraries.schemes import Unreadable

_E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
_E2M1_PAIRS = torch.stack((_E2M1.repeat(16), _E2M1.repeat_interleave(16)), -1)  # by byte, the low half first


def unpack_codes(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """The first `count` unsigned codes of each row, as uint8. They follow each other from the lowest bit on."""
    stream = words.contiguous().view(torch.uint8)
    if not 1 <= bits <= 8 or stream.shape[-1] != math.ceil(count * bits / 8 / words.itemsize) * words.itemsize:
        raise Unreadable(f"{stream.shape[-1]} bytes for {count} codes of {bits} bits")
    mask = 2**bits - 1
    if bits == 8:
        return stream[..., :count]
    if bits == 4:  # Spreading each byte over two is twice as quick as interleaving them.
        pairs = stream.to(torch.int16)
        return (pairs << 4).bitwise_or_(pairs).bitwise_and_(0x0F0F).view(torch.uint8)[..., :count]
    if not 8 % bits:
        return torch.stack([(stream >> shift) & mask for shift in range(0, 8, bits)], -1).flatten(-2)[..., :count]
    starts, stream = torch.arange(count, device=words.device) * bits, torch.nn.functional.pad(stream, (0, 1)).int()
    pairs = stream[..., starts // 8] | stream[..., starts // 8 + 1] << 8
    return ((pairs >> starts % 8) & mask).to(torch.uint8)


def unpack_fp4(packed: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.embedding(packed.view(torch.uint8).int(), _E2M1_PAIRS.to(packed.device)).flatten(-2)


def powers_of_two(exponents: torch.Tensor) -> torch.Tensor:
    """MX stores each scale as a biased exponent."""
    return torch.exp2(exponents.view(torch.uint8).float() - 127)


def dequantize(
    codes: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor | int = 0,
    block: tuple[int, ...] = (),
    groups: torch.Tensor | None = None,
) -> torch.Tensor:
    """Scales lie on even blocks of the matrix, unless `block` has their size or `groups` that of each column."""
    values, (rows, columns) = codes.to(torch.float32, copy=True), codes.shape
    scale = scale.float().reshape(len(scale) if scale.ndim else 1, -1)
    zeros = torch.as_tensor(zero_point, device=codes.device).float()
    zeros = zeros.reshape(scale.shape) if zeros.numel() > 1 else zeros.reshape(()).expand_as(scale)
    height, width = block or (math.ceil(rows / scale.shape[0]), math.ceil(columns / scale.shape[1]))
    if groups is None and scale.shape != (math.ceil(rows / height), math.ceil(columns / width)):
        raise Unreadable(f"{list(scale.shape)} scales for blocks of {[height, width]} in {[rows, columns]} weights")
    if 1 < height < rows:
        scale, zeros = (one.repeat_interleave(height, 0)[:rows] for one in (scale, zeros))
    if groups is None and not columns % width:
        blocks = values.view(rows, -1, width) if values.is_contiguous() else values.unflatten(1, (-1, width))
        (blocks.sub_(zeros[..., None]) if zeros.any() else blocks).mul_(scale[..., None])
        return values
    groups = torch.arange(columns, device=codes.device) // width if groups is None else groups.long()
    return values.sub_(zeros[:, groups]).mul_(scale[:, groups])


def required(tensors: Mapping[str, torch.Tensor], *names: str) -> torch.Tensor:
    """The first of them that is there."""
    if (name := next((name for name in names if name in tensors), None)) is None:
        raise Unreadable(f"no {names[0]}")
    return tensors[name]
