"""Runs one unit in FP32 with roundings around and between its operations."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from emulators.inner_values import InnerRounder
from emulators.rounder import Rounder
from emulators.summing import Summing
from tracer.backends.torch import operations
from tracer.backends.torch.basis import Basis
from tracer.backends.torch.catalog import Entry, operation_results
from tracer.backends.torch.inner import inner_extremes, with_inside
from tracer.backends.torch.intercept import Call, run_operations
from tracer.backends.torch.kernels import SUMMED_AXES, Kernel, round_rows, run_products
from tracer.backends.torch.points import Site, TorchPoint
from tracer.backends.torch.rounding import DTYPE_OF_ROUNDER, round_tensor
from tracer.backends.torch.spooling import mapped
from tracer.backends.torch.structure import Arguments, laid_out_like, map_tensors, to_array, to_tensor
from tracer.core.protocols import Point

_CACHE_BYTES = 768 * 2**20


class RoundedWeights:
    """Keeps rounded parameters until it is full."""

    def __init__(self) -> None:
        self._tensors: dict[tuple[str, Rounder], torch.Tensor] = {}
        self._room = _CACHE_BYTES

    def get(self, point: Point, weight: torch.Tensor) -> torch.Tensor:
        key = point.tensor, point.rounder
        if (rounded := self._tensors.get(key)) is None:
            rounded = round_tensor(weight.detach(), point.rounder, False)
            is_cast = point.rounder in DTYPE_OF_ROUNDER  # which is as quick as a copy
            if rounded.nbytes <= self._room and not is_cast:
                rounded = self._tensors[key] = mapped(rounded)
                self._room -= rounded.nbytes
        return rounded


def site_of(entry: Entry, point: Point) -> Site | None:
    """A plain point lies on an output, or is an accumulator for all of the unit's MatMuls and Convs."""
    if isinstance(point, TorchPoint):
        return point.site
    return next((Site(None, "out", slot) for slot, tap in entry.outputs.items() if tap.name == point.tensor), None)


def basis_of(point: Point) -> Basis:
    return point.basis if isinstance(point, TorchPoint) else Basis()


def at_point(point: Point, tensor: torch.Tensor, weights: RoundedWeights) -> torch.Tensor:
    basis = basis_of(point)
    return basis.back(as_rounded(point, basis.into(tensor), weights))


def as_rounded(point: Point, tensor: torch.Tensor, weights: RoundedWeights) -> torch.Tensor:
    """Both are in the point's basis."""
    if point.stored is not None:
        return laid_out_like(tensor, to_tensor(point.stored(), tensor.device))
    if isinstance(point, TorchPoint) and point.own is not None:
        return point.own(tensor)
    if isinstance(tensor, nn.Parameter):
        return weights.get(point, tensor)
    return round_tensor(tensor, point.rounder, isinstance(point, TorchPoint) and point.spares_masks)


