"""Matrix products as the ATen kernels that really run, so that no list of their spellings has to be complete."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from tracer.backends.torch import operations
from tracer.backends.torch.state import setting
from tracer.backends.torch.structure import Arguments, is_plain, tensors_in

INNER = "inner"  # the origin of an operand that the function computes itself, such as attention's probabilities

# The slots of each kernel's operands, with the axis that is summed over.
SUMMED_AXES: Mapping[str, Mapping[str, int]] = {
    **{name: {"0": -1, "1": -2} for name in ("mm", "bmm", "grouped_mm")},
    **{name: {"1": -1, "2": -2} for name in ("addmm", "baddbmm", "addbmm", "addmm_activation")},
    **{name: {"0": -1, "1": -1} for name in ("mv", "dot", "vdot")},
    "addmv": {"1": -1, "2": -1},
    "trilinear": {"0": -1, "1": -1, "2": -1},
}
_PRODUCT_WORD = re.compile(r"[a-z]*mm|matmul|linear|conv([123]d|olution)?|attention|transformer|rnn|lstm|gru")


@dataclass(frozen=True)
class Kernel:
    name: str
    function: Callable[..., Any]
    arguments: Arguments

    def run(self) -> Any:
        return self.arguments.give_to(self.function)

    @property
    def is_product(self) -> bool:
        return _names_product(self.name)

    @property
    def can_be_rounded(self) -> bool:
        given = self.arguments.by_slot()
        operands = [given[slot] for slot in SUMMED_AXES.get(self.name, ())]
        return bool(operands) and all(is_plain(tensor) and tensor.dtype == torch.float32 for tensor in operands)


@cache
def _names_product(name: str) -> bool:
    return name in SUMMED_AXES or any(map(_PRODUCT_WORD.fullmatch, name.split("_")))


class _Dispatcher(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, handle: Callable[[Kernel], Any], hidden: Callable[[str], None]) -> None:
        """`hidden` is told of each kernel from another library that takes matrices and shows no product."""
        super().__init__()
        self._handle, self._hidden = handle, hidden
        self._products = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and importing Dynamo takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kernel = Kernel(operations.name_of(func), func, Arguments(tuple(args), kwargs or {}))
        with torch._C.DisableTorchFunction():
            if isinstance(func, torch._ops.OpOverload):
                if kernel.is_product or torch.is_inference_mode_enabled():  # there composites arrive whole
                    with self:
                        if (result := _decomposed(func, kernel.arguments)) is not NotImplemented:
                            return result
                if func.namespace not in ("aten", "prim", "profiler"):
                    return self._look_inside(func, kernel)
            self._products += kernel.is_product
            return self._handle(kernel)

    def _look_inside(self, func: Any, kernel: Kernel) -> Any:
        tensors, before = list(kernel.arguments.tensors().values()), self._products
        if tensors and all(map(is_plain, tensors)):
            backend = torch._C.DispatchKey.CUDA if tensors[0].is_cuda else torch._C.DispatchKey.CPU
            with self:
                result = func.redispatch(
                    torch._C.DispatchKeySet(backend), *kernel.arguments.args, **kernel.arguments.kwargs
                )
        else:
            result = kernel.run()
        matrices = sum(tensor.ndim > 1 and tensor.is_floating_point() for tensor in tensors)
        if self._products == before and (kernel.is_product or matrices > 1):
            self._hidden(kernel.name)
        return result


def _decomposed(func: Any, arguments: Arguments) -> Any:
    if func.has_kernel_for_dispatch_key(key := torch._C.DispatchKey.CompositeImplicitAutograd):
        return func._op_dk(key, *arguments.args, **arguments.kwargs)
    return NotImplemented


def watching_products(seen: list[str]) -> TorchDispatchMode:
    """Adds the name of each kernel that is, or may hide, a product of floats."""

    def handle(kernel: Kernel) -> Any:
        if kernel.is_product and any(
            t.is_floating_point() or t.is_complex() for t in kernel.arguments.tensors().values()
        ):
            seen.append(kernel.name)
        return kernel.run()

    return _Dispatcher(handle, seen.append)


@contextmanager
def _unfused() -> Iterator[None]:
    """Attention and recurrent layers then run as plain products."""
    with (
        sdpa_kernel(SDPBackend.MATH),
        setting(torch.backends.mkldnn, "enabled", False),
        setting(torch.backends.cudnn, "enabled", False),
    ):
        yield


def run_products(
    function: Callable[..., Any],
    arguments: Arguments,
    handle: Callable[[Kernel, Mapping[str, str]], Any],
    hidden: Callable[[str], None] = lambda _: None,
) -> Any:
    """Runs a torch function, while `handle` runs each product in it. That is told each operand's origin: the slot
    of the function's argument that it is made from, or INNER."""
    arguments = arguments.map(lambda _, tensor: tensor.detach())  # one tensor may fill two slots
    origins = {id(tensor): (slot, tensor) for slot, tensor in arguments.tensors().items()}
    factor = 1.0
    if operations.name_of(function) == "scaled_dot_product_attention":
        # torch's unfused attention scales queries and keys before their product. A fused kernel scales the product.
        scale, query = arguments.kwargs.get("scale"), (arguments.args or [arguments.kwargs["query"]])[0]
        factor = query.shape[-1] ** -0.5 if scale is None else scale
        arguments = Arguments(arguments.args, {**arguments.kwargs, "scale": 1.0})

    def handled(kernel: Kernel) -> Any:
        nonlocal factor
        sources = {slot: origins.get(id(t), (INNER,))[0] for slot, t in kernel.arguments.tensors().items()}
        if kernel.is_product:
            result, scale, factor = handle(kernel, sources), factor, 1.0
            return result if scale == 1 else result * scale
        result = kernel.run()
        origin = next(iter(sources.values())) if len(set(sources.values())) == 1 else INNER
        for tensor in tensors_in(result, objects=False).values():
            if origin == INNER:
                origins.pop(id(tensor), None)
            else:
                origins[id(tensor)] = origin, tensor  # held, so that its id stays its own
        return result

    with _unfused(), _Dispatcher(handled, hidden):
        return arguments.give_to(function)


@dataclass
class InnerProducts:
    """The products inside a function that is more, or other, than `x @ w`."""

    origins: set[str] = field(default_factory=set)  # of the operands that can be rounded
    closed: set[str] = field(default_factory=set)  # kernels whose operands cannot
    exact_sums: set[str] = field(default_factory=set)  # kernels whose accumulator cannot be emulated

    @staticmethod
    def of(function: Callable[..., Any], arguments: Arguments) -> "InnerProducts":
        found = InnerProducts()

        def note(kernel: Kernel, origins: Mapping[str, str]) -> Any:
            if kernel.can_be_rounded:
                found.origins |= {origins[slot] for slot in SUMMED_AXES[kernel.name]}
            else:
                found.closed.add(kernel.name)
            if operations.product_of(kernel.name, kernel.arguments) is None:
                found.exact_sums.add(kernel.name)
            return kernel.run()

        run_products(function, arguments.map(lambda _, tensor: tensor.clone()), note, found.closed.add)
        return found


def round_rows(tensor: torch.Tensor, summed: int, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """`change` sees any operand as a Linear's weight: a row for each channel of each expert, summed along it."""
    if not tensor.numel():
        return tensor
    moved = tensor.movedim(summed, -1)
    rows = change(moved.reshape(-1, moved.shape[-1]))
    return torch.empty_like(tensor).copy_(rows.reshape(moved.shape).movedim(-1, summed))
