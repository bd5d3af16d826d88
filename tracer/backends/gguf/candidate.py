"""A GGUF file, opened against a transformers model."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from gguf import GGMLQuantizationType as Type

from tracer.backends.gguf import settings
from tracer.backends.gguf.decoding import FileDecoder, texts_in
from tracer.backends.gguf.file import GgufFile
from tracer.backends.gguf.llama_cpp import HOW_TO_GET, LlamaCpp, LlamaCrash, find_library, why_missing
from tracer.backends.gguf.pairing import EMBEDDING
from tracer.backends.gguf.target import SAMPLED_TOKENS, GgufTarget
from tracer.backends.gguf.tokenizer import text_settings_of
from tracer.backends.hf.comparing import Differences, ServingSettings
from tracer.backends.torch.pretrained import config_of, pretrained_in
from tracer.backends.torch.reference import TorchReference
from tracer.core.case import Case
from tracer.core.errors import BrokenModel, CannotRun, InputError
from tracer.core.protocols import Arrays, Batch, Runner, Setup
from tracer.execution.candidates import Candidate
from tracer.execution.timing import Timer

Compare = Callable[[ServingSettings], Differences]  # with the model's
_UNUSED_ROWS = 0.01  # of an embedding, at most, that a converter adds or drops
RUNTIME = "llama.cpp, on ggml's CPU kernels"
_UNITS = "Unit by unit, ggml runs the weight MatMuls. The rest is FP32, with the file's norms and metadata."
_SOME_ROWS = (
    f"This build has no AVX2, so each MatMul by itself got only the {SAMPLED_TOKENS} tokens of a batch with the "
    "largest activations. The outputs come from its kernels on every token."
)


def start_llama(resources: ExitStack, cache_types: Sequence[Type] = ()) -> LlamaCpp | None:
    if (library := find_library()) is None:
        return None
    resources.callback((llama := LlamaCpp(library, cache_types)).close)
    return llama


def run_file(llama: LlamaCpp, file: GgufFile, batch: Batch, vocabulary: int = 0) -> Arrays:
    return FileDecoder(llama, file, vocabulary).outputs(batch)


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
            for _, _, tokens in texts_in(batch):
                llama.prefill(self.file, tokens, with_logits=False)

        return None if llama is None else lambda batch: partial(run, batch)


def open_target(
    reference: TorchReference, file: GgufFile, compare: Compare, cache_types: Sequence[Type], resources: ExitStack
) -> GgufCandidate:
    """Raises BrokenModel."""
    config, data = config_of(reference.module), reference.data
    if config is None or not pretrained_in(reference.module).can_generate() or config.is_encoder_decoder:
        raise InputError(
            f"A GGUF file is compared with a causal language model of transformers, and {reference.label} is none. "
            "Give the Hugging Face model or the float GGUF file that it was made from."
        )
    config = config.get_text_config()
    shape, ours = file.tensors[EMBEDDING].shape, (config.vocab_size, config.hidden_size)
    if shape[1] != ours[1] or abs(shape[0] - ours[0]) > _UNUSED_ROWS * ours[0]:
        raise BrokenModel(
            f"{file.label} has an embedding of {list(shape)}, and the model one of {list(ours)}. "
            "Give the model that it was made from."
        )
    llama, failure, gaps = start_llama(resources, cache_types), None, list[str]()
    faults = [difference.words for difference in settings.differences(file, reference.module, config)]
    if llama is None:
        gaps.append(f"{why_missing()}, so the file was only emulated, and its tokenizer not run. {HOW_TO_GET}")
    else:
        try:
            llama.load(file)
        except CannotRun as error:
            failure = error
            faults.append(f"it does not load, since {error}")
    running = None if failure else llama
    if cache_types:
        _require_cache(file, running)
    found = compare(ServingSettings(text=text_settings_of(file, running)))
    decoder = None if running is None else FileDecoder(running, file, config.vocab_size)
    whole = None if running is None else partial(run_file, running, file, vocabulary=config.vocab_size)
    runtime = "none: emulated only" if llama is None else RUNTIME
    runtime += f", with {' keys and '.join(kind.name for kind in cache_types)} values" if cache_types else ""

    def open_case() -> Case:
        model = reference.model
        target = GgufTarget(model, config, file, data.load(model.probes[0]), llama, decoder, failure)
        notes = () if llama is None else (f"{_UNITS} {_SOME_ROWS}" if target.is_sampled else _UNITS,)
        setup = Setup(target.points, target, types_in(file), runtime, notes=notes, not_checked=target.gaps)
        return Case(model, setup, data)

    return GgufCandidate(
        kind=None if llama is None else "gguf",
        label=file.label,
        runtime=runtime,
        data=data,
        open_case=open_case,
        notes=tuple(found.notes),
        faults=(*faults, *found.faults),
        decoder=decoder,
        not_checked=(*gaps, *found.gaps),
        files=file.paths,
        size_bytes=file.size_bytes,
        whole=whole,
        is_timed_singly=True,
        file=file,
        llama=llama,
        failure=failure,
    )


def _require_cache(file: GgufFile, llama: LlamaCpp | None) -> None:
    if llama is None:
        raise InputError(f"--kv-cache needs llama.cpp to run {file.label}, and it does not. Leave it out.")
    try:
        llama.rotated_cache(file)
    except LlamaCrash:
        pass  # The trace shows it.
    except CannotRun as error:
        raise InputError(f"--kv-cache does not work with {file.label}: {error}. Give another type.") from None


def types_in(file: GgufFile) -> str:
    """Of its matrices, the commonest first."""
    counts = Counter(tensor.type.name for tensor in file.tensors.values() if len(tensor.shape) > 1)
    return ", ".join(name for name, _ in counts.most_common(4))
