"""What the commands ask of GGUF files: as the model, as a target, and as the result of a plan."""

import math
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import accelerate  # noqa: F401  (transformers needs it to read a GGUF file, and would say so only late)
import numpy as np

from tracer.backends.gguf import KIND, NEEDS_FLOAT_FILE
from tracer.backends.gguf.cache import read_cache_types
from tracer.backends.gguf.candidate import open_target, run_file, start_llama
from tracer.backends.gguf.file import FLOAT_TYPES, GgufFile, open_gguf
from tracer.backends.gguf.llama_cpp import HOW_TO_GET, QUANTIZER, LlamaCpp, why_missing
from tracer.backends.gguf.pairing import cannot_pair
from tracer.backends.gguf.plan.plan_backend import TypesBackend, TypesRequest
from tracer.backends.gguf.reference import module_of
from tracer.backends.gguf.tokenizer import FileProcessor, transformers_reading
from tracer.backends.hf.comparing import ServingSettings, compare_settings
from tracer.backends.torch.backend import TorchBackend
from tracer.backends.torch.loading import LoadedModule, load_module
from tracer.backends.torch.reference import TorchReference
from tracer.core.case import Case
from tracer.core.errors import CannotRun, InputError
from tracer.core.protocols import Batch, Setup
from tracer.core.request import Request
from tracer.core.writer import Writer
from tracer.data.raw import Processor
from tracer.execution.backend import PlanAdvice
from tracer.execution.candidates import Candidate
from tracer.execution.forecast import announce
from tracer.execution.judge import Judge
from tracer.planning.arguments import PlanOptions
from tracer.planning.backend import EditableTarget
from tracer.planning.offers import PlanOffer

_CONFIRMING_TOKENS = 32
_SAME_MODEL = 0.05  # rel-L2 of the logits; llama.cpp's BF16 activations and fp16 cache cost about 0.01


class GgufBackend(TorchBackend):
    """The FP32 side is always a transformers model. Closing the backend ends llama.cpp's processes."""

    @staticmethod
    def parts_of(file: Path) -> Iterable[Path]:
        with suppress(InputError):  # Whoever reads it later says what is wrong.
            yield from open_gguf(file, "model").paths

    @cached_property
    def model(self) -> GgufFile:
        return open_gguf(self.opener.request.model.value, "model")

    @cached_property
    def llama(self) -> LlamaCpp | None:
        """The process that runs the model's own file."""
        return start_llama(self)

    def load_model(self) -> LoadedModule:
        device = self.opener.request.backend_options.get("device")
        return replace(load_module(module_of(self.model), device), label=self.model.label)

    def processor(self) -> Processor:
        if self.opener.request.processor is not None:
            return super().processor()
        return FileProcessor(self.model, self.llama) if self.llama else transformers_reading(self.model, self._config)

    def open_reference(self) -> TorchReference:
        """transformers may read a file in another way than llama.cpp, and every target would then be blamed."""
        reference = super().open_reference()
        first = reference.data.load(reference.data.split([0], 1)[0])
        batch = Batch(first.samples, {name: value[..., :_CONFIRMING_TOKENS] for name, value in first.feed.items()})
        try:
            if self.llama is None:
                raise CannotRun(why_missing())
            ours = reference.golden()(batch)["logits"]
            theirs = run_file(self.llama, self.model, batch)["logits"]
        except CannotRun as error:
            note = f"The reference is transformers' reading of {self.model.label}, unconfirmed: {error}."
            reference.notes += (note,)
            return reference
        kept = theirs.any(-1)
        ours, theirs = (logits[kept] - logits[kept].mean(-1, keepdims=True) for logits in (ours, theirs))
        if (error_size := np.linalg.norm(theirs - ours) / np.linalg.norm(ours)) > _SAME_MODEL:
            raise cannot_pair(self.model, f"transformers' logits differ from llama.cpp's by rel-L2 {error_size:.2g}")
        return reference

    def open(self, request: Request, stem: str | None = None) -> Candidate:
        if request.target is None:
            return super().open(request)
        reference, file = self._reference, open_gguf(request.target.value, "target")
        cache_types = read_cache_types(request.backend_options.get("kv_cache"))
        compare = partial(compare_settings, self.settings or ServingSettings(), data=request.data)
        return open_target(reference, file, compare, cache_types, self)

    def check(self, request: Request, is_whole: bool) -> Collection[str]:
        read_cache_types(request.backend_options.get("kv_cache"))
        return super().check(request, is_whole) if request.target is None else ("kv_cache",)

    def advise_plan(self, request: Request, candidate: Candidate) -> PlanAdvice | None:
        if request.target is None or request.model.kind is not KIND:
            return None
        options = {"budget": f"{math.ceil((candidate.size_bytes or 0) / 1e4) / 100}MB", "goal": None, "keep": None}
        kept = {name: value for name, value in request.backend_options.items() if name != "kv_cache"}
        return PlanAdvice(replace(request, target=None, backend_options=kept), "better.gguf", options, mends=False)

    def offer_plan(self, judge: Judge, options: PlanOptions, writer: Writer) -> PlanOffer:
        request, options = judge.request, options.by_default(cost="bytes")
        # Beside a Hugging Face model, the float file is given as the target.
        is_beside = request.model.kind is not KIND
        model = open_gguf(request.target.value, "target") if is_beside and request.target else self.model
        if is_beside and any(tensor.type not in FLOAT_TYPES for tensor in model.tensors.values()):
            raise InputError(NEEDS_FLOAT_FILE)
        if options.output is not None and options.suffix != ".gguf":
            raise InputError("The plan for a GGUF model is a GGUF file. Give an --output that ends in .gguf.")
        unusable = {
            "target": request.target and not is_beside,
            "recipe": request.recipe,
            "remedies": "remedies" in options.asked,
        }
        unusable |= {"cost": options.cost != "bytes", "save-recipe": options.saves_recipe}
        for name in (
            name for name, is_given in {**unusable, "goal on latency": options.latency_goal}.items() if is_given
        ):
            raise InputError(
                "The plan for a GGUF model chooses each tensor's type itself, for a --budget or a --goal on accuracy. "
                f"Leave the --{name} out."
            )
        judge.check([], ["imatrix"])
        asked = TypesRequest(request.backend_options.get("imatrix"), options.output, judge.new_folder(), judge.progress)
        if options.output is not None:
            writer.reserve(options.output, "--output", asked.side_files)
        if self.llama is None or not shutil.which(QUANTIZER):
            why = why_missing() if self.llama is None else f"{QUANTIZER} is not on the PATH"
            raise InputError(f"llama.cpp writes and proves a GGUF plan, and {why}. {HOW_TO_GET}")
        reference, data = self._reference, self.enough_text()
        announce(reference.forecast("plan", data))
        case = Case(reference.model, Setup({}, None, "", ""), data, judge.tasks())
        most_bytes = options.budget.in_bytes(reference.count_weights) if options.budget else None
        backend = TypesBackend(model, case, self.llama, replace(asked, most_bytes=most_bytes), self)
        candidate = backend.candidate(data)
        candidate.case = judge.case(candidate)
        return PlanOffer(options, EditableTarget(candidate, backend, judge.provenance(candidate), backend.samples))
