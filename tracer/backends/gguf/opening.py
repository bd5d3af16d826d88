"""What the one opener asks of this backend."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tracer.backends.gguf.candidate import GgufCandidate, open_target, run_file, start_llama
from tracer.backends.gguf.file import GgufFile, open_gguf
from tracer.backends.gguf.llama_cpp import HOW_TO_GET, QUANTIZER, LlamaCpp, why_missing
from tracer.backends.gguf.pairing import cannot_pair
from tracer.backends.gguf.plan.backend import Order, TypesBackend
from tracer.backends.gguf.reference import module_of
from tracer.backends.gguf.tokenizer import FileProcessor, transformers_reading
from tracer.backends.onnx.reference import Reference
from tracer.backends.torch.loading import LoadedModule, load_module
from tracer.backends.torch.reference import TorchReference
from tracer.core.case import Case
from tracer.core.errors import CannotRun, InputError
from tracer.core.files import StrPath
from tracer.core.protocols import Batch, Setup
from tracer.core.request import Request
from tracer.core.tasks import Tasks
from tracer.data.raw import Processor
from tracer.data.sources import is_text
from tracer.data.text import read_running_text
from tracer.execution.candidates import Candidate

_CONFIRMING_TOKENS = 32
_SAME_MODEL = 0.05  # rel-L2 of the logits; llama.cpp's BF16 activations and fp16 cache cost about 0.01


class GgufOpener(ExitStack):
    """It owns llama.cpp's processes."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        self._request = request

    @cached_property
    def model(self) -> GgufFile:
        return open_gguf(self._request.model, "model")

    @cached_property
    def llama(self) -> LlamaCpp | None:
        """For the model's file."""
        return start_llama(self)

    def load_model(self, device: str | None) -> LoadedModule:
        return replace(load_module(module_of(self.model), device), label=self.model.label)

    def processor(self, config: Any) -> Processor:
        return transformers_reading(self.model, config) if self.llama is None else FileProcessor(self.model, self.llama)

    def confirmed(self, reference: TorchReference) -> TorchReference:
        """transformers may read a file in another way than llama.cpp, and every target would then be blamed."""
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

    def open_target(self, source: StrPath, reference: Reference, processor: Callable[[], Processor]) -> GgufCandidate:
        if not isinstance(reference, TorchReference):
            raise InputError(
                "The target is a GGUF file, and the model is ONNX. Give the Hugging Face model or the float GGUF file."
            )
        file, data = open_gguf(source, "target"), self._request.data
        text = (processor(), read_running_text(Path(data).expanduser())) if is_text(data) else None
        return open_target(reference, file, text, self)

    def require_quantizer(self) -> None:
        if self.llama is None or not shutil.which(QUANTIZER):
            why = why_missing() if self.llama is None else f"{QUANTIZER} is not on the PATH"
            raise InputError(f"llama.cpp writes and proves a GGUF plan, and {why}. {HOW_TO_GET}")

    def choosing_types(self, reference: Reference, tasks: Tasks, order: Order) -> tuple[Candidate, TypesBackend]:
        assert isinstance(reference, TorchReference) and self.llama is not None
        case = Case(reference.model, Setup({}, None, "", ""), reference.data, tasks)
        backend = TypesBackend(self.model, case, self.llama, order, self)
        return backend.candidate(reference.data), backend
