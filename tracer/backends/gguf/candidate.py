"""A GGUF file, opened against a transformers model."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np

from tracer.backends.gguf.file import GgufFile
from tracer.backends.gguf.llama_cpp import HOW_TO_GET, RATION, RATIONED, LlamaCpp, find_library, why_missing
from tracer.backends.gguf.pairing import EMBEDDING
from tracer.backends.gguf.target import GgufTarget
from tracer.backends.gguf.tokenizer import other_tokens
from tracer.backends.torch.pretrained import config_of
from tracer.backends.torch.reference import TorchReference
from tracer.core.case import Case
from tracer.core.errors import BrokenModel, CannotRun, InputError
from tracer.core.protocols import Arrays, Batch, Runner, Setup
from tracer.data.raw import Processor
from tracer.execution.candidates import Candidate
from tracer.execution.timing import Timer

RUNTIME = "llama.cpp, on ggml's CPU kernels"
_UNITS = "Unit by unit, ggml runs the weight MatMuls. The rest is FP32, with the file's norms and metadata."
_SOME_ROWS = (
    f"Each MatMul got the {RATION} tokens of a batch with the largest activations; the other tokens are emulated."
)
_NO_TEXT = "The data is no text, so the file's tokenizer was not compared with the model's."

Text = tuple[Processor, str]  # the model's tokenizer, and the user's text


def start_llama(resources: ExitStack) -> LlamaCpp | None:
    if (library := find_library()) is None:
        return None
    resources.callback((llama := LlamaCpp(library)).close)
    return llama


def _texts(batch: Batch) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each row, with the positions that are no padding and their tokens."""
    ids = batch.feed.get("input_ids", next(iter(batch.feed.values())))
    mask = batch.feed.get("attention_mask", np.ones_like(ids))
    for row, (tokens, kept) in enumerate(zip(ids, mask != 0, strict=True)):
        if kept.any():
            yield row, kept, tokens[kept]


def run_file(llama: LlamaCpp, file: GgufFile, batch: Batch) -> Arrays:
    ids = batch.feed.get("input_ids", next(iter(batch.feed.values())))
    logits = np.zeros((*ids.shape, file.tensors[EMBEDDING].shape[0]), np.float32)
    for row, kept, tokens in _texts(batch):
        logits[row, slice(None) if kept.all() else kept] = llama.decode(file, tokens)
    return {"logits": logits}


@dataclass(kw_only=True, eq=False)
class GgufCandidate(Candidate):
    file: GgufFile
    llama: LlamaCpp | None
    failure: CannotRun | None  # why llama.cpp does not load it

    def runner(self) -> Runner:
        if self.failure is not None:
            raise BrokenModel(f"{self.label} does not load: {self.failure}.", "load", self.failure)
        return super().runner()

    def timer(self) -> Timer | None:
        """The time that the logits take to leave llama.cpp's process is not the model's."""
        llama = self.llama if self.whole else None

        def run(batch: Batch) -> None:
            assert llama is not None
            for _, _, tokens in _texts(batch):
                llama.decode(self.file, tokens, with_logits=False)

        return None if llama is None else lambda batch: partial(run, batch)


def open_target(reference: TorchReference, file: GgufFile, text: Text | None, resources: ExitStack) -> GgufCandidate:
    """Raises BrokenModel."""
    config, data = config_of(reference.module), reference.data
    if config is None or not any("CausalLM" in name or "LMHead" in name for name in _classes(reference)):
        raise InputError(
            f"A GGUF file is compared with a causal language model of transformers, and {reference.label} is none. "
            "Give the Hugging Face model or the float GGUF file that it was made from."
        )
    config = config.get_text_config()
    if (shape := file.tensors[EMBEDDING].shape) != (ours := (config.vocab_size, config.hidden_size)):
        raise BrokenModel(
            f"{file.label} has an embedding of {list(shape)}, and the model one of {list(ours)}. "
            "Give the model that it was made from."
        )
    llama, failure, gaps, faults = start_llama(resources), None, list[str](), list[str]()
    if llama is None:
        gaps.append(f"{why_missing()}, so the file was only emulated, and its tokenizer not run. {HOW_TO_GET}")
    else:
        try:
            llama.load(file)
        except CannotRun as error:
            failure = error
            gaps.append(f"The file was not run whole: {error}.")
    if llama is not None and failure is None and text is not None:
        try:
            faults += filter(None, [other_tokens(file, llama, *text)])
        except CannotRun as error:
            gaps.append(f"The file's tokenizer does not run: {error}.")
    gaps += [f"The outputs are those for the model's tokens, not the file's: {fault}." for fault in faults]
    whole = None if llama is None or failure else partial(run_file, llama, file)
    is_rationed = llama is not None and failure is None and llama.is_rationed(file)
    runtime = "none: emulated only" if llama is None else RUNTIME

    def open_case() -> Case:
        model = reference.model
        target = GgufTarget(model, config, file, data.load(model.probes[0]), llama, whole, faults, is_rationed)
        notes = () if llama is None else (f"{_UNITS} {_SOME_ROWS}" if is_rationed else _UNITS,)
        setup = Setup(target.points, target, types_in(file), runtime, notes=notes, not_checked=target.gaps)
        return Case(model, setup, data)

    return GgufCandidate(
        kind=None if llama is None else "gguf",
        label=file.label,
        runtime=runtime,
        data=data,
        open_case=open_case,
        notes=(*(() if text else (_NO_TEXT,)), *((RATIONED,) if is_rationed else ())),
        not_checked=tuple(gaps),
        files=file.paths,
        size_bytes=file.size_bytes,
        whole=whole,
        is_timed_singly=True,
        file=file,
        llama=llama,
        failure=failure,
    )


def _classes(reference: TorchReference) -> list[str]:
    return [kind.__name__ for part in reference.module.modules() for kind in type(part).__mro__]


def types_in(file: GgufFile) -> str:
    """Of its matrices, the commonest first."""
    counts = Counter(tensor.type.name for tensor in file.tensors.values() if len(tensor.shape) > 1)
    return ", ".join(name for name, _ in counts.most_common(4))
