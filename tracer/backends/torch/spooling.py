"""Tensors that a file backs, so that the system can take their memory back."""

import tempfile
from collections.abc import Callable
from contextlib import suppress

import torch

from tracer.backends.torch.structure import is_ordinary
from tracer.core.spool import Spool

_SMALLEST_MAPPED = 2**18  # bytes

SpooledTensor = Callable[[], torch.Tensor]  # each call gives a new copy
Placing = Callable[[torch.Tensor], torch.Tensor]  # decides where a new weight lies, as `mapped` does


def _dense(tensor: torch.Tensor) -> tuple[torch.Tensor, tuple[int, ...]]:
    """Returns its bytes on the CPU, and strides over them that keep its layout."""
    dense = tensor.detach() if tensor.is_contiguous() else tensor.detach().clone()
    return dense.as_strided((dense.numel(),), (1,)).cpu().view(torch.uint8), dense.stride()


def spooled(spool: Spool, tensor: torch.Tensor) -> SpooledTensor:
    """For values that are read again once or twice."""
    if not is_ordinary(tensor) or not tensor.numel():
        return tensor.detach().clone().clone
    (data, strides), dtype, device, shape = _dense(tensor), tensor.dtype, tensor.device, tensor.shape
    read = spool.keep(data.numpy())
    return lambda: torch.from_numpy(read()).view(dtype).to(device).as_strided(shape, strides)


def is_mapped(tensor: torch.Tensor) -> bool:
    """PyTorch cannot resize memory that it did not allocate."""
    return not tensor.untyped_storage().resizable()


def mapped(tensor: torch.Tensor) -> torch.Tensor:
    """For weights: the same values in a mapped temporary file. A small tensor stays, as one does on a full disk."""
    if is_ordinary(tensor) and tensor.is_cpu and tensor.nbytes >= _SMALLEST_MAPPED:
        with suppress(OSError, RuntimeError), tempfile.NamedTemporaryFile(prefix="tracer-") as file:
            data, strides = _dense(tensor)
            file.write(data.numpy().data)
            file.flush()
            values = torch.from_file(file.name, shared=False, size=tensor.numel(), dtype=tensor.dtype)
            return values.as_strided(tensor.shape, strides).detach()
    return tensor
