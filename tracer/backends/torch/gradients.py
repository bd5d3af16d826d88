"""One backward pass, which hands over each tap's gradient as it goes by and keeps none."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from tracer.backends.torch.binding import outputs_of
from tracer.backends.torch.catalog import Catalog, Entry
from tracer.backends.torch.deferred import Deferred
from tracer.backends.torch.intercept import Call
from tracer.backends.torch.runner import Runner, outside_model, reason
from tracer.backends.torch.steps import TorchStep
from tracer.backends.torch.structure import is_float, map_tensors, tensors_in, to_array
from tracer.core.errors import CannotRun
from tracer.core.long_logits import LongLogits, at_positions, pieces_of
from tracer.core.protocols import Arrays, Batch, Receiver, Step


class BackwardPass:
    def __init__(self, runner: Runner, catalog: Catalog, step_of: Callable[[Entry, Call], TorchStep]) -> None:
        self._runner, self._catalog, self._step_of = runner, catalog, step_of
        # It is added to each tap, so that the gradient goes back as far as the first.
        self._zero = torch.zeros((), device=runner.device, requires_grad=True)
        self._waiting: dict[str, tuple[Receiver, torch.Size]] = {}  # by tap
        self._deferred: dict[str, tuple[Receiver, Deferred]] = {}

    def run(
        self,
        batch: Batch,
        units: Collection[str],
        watch: Callable[[Step], Receiver],
        at_outputs: Callable[[Arrays], Arrays],
    ) -> None:
        handle = partial(self._unit, units, watch)
        outputs = outputs_of(self._runner.run(self._runner.arguments(batch), handle, with_gradients=True))
        seeds = at_outputs({name: to_array(tensor) for name, tensor in outputs.items()})
        try:
            self._backward(outputs, seeds)
        except RuntimeError as error:
            raise CannotRun(f"the backward pass fails with {reason(error)}") from None
        for tap, (receive, shape) in self._waiting.items():  # No output depends on them.
            receive(tap, np.zeros(shape, np.float32))

    def _backward(self, outputs: Mapping[str, torch.Tensor], seeds: Arrays) -> None:
        ends, starts = [], []
        for end, seed in ((outputs[name], seed) for name, seed in seeds.items()):
            if isinstance(end, Deferred):
                ends.append(end.source)
                starts.append(torch.cat([_gradient(end, seed, 0, piece) for piece in pieces_of(end.shape)], 1))
                self._hand_over_logits(end, seed)
            else:
                ends.append(end)
                starts.append(torch.from_numpy(seed).to(self._runner.device))
        torch.autograd.grad(ends, self._zero, starts, allow_unused=True)

    def _hand_over_logits(self, end: Deferred, seed: np.ndarray) -> None:
        """The taps from the head on get gradients that are computed as they are read."""
        for tap, (receive, tensor) in self._deferred.items():
            if tensor.source is end.source and tensor.steps == end.steps[: len(tensor.steps)]:
                at = partial(_gradient, end, seed, len(tensor.steps))
                receive(tap, LongLogits(tuple(tensor.shape), lambda places, at=at: to_array(at(places))).as_array())  # type: ignore[misc]

    def _unit(self, units: Collection[str], watch: Callable[[Step], Receiver], call: Call) -> Any:
        entry = self._catalog.entries.get(call.key)
        if entry is None or entry.unit.name not in units:
            return call.run()
        step = self._step_of(entry, call)
        result = step.run_once() if entry.is_pure else None
        with torch.no_grad():
            receive = outside_model(watch, step)
        result = call.run() if result is None else result
        if isinstance(result, Deferred) and "" in entry.outputs:
            self._deferred[entry.outputs[""].name] = receive, result
            return result
        has_weight = any(source.kind == "weight" for one in entry.operations for source, _ in one.operands.values())
        if entry.writes_arguments or not (has_weight or any(one.requires_grad for one in tensors_in(result).values())):
            return result  # such as counts, which go on to be indices
        return map_tensors(result, partial(self._tapped, entry, receive))

    def _tapped(self, entry: Entry, receive: Receiver, slot: str, tensor: torch.Tensor) -> torch.Tensor:
        if slot not in entry.outputs or not is_float(tensor):
            return tensor
        tap = entry.outputs[slot].name
        self._waiting[tap] = receive, tensor.shape
        tensor = tensor if entry.is_pure and tensor.requires_grad and tensor._base is None else tensor + self._zero
        tensor.register_hook(partial(self._arrived, tap))
        return tensor

    def _arrived(self, tap: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self._waiting.pop(tap)[0](tap, to_array(gradient))


def _gradient(end: Deferred, seed: np.ndarray, steps: int, positions: np.ndarray) -> torch.Tensor:
    return end.gradient(steps, positions, torch.from_numpy(at_positions(seed, positions)).to(end.device))
