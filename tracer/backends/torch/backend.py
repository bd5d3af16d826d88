"""What the commands ask of PyTorch modules and Hugging Face checkpoints, as the model and as a target."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from emulators.affine import DynamicAffine
from emulators.recipes import Recipe
from tracer.backends import onnx
from tracer.backends.hf.comparing import Differences, ServingSettings, compare_settings
from tracer.backends.hf.processor import HubProcessor, brings_processor, processor_for
from tracer.backends.hf.shipping import MODEL_FILE, ship
from tracer.backends.hf.sources import Source, is_checkpoint
from tracer.backends.onnx.backend import OnnxBackend
from tracer.backends.torch.casting import cast_dtype
from tracer.backends.torch.loading import LoadedModule, load_module, load_target
from tracer.backends.torch.own_text import with_own_text
from tracer.backends.torch.plan_backend import apply_checked, cast_runner
from tracer.backends.torch.pretrained import config_of, is_language_model, pretrained_in
from tracer.backends.torch.reference import TorchReference
from tracer.backends.torch.widths.plan_backend import AllocationRequest, read_bits
from tracer.core.decoding import DECODER_INPUT
from tracer.core.errors import CannotRun, InputError
from tracer.core.protocols import Batch
from tracer.core.recipes import read_recipe, settings_of
from tracer.core.request import Request
from tracer.core.writer import Writer
from tracer.data import Dataset
from tracer.data.raw import Processor
from tracer.data.sources import is_raw
from tracer.execution.backend import Backend, PlanAdvice
from tracer.execution.candidates import Candidate
from tracer.execution.forecast import announce
from tracer.execution.judge import Judge
from tracer.planning.arguments import PlanOptions
from tracer.planning.backend import EditableTarget
from tracer.planning.offers import PlanningBackend, PlanOffer, offer_recipe

# They run as one batch, twice over, so memory and time grow with them.
_CALIBRATION_TOKENS, _MOST_ROWS, _FEWEST_SAMPLES = 4096, 256, 8
_PLAN_TOKENS = 8192  # Half are held out. On SmolLM2-135M, the 95% interval of the KL of 1,536 tokens was ±15%.


class TorchBackend(PlanningBackend):
    model_options = ("device",)
    _config: Any = None  # of a transformers model

    def load_model(self) -> LoadedModule:
        request = self.opener.request
        return load_module(request.model.value, request.backend_options.get("device"), request.trust_remote_code)

    def open_reference(self) -> TorchReference:
        opener = self.opener
        data = None if is_raw(opener.request.data) else opener.read_data(())  # A fault shows before a long load.
        source = self.load_model()
        self._config = config_of(source.module)
        data = data or opener.read_data(())
        is_writer = is_language_model(source.module) and self._config.is_encoder_decoder
        if not is_writer or (not is_raw(opener.request.data) and DECODER_INPUT in data.first_batch().feed):
            return TorchReference(source, data, opener.request.batch_size)
        reference = TorchReference(source, with_own_text(source, data, opener.progress), opener.request.batch_size)
        reference.spell_answer = self._spell_answer
        return reference

    def _spell_answer(self, ids: Sequence[int]) -> str:
        """Without a tokenizer, each token counts as a word."""
        if self.settings is None or (text := self.settings.text) is None:
            return " ".join(f"[{token}]" for token in ids[1:])
        return text.spell([token for token in ids if token not in text.special_ids])

    def processor(self) -> Processor:
        return processor_for(self.opener.request, self._config)

    @property
    def has_processor(self) -> bool:
        return brings_processor(self.opener.request, self._config)

    @property
    def _reference(self) -> TorchReference:
        if not isinstance(reference := self.opener.reference, TorchReference):
            raise InputError(f"This target is compared with a PyTorch model, and {reference.label} is none. Give that.")
        return reference

    @property
    def _onnx(self) -> OnnxBackend:
        backend = self.opener.backend(onnx.KIND)
        assert isinstance(backend, OnnxBackend)
        return backend

    def maker(self, request: Request) -> Backend:
        """A recipe is built from the module's ONNX export, unless the module has a form of its own for it."""
        if (recipe := request.recipe) is None or not OnnxBackend.builds(request):
            return self
        if request.backend_options.keys() & {"runtime", "provider"}:
            return self._onnx
        # A module's units have other names than the nodes of its export.
        is_by_name = any(rule.name != "*" or rule.units for rule in recipe.rules)
        return self if is_by_name or cast_dtype(recipe) or self._is_packed(recipe) else self._onnx

    def _is_packed(self, recipe: Recipe) -> bool:
        """Whether the recipe means the checkpoint that a plan would write, in every command."""
        module = self._reference.module if _is_for_weights(recipe) else None
        return module is not None and (is_language_model(module) or type(module).__name__.endswith("ForCTC"))

    def default_recipes(self) -> Sequence[str]:
        return self._onnx.default_recipes()

    def as_file(self, request: Request) -> Request:
        options = {"runtime": "onnxruntime", **request.backend_options}
        return replace(request, backend_options=options) if OnnxBackend.builds(request) else request

    def apply_recipe(self, model: Any, recipe: Recipe) -> Any:
        return apply_checked(model, recipe) if isinstance(model, nn.Module) else super().apply_recipe(model, recipe)

    def open(self, request: Request, stem: str | None = None) -> Candidate:
        opener, recipe = self.opener, request.recipe
        if request.target is not None:
            return self._open_module(request.target.value, request)
        if recipe is None or request.emulate:
            return opener.emulated(recipe)
        weight = recipe.rules[-1].rounders.get("weight") if recipe.rules else None
        has_layout = isinstance(weight, DynamicAffine) and weight.axis is not None and not recipe.own_rules
        if has_layout and self._is_packed(recipe):
            return opener.held_to(self._reference.allocating(self._allocation(recipe), self._reference.data)[0], recipe)
        if cast_dtype(recipe) is None:
            return opener.emulated(recipe)
        try:
            return opener.held_to(self._reference.cast_to(recipe), recipe)
        except CannotRun as error:
            why = f"The module does not run when it is cast, so {recipe.name} is only emulated: {error}."
            return opener.emulated(recipe, why)

    def _open_module(self, given: Any, request: Request) -> Candidate:
        reference = self._reference
        module, label = load_target(given, reference.device, request.trust_remote_code)
        source = Source.of(given, request.trust_remote_code) if is_checkpoint(given) else None
        if (model := pretrained_in(module)) is None or (ours := self.settings) is None:
            found = Differences()
        elif source is None:  # A module in memory has no tokenizer of its own, and is used with the model's.
            generation = model.generation_config if model.can_generate() else None
            found = compare_settings(replace(ours, text=None), ServingSettings(model.config, generation), request.data)
        else:
            theirs = ServingSettings.of(model, lambda: HubProcessor(source, model.config))
            found = compare_settings(ours, theirs, request.data)
        candidate = reference.with_module(module, label, self.opener.new_folder())
        return replace(
            candidate,
            size_bytes=(source and source.weight_bytes()) or candidate.size_bytes,
            faults=tuple(found.faults),
            notes=(*candidate.notes, *found.notes),
            not_checked=tuple(found.gaps),
        )

    @cached_property
    def settings(self) -> ServingSettings | None:
        """The model's, if it is one of transformers."""
        model = pretrained_in(self._reference.module)
        return None if model is None else ServingSettings.of(model, lambda: self.opener.processor)

    def advise_plan(self, request: Request, candidate: Candidate) -> PlanAdvice | None:
        recipe = request.recipe and request.recipe_source if request.target is None else _weights_recipe(candidate)
        if request.target is None and not (request.recipe and self._is_packed(request.recipe)):
            return super().advise_plan(request, candidate)
        if recipe is None or not is_checkpoint(request.model.value):
            return None
        return PlanAdvice(replace(request, target=None, recipe_source=recipe), "mixed", {"keep": None}, mends=False)

    def offer_plan(self, judge: Judge, options: PlanOptions, writer: Writer) -> PlanOffer:
        request, recipe = judge.request, judge.request.recipe
        if request.target is not None:
            raise InputError(
                "A quantized module cannot be edited. Plan from the float model, with --recipe int4-weights."
            )
        is_folder = options.output is not None and options.suffix not in (".onnx", ".toml")  # A name may have a dot.
        if is_folder:
            writer.reserve_folder(options.output or "", "--output")
        if is_folder and self._ships_as_onnx(request):
            return self._offer_folder(judge, options, writer)
        is_asked = is_folder or "bits" in request.backend_options
        if recipe is not None:
            is_asked |= bool(options.budget) or is_checkpoint(request.model.value) or self._is_packed(recipe)
        if is_asked and options.suffix != ".onnx" and (recipe is None or _is_for_weights(recipe)):
            return self._offer_widths(judge, recipe or read_recipe("int4-weights"), options, writer, is_folder)
        if is_folder:
            raise InputError(
                "A checkpoint folder holds quantized weights. Give --recipe int4-weights, or an --output that ends in "
                ".toml or .onnx."
            )
        is_exported = self.maker(request) is not self
        if recipe is None or (options.suffix == ".onnx" and (is_exported or self._is_packed(recipe))):
            return self._onnx.offer_plan(judge, options, writer)
        return offer_recipe(judge, replace(request, emulate=is_exported), options, writer, cast_runner)

    def _ships_as_onnx(self, request: Request) -> bool:
        """A model that generates is served from a checkpoint, and so is any for which bits were asked."""
        if not is_checkpoint(request.model.value) or "bits" in request.backend_options:
            return False
        if request.recipe is None:
            return not getattr(self._reference.module, "can_generate", bool)()
        return not _is_for_weights(request.recipe) and OnnxBackend.builds(request)

    def _offer_folder(self, judge: Judge, options: PlanOptions, writer: Writer) -> PlanOffer:
        request = judge.request
        offer = self._onnx.offer_plan(judge, replace(options, output=judge.new_folder() / MODEL_FILE), writer)
        model, processor = (
            Source.of(one or request.model.value, request.trust_remote_code) for one in (None, request.processor)
        )
        return replace(offer, package=partial(ship, model, processor, judge.new_folder()))

    def _offer_widths(
        self, judge: Judge, recipe: Recipe, options: PlanOptions, writer: Writer, is_folder: bool
    ) -> PlanOffer:
        options, budget = options.by_default(cost="bytes"), options.budget
        if options.latency_goal or "remedies" in options.asked or options.cost != "bytes":
            raise InputError(
                "Bit allocation saves bytes, and --bits names its choices. Leave out latency and --remedies."
            )
        judge.check([], ["bits", "calibration_data"] if is_folder else ["bits"])
        bits = read_bits(judge.request.backend_options.get("bits"))
        if options.output is not None and not is_folder:
            writer.reserve(options.output, "--output")
        data = self.enough_text(_PLAN_TOKENS + _CALIBRATION_TOKENS if is_folder else _PLAN_TOKENS)
        announce(self._reference.forecast("plan", data))
        data, calibration = self._calibrating(judge, data) if is_folder else (data, None)
        allocation = replace(
            self._allocation(recipe),
            bits=bits,
            most_bytes=budget.in_bytes(self._reference.count_weights) if budget else None,
            is_folder=is_folder,
            calibration=calibration,
            progress=judge.progress,
            counts_whole_folder=is_folder and budget is not None and not budget.is_bits,
        )
        candidate, backend = self._reference.allocating(allocation, data)
        candidate = judge.held_to(candidate, recipe)
        candidate.case = judge.case(candidate)
        return PlanOffer(options, EditableTarget(candidate, backend, judge.provenance(candidate)))

    def enough_text(self, tokens: int = _PLAN_TOKENS) -> Dataset:
        """Returns the data that a plan uses. Unless the user named a number, so many tokens of a long text do."""
        request, data = self.opener.request, self._reference.data
        if request.samples is not None or request.context is None or not is_language_model(self._reference.module):
            return data
        if (count := max(tokens // request.context, _FEWEST_SAMPLES)) >= len(data):
            return data
        note = (
            f"The plan uses {count} of the {len(data)} samples, spread over the text: {count * request.context:,} "
            "tokens. --samples takes more, for a narrower interval."
        )
        return replace(data.subset(at * len(data) // count for at in range(count)), notes=(*data.notes, note))

    def _calibrating(self, judge: Judge, data: Dataset) -> tuple[Dataset, Batch | None]:
        """Returns the samples that judge a checkpoint, and others that it is rounded on: the last, unless given."""
        given = judge.request.calibration_data
        if data.store.fixed_batch is not None or "input_ids" not in data.first_batch().feed:
            return data, None
        source = data if given is None else judge.read(given, ())
        lengths = np.cumsum([source.load((at,)).feed["input_ids"].size for at in range(len(source))[::-1][:_MOST_ROWS]])
        count = max(1, int(np.searchsorted(lengths, _CALIBRATION_TOKENS, "right")))
        if given is None:
            if len(data) < _FEWEST_SAMPLES:
                return data, None
            count = min(count, len(data) // 2)
            note = f"The last {count} samples calibrate the rounding, and judge nothing."
            data = replace(data.subset(range(len(data) - count)), notes=(*data.notes, note))
        return data, source.load(tuple(range(len(source) - count, len(source))))

    def _allocation(self, recipe: Recipe) -> AllocationRequest:
        return AllocationRequest(
            recipe, self.opener.new_folder(), self.opener.request.trust_remote_code, self._save_tokenizer
        )

    def _save_tokenizer(self, folder: Path) -> bool:
        try:
            return isinstance(processor := self.opener.processor, HubProcessor) and processor.save_tokenizer(folder)
        except InputError:
            return False


def _is_for_weights(recipe: Recipe) -> bool:
    return settings_of(recipe).family.endswith("-weights")


def _weights_recipe(candidate: Candidate) -> str | None:
    """Returns the recipe to allocate bits from, for a module whose only integers are its weights."""
    points = [point for points in candidate.case.setup.points.values() for point in points]
    narrow = [point for point in points if point.rounder.encoding.bits <= 8]
    if not narrow or not all(point.is_constant and point.rounder.encoding.is_integer for point in narrow):
        return None
    coarsest = min((point.rounder.encoding for point in narrow), key=lambda encoding: encoding.bits)
    name = "int8-weights" if coarsest.bits == 8 else "int4-weights"
    return f"{name}:group_size={coarsest.block_size}" if coarsest.block_size else f"{name}:per=channel"
