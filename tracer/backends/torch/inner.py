"""Which torch functions hold values of their own inside an fp16 kernel, once they leave PyTorch's FP32 arithmetic."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from emulators import inner_values as inner
from emulators import kernel_facts as facts
from emulators.arithmetic import Reduction
from emulators.floats import FP16, FloatRounder
from emulators.inner_values import INSIDE, AxisSums, InnerRounder, InnerValues, SumKind
from emulators.kernel_facts import KernelFact
from emulators.matching import op_family
from tracer.backends.torch import operations
from tracer.backends.torch.catalog import Catalog
from tracer.backends.torch.deferred import Deferred, Transform
from tracer.backends.torch.points import Site, TorchPoint
from tracer.backends.torch.structure import Arguments, is_float, laid_out_like, to_array, to_tensor
from tracer.core.long_logits import pieces_of
from tracer.core.protocols import Point

# By function: the fact, the kind of sum, and the position of `dim` among the arguments.
_SUMS: Mapping[str, tuple[KernelFact, SumKind, int]] = {
    "mean": (facts.MEAN, inner.PLAIN_MEAN, 1),
    "sum": (facts.SUM, inner.PLAIN_SUM, 1),
    "logsumexp": (facts.EXPONENTIALS, inner.LOG_SUM_EXP, 1),
    "softmax": (facts.SOFTMAX, inner.SOFTMAXES, 1),
    "log_softmax": (facts.SOFTMAX, inner.LOG_SOFTMAXES, 1),
    "var": (facts.SQUARES, inner.VARIANCES, 1),
    "std": (facts.SQUARES, inner.DEVIATIONS, 1),
    **dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm"), (facts.SQUARES, inner.L2_NORM, 2)),
    "normalize": (facts.SQUARES, inner.OVER_L2_NORM, 2),
}
_FACTS: Mapping[str, KernelFact] = {
    **dict.fromkeys(("matmul", "conv", "convtranspose", "einsum"), facts.PRODUCT),
    **dict.fromkeys(("averagepool", "globalaveragepool"), facts.POOL),
    **dict.fromkeys(("softplus", "mish"), facts.SOFTPLUS),
    "cumsum": facts.SUM,
}


def fact_of(op: str) -> KernelFact | None:
    return _SUMS[op][0] if op in _SUMS else _FACTS.get(op_family(op))


def with_inner_points(catalog: Catalog, points: Mapping[str, Sequence[Point]]) -> dict[str, list[Point]]:
    """Adds a point inside each kernel whose result is rounded to fp16, unless a recipe names its arithmetic."""
    found = {name: list(own) for name, own in points.items()}
    for entry in catalog:
        own = found.get(entry.unit.name, [])
        halves = {point.site for point in own if isinstance(point, TorchPoint) and point.rounder == FloatRounder(FP16)}
        returned = {name for slot, name in entry.origins.items() if Site(None, "out", slot) in halves}
        for operation in entry.operations if all(point.role != "accumulator" for point in own) else ():
            result, site = operation.results.get(""), Site(operation.key, "inside", "")
            if (
                result
                and (fact := fact_of(operation.op))
                and (result in returned or site._replace(side="out") in halves)
            ):
                own.append(
                    TorchPoint(result + INSIDE, "accumulator", InnerRounder(fact), site=site, spares_masks=False)
                )
    return found


def with_inside(rounder: InnerRounder, op: str, function: Callable[..., Any], arguments: Arguments, result: Any) -> Any:
    """The result of a call as a kernel that is fp16 inside gives it. It is the same object where that is the same."""
    if not isinstance(result, torch.Tensor) or not is_float(result) or not result.numel():
        return result
    if isinstance(result, Deferred) and op == "linear" and result.steps:

        def of_piece(x: torch.Tensor, product: Transform = result.steps[0]) -> torch.Tensor:
            return with_inside(rounder, op, function, Arguments((x, *weights), {}), product(x))

        weights = [None if one is None else one.detach() for one in arguments.args[1:]]
        return Deferred.of(result.source, of_piece)
    if (values := inner_values(op, function, arguments, result)) is None:
        return result
    if not values.leave_range and not rounder.loses_precision:
        return result
    return laid_out_like(result, to_tensor(rounder.applied(values, to_array(result)), result.device))


def inner_extremes(op: str, function: Callable[..., Any], arguments: Arguments, result: Any) -> torch.Tensor:
    """Of a long window's logits, it gives only the least and the largest at each position."""

    def of_piece(x: torch.Tensor) -> torch.Tensor:
        found = inner_extremes(op, function, Arguments((x, *arguments.args[1:]), {}), None)
        return torch.stack(found.aminmax(dim=-1), -1)

    if isinstance(result, Deferred) and op == "linear":
        narrow = Deferred.of(arguments.args[0], of_piece)
        return torch.cat([narrow.at(positions) for positions in pieces_of(result.shape)], 1)
    values = inner_values(op, function, arguments, result)
    return torch.zeros(0) if values is None else torch.from_numpy(np.array(values.extremes()))


