"""Runs a 16-bit checkpoint in FP32 with only one block widened at a time."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn


def narrow_blocks(module: nn.Module) -> list[nn.Module]:
    """The blocks that transformers lets be offloaded. Nothing reads their weights unless they are running."""
    kinds = {kind for part in module.modules() for kind in getattr(part, "_no_split_modules", None) or ()}

    def outermost(part: nn.Module, is_listed: bool) -> Iterator[nn.Module]:
        if is_listed and type(part).__name__ in kinds:
            yield part
            return
        for child in part.children():
            yield from outermost(child, isinstance(part, nn.ModuleList))

    return [block for block in outermost(module, False) if any(map(_is_narrow, block.parameters()))]


def _is_narrow(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.bfloat16, torch.float16)


def kept_narrow(module: nn.Module) -> set[int]:
    """The addresses of the weights that stay in 16 bits between runs."""
    blocks = narrow_blocks(module)
    inside = {id(part) for block in blocks for part in block.modules()}
    outside = (one for part in module.modules() if id(part) not in inside for one in part.parameters(recurse=False))
    narrow = {one.data_ptr() for block in blocks for one in block.parameters() if _is_narrow(one)}
    return narrow - {one.data_ptr() for one in outside}


@contextmanager
def widening(blocks: Sequence[nn.Module]) -> Iterator[None]:
    """While it lasts, each block's weights are FP32 during its call. A backward pass widens them again."""
    wide: dict[int, tuple[nn.Parameter, torch.Tensor]] = {}  # by the address of the FP32 values

    def widen(block: nn.Module, _: Any) -> None:
        for weight in filter(_is_narrow, block.parameters()):
            stored, weight.data = weight.data, weight.data.float()
            wide[weight.untyped_storage().data_ptr()] = weight, stored

    def narrow(*_: Any) -> None:
        for weight, stored in wide.values():
            weight.data = stored
        wide.clear()

    def pack(tensor: torch.Tensor) -> Any:
        found = wide.get(tensor.untyped_storage().data_ptr())
        return tensor.detach() if found is None else (found[1], tensor.shape, tensor.stride(), tensor.storage_offset())

    def unpack(saved: Any) -> torch.Tensor:
        return saved[0].float().as_strided(*saved[1:]) if isinstance(saved, tuple) else saved

    with ExitStack() as stack:
        stack.callback(narrow)
        for block in blocks:
            stack.enter_context(block.register_forward_pre_hook(_unwatched(widen)))
            stack.enter_context(block.register_forward_hook(_unwatched(narrow)))
        if blocks:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_unwatched(pack), unpack))
        yield


def _unwatched(function: Any) -> Any:
    def call(*arguments: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return function(*arguments)

    return call