class Emulation:
    def __init__(self, entry: Entry, points: Sequence[Point], weights: RoundedWeights, spied: Site | None = None):
        self._weights, self._spied = weights, spied
        self.seen: torch.Tensor | None = None  # what reached the spied site
        self._points: dict[Site | None, list[Point]] = defaultdict(list)
        self._sums: dict[Hashable, Summing] = {}
        self._insides: dict[Hashable, InnerRounder] = {}
        for point in points:
            site = site_of(entry, point)
            if isinstance(point.rounder, InnerRounder) and site is not None:
                self._insides[site.operation] = point.rounder
            elif isinstance(point.rounder, Summing):
                self._sums[site.operation if site else None] = point.rounder
            else:
                self._points[site].append(point)
        sites = [site for site in (*self._points, spied) if site is not None]
        self._opens_unit = bool(self._sums or self._insides) or any(site.operation is not None for site in sites)
        self._opened = {site.operation for site in sites if site.side == "product"}
        self._opened |= {one.key for one in entry.operations if one.inner and self._sums.keys() & {one.key, None}}
        self.is_at_outputs = not self._opens_unit and all(site.side == "out" for site in sites)

    def at(self, operation: Hashable, side: Any) -> Callable[[str, torch.Tensor], torch.Tensor]:
        def rounded(slot: str, tensor: torch.Tensor) -> torch.Tensor:
            site = Site(operation, side, slot)
            if site == self._spied:
                self.seen = tensor.detach().clone()
            for point in self._points.get(site, ()):
                tensor = at_point(point, tensor, self._weights)
            return tensor

        return rounded

    def run(self, function: Callable[..., Any], arguments: Arguments) -> tuple[Any, Arguments]:
        """The result before the points on the unit's outputs, and the arguments as the unit left them."""
        arguments = arguments.map(self.at(None, "in"))
        if not self._opens_unit:
            return arguments.give_to(function), arguments
        return run_operations(function, arguments, self._operation), arguments

    def _operation(self, call: Call) -> Any:
        round_operand = self.at(call.key, "in")

        def round_number(slot: str, value: Any) -> Any:
            is_watched = (site := Site(call.key, "in", slot)) in self._points or site == self._spied
            return round_operand(slot, torch.tensor(value)).item() if is_watched and isinstance(value, float) else value

        arguments = call.arguments.map(round_operand).map_values(round_number)
        slot = operations.overwritten_slot(call.function, arguments)
        summing = self._sums.get(call.key, self._sums.get(None))
        product = operations.product_of(call.op, arguments) if summing and slot is None else None
        if summing is not None and product is not None:
            result = self._product(call, arguments, product, summing)
        elif call.key in self._opened:
            result = run_products(call.function, arguments, partial(self._kernel, call, summing))
        else:
            result = arguments.give_to(call.function)
        if call.key in self._insides:
            result = with_inside(self._insides[call.key], call.op, call.function, arguments, result)
        if self._spied == Site(call.key, "inside", ""):
            self.seen = inner_extremes(call.op, call.function, arguments, result)
        round_result = self.at(call.key, "out")
        if slot is None:
            return map_tensors(result, round_result)
        # The caller looks for the result in its own tensor.
        own, written = call.arguments.by_slot()[slot], arguments.by_slot()[slot]
        own.copy_(round_result(next(iter(operation_results(call, None if result is None else own))), written))
        return None if result is None else own

    def _kernel(self, call: Call, summing: Summing | None, kernel: Kernel, origins: Mapping[str, str]) -> Any:
        """One of the products inside a call."""
        if not kernel.can_be_rounded:
            return kernel.run()
        axes, round_operand = SUMMED_AXES[kernel.name], self.at(call.key, "product")

        def rounded(slot: str, tensor: torch.Tensor) -> torch.Tensor:
            return round_rows(tensor, axes[slot], partial(round_operand, origins[slot])) if slot in axes else tensor

        arguments = kernel.arguments.map(rounded)
        is_in_place = operations.overwritten_slot(kernel.function, arguments) is not None
        if summing is None or is_in_place or (product := operations.product_of(kernel.name, arguments)) is None:
            return arguments.give_to(kernel.function)
        return self._product(
            Call(kernel.name, "", kernel.name, kernel.function, arguments), arguments, product, summing
        )

    def _product(
        self, call: Call, arguments: Arguments, product: operations.ProductCall, summing: Summing
    ) -> torch.Tensor:
        given = arguments.by_slot()
        x, w = given[product.x], given[product.w]
        if x.dtype != torch.float32:
            return arguments.give_to(call.function)
        no_bias = {} if product.bias is None else {product.bias: torch.zeros_like(given[product.bias])}

        def run(changes: dict[str, torch.Tensor]) -> torch.Tensor:
            return arguments.map_values(changes.get).give_to(call.function)

        def linear(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            return to_array(
                run({product.x: to_tensor(left, x.device), product.w: to_tensor(right, x.device)} | no_bias)
            )

        formats = [self._points.get(Site(call.key, "in", slot)) for slot in (product.x, product.w)]
        x_format, w_format = (points[-1].rounder if points else None for points in formats)
        total = summing.product(linear, to_array(x), to_array(w), product.reduction, (x_format, w_format))
        result = to_tensor(total, x.device)
        # With a weight of zeros, the kernel itself lays the bias out.
        return result + run({product.w: torch.zeros_like(w)}) if no_bias else result
