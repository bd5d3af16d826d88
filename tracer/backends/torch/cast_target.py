"""A really cast copy of the module, behind the Target protocol."""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from emulators.recipes import Recipe
from tracer.backends.device.masks import with_golden_masks
from tracer.backends.torch import operations
from tracer.backends.torch.binding import output_arrays
from tracer.backends.torch.casting import apply_recipe, cast_dtype
from tracer.backends.torch.catalog import operation_results, results_of, written_slots
from tracer.backends.torch.intercept import Call, run_operations
from tracer.backends.torch.model import FinishedRun, TorchModel
from tracer.backends.torch.points import CastTypes, Site
from tracer.backends.torch.rounding import is_mask_value, narrowed
from tracer.backends.torch.runner import Runner
from tracer.backends.torch.state import undone
from tracer.backends.torch.steps import TorchStep
from tracer.backends.torch.structure import Arguments, is_float, to_array
from tracer.core.errors import CannotRun
from tracer.core.protocols import Arrays, Batch, Data, FreeRun, Model, Step, Target

# They have a fused kernel, which they do not use while they are watched.
_SHY = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


class CastTarget(Target):
    runs_whole = True

    def __init__(self, model: TorchModel, recipe: Recipe, data: Data) -> None:
        """Raises CannotRun if the cast module does not run."""
        dtype = cast_dtype(recipe)
        self.module = apply_recipe(model.source.module, recipe)
        assert dtype is not None
        for part in self.module.modules():
            part.training = False
        self._dtype, self._entries = dtype, model.catalog.entries
        self._runner = Runner(self.module, model.runner.binding, model.source.device, model.runner.layout.blocks)
        self._latest: tuple[Batch, Arrays] | None = None
        self.types = CastTypes()
        if len(recipe.rules) == 1:  # a kept unit reads FP32 copies
            self.types.stored = {n: t.dtype for n, t in (*self.module.named_parameters(), *self.module.named_buffers())}
        for samples in model.probes:
            self._runner.run(self._runner.arguments(data.load(samples)), self._probe, self._watch_masks)

    def _watch_masks(self, _: str, function: Callable[..., Any], arguments: Arguments) -> Any:
        self._note_masks(arguments)
        return arguments.give_to(function)

    def _note_masks(self, arguments: Arguments) -> None:
        # A kept unit rightly asks for FP32's.
        if torch.finfo(torch.float32).min in filter(is_mask_value, arguments.by_slot().values()):
            self.types.adapts_masks &= "forward" in vars(self.module)

    def _probe(self, call: Call) -> Any:
        entry = self._entries.get(call.key)
        if entry is None:
            return call.run()
        dtypes = self.types.dtypes.setdefault(call.key, {})
        given = call.arguments.by_slot()
        self.types.dtype_arguments[call.key] = {
            s: value for s, value in given.items() if isinstance(value, torch.dtype)
        }

        def note(operation: Hashable, side: Any, tensors: dict[str, torch.Tensor]) -> None:
            dtypes.update({Site(operation, side, slot): t.dtype for slot, t in tensors.items() if is_float(t)})

        def probed(inner: Call) -> Any:
            note(inner.key, "in", inner.arguments.tensors())
            self._note_masks(inner.arguments)
            result = _quickly(inner)
            results = operation_results(inner, result)
            note(inner.key, "out", results)
            if "" in results:
                note(inner.key, "in", dict.fromkeys(operations.numbers_in(inner.op, inner.arguments), results[""]))
            return result

        note(None, "in", call.arguments.tensors())
        result = run_operations(call.function, call.arguments, probed, self._watch_masks)
        note(None, "out", results_of(result, call.arguments, written_slots(entry)))
        return result

    def run_unit(self, step: Step) -> Arrays:
        assert isinstance(step, TorchStep)
        call, types = step.call, self.types
        if (dtypes := types.dtypes.get(call.key)) is None:
            raise CannotRun("the cast module does not call it")
        usual = next(iter(dtypes.values()), self._dtype)

        def cast(slot: str, tensor: torch.Tensor) -> torch.Tensor:
            dtype = dtypes.get(Site(None, "in", slot), usual)
            if not tensor.is_floating_point():
                return tensor.clone()
            return narrowed(tensor, dtype, types.adapts_masks and is_float(tensor))

        def adapted(slot: str, value: Any) -> Any:
            if types.adapts_masks and is_mask_value(value):
                return torch.finfo(dtypes.get(Site(None, "out", ""), usual)).min
            return types.dtype_arguments[call.key].get(slot, value)

        leaf = None if call.module is None else self._runner.layout.modules[call.path]
        with step.trying(), undone(leaf, step.device) if step.entry.has_state else nullcontext():
            arguments = call.arguments.map(cast).map_values(adapted)
            result = arguments.give_to(call.function if leaf is None else leaf.forward)
        return self.comparable(step, step.taps(step.results(result, arguments)))

    def comparable(self, step: Step, taps: Arrays) -> Arrays:
        return with_golden_masks(step, taps) if self.types.adapts_masks else taps

    def run_free(self, model: Model, batch: Batch) -> FreeRun:
        taps: dict[str, Arrays | CannotRun] = {}

        def recorded(call: Call) -> Any:
            result = call.run()
            if (entry := self._entries.get(call.key)) is not None:
                results = results_of(result, call.arguments, written_slots(entry))
                taps[entry.unit.name] = {
                    tap.name: to_array(results[slot].clone()) for slot, tap in entry.outputs.items() if slot in results
                }
            return result

        try:
            outputs = output_arrays(self._runner.run(self._runner.arguments(batch), recorded))
        except CannotRun as error:
            return _CastRun(self, FinishedRun(taps, error))
        if not any(isinstance(part, _SHY) for part in self._runner.layout.modules.values()):
            self._latest = batch, outputs
        return _CastRun(self, FinishedRun(taps, outputs))

    def run_end_to_end(self, batch: Batch) -> Arrays:
        if self._latest is not None and self._latest[0] is batch:  # that run was only watched
            return self._latest[1]
        return self._runner.outputs(batch)


class _CastRun:
    def __init__(self, target: CastTarget, run: FinishedRun) -> None:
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
