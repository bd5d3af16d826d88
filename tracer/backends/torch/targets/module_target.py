"""A module that has the model's paths, behind the Target protocol: a cast of it, or a user's quantized form."""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from tracer.analysis.risks import some_of
from tracer.backends.device.masks import with_golden_masks
from tracer.backends.torch import operations
from tracer.backends.torch.binding import output_arrays
from tracer.backends.torch.catalog import Entry, operation_results, results_of, written_slots
from tracer.backends.torch.inner import StrictKernels, with_inner_points
from tracer.backends.torch.intercept import Call, run_operations
from tracer.backends.torch.loading import copy_of, is_compiled
from tracer.backends.torch.model import FinishedRun, TorchModel
from tracer.backends.torch.points import CastTypes, Site, lay_points
from tracer.backends.torch.rounding import ROUNDER_OF_DTYPE, is_mask_value, narrowed
from tracer.backends.torch.runner import Runner
from tracer.backends.torch.state import autocast_dtype, under_autocast, undone
from tracer.backends.torch.steps import TorchStep
from tracer.backends.torch.structure import Arguments, is_float, to_array
from tracer.backends.torch.targets.caches import finding_roundings
from tracer.backends.torch.targets.moved_scales import MovedScales
from tracer.backends.torch.targets.pairing import UnitPairing
from tracer.backends.torch.targets.stored_weights import StoredWeights, attention_points
from tracer.core.errors import CannotRun, Skipped
from tracer.core.long_logits import LongLogits
from tracer.core.protocols import Arrays, Batch, Data, FreeRun, Model, Origin, Point, Step, Target, Unit, UnitFacts
from tracer.core.protocols import Runner as BatchRunner

# They have a fused kernel, which they do not use while they are watched.
_SHY = (nn.MultiheadAttention, nn.TransformerEncoderLayer)
_REMEDIES = {
    ("unknown", "unread"): "Keep these layers in float, or quantize them with torchao, bitsandbytes or "
    "compressed-tensors, whose formats can be read.",
    ("runtime", "optimizer"): "Run the module without torch.compile, or with another backend, and report it.",
}
_AUTOCAST = Origin(
    "torch.autocast, which narrows the operands of a product even where the code has made them FP32 with .float()",
    {"": "Run this unit under torch.autocast(device_type, enabled=False), on FP32 inputs. A .float() alone is undone."},
    is_whole_unit=True,
)


