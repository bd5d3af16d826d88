"""A module from torch.ao.quantization behind the Target protocol.

Its layers are paired with the model's by path. The scales of activations are read from the tensors that those layers
get and give in a run, so eager and FX modules, converted or prepared, are read in one way.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from emulators.affine import Affine
from emulators.matching import op_family
from tracer.analysis.risks import some_of
from tracer.backends.onnx.golden.weights import same_grid
from tracer.backends.torch import operations
from tracer.backends.torch.catalog import Entry
from tracer.backends.torch.intercept import leaf_name, modules_by_path, numbered
from tracer.backends.torch.libraries import ao_layers
from tracer.backends.torch.model import FinishedRun, TorchModel
from tracer.backends.torch.points import Site, TorchPoint
from tracer.backends.torch.rounding import round_tensor
from tracer.backends.torch.state import undone
from tracer.backends.torch.steps import TorchStep
from tracer.backends.torch.structure import Arguments, tensors_in, to_array
from tracer.core.errors import CannotRun, Skipped
from tracer.core.protocols import Arrays, Batch, Data, FreeRun, Model, Point, Runner, Step, Target, Unit, UnitFacts

_PRODUCT_KERNEL = re.compile(r"linear|conv|matmul|embedding")
_ROUNDED_STEPS = 1.5  # learned rounding may move a weight by a whole step
_SAME_BIAS = 1e-3  # rel-L2
_REMEDIES = {
    ("weight_range", ""): "Give these layers a qconfig whose weight observer is per channel, as that of "
    "get_default_qconfig('x86') is. Or keep them in float, with a qconfig of None.",
    ("unknown", "unread"): "Keep these layers in float, with a qconfig of None, to see whether they are the cause.",
}


@dataclass(frozen=True)
class _Held:
    """How the target holds one tensor."""

    grid: Affine
    dtype: torch.dtype | None  # None where it is only fake-quantized


@dataclass(frozen=True)
class _ModuleCall:
    layer: nn.Module
    inputs: Mapping[str, _Held]  # by slot
    outputs: Mapping[str, _Held]


class _KernelWatcher(TorchFunctionMode):
    """Notes the quantized products that run outside every paired layer."""

    def __init__(self) -> None:
        super().__init__()
        self.depth, self.strays = 0, set[str]()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if not self.depth and str(func).startswith("quantized.") and _PRODUCT_KERNEL.search(str(func)):
            self.strays.add(str(func))
        return func(*args, **(kwargs or {}))


class AoTarget(Target):
    runs_whole = has_graph = True
    remedies = _REMEDIES

    def __init__(
        self, model: TorchModel, module: nn.Module, theirs: Mapping[str, nn.Module], whole: Runner, data: Data
    ) -> None:
        """`theirs` are the target's modules by the model's paths. Raises CannotRun."""
        self._model, self._module, self._whole = model, module, whole
        self._ours, leaves = model.runner.layout.modules, model.runner.layout.leaves
        self._layers = {path: theirs[path] for path in leaves & theirs.keys()}
        self._entries = {entry.unit.name: entry for entry in model.catalog}
        self._calls: dict[str, _ModuleCall] = {}
        self._strays: set[str] = set()
        for samples in model.probes:
            self._probe(data.load(samples))
        self._weights = {path: weight for path, one in self._layers.items() if (weight := ao_layers.read_weight(one))}
        self._differences = {path: self._compared(path, weight) for path, weight in self._weights.items()}
        self.shares_quantizers = any(map(ao_layers.is_fake_quantizer, self._ours.values()))
        self.unread = {name: why for name, entry in self._entries.items() if (why := self._why_unread(entry))}
        self.points = {name: own for name, own in self._lay_points().items() if name not in self.unread}

    @contextmanager
    def _watching(self, see: Callable[[str, nn.Module, Arguments, Any], None]) -> Iterator[Counter[str]]:
        """Shows each call of a paired layer under its unit's name, and counts the calls by path."""
        counts = Counter[str]()

        def hook(path: str, layer: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
            counts[path] += 1
            see(numbered(leaf_name(self._ours[path], path), counts[path]), layer, Arguments(args, kwargs), result)

        with ExitStack() as stack:
            for path, layer in self._layers.items():
                stack.enter_context(layer.register_forward_hook(partial(hook, path), with_kwargs=True))
            yield counts

    def _probe(self, batch: Batch) -> None:
        faked, watcher, calls = WeakIdKeyDictionary(), _KernelWatcher(), dict[str, _ModuleCall]()

        def held(tensors: Mapping[str, torch.Tensor]) -> dict[str, _Held]:
            real = {slot: _Held(ao_layers.grid_of(t), t.dtype) for slot, t in tensors.items() if t.is_quantized}
            return real | {slot: _Held(faked[t], None) for slot, t in tensors.items() if t in faked}

        def enter(*_: Any) -> None:
            watcher.depth += 1

        def see(name: str, layer: nn.Module, arguments: Arguments, result: Any) -> None:
            watcher.depth -= 1
            calls[name] = _ModuleCall(layer, held(arguments.tensors()), held(tensors_in(result, objects=False)))

        def note_fake(quantizer: nn.Module, _: Any, result: torch.Tensor) -> None:
            if ao_layers.is_on(quantizer):
                faked[result] = ao_layers.fake_grid(quantizer)

        with ExitStack() as stack:
            for quantizer in filter(ao_layers.is_fake_quantizer, self._module.modules()):
                stack.enter_context(quantizer.register_forward_hook(note_fake))
            for layer in self._layers.values():
                stack.enter_context(layer.register_forward_pre_hook(enter))
            counts = stack.enter_context(self._watching(see))
            with watcher:
                self._whole(batch)
        # FX leaves out the calls of a shared ReLU that it has fused, and the others then cannot be told apart.
        ours = Counter(entry.unit.nodes[0] for entry in self._entries.values())
        for name in calls.keys() & self._entries.keys():
            path = self._path(self._entries[name].unit)
            if ao_layers.is_ao_layer(calls[name].layer) or counts[path] == ours[self._entries[name].unit.nodes[0]]:
                self._calls.setdefault(name, calls[name])
        self._strays |= watcher.strays

    def _path(self, unit: Unit) -> str:
        return "" if "" in self._layers else unit.nodes[0]

    def _compared(self, path: str, stored: ao_layers.AoWeight) -> tuple[str, ...]:
        """A clause for each way in which a layer's weights are not the model's, quantized."""
        weight, bias = ao_layers.float_weights(self._ours[path])
        if weight.shape != stored.values.shape:
            return (f"its weight has shape {list(stored.values.shape)}, not {list(weight.shape)}",)
        values, exact = to_array(stored.values), to_array(weight)
        errors = np.abs(np.clip(stored.rounder.round(exact), values.min(), values.max()) - values)
        found = []
        if (errors > _ROUNDED_STEPS * stored.rounder.grid(exact).step).any():
            found.append(f"its weight is off by rel-L2 {np.linalg.norm(values - exact) / np.linalg.norm(exact):.2g}")
        ours, theirs = (torch.zeros(1) if one is None else one.detach() for one in (bias, stored.bias))
        if (ours - theirs).norm() > _SAME_BIAS * ours.norm():
            found.append("its bias is not the model's")
        return tuple(found)

    def _why_unread(self, entry: Entry) -> str | None:
        if (call := self._calls.get(entry.unit.name)) is not None:
            if ao_layers.is_unread(call.layer):
                return f"The target's {type(call.layer).__name__} of torch.ao quantizes in a way that cannot be read."
        elif self._strays and any(operation.product or operation.inner for operation in entry.operations):
            return f"The target runs {', '.join(sorted(self._strays))} outside its layers, which cannot be read."
        return None

    def _lay_points(self) -> dict[str, list[Point]]:
        inputs, outputs = defaultdict[str, list[Point]](list), defaultdict[str, list[Point]](list)
        writers = {tap.name: (entry, slot) for entry in self._entries.values() for slot, tap in entry.outputs.items()}
        written: dict[str, Affine] = {}

        def write(entry: Entry, slot: str, grid: Affine) -> None:
            tap = entry.outputs[slot].name
            only_moves = all(op_family(operation.op) in operations.MOVES for operation in entry.operations)
            is_kept = only_moves and any(
                name in written and same_grid(written[name], grid) for name in entry.unit.inputs
            )
            written[tap] = grid
            outputs[entry.unit.name].append(_point(tap, "output", grid, Site(None, "out", slot), owned=not is_kept))

        for name, entry in self._entries.items():
            if (call := self._calls.get(name)) is None:
                continue
            for slot in call.inputs.keys() & entry.inputs.keys():
                tap, grid = entry.inputs[slot].name, call.inputs[slot].grid
                if tap in writers and tap not in written:  # a function between the layers has quantized its result
                    write(*writers[tap], grid)
                owned = tap not in written or not same_grid(written[tap], grid)
                inputs[name].append(_point(tap, "input", grid, Site(None, "in", slot), owned=owned))
            inputs[name] += self._weight_points(entry)
            for slot in call.outputs.keys() & entry.outputs.keys():
                write(entry, slot, call.outputs[slot].grid)
        return {name: [*inputs[name], *outputs[name]] for name in self._entries}

    def _weight_points(self, entry: Entry) -> list[Point]:
        path = self._path(entry.unit)
        operation = next((one for one in entry.operations if one.product or one.op == "embedding"), None)
        if (stored := self._weights.get(path)) is None or operation is None:
            return []
        product = operation.product
        slot = product.w if product else next(iter(operation.operands))
        weight = _point(f"{path}.weight".lstrip("."), "weight", stored.rounder, Site(operation.key, "in", slot))
        weight = replace(weight, channel_axis=product.channel_axis if product else 0)
        # A weight that is not the model's is emulated as it should have been, so that the target stands out.
        points: list[Point] = [weight if self._differences[path] else replace(weight, own=lambda _: stored.values)]
        if stored.activations is not None and product is not None:
            name = operation.operands[product.x][0].name
            points.insert(0, _point(name, "input", stored.activations, Site(operation.key, "in", product.x)))
        return points

    def gaps(self) -> tuple[str, ...]:
        if not self.unread:
            return ()
        return (f"The quantization of {some_of(list(self.unread))} cannot be read, so that is not emulated.",)

    def closing_notes(self) -> Sequence[str]:
        quantizers = modules_by_path(self._model.source.module).items()
        off = [path for path, part in quantizers if ao_layers.is_fake_quantizer(part) and not ao_layers.is_on(part)]
        if not off:
            return ()
        return (
            f"In the prepared model, fake quantization is off in {', '.join(off[:4])}, so training did not see it.",
        )

    def _call_of(self, unit: Unit) -> _ModuleCall:
        if unit.name not in self._calls:
            raise Skipped("it is no layer of the target, so only the outputs check it")
        return self._calls[unit.name]

    def run_unit(self, step: Step) -> Arrays:
        assert isinstance(step, TorchStep)
        call = self._call_of(step.unit)

        def given(slot: str, tensor: torch.Tensor) -> torch.Tensor:
            if (held := call.inputs.get(slot)) is None:
                return tensor.clone()
            if held.dtype is None:
                return round_tensor(tensor, held.grid, False)
            return torch.quantize_per_tensor(tensor, float(held.grid.scale), int(held.grid.zero_point), held.dtype)

        with step.trying() as arguments, undone(call.layer, step.device):
            results = _dequantized(arguments.map(given).give_to(call.layer))
        # FX quantizes a float result in a node of its own.
        later = {point.tensor: point.rounder for point in self.points.get(step.unit.name, ()) if point.role == "output"}
        return {
            tap.name: to_array(
                round_tensor(results[slot], later[tap.name], False)
                if tap.name in later and slot not in call.outputs
                else results[slot]
            )
            for slot, tap in step.entry.outputs.items()
            if slot in results
        }

    def run_as_written(self, step: Step) -> Arrays:
        """A float layer computes what it says. A quantized one says only what its weights are."""
        if self.describe(step.unit).differences or not ao_layers.is_ao_layer(self._call_of(step.unit).layer):
            return self.run_unit(step)
        if self._path(step.unit) not in self._weights:
            raise CannotRun("its kernel is all that there is to read")
        return step.emulate(self.points[step.unit.name])

    def run_free(self, model: Model, batch: Batch) -> FreeRun:
        run = FinishedRun()
        for name in self._entries.keys() - self._calls.keys():
            run.add(name, CannotRun("the target has no layer there"))

        def record(name: str, _: nn.Module, __: Arguments, result: Any) -> None:
            if name in self._calls:
                results, own = _dequantized(result), self._entries[name].outputs
                run.add(name, {own[slot].name: to_array(results[slot]) for slot in own.keys() & results.keys()})

        try:
            with self._watching(record):
                outputs = self._whole(batch)
        except CannotRun as error:
            return run.ended(error)
        return run.ended(outputs)

    def run_end_to_end(self, batch: Batch) -> Arrays:
        return self._whole(batch)

    def describe(self, unit: Unit) -> UnitFacts:
        if (call := self._calls.get(unit.name)) is None:
            return UnitFacts(unread=self.unread.get(unit.name))
        kernel = f"{torch.backends.quantized.engine} {type(call.layer).__name__}"
        differences = self._differences.get(self._path(unit), ())
        return UnitFacts(
            kernels=(kernel,) if ao_layers.is_converted(call.layer) else (),
            notes=tuple(f"In the target, {difference}." for difference in differences),
            differences=differences,
            unread=self.unread.get(unit.name),
        )


def _point(name: str, role: Any, rounder: Any, site: Site, owned: bool = True) -> TorchPoint:
    return TorchPoint(name, role, rounder, owned, site=site, spares_masks=False)


def _dequantized(result: Any) -> dict[str, torch.Tensor]:
    tensors = tensors_in(result, objects=False)
    return {slot: tensor.dequantize() if tensor.is_quantized else tensor for slot, tensor in tensors.items()}
