"""A GGUF file behind the Target protocol. Its matrix products run on ggml's kernels, and the whole in llama.cpp."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import nn

from tracer.analysis.risks import some_of
from tracer.backends.gguf import settings
from tracer.backends.gguf.cache import cache_roundings
from tracer.backends.gguf.decoding import FileDecoder
from tracer.backends.gguf.file import GgufFile, GgufTensor
from tracer.backends.gguf.formats import activation_format, bits_of, fallback_origin, weight_format
from tracer.backends.gguf.llama_cpp import LlamaCpp, LlamaCrash
from tracer.backends.gguf.pairing import WeightPairing
from tracer.backends.torch.deferred import Deferred
from tracer.backends.torch.libraries.layer import StoredWeight
from tracer.backends.torch.model import TorchModel
from tracer.backends.torch.points import cache_slots
from tracer.backends.torch.spooling import mapped
from tracer.backends.torch.steps import TorchStep
from tracer.backends.torch.structure import to_array, to_tensor
from tracer.backends.torch.targets.caches import by_slot
from tracer.backends.torch.targets.stored_weights import StoredWeights, attention_points
from tracer.backends.torch.targets.weight_uses import weight_uses
from tracer.core.errors import CannotRun
from tracer.core.long_logits import LongLogits, sampled
from tracer.core.protocols import Arrays, Batch, StatedFault, Step, Target, Unit, UnitFacts

SAMPLED_TOKENS = 16
_CACHE_BYTES = 768 * 2**20
_MORE_BITS = "Give these tensors a wider type, and quantize with an importance matrix."
_REMEDIES = {
    ("graph_mismatch", ""): "More bits will not help. Convert the model again with llama.cpp's own converter, and "
    "quantize that. A value of the metadata can also be set with gguf-set-metadata.",
    ("overflow", "block_sum"): "Give these tensors a type whose kernel keeps no sum in fp16: Q4_0, Q5_0, Q8_0 or a "
    "K-quant, and not Q4_1 or Q5_1.",
    ("runtime", ""): "Give these tensors another type, or try another build of llama.cpp, and report it to its makers.",
    ("runtime", "crash"): "Try another build of llama.cpp, or another type for these tensors, and report it to its "
    "makers. SIGKILL means that memory ran out, and SIGILL that the build is for another CPU.",
    ("resolution", ""): _MORE_BITS,
    ("weight_range", ""): _MORE_BITS,
    ("amplification", ""): _MORE_BITS,
}


class GgufTarget(Target):
    has_graph = True
    half_window_tool = "llama-perplexity"
    remedies = _REMEDIES

    def __init__(
        self,
        model: TorchModel,
        config: Any,
        file: GgufFile,
        batch: Batch,
        llama: LlamaCpp | None,
        decoder: FileDecoder | None,
        failure: CannotRun | None = None,
    ) -> None:
        """Without `llama`, its kernels are the emulation. `failure` tells why llama.cpp does not load the file."""
        self._llama, self._decoder, self._file = llama, decoder, file
        self.is_sampled = llama is not None and llama.is_slow_for(file)
        self.runs_whole, self.is_free_run_estimated = decoder is not None, llama is None
        self._crashes: dict[str, str] = {}  # by unit, or "" for the whole model
        self._pairing = pairing = WeightPairing(file, model.source.module, config)
        self._values: dict[str, torch.Tensor] = {}
        self._room, self._kernels, self._failures = _CACHE_BYTES, dict[str, str](), dict[str, str]()
        uses = [use for use in weight_uses(model) if use.name in pairing.weights]
        for use in uses:
            pairing.require(use.name)
        self._products = {use.entry.unit.name: use for use in uses if use.is_linear}
        self._stored = {
            use.name: form
            for use in uses
            if (form := self._form(use.name, use.is_linear or use.operation.op == "grouped_mm"))
        }
        self._weights = StoredWeights(model, self._stored, batch)
        self.points = self._weights.points(dict.fromkeys((unit.name for unit in model.units), ()))
        self._leaves: dict[str, tuple[nn.Module, str]] = {}  # by unit: as the metadata has it, and how that differs
        self._faults: list[StatedFault] = []
        if failure is not None:
            cause = "runtime" if isinstance(failure, LlamaCrash) else "graph_mismatch"
            self._faults.append(StatedFault((), f"it does not load, since {failure}", cause, "load"))
        if llama is not None and failure is None:
            self._round_cache(model, llama)
        for difference in settings.differences(file, model.source.module, config):
            units = [unit for unit in model.units if unit.nodes[0] in difference.leaves]
            self._leaves |= {unit.name: (difference.leaves[unit.nodes[0]], difference.words) for unit in units}
            self._faults.append(StatedFault(tuple(unit.name for unit in units), difference.words))
        self.gaps: tuple[str, ...] = ()
        if pairing.unpaired:
            self.gaps += (f"The model has no weight for {some_of(pairing.unpaired)}, so that is not checked.",)
        if not settings.can_compare_rope(config):
            self.gaps += ("This model's kind of RoPE is not known, so the file's was not compared.",)

    def _round_cache(self, model: TorchModel, llama: LlamaCpp) -> None:
        types = llama.cache_types or (Type.F16, Type.F16)
        entries = [entry for entry in model.catalog if any(map(cache_slots, entry.operations))]
        try:
            rotates = llama.rotated_cache(self._file) if llama.cache_types else (False, False)
        except CannotRun:
            return
        for entry in entries:
            path, modules = entry.unit.nodes[0], model.runner.layout.modules
            uses = (use for use in self._products.values() if use.entry.unit.scope[-1:] == (path,))
            parts = (part for use in uses for part in self._pairing.parts[use.name] if ".attn_k." in part.tensor.name)
            rows, width = next((part.rows for part in parts), None), getattr(modules[path], "head_dim", 0)
            order = np.arange(width) if rows is None else rows[:width].argsort()
            if width:
                found = cache_roundings(types, rotates, order, partial(llama.quantize, importance=None))
                self.points[entry.unit.name] += attention_points(entry, by_slot(entry, found))

    def _form(self, name: str, is_product: bool) -> StoredWeight | None:
        """None for a weight that the file holds as the model does, and multiplies in FP32."""
        weight, tensor = self._pairing.weights[name], self._coarsest(name)
        kind = Type.F32 if tensor is None else tensor.type
        if kind == Type.F32 and torch.allclose(self._value(name), weight.detach().float(), rtol=1e-6, atol=2e-7):
            return None
        activations = activation_format(kind) if is_product else None
        origin = None if tensor is None or not is_product else fallback_origin(self._file, tensor)
        values = partial(self._value, name)
        return StoredWeight(values, weight_format(kind), activations, origin=origin, weight_origin=origin)

    def _coarsest(self, name: str) -> GgufTensor | None:
        return min(self._pairing.tensors(name), key=lambda tensor: bits_of(tensor.type), default=None)

    def _value(self, name: str) -> torch.Tensor:
        """Dequantized weights are kept until the cache is full."""
        weight, tensor = self._pairing.weights[name], next(self._pairing.tensors(name), None)
        if tensor is None:
            return torch.zeros(weight.shape, device=weight.device)
        if (values := self._values.get(tensor.name)) is None:
            values = self._pairing.values(name)
            if values.nbytes <= self._room:
                values = self._values[tensor.name] = mapped(values)
                self._room -= values.nbytes
        return values.to(weight.device)

    def _differences(self, unit: str) -> tuple[str, ...]:
        return (*self._weights.differences(unit), *self._leaves.get(unit, ())[1:])

    def _is_moved(self, unit: str) -> bool:
        return unit in self._weights.moved.inputs or unit in self._weights.moved.outputs

    def run_unit(self, step: Step) -> Arrays:
        assert isinstance(step, TorchStep)
        name = step.unit.name
        if self._llama is None or name not in self._products:
            return self._without_kernel(step)
        try:
            on_kernel = partial(self._on_kernel, self._llama, step)
            if isinstance(step.outputs.get(step.unit.outputs[0]), LongLogits):
                return self._by_pieces(step, on_kernel)
            return self._sampled(step, on_kernel) if self.is_sampled else self._at_models_scale(step, on_kernel)
        except CannotRun as error:
            (self._crashes if isinstance(error, LlamaCrash) else self._failures)[name] = str(error)
            raise

    def _by_pieces(self, step: TorchStep, on_kernel: Callable[[torch.Tensor], torch.Tensor]) -> Arrays:
        """For the head of a long window."""
        taps = self._at_models_scale(step, lambda x: Deferred.of(x.clone(), on_kernel))
        for tap in taps.values():
            sampled(tap)  # A failure of the kernel shows here, where it is noted.
        return taps

    def _without_kernel(self, step: TorchStep) -> Arrays:
        name = step.unit.name
        return self.run_as_written(step) if self._differences(name) else step.emulate(self.points[name])

    def _sampled(self, step: TorchStep, on_kernel: Callable[[torch.Tensor], torch.Tensor]) -> Arrays:
        """Only the largest tokens run on the kernel."""
        (x,) = step.call.arguments.tensors().values()
        rows = x.reshape(-1, x.shape[-1])
        picked = rows.abs().amax(1).topk(min(SAMPLED_TOKENS, len(rows))).indices
        ((tap, few),) = self._at_models_scale(step, on_kernel, rows[picked]).items()
        result = np.array(self._without_kernel(step)[tap], order="C")
        result.reshape(len(rows), -1)[to_array(picked)] = few
        return {tap: result}

    def _on_kernel(self, llama: LlamaCpp, step: TorchStep, x: torch.Tensor) -> torch.Tensor:
        use = self._products[step.unit.name]
        parts, bias = self._pairing.parts[use.name], f"{use.name.rpartition('.')[0]}.bias"
        if step.unit.name not in self._kernels:
            self._kernels[step.unit.name] = llama.kernel(parts[0].tensor)
        count = len(weight := use.rows(use.tensor.detach()))
        result = np.empty((*x.shape[:-1], count), np.float32)
        for part in parts:
            found = llama.multiply(to_array(x), part.tensor)[..., :count]
            result[..., slice(found.shape[-1]) if part.rows is None else part.rows] = found
        if (
            held := sum(math.prod(part.tensor.shape[:-1]) for part in parts)
        ) < count:  # The converter has dropped unused tokens.
            result[..., held:] = to_array(x @ weight[held:].T)
        product = to_tensor(result, x.device)
        return product + self._value(bias) if bias in self._pairing.weights else product

    def _at_models_scale(
        self, step: TorchStep, run: Callable[[torch.Tensor], torch.Tensor], rows: torch.Tensor | None = None
    ) -> Arrays:
        """`rows` stand in for the unit's input."""
        name, moved = step.unit.name, self._weights.moved
        (x,) = step.call.arguments.tensors().values() if rows is None else (rows,)
        result = run(x * moved.inputs[name].to(x.device) if name in moved.inputs else x)
        return step.taps({"": result / moved.outputs[name].to(x.device) if name in moved.outputs else result})

    def run_as_written(self, step: Step) -> Arrays:
        assert isinstance(step, TorchStep)
        name, call = step.unit.name, step.call
        if not self._differences(name):
            return step.outputs
        if call.module is None:
            operands = self._weights.operands(name)
            with step.trying() as given:
                arguments = given.map(lambda slot, tensor: operands[slot](tensor) if slot in operands else tensor)
                return step.taps(step.results(arguments.give_to(call.function), arguments))
        leaf = copy.copy(self._leaves[name][0] if name in self._leaves else call.module)
        leaf._parameters = {
            own: None if weight is None else nn.Parameter(self._value(f"{call.path}.{own}"), False)
            for own, weight in leaf._parameters.items()
        }
        with step.trying() as arguments:
            if self._is_moved(name):
                return self._at_models_scale(step, leaf.forward)
            return step.taps(step.results(arguments.give_to(leaf.forward), arguments))

    def run_end_to_end(self, batch: Batch) -> Arrays:
        if self._decoder is None:
            raise CannotRun("llama.cpp does not run the file")
        try:
            return self._decoder.outputs(batch)
        except LlamaCrash as error:
            self._crashes[""] = str(error)
            raise

    def describe(self, unit: Unit) -> UnitFacts:
        name, facts = unit.name, self._weights.facts(unit.name)
        differences, notes = self._differences(name), facts.notes
        if (tensor := self._coarsest(f"{unit.nodes[0]}.weight")) is not None:
            notes = (f"In the file it is {tensor.name}, as {tensor.type.name}.", *notes)
        return replace(
            facts,
            kernels=(self._kernels[name],) if name in self._kernels else (),
            differences=differences,
            notes=(*notes, *(f"In the target, {difference}." for difference in differences)),
            is_emulation=not differences and (self._llama is None or name not in self._products),
        )

    def stated_faults(self) -> Sequence[StatedFault]:
        units = tuple(filter(None, self._crashes))
        kinds = ", ".join(
            dict.fromkeys(
                tensor.type.name for one in units for tensor in self._pairing.tensors(self._products[one].name)
            )
        )
        where = f"in its kernel for {kinds}" if units else "as it ran the whole file"
        words = [f"{reason} {where}" for reason in self._crashes.values()][:1]
        return [*(StatedFault(units, one, "runtime", "crash") for one in words), *self._faults]

    def closing_gaps(self) -> Sequence[str]:
        failures = {name: reason for name, reason in (self._failures | self._crashes).items() if name}
        reasons = list(failures.values())[:1]
        return [f"{some_of(list(failures))} did not run on ggml's kernels: {reason}." for reason in reasons]
