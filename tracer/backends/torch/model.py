"""An FP32 PyTorch module behind the Model protocol."""

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tracer.analysis.shape_probe import ShapeProbe
from tracer.backends.torch.binding import output_arrays, outputs_of
from tracer.backends.torch.catalog import Catalog, Entry, Explorer, TensorSource
from tracer.backends.torch.emulation import RoundedWeights
from tracer.backends.torch.gradients import BackwardPass
from tracer.backends.torch.intercept import Call, Handler
from tracer.backends.torch.kernels import watching_products
from tracer.backends.torch.loading import LoadedModule
from tracer.backends.torch.long_windows import has_long_logits
from tracer.backends.torch.prefix import BlockResults, UnitResults
from tracer.backends.torch.pretrained import is_plain_text, is_pretrained
from tracer.backends.torch.runner import Runner, outside_model
from tracer.backends.torch.steps import TorchStep
from tracer.backends.torch.structure import is_float, tensors_in, to_array
from tracer.core.errors import CannotRun, InputError, unusable_data
from tracer.core.long_logits import LongLogits
from tracer.core.protocols import Arrays, Batch, Change, Data, Differentiable, Point, Receiver, Skipping, Step
from tracer.core.spool import Spool, Spooled

MAX_UNITS = 200_000


class _Visited(Exception):
    """Every unit that was asked for has been seen."""


