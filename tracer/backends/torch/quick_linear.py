"""FP32 Linears of a large language model on oneDNN's kernel.

PyTorch's default, MKL, leaves AVX-512 unused on AMD's CPUs, where oneDNN is over twice as fast. Both sum in FP32.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from tracer.backends.torch.structure import is_ordinary

_FEWEST_ROWS, _FEWEST_WEIGHTS = 32, 2**16  # With fewer, laying the weight out for the kernel costs more than it gains.
_CPU_FACTS = Path("/proc/cpuinfo")


@cache
def is_quicker() -> bool:
    has_kernel = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_kernel and _CPU_FACTS.exists() and b"AuthenticAMD" in _CPU_FACTS.read_bytes()


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        context.save_for_backward(weight)
        return _linear(x, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        return _linear(gradients[0], context.saved_tensors[0].T), None, None


def _suits(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> bool:
    operands = [one for one in (x, weight, bias) if one is not None]
    if not all(is_ordinary(one) and one.is_cpu and one.dtype == torch.float32 for one in operands):
        return False
    if torch.is_grad_enabled() and any(one.requires_grad for one in operands[1:]):
        return False
    # Whoever watches the kernels knows only PyTorch's own.
    if _get_current_function_mode_stack() or is_in_torch_dispatch_mode() or torch.is_autocast_enabled("cpu"):
        return False
    return weight.ndim == 2 and weight.numel() >= _FEWEST_WEIGHTS and x.shape[:-1].numel() >= _FEWEST_ROWS


class QuickLinears(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is nn.functional.linear and not kwargs and _suits(*args):
            return _Linear.apply(*args, *[None] * (3 - len(args)))
        return func(*args, **(kwargs or {}))
