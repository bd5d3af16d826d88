"""An FP32 PyTorch module behind the Model protocol."""

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from tracer.analysis.shape_probe import ShapeProbe
from tracer.backends.torch.binding import output_arrays, outputs_of
from tracer.backends.torch.catalog import Catalog, Entry, Explorer, TensorSource
from tracer.backends.torch.emulation import RoundedWeights
from tracer.backends.torch.intercept import Call, Handler
from tracer.backends.torch.kernels import watching_products
from tracer.backends.torch.loading import LoadedModule
from tracer.backends.torch.pretrained import is_pretrained
from tracer.backends.torch.runner import Runner, outside_model, reason
from tracer.backends.torch.steps import TorchStep
from tracer.backends.torch.structure import is_float, map_tensors, tensors_in, to_array, version_of
from tracer.core.errors import CannotRun, InputError, unusable_data
from tracer.core.protocols import Arrays, Batch, Change, Data, Differentiable, Point, Step

MAX_UNITS = 200_000
_PREFIX_BYTES = 2 * 2**30


class TorchModel(Differentiable):
    thread_safe = False
    can_rerun = True

    def __init__(self, source: LoadedModule, runner: Runner, data: Data, batch_size: int | None = None) -> None:
        """Runs the data once, since other samples may take other branches of the code."""
        first = data.load(data.split([0], 1)[0])
        self.source, self.runner = source, runner
        self.catalog = Catalog()
        self.probes: list[tuple[int, ...]] = []  # batches that together reach every unit
        # By functional unit and slot: the Python floats that it gets on the first sample.
        self.numbers: dict[Hashable, dict[str, float]] = {}
        self._parameters = dict(source.module.named_parameters())
        self._weights = RoundedWeights()
        self._overwritten: set[Hashable] = set()  # units whose result the model writes to later
        shape_probe = ShapeProbe(len(first.samples), self._explore(first))
        settled: set[bool | None] = set()
        for samples in data.split(range(len(data)), batch_size or shape_probe.batch_size):
            if samples != first.samples and (plain := self._is_unpadded(batch := data.load(samples))) not in settled:
                known = len(self.probes)
                self._explore(batch)
                if plain is not None and len(self.probes) == known and self._reads_all_weights():
                    settled.add(plain)
        self.units = [entry.unit for entry in self.catalog]
        if not self.units:
            raise InputError(f"The model ({source.label}) computes nothing in floating point. Check model and data.")

    def _is_unpadded(self, batch: Batch) -> bool | None:
        """For text in a transformers model, whose code branches only on padding and on experts. Otherwise None."""
        is_text = "input_ids" in batch.feed and batch.feed.keys() <= {"input_ids", "attention_mask"}
        if not is_text or not is_pretrained(self.source.module):
            return None
        return bool(np.all(batch.feed.get("attention_mask", True)))

    def _reads_all_weights(self) -> bool:
        operations = (operation for entry in self.catalog for operation in entry.operations)
        read = {source.name for operation in operations for source, _ in operation.operands.values()}
        return read >= self._parameters.keys() and all(weight.ndim < 3 for weight in self._parameters.values())

    def _explore(self, batch: Batch) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of the results."""
        explorer = Explorer(self.catalog, self.source.module, self.source.device)
        arguments = self.runner.arguments(batch)
        for name, tensor in zip(self.runner.binding.names, arguments.by_slot().values(), strict=True):
            explorer.sources[tensor] = TensorSource(name, "tap", is_float(tensor))
        shapes: dict[str, tuple[int, ...]] = {}

        def explored(call: Call) -> Any:
            if len(self.catalog.order) >= MAX_UNITS:
                raise RuntimeError(f"it has over {MAX_UNITS:,} units, which is the limit; trace one step of its loop")
            result = explorer.unit(call)
            if not self.probes and call.module is None:
                self.numbers[call.key] = {s: one for s, one in call.arguments.by_slot().items() if type(one) is float}
            shapes[call.name] = (sum(math.prod(tensor.shape) for tensor in tensors_in(result, False).values()),)
            return result

        try:
            with watching_products(explorer.products):
                outputs = outputs_of(self.runner.run(arguments, explored, explorer.pass_on))
        except CannotRun as error:
            raise unusable_data(batch.origins or batch.samples, error) from None
        explorer.note_unseen("")
        if not outputs:
            raise InputError(f"The model ({self.source.label}) returns no tensor. Make its forward return some.")
        self.catalog.outputs |= {name: explorer.sources[t].name for name, t in outputs.items() if t in explorer.sources}
        if explorer.found_new:
            self.probes.append(batch.samples)
        return shapes

    def weights_of(self, entry: Entry) -> dict[str, np.ndarray]:
        """A unit's weight matrices and kernels by name, output channels first. Computed ones have no values."""
        found = {}
        for operation in entry.operations:
            for slot, (source, rank) in operation.operands.items():
                if source.kind == "weight" and rank > 1:
                    weight, product = self._parameters.get(source.name), operation.product
                    array = np.empty((0, 0)) if weight is None else to_array(weight)
                    axis = product.channel_axis if product and slot == product.w and array.ndim == rank else 0
                    found[source.name] = np.moveaxis(array, axis, 0)
        return found

    def _run(self, batch: Batch, run_unit: Callable[[Entry, Call], Any]) -> Arrays:
        def handle(call: Call) -> Any:
            entry = self.catalog.entries.get(call.key)
            return call.run() if entry is None else run_unit(entry, call)

        return output_arrays(self.runner.run(self.runner.arguments(batch), handle))

    def emulation(self, points: Mapping[str, Sequence[Point]]) -> Handler:
        """Returns a handler that rounds these points, for runs that keep no taps."""

        def handle(call: Call) -> Any:
            entry = self.catalog.entries.get(call.key)
            if entry is None or not (own := points.get(entry.unit.name)):
                return call.run()
            return self._replacing(Batch((), {}), entry, call, lambda step: step.emulate(own))

        return handle

    def _replacing(self, batch: Batch, entry: Entry, call: Call, change: Callable[[Step], Arrays | None]) -> Any:
        step = TorchStep(entry, call, batch.samples, self.source.device, self._weights)
        return step.finish(outside_model(change, step) or {})

    def golden(self, batch: Batch, visit: Callable[[Step], None]) -> Arrays:
        return self._run(batch, lambda entry, call: self._replacing(batch, entry, call, visit))

    def gradients(self, batch: Batch, units: Collection[str], at_outputs: Callable[[Arrays], Arrays]) -> Arrays:
        zeros: dict[str, torch.Tensor] = {}  # one is added to each tap, and gets its gradient

        def tapped(entry: Entry, slot: str, tensor: torch.Tensor) -> torch.Tensor:
            if slot not in entry.outputs or not is_float(tensor):
                return tensor
            zeros[entry.outputs[slot].name] = zero = tensor.new_zeros(()).expand(tensor.shape).requires_grad_()
            return tensor + zero

        def handle(call: Call) -> Any:
            entry, result = self.catalog.entries.get(call.key), call.run()
            if entry is None or entry.unit.name not in units or entry.writes_arguments:
                return result
            has_weight = any(source.kind == "weight" for one in entry.operations for source, _ in one.operands.values())
            if not has_weight and not any(tensor.requires_grad for tensor in tensors_in(result).values()):
                return result  # such as counts, which go on to be indices
            return map_tensors(result, partial(tapped, entry))

        outputs = outputs_of(self.runner.run(self.runner.arguments(batch), handle, with_gradients=True))
        seeds = at_outputs({name: to_array(tensor) for name, tensor in outputs.items()})
        starts = [torch.from_numpy(seed).to(self.source.device) for seed in seeds.values()]
        try:
            ends = [outputs[name] for name in seeds]
            found = torch.autograd.grad(ends, list(zeros.values()), starts, materialize_grads=True)
        except RuntimeError as error:
            raise CannotRun(f"the backward pass fails with {reason(error)}") from None
        return dict(zip(zeros, map(to_array, found), strict=True))

    def resume(self, batch: Batch, changes: Sequence[Change]) -> Iterator[Arrays | CannotRun]:
        prefix = _Prefix(self._overwritten)
        for change in changes:
            try:
                yield self._changed(batch, change, prefix)
            except CannotRun as error:
                yield error

    def _changed(self, batch: Batch, change: Change, prefix: "_Prefix") -> Arrays:
        """Python cannot be entered halfway, so `forward` starts again, and the golden results come from memory."""
        is_golden = True

        def changed(step: Step) -> Arrays:
            nonlocal is_golden
            outputs = change[step.unit.name](step)
            is_golden = is_golden and not outputs
            return outputs

        def run_unit(entry: Entry, call: Call) -> Any:
            if entry.unit.name in change:
                return self._replacing(batch, entry, call, changed)
            return prefix.result(call) if is_golden and entry.is_pure else call.run()

        return self._run(batch, run_unit)

    def follow(self, batch: Batch, run_unit: Callable[[Step], Arrays]) -> "FinishedRun":
        taps: dict[str, Arrays | CannotRun] = {}

        def recorded(step: Step) -> Arrays:
            try:
                outputs = taps[step.unit.name] = run_unit(step)
            except CannotRun as error:
                taps[step.unit.name] = CannotRun(str(error))  # without the frames that hold its tensors
                return {}
            return outputs

        try:
            return FinishedRun(
                taps, self._run(batch, lambda entry, call: self._replacing(batch, entry, call, recorded))
            )
        except CannotRun as error:
            return FinishedRun(taps, CannotRun(f"free-running, {error}"))