class ModuleTarget(Target):
    runs_whole = True
    remedies = _REMEDIES

    def __init__(
        self,
        model: TorchModel,
        runner: Runner,
        data: Data,
        pairing: UnitPairing | None = None,
        weights: StoredWeights | None = None,
        rename: Callable[[Arrays], Arrays] = dict,
        deployed: Runner | None = None,
    ) -> None:
        """Without a `pairing` it is a cast of the model, so its code and weights are right. Raises CannotRun.

        The `deployed` runner gives the outputs, where the units are those of its twin.
        """
        self.deployed = deployed or runner
        self.module, self.has_graph = runner.layout.root, pairing is not None
        self._model, self._runner, self._rename = model, runner, rename
        self._pairing, self._weights = pairing or UnitPairing(), weights
        self._moved = weights.moved if weights else MovedScales()
        self._by_name = {entry.unit.name: entry for entry in model.catalog} if pairing else {}
        self._numbers: dict[Hashable, dict[str, float]] = {}  # that it gives each functional unit
        self._latest: tuple[Batch, Arrays] | None = None
        self._is_shy = is_compiled(self.module) or any(isinstance(part, _SHY) for part in self.module.modules())
        self._is_shy |= deployed is not None
        self.left_out: set[str] = set()  # units whose differences from the model cancel elsewhere
        self.types = CastTypes()
        for path, part in runner.layout.modules.items():
            own = (*part.named_parameters(path, recurse=False), *part.named_buffers(path, recurse=False))
            self.types.stored |= {name: tensor.dtype for name, tensor in own}
        with finding_roundings(model.catalog, runner.layout.modules if pairing else {}) as self._roundings:
            for samples in model.probes:
                runner.run(runner.arguments(data.load(samples)), self._probe, self._watch_masks)
        # A cast names no runtime, so it must hold on all that are known. A user's own module runs on PyTorch's kernels.
        has_half = any(torch.float16 in dtypes.values() for dtypes in self.types.dtypes.values())
        self.skips_roundings = has_half and not self.has_graph and runner.device.type == "cpu"

    def points(self) -> dict[str, list[Point]]:
        points = lay_points(self._model.catalog, None, self.types)
        unread = {unit.name for unit in self._model.units if unit.nodes[0] in self._pairing.unread}
        points = {unit: found for unit, found in points.items() if unit not in unread and unit not in self.left_out}
        for unit in self._roundings.keys() & points.keys():
            points[unit] += attention_points(self._by_name[unit], self._roundings[unit])
        if self.skips_roundings:
            points = with_inner_points(self._model.catalog, points)
        for name in points.keys() & {self._model.catalog.entries[key].unit.name for key in self.types.autocast_units}:
            points[name] = [replace(point, origin=_AUTOCAST) for point in points[name]]
        return self._weights.points(points) if self._weights else points

    @property
    def has_unread(self) -> bool:
        return bool(self._pairing.unread)

    def gaps(self) -> tuple[str, ...]:
        """What cannot be checked."""
        uncalled = [entry.unit.name for entry in self._model.catalog if entry.key not in self.types.dtypes]
        gaps = {
            "The target computes {} in some other way, so that is not checked.": uncalled if self.has_graph else [],
            "The format of {} cannot be read, so that is run but not emulated.": list(self._pairing.unread),
            "The weights of {} differ from the model's in ways that cancel, as after a rotation, so only the outputs "
            "check them.": [unit.name for unit in self._model.units if unit.name in self.left_out],
        }
        gaps["{} is quantized by hooks, which are not emulated. Give the saved checkpoint as the target."] = [
            path
            for path, part in self._runner.layout.modules.items()
            if "quantization_scheme" in vars(part) and not isinstance(part, nn.Linear | nn.Embedding)
        ]
        return tuple(text.format(some_of(names)) for text, names in gaps.items() if names)

    def _entry(self, call: Call) -> Entry | None:
        """Another class with the same paths calls its functions from other lines."""
        named = self._by_name.get(call.name)
        return self._model.catalog.entries.get(call.key, named if named and named.unit.op == call.op else None)

    def _watch_masks(self, _: str, function: Callable[..., Any], arguments: Arguments) -> Any:
        self._note_masks(arguments)
        return arguments.give_to(function)

    def _note_masks(self, arguments: Arguments) -> None:
        # A kept unit rightly asks for FP32's.
        if torch.finfo(torch.float32).min in filter(is_mask_value, arguments.by_slot().values()):
            self.types.adapts_masks &= "forward" in vars(self.module)

    def _probe(self, call: Call) -> Any:
        entry, device = self._entry(call), self._runner.device
        if entry is None:
            return call.run()
        dtypes, given = self.types.dtypes.setdefault(entry.key, {}), call.arguments.by_slot()
        self.types.dtype_arguments[entry.key] = {s: one for s, one in given.items() if isinstance(one, torch.dtype)}
        self.types.autocast[entry.key] = autocast_dtype(device)
        if self.has_graph and entry.key not in self._numbers and (ours := self._model.numbers.get(entry.key)):
            theirs = {s: given[s] for s in ours if isinstance(given.get(s), float) and not is_mask_value(given[s])}
            self._numbers[entry.key] = {s: number for s, number in theirs.items() if number != ours[s]}

        def note(operation: Hashable, side: Any, tensors: dict[str, torch.Tensor]) -> None:
            dtypes.update({Site(operation, side, slot): t.dtype for slot, t in tensors.items() if is_float(t)})

        def probed(inner: Call) -> Any:
            operands, autocast = inner.arguments.tensors(), autocast_dtype(device)
            note(inner.key, "in", operands)
            self._note_masks(inner.arguments)
            result = inner.run() if autocast else _quickly(inner)
            results = operation_results(inner, result)
            note(inner.key, "out", results)
            if "" in results:
                note(inner.key, "in", dict.fromkeys(operations.numbers_in(inner.op, inner.arguments), results[""]))
                if results[""].dtype == autocast:  # it has cast the operands, below where they are seen
                    note(inner.key, "in", {slot: results[""] for slot, one in operands.items() if is_float(one)})
                    if any(one.dtype == torch.float32 for one in operands.values()):
                        self.types.autocast_units.add(entry.key)
            return result

        note(None, "in", call.arguments.tensors())
        if call.module is not None and (call.path in self._pairing.quantized or call.path in self._pairing.unread):
            result = call.run()
        else:
            result = run_operations(call.function, call.arguments, probed, self._watch_masks)
        note(None, "out", results_of(result, call.arguments, written_slots(entry)))
        return result

    def run_unit(self, step: Step) -> Arrays:
        assert isinstance(step, TorchStep)
        key, types = step.entry.key, self.types
        if (dtypes := types.dtypes.get(key)) is None:
            raise Skipped("the target does not call it")
        if step.unit.name in self.left_out:
            raise Skipped("it cannot be compared by itself")
        usual = next(iter(dtypes.values()), torch.float32)

        def cast(slot: str, tensor: torch.Tensor) -> torch.Tensor:
            dtype = dtypes.get(Site(None, "in", slot), usual)
            if not tensor.is_floating_point():
                return tensor.clone()
            return narrowed(tensor, dtype, types.adapts_masks and is_float(tensor))

        def adapted(slot: str, value: Any) -> Any:
            if types.adapts_masks and is_mask_value(value):
                return torch.finfo(dtypes.get(Site(None, "out", ""), usual)).min
            return types.dtype_arguments[key].get(slot, value)

        leaf = None if step.call.module is None else self._runner.layout.modules[step.call.path]
        with under_autocast(step.device, types.autocast[key]) if self.has_graph else nullcontext():
            return self._run(step, leaf, lambda arguments: arguments.map(cast).map_values(adapted))

    def _run(self, step: TorchStep, leaf: nn.Module | None, prepare: Callable[[Arguments], Arguments]) -> Arrays:
        """On the model's inputs and at its scale, with the target's weights and constants."""
        name, numbers = step.unit.name, self._numbers.get(step.entry.key, {})
        operands = self._weights.operands(name) if self._weights and leaf is None else {}
        roundings = self._weights.roundings(name) if self._weights and leaf is None else {}
        roundings |= self._roundings.get(name, {})

        def rounded(slot: str, tensor: torch.Tensor) -> torch.Tensor:
            return roundings[slot](tensor) if slot in roundings else tensor

        def own(slot: str, tensor: torch.Tensor) -> torch.Tensor:
            if name in self._moved.inputs:
                return tensor * self._moved.inputs[name].to(tensor.device)
            return operands[slot](tensor) if slot in operands else tensor

        with step.trying(), undone(leaf, step.device) if step.entry.has_state else nullcontext():
            arguments = prepare(step.call.arguments.map(own).map_values(numbers.get))
            arguments = arguments.map(rounded) if roundings else arguments
            result = arguments.give_to(step.call.function if leaf is None else leaf.forward)
        return self.comparable(step, step.taps(step.results(result, arguments)))

    def run_as_written(self, step: Step) -> Arrays:
        assert isinstance(step, TorchStep)
        call = step.call
        if not self.has_graph:
            raise CannotRun("a cast has no graph of its own")
        if self.describe(step.unit).differences:
            return self.run_unit(step)
        if call.module is not None and call.path in self._pairing.quantized:
            return step.outputs  # its weight is the model's, quantized, and nothing else is written in it
        leaf = None if call.module is None else self._runner.layout.modules[call.path]
        if leaf is not None:
            is_rewritten = type(leaf) is not type(call.module) or "forward" in vars(leaf)
            if is_rewritten and any(operation.product for operation in step.entry.operations):
                raise CannotRun("its code is not the model's, and may round too")
            leaf = copy_of(leaf, lambda tensor: tensor.float() if is_float(tensor) else tensor.clone())
        return self._run(step, leaf, partial(Arguments.map, change=lambda _, tensor: tensor.clone()))

    def describe(self, unit: Unit) -> UnitFacts:
        if self._weights is None:
            return UnitFacts()
        facts, path = self._weights.facts(unit.name), unit.nodes[0]
        numbers = self._numbers.get(self._by_name[unit.name].key, {})
        others = [f"it passes {number:g} for the argument {slot}" for slot, number in numbers.items()]
        others += filter(None, [self._pairing.differences.get(path)])
        differences = (*facts.differences, *others)
        notes = (*facts.notes, *(f"In the target, {difference}." for difference in differences))
        return replace(facts, differences=differences, notes=notes, unread=self._pairing.unread.get(path))

    def comparable(self, step: Step, taps: Arrays) -> Arrays:
        if (factor := self._moved.outputs.get(step.unit.name)) is not None:
            return {name: value / factor.numpy() for name, value in taps.items()}
        return with_golden_masks(step, taps) if self.types.adapts_masks else taps

    def run_free(self, model: Model, batch: Batch) -> FreeRun:
        run = FinishedRun()

        def recorded(call: Call) -> Any:
            result = call.run()
            if (entry := self._entry(call)) is not None:
                results = results_of(result, call.arguments, written_slots(entry))
                taps = {tap.name: to_array(results[slot]) for slot, tap in entry.outputs.items() if slot in results}
                run.add(entry.unit.name, taps)
            return result

        try:
            with (kernels := StrictKernels()) if self.skips_roundings else nullcontext():
                outputs = self._rename(output_arrays(self._runner.run(self._runner.arguments(batch), recorded)))
        except CannotRun as error:
            return _FreeRun(self, run.ended(error))
        for unit in self._moved.between:
            run.add(unit, CannotRun("the target holds it at another scale"))
        is_late = any(isinstance(one, LongLogits) for one in outputs.values())  # The kernels have yet to see those.
        if not self._is_shy and not (self.skips_roundings and (kernels.has_changed or is_late)):
            self._latest = batch, outputs
        return _FreeRun(self, run.ended(outputs))

    def run_end_to_end(self, batch: Batch) -> Arrays:
        latest, self._latest = self._latest, None
        if latest is not None and latest[0] is batch:  # that run was only watched
            return latest[1]
        return self._rename(self.deployed.outputs(batch))

    def strictly(self, runner: BatchRunner, loses_precision: bool = True) -> BatchRunner:
        def run(batch: Batch) -> Arrays:
            with StrictKernels(loses_precision):
                return runner(batch)

        return run if self.skips_roundings else runner

    def run_without_own_casts(self, batch: Batch) -> Arrays:
        def without_casts(op: str, function: Callable[..., Any], arguments: Arguments) -> Any:
            result = arguments.give_to(function)
            is_narrowed = op in operations.CASTS and result.dtype in ROUNDER_OF_DTYPE
            return arguments.args[0].to(result.device, torch.float32) if is_narrowed else result

        def whole_unit(call: Call) -> Any:
            return run_operations(call.function, call.arguments, Call.run, without_casts)

        runner = self._model.runner
        return output_arrays(runner.run(runner.arguments(batch), whole_unit, without_casts))

    def run_unoptimized(self, batch: Batch) -> Arrays:
        if not is_compiled(self.module):
            raise CannotRun("the module is not compiled")
        return self._rename(output_arrays(self._runner.run(self._runner.arguments(batch), Call.run)))


class _FreeRun:
    def __init__(self, target: ModuleTarget, run: FinishedRun) -> None:
        self._target, self._run = target, run

    def taps(self, step: Step) -> Arrays:
        return self._target.comparable(step, self._run.taps(step))

    def outputs(self) -> Arrays:
        return self._run.outputs()


def _quickly(call: Call) -> Any:
    """Only the type of the result matters to a probe, and many CPUs multiply 16-bit floats very slowly."""
    dtypes = {tensor.dtype for tensor in call.arguments.tensors().values()}
    is_in_place = operations.overwritten_slot(call.function, call.arguments) is not None
    if len(dtypes) > 1 or is_in_place or operations.product_of(call.op, call.arguments) is None:
        return call.run()
    return call.arguments.map(lambda _, tensor: tensor.float()).give_to(call.function).to(dtypes.pop())