class TorchModel(Differentiable, Skipping):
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
        self._has_deferred = False  # whether a run has shown that the logits of a long batch stay deferred
        self._overwritten: set[Hashable] = set()  # units whose result the model writes to later
        shape_probe = ShapeProbe(len(first.samples), self._explore(first))
        settled = {self._is_unpadded(first)} - {None} if self._reads_all_weights() else set()
        for samples in data.split(range(len(data)), batch_size or shape_probe.batch_size):
            if samples != first.samples and (plain := self._is_unpadded(batch := data.load(samples))) not in settled:
                known = len(self.probes)
                self._explore(batch)
                if plain is not None and len(self.probes) == known and self._reads_all_weights():
                    settled.add(plain)
        self.units = [entry.unit for entry in self.catalog]
        if not self.units:
            raise InputError(f"The model ({source.label}) computes nothing in floating point. Check model and data.")
        self._blocks = BlockResults(runner.layout, self.catalog)

    def _is_unpadded(self, batch: Batch) -> bool | None:
        """For text in a transformers model, whose code branches only on padding and on experts. Otherwise None."""
        if not is_plain_text(batch.feed) or not is_pretrained(self.source.module):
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

    def _run(self, batch: Batch, run_unit: Callable[[Entry, Call], Any], golden_blocks: Collection[str] = ()) -> Arrays:
        def handle(call: Call) -> Any:
            entry = self.catalog.entries.get(call.key)
            return call.run() if entry is None else run_unit(entry, call)

        with self._blocks.standing_in(batch, golden_blocks) as known:
            try:
                return output_arrays(self.runner.run(self.runner.arguments(batch), handle, known=known))
            except _Visited:
                return {}

    def emulation(self, points: Mapping[str, Sequence[Point]]) -> Handler:
        """Returns a handler that rounds these points, for runs that keep no taps."""

        def handle(call: Call) -> Any:
            entry = self.catalog.entries.get(call.key)
            if entry is None or not (own := points.get(entry.unit.name)):
                return call.run()
            return self._replacing(Batch((), {}), entry, call, lambda step: step.emulate(own))

        return handle

    def _step(self, batch: Batch, entry: Entry, call: Call) -> TorchStep:
        return TorchStep(entry, call, batch.samples, self.source.device, self._weights)

    def _replacing(self, batch: Batch, entry: Entry, call: Call, change: Callable[[Step], Arrays | None]) -> Any:
        step = self._step(batch, entry, call)
        return step.finish(outside_model(change, step) or {})

    def golden(self, batch: Batch, visit: Callable[[Step], None]) -> Arrays:
        return self._run(batch, lambda entry, call: self._replacing(batch, entry, call, visit))

    def visit(self, batch: Batch, units: Collection[str], visit: Callable[[Step], None]) -> None:
        left = set(units)

        def visited(step: Step) -> None:
            visit(step)
            left.discard(step.unit.name)
            if not left:
                raise _Visited

        def run_unit(entry: Entry, call: Call) -> Any:
            return self._replacing(batch, entry, call, visited) if entry.unit.name in left else call.run()

        if left:
            self._run(batch, run_unit, self._blocks.without(units))

    def gradients(
        self,
        batch: Batch,
        units: Collection[str],
        watch: Callable[[Step], Receiver],
        at_outputs: Callable[[Arrays], Arrays],
    ) -> None:
        if not self._has_deferred and has_long_logits(self.runner.deferred_width, self.runner.arguments(batch)):
            self._has_deferred = any(isinstance(one, LongLogits) for one in self._changed(batch, {}, None).values())
            if not self._has_deferred:  # Its own code makes them whole, which would cut the graph.
                self.runner.deferred_width = 0
        BackwardPass(self.runner, self.catalog, partial(self._step, batch)).run(batch, units, watch, at_outputs)

    def resume(self, batch: Batch, changes: Sequence[Change]) -> Iterator[Arrays | CannotRun]:
        # A single change has nothing to share its units' results with.
        results = UnitResults(self._overwritten) if len(changes) > 1 else None
        for change in changes:
            try:
                yield self._changed(batch, change, results)
            except CannotRun as error:
                yield error

    def _changed(self, batch: Batch, change: Change, results: UnitResults | None) -> Arrays:
        is_golden, ended = True, self._blocks.before(change)
        # A block's own result stands in for those of its units.
        passed = {entry.key for entry in self.catalog if self._blocks.block_of.get(entry.unit.name) in ended}

        def changed(step: Step) -> Arrays:
            nonlocal is_golden
            outputs = change[step.unit.name](step)
            is_golden = is_golden and not outputs
            return outputs

        def run_unit(entry: Entry, call: Call) -> Any:
            if entry.unit.name in change:
                return self._replacing(batch, entry, call, changed)
            is_kept = is_golden and entry.is_pure and entry.key not in passed
            return results.result(call) if results is not None and is_kept else call.run()

        if results is not None:
            results.forget(passed)
        return self._run(batch, run_unit, ended)

    def follow(self, batch: Batch, run_unit: Callable[[Step], Arrays]) -> "FinishedRun":
        run = FinishedRun()

        def recorded(step: Step) -> Arrays:
            try:
                outputs = run_unit(step)
            except CannotRun as error:
                run.add(step.unit.name, CannotRun(str(error)))  # without the frames that hold its tensors
                return {}
            run.add(step.unit.name, outputs)
            return outputs

        try:
            return run.ended(self._run(batch, lambda entry, call: self._replacing(batch, entry, call, recorded)))
        except CannotRun as error:
            return run.ended(CannotRun(f"free-running, {error}"))


class FinishedRun:
    """A free run that ends before the golden one starts. Its taps wait in a spool."""

    def __init__(self) -> None:
        self._spool, self._taps = Spool(), dict[str, Mapping[str, Spooled] | CannotRun]()
        self._outputs: Arrays | CannotRun = {}

    def add(self, unit: str, taps: Arrays | CannotRun) -> None:
        if isinstance(taps, CannotRun):
            self._taps[unit] = taps
        else:
            self._taps[unit] = {name: self._spool.keep(one) for name, one in taps.items()}

    def ended(self, outputs: Arrays | CannotRun) -> "FinishedRun":
        self._outputs = outputs
        return self

    def taps(self, step: Step) -> Arrays:
        lost = self._outputs if isinstance(self._outputs, CannotRun) else None
        taps = self._taps.pop(step.unit.name, lost or CannotRun("free-running, the target took another branch"))
        if isinstance(taps, CannotRun):
            raise CannotRun(str(taps))
        return {name: read() for name, read in taps.items()}

    def outputs(self) -> Arrays:
        if isinstance(self._outputs, CannotRun):
            raise self._outputs
        return self._outputs
