"""Runs a checkpoint in FP32 with only one block widened, or on the GPU, at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from tracer.backends.torch.spooling import spooled
from tracer.backends.torch.structure import is_ordinary, unwatched
from tracer.core.spool import Spool


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """The blocks that transformers lets be offloaded. Nothing reads their weights unless they are running."""
    kinds = {kind for part in module.modules() for kind in getattr(part, "_no_split_modules", None) or ()}

    def outermost(part: nn.Module, is_listed: bool) -> Iterator[nn.Module]:
        if is_listed and type(part).__name__ in kinds:
            yield part
            return
        for child in part.children():
            yield from outermost(child, isinstance(part, nn.ModuleList))

    return list(outermost(module, False))


def _waits(weight: torch.Tensor, device: torch.device) -> bool:
    return weight.dtype in (torch.bfloat16, torch.float16) or weight.device != device


def narrow_blocks(module: nn.Module, device: torch.device) -> list[nn.Module]:
    """Those with weights that are in 16 bits, or are not on the device."""
    return [block for block in blocks_of(module) if any(_waits(one, device) for one in block.parameters())]


def kept_narrow(module: nn.Module, device: torch.device) -> set[int]:
    """The addresses of the weights that can stay as they are between runs."""
    blocks = narrow_blocks(module, device)
    inside = {id(part) for block in blocks for part in block.modules()}
    outside = (one for part in module.modules() if id(part) not in inside for one in part.parameters(recurse=False))
    narrow = {one.data_ptr() for block in blocks for one in block.parameters() if _waits(one, device)}
    return narrow - {one.data_ptr() for one in outside}


class Widening(ExitStack):
    """While it lasts, each block's weights are FP32 and on the device during its call."""

    def __init__(self, blocks: Sequence[nn.Module], device: torch.device) -> None:
        super().__init__()
        self._blocks, self._device = blocks, device
        self._wide: dict[int, tuple[nn.Parameter, torch.Tensor]] = {}  # by the address of the FP32 values

    def __enter__(self) -> "Widening":
        self.callback(self._narrow)
        for block in self._blocks:
            self.enter_context(block.register_forward_pre_hook(self._widen))
            self.enter_context(block.register_forward_hook(self._narrow))
        return self

    def _widened(self, stored: torch.Tensor) -> torch.Tensor:
        moved = stored.to(self._device)
        return moved.float() if moved.is_floating_point() else moved

    @unwatched()
    def _widen(self, block: nn.Module, _: Any) -> None:
        for weight in (one for one in block.parameters() if _waits(one, self._device)):
            stored, weight.data = weight.data, self._widened(weight.data)
            self._wide[weight.untyped_storage().data_ptr()] = weight, stored

    @unwatched()
    def _narrow(self, *_: Any) -> None:
        for weight, stored in self._wide.values():
            weight.data = stored
        self._wide.clear()

    @contextmanager
    def saving(self, module: nn.Module) -> Iterator[None]:
        """What a backward pass needs waits in a spool, and weights are widened for it again."""
        weights = {one.untyped_storage().data_ptr() for one in module.parameters() if is_ordinary(one)}
        spool = Spool()

        @unwatched()
        def pack(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
            if not is_ordinary(tensor) or (address := tensor.untyped_storage().data_ptr()) in weights:
                return tensor.detach().detach
            if address not in self._wide:
                return spooled(spool, tensor)
            stored, view = self._wide[address][1], (tensor.shape, tensor.stride(), tensor.storage_offset())
            return lambda: self._widened(stored).as_strided(*view)

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved()):
            yield
