"""One call of a unit, behind the Step protocol."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch

from tracer.backends.device.calls import Operands, UnitCall, as_numbers
from tracer.backends.torch.catalog import WRITTEN, Entry, results_of, written_slots
from tracer.backends.torch.emulation import Emulation, RoundedWeights, as_rounded, basis_of, site_of
from tracer.backends.torch.intercept import Call, numbered
from tracer.backends.torch.runner import reason
from tracer.backends.torch.state import lent, undone
from tracer.backends.torch.structure import (
    Arguments,
    is_plain,
    laid_out_like,
    map_tensors,
    to_array,
    to_tensor,
    version_of,
)
from tracer.core.errors import CannotRun
from tracer.core.long_logits import sampled
from tracer.core.protocols import Arrays, Point


def _cloned(_: str, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


class TorchStep:
    """Until `finish`, every run of the unit is on copies of whatever it would change."""

    def __init__(
        self, entry: Entry, call: Call, samples: tuple[int, ...], device: torch.device, weights: RoundedWeights
    ) -> None:
        self.unit, self.entry, self.call, self.samples = entry.unit, entry, call, samples
        self.device, self._weights = device, weights
        self._latest: tuple[tuple[Point, ...], Arrays] | None = None  # setups with one recipe ask for the same

    @contextmanager
    def trying(self) -> Iterator[Arguments]:
        entry, arguments = self.entry, self.call.arguments
        try:
            with undone(self.call.module, self.device) if entry.has_state else nullcontext():
                yield arguments.map(_cloned) if entry.writes_arguments else arguments
        except CannotRun:
            raise
        except Exception as error:
            raise CannotRun(f"{self.unit.name} fails with {reason(error)}") from None

    def results(self, result: Any, arguments: Arguments) -> dict[str, torch.Tensor]:
        found = results_of(result, arguments, written_slots(self.entry))
        return {slot: tensor for slot, tensor in found.items() if slot in self.entry.outputs}

    def taps(self, results: Mapping[str, torch.Tensor]) -> dict[str, np.ndarray]:
        # What is not new may be a view of a tensor that the model writes to later.
        return {
            self.entry.outputs[slot].name: to_array(tensor if self.entry.is_pure else tensor.clone())
            for slot, tensor in results.items()
        }

    @cached_property
    def _results(self) -> dict[str, torch.Tensor]:
        with self.trying() as arguments:
            return self.results(arguments.give_to(self.call.function), arguments)

    def run_once(self) -> torch.Tensor:
        """For a pure unit: the result that the module goes on with, which is the step's too and must not change yet."""
        result = self.call.run()
        self._results = {"": result.detach()}
        return result

    @cached_property
    def outputs(self) -> Arrays:
        return self.taps(self._results)

    @cached_property
    def inputs(self) -> Arrays:
        arrays: dict[str, np.ndarray] = {}
        for slot, tensor in self.call.arguments.tensors().items():
            if (source := self.entry.inputs.get(slot)) is not None and source.kind == "tap":
                names = (numbered(source.name, count) for count in range(1, len(arrays) + 2))
                arrays[next(name for name in names if name not in arrays)] = to_array(tensor.clone())
        return arrays

    def _run(self, emulation: Emulation) -> dict[str, torch.Tensor]:
        if emulation.is_at_outputs:
            results = self._results
        else:
            with self.trying() as arguments:
                results = self.results(*emulation.run(self.call.function, arguments))
        return {slot: emulation.at(None, "out")(slot, tensor) for slot, tensor in results.items()}

    def emulate(self, points: Sequence[Point]) -> Arrays:
        if points and (self._latest is None or self._latest[0] != tuple(points)):
            self._latest = tuple(points), self.taps(self._run(Emulation(self.entry, points, self._weights)))
        return self._latest[1] if points and self._latest else self.outputs

    def _reaching(self, point: Point) -> torch.Tensor:
        site = site_of(self.entry, point)
        if site is not None and site.operation is None and site.side == "in":
            seen = self.call.arguments.tensors().get(site.slot)
        else:
            parameters = {} if self.call.module is None else dict(self.call.module.named_parameters(self.call.path))
            is_inside = len(self.entry.operations) > 1 or (site is not None and site.side == "product")
            if (seen := parameters.get(point.tensor)) is None or is_inside:
                emulation = Emulation(self.entry, (), self._weights, site)
                self._run(emulation)
                seen = emulation.seen
        if seen is None:
            raise CannotRun(f"{point.tensor!r} is not there on these samples")
        return basis_of(point).into(seen.detach())

    def exact(self, point: Point) -> np.ndarray:
        return sampled(to_array(self._reaching(point)))

    def rounded(self, point: Point) -> np.ndarray:
        return sampled(to_array(as_rounded(point, self._reaching(point), self._weights)))

    def finish(self, replacements: Arrays) -> Any:
        """What the module goes on with: the unit's real result, with these taps in place of its own."""
        own = vars(self).get("outputs", {})
        changed = {
            slot: to_tensor(replacements[tap.name], self.device)
            for slot, tap in self.entry.outputs.items()
            if tap.name in replacements and replacements[tap.name] is not own.get(tap.name)
        }
        if self.entry.is_pure and changed and self.entry.is_contiguous:
            return changed[""]
        result = self._results[""].clone() if self.entry.is_pure and "_results" in vars(self) else self.call.run()
        given = self.call.arguments.tensors() if self.entry.writes_arguments else {}
        for slot, values in changed.items():
            if slot.startswith(WRITTEN):
                given[slot.removeprefix(WRITTEN)].copy_(values)

        def replaced(slot: str, tensor: torch.Tensor) -> torch.Tensor:
            if slot not in changed:
                return tensor
            if changed[slot].shape == tensor.shape and any(tensor is argument for argument in given.values()):
                return tensor.copy_(changed[slot])
            return laid_out_like(tensor, changed[slot])

        return map_tensors(result, replaced) if changed else result

    def hand_to(self, callback: Callable[..., Any]) -> Arrays | None:
        call = self.call
        with lent(call.module, self.device):
            arguments = call.arguments.map(_cloned)
            unit = UnitCall(self.unit.name, self.unit.op, call.function, module=call.module)
            result = callback(unit, *arguments.args, **arguments.kwargs)
        if result is NotImplemented:
            return None
        if result is None and not any(map(version_of, arguments.tensors().values())):
            return {}  # it wrote to none of its arguments either
        if not isinstance(result, torch.Tensor | tuple | list | Mapping) and hasattr(result, "__array__"):
            result = to_tensor(as_numbers(result), self.device)
        elif type(result) in (tuple, list) and any(isinstance(item, np.ndarray) for item in result):
            result = [to_tensor(as_numbers(x), self.device) if isinstance(x, np.ndarray) else x for x in result]
        results = results_of(result, arguments, written_slots(self.entry))
        if results.keys().isdisjoint(self.entry.outputs):  # a bare tensor for a tuple, or the other way round
            results = dict(zip(self.entry.outputs, results.values(), strict=False))
        # A device may use its buffers again.
        return self.taps({slot: tensor.clone() for slot, tensor in results.items() if slot in self.entry.outputs})

    def operands(self) -> Operands:
        call = self.call
        tensors = {slot: tensor for slot, tensor in call.arguments.tensors().items() if is_plain(tensor)}
        weights = {} if call.module is None else dict((*call.module.named_parameters(), *call.module.named_buffers()))
        settings = {
            name: value
            for name, value in (
                *call.arguments.by_slot().items(),
                *({} if call.module is None else vars(call.module)).items(),
            )
            if not name.startswith("_") and name != "training"
        }
        return Operands(
            {slot: to_array(tensor) for slot, tensor in tensors.items()},
            {name: to_array(tensor) for name, tensor in weights.items() if is_plain(tensor)},
            settings,
        )