def inner_values(op: str, function: Callable[..., Any], arguments: Arguments, result: Any) -> InnerValues | None:
    """None where nothing is summed, or the operands are gone."""
    given, family = arguments.by_slot(), op_family(op)

    def setting(position: int, *names: str, default: Any = None) -> Any:
        return next((given[key] for key in (str(position), *names) if given.get(key) is not None), default)

    if operations.overwritten_slot(function, arguments) is not None:
        return None
    if fact_of(op) is facts.PRODUCT:
        return _product_sums(op, function, arguments)
    if not isinstance(tensor := setting(0, "input", "x"), torch.Tensor) or not is_float(tensor) or not tensor.numel():
        return None
    x = to_array(tensor)
    if op in _SUMS:
        _, kind, position = _SUMS[op]
        if position == 2 and setting(1, "p", "ord", default=2) not in (2, "fro"):
            return None
        dim = setting(position, "dim", "axis", default=1 if op == "normalize" else ())
        return AxisSums(kind, x, tuple(np.ravel(() if isinstance(dim, bool) else dim).tolist() or range(x.ndim)))
    if family == "globalaveragepool":
        sizes = zip(x.shape[-int(op[-2]) :], result.shape[-int(op[-2]) :], strict=True)
        return inner.pool_sums(x, to_array(result), tuple(-(-before // after) for before, after in sizes))
    if family == "averagepool":
        window = np.broadcast_to(setting(1, "kernel_size"), int(op[-2]))
        return inner.pool_sums(x, to_array(result), tuple(window.tolist()))
    if family == "cumsum":
        return inner.RunningSums(x, setting(1, "dim", "axis"))
    if family == "mish":
        return inner.Exponentials(x, lambda softplus: x * np.tanh(softplus))
    beta = setting(1, "beta", default=1.0)
    return inner.Exponentials(x * np.float32(beta), lambda softplus: softplus / np.float32(beta))


def _product_sums(op: str, function: Callable[..., Any], arguments: Arguments) -> InnerValues | None:
    given = arguments.tensors()
    reduction: Reduction | None
    if (product := operations.product_of(op, arguments)) is not None:
        slots, bias, reduction = (product.x, product.w), product.bias, product.reduction
    elif op == "einsum" and len(given) == 2 and isinstance(arguments.args[0], str):
        (first, second), bias, reduction = given, None, inner.einsum_reduction(arguments.args[0])
        slots = first, second
    else:
        return None
    if reduction is None:
        return None

    def linear(x: np.ndarray, w: np.ndarray) -> np.ndarray:
        operands = {slot: to_tensor(values, given[slot].device) for slot, values in zip(slots, (x, w), strict=True)}
        if bias is not None:
            operands[bias] = torch.zeros_like(given[bias], dtype=torch.float32)
        with torch.autocast(given[slots[0]].device.type, enabled=False):
            return to_array(arguments.map(operands.get).give_to(function))

    return inner.ProductSums(linear, to_array(given[slots[0]]), to_array(given[slots[1]]), reduction)


class StrictKernels(TorchFunctionMode):
    """While it lasts, every function that gives fp16 holds its inner values in fp16, as some runtimes' kernels do."""

    def __init__(self, loses_precision: bool = False) -> None:
        super().__init__()
        self._loses_precision = loses_precision
        self.has_changed = False  # whether some result is no longer PyTorch's own

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_half = isinstance(result, torch.Tensor) and result.dtype == torch.float16
        if not is_half or (fact := fact_of(op := operations.name_of(func))) is None:
            return result
        rounder = InnerRounder(fact, self._loses_precision)
        strict = with_inside(rounder, op, func, Arguments(tuple(args), kwargs or {}), result)
        self.has_changed |= strict is not result
        return strict