class _Prefix:
    """The golden results of one batch."""

    def __init__(self, overwritten: set[Hashable]) -> None:
        self._overwritten = overwritten
        self._results: dict[Hashable, tuple[torch.Tensor, int | None]] = {}
        self._room = _PREFIX_BYTES

    def result(self, call: Call) -> torch.Tensor:
        tensor, version = self._results.get(call.key, (None, 0))
        if tensor is not None and version_of(tensor) != version:
            self._overwritten.add(call.key)
            self._room += tensor.nbytes
            tensor = None
        if tensor is None:
            tensor = call.run()
            if tensor.nbytes > self._room:
                return tensor
            self._room -= tensor.nbytes
            self._results[call.key] = tensor, version_of(tensor)
        return tensor.clone() if call.key in self._overwritten or tensor.is_inference() else tensor


class FinishedRun:
    """A free run that has ended before the golden one starts."""

    def __init__(self, taps: Mapping[str, Arrays | CannotRun], outputs: Arrays | CannotRun) -> None:
        self._taps, self._outputs = dict(taps), outputs

    def taps(self, step: Step) -> Arrays:
        lost = self._outputs if isinstance(self._outputs, CannotRun) else None
        taps = self._taps.pop(step.unit.name, lost or CannotRun("free-running, the target took another branch"))
        if isinstance(taps, CannotRun):
            raise CannotRun(str(taps))
        return taps

    def outputs(self) -> Arrays:
        if isinstance(self._outputs, CannotRun):
            raise self._outputs
        return self._outputs
