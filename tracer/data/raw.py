"""Text, images and audio, made into a model's inputs by its own tokenizer or processor."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from tracer.core.errors import InputError
from tracer.core.protocols import Arrays, InputSpec
from tracer.data.datasets import Dataset, Sampling, Store
from tracer.data.feeds import Feeds
from tracer.data.readers import MAX_UNPACKED_BYTES
from tracer.data.stacked import Stacked
from tracer.data.text import Passage, TextFile, text_of

_MOST_CHARACTERS_A_TOKEN = 64  # on average over a window, so that only parts of a long text are tokenized
_MOST_CHARACTERS_AT_ONCE = 4 << 20

Tokens = Mapping[str, Sequence[int]]  # input_ids, and token_type_ids where there are two texts


@dataclass(frozen=True)
class TextModel:
    """What a tokenizer's folder says of its model."""

    input_names: tuple[str, ...] = ("input_ids", "attention_mask")
    pad_id: int = 0
    longest: int | None = None  # the most tokens that it takes
    is_causal: bool | None = None  # None: not known
    first_id: int | None = None  # that starts every text
    decoder_first_id: int | None = None  # of an encoder-decoder


class Processor(Protocol):
    """A model's own preprocessing. Each member raises InputError where the model has none of that kind."""

    @property
    def text_model(self) -> TextModel: ...

    def tokenize(self, passage: Passage, longest: int | None) -> tuple[Tokens, bool]:
        """With its special tokens, and whether it was cut short."""

    def chat_text(self, passage: Passage) -> str:
        """As the model's template writes it."""

    def chat_with_images(self, passage: Passage, folder: Path) -> Arrays:
        """A batch of one. The chat names its images from this folder."""

    def token_stream(self, text: str) -> Sequence[int]:
        """Without special tokens."""

    def spell(self, ids: Sequence[int]) -> str: ...

    def image(self, file: Path) -> Arrays:
        """A batch of one."""

    def audio(self, file: Path) -> tuple[Arrays, bool]:
        """A batch of one, and whether the clip was cut short."""


@dataclass(frozen=True)
class Padded:
    """Tokenized samples. A batch is padded on the right to its longest, unless the model fixes the length."""

    samples: Sequence[Tokens]
    specs: tuple[InputSpec, ...]
    model: TextModel
    length: int | None
    fixed_batch: int | None

    @property
    def count(self) -> int:
        return len(self.samples)

    def read(self, rows: Sequence[int]) -> Arrays:
        chosen = [self.samples[row] for row in rows]
        lengths = np.array([len(sample["input_ids"]) for sample in chosen])
        mask = np.arange(self.length or lengths.max()) < lengths[:, None]
        ids, types = np.full(mask.shape, self.model.pad_id), np.zeros(mask.shape, int)
        for row, (sample, length) in enumerate(zip(chosen, lengths, strict=True)):
            ids[row, :length], types[row, :length] = sample["input_ids"], sample.get("token_type_ids", 0)
        made = {
            "input_ids": ids,
            "attention_mask": mask,
            "token_type_ids": types,
            "position_ids": np.broadcast_to(np.arange(mask.shape[1]), mask.shape),
            "decoder_input_ids": np.insert(ids[:, :-1], 0, self.model.decoder_first_id or 0, axis=1),
            "decoder_attention_mask": mask,
            "use_cache_branch": np.zeros(1, bool),
        }
        return {
            spec.name: np.array(made[role] if role in made else _empty_cache(spec, len(rows)), spec.dtype or np.int64)
            for spec in self.specs
            if (role := _role(spec, self.specs))
        }


_ROLES = {
    **dict.fromkeys(("input_ids", "input_word_ids", "ids", "tokens", "token_ids"), "input_ids"),
    **dict.fromkeys(("attention_mask", "input_mask", "mask", "encoder_attention_mask"), "attention_mask"),
    **dict.fromkeys(("token_type_ids", "segment_ids", "input_type_ids"), "token_type_ids"),
    **{name: name for name in ("position_ids", "decoder_input_ids", "decoder_attention_mask", "use_cache_branch")},
}


def _role(spec: InputSpec, specs: Sequence[InputSpec]) -> str | None:
    name = spec.name.casefold().removesuffix(":0")
    if name.startswith("past") and spec.shape and spec.shape[1:].count(None) == 1:
        return "cache"
    is_only_input = len(specs) == 1 and (spec.dtype is None or np.dtype(spec.dtype).kind in "iu")
    return "input_ids" if is_only_input else _ROLES.get(name)


def _empty_cache(spec: InputSpec, rows: int) -> np.ndarray:
    return np.zeros((rows, *(size or 0 for size in (spec.shape or ())[1:])))


def load_text(
    file: TextFile, specs: Sequence[InputSpec], sampling: Sampling, processor: Processor, context: int | None
) -> Dataset:
    """Windows of `context` tokens for a causal model. Otherwise a line is a sample, of at most `context` tokens."""
    if any(one.images for one in file.chats):
        return _chats_with_images(file, specs, sampling, processor, context)
    model, label = processor.text_model, os.fspath(file.path)
    roles = {_role(spec, specs): spec for spec in specs}
    if specs and (None in roles or "input_ids" not in roles):
        raise InputError(
            f"Text cannot be made into the model's input {roles.get(None, specs[0]).name!r}. "
            "Save the model's inputs as arrays, and give those."
        )
    shape = roles["input_ids"].shape if specs else None
    batch, length = shape if shape is not None and len(shape) == 2 else (None, None)
    longest = length or model.longest
    if context is not None and longest is not None and context > longest:
        raise InputError(f"--context is {context}, and the model takes at most {longest} tokens. Give no more.")
    names = model.input_names
    if context is not None and model.is_causal is not False:
        tokens, total, note = _windows(file, sampling, batch, processor, context)
        names = ("input_ids",)
    else:
        tokens, total, note = _lines(file, sampling, batch, processor, context or longest)
    if specs and "attention_mask" not in roles:  # it would read padding as text
        sizes = {len(sample["input_ids"]) for sample in tokens.values()}
        batch = batch or (1 if len(sizes) > 1 else None)
        if sizes != {length or next(iter(sizes))} and (length or batch != 1):
            note += " The model takes no attention mask, so it reads the padding too."
    store = Padded(list(tokens.values()), tuple(specs) or tuple(map(InputSpec, names)), model, length, batch)
    return _picked(label, store, list(tokens), total, sampling, note)


def _picked(
    label: str, store: Store, origins: Sequence[int], total: int | None, sampling: Sampling, *notes: str
) -> Dataset:
    """`store` holds only the samples that were chosen, which stand at `origins` in the source."""
    return Dataset(label, store, tuple(range(store.count)), total, notes=notes, origins=origins).first(sampling.count)


def _windows(
    file: TextFile, sampling: Sampling, batch: int | None, processor: Processor, context: int
) -> tuple[dict[int, Tokens], int | None, str]:
    text, first = file.running_text(processor.chat_text), processor.text_model.first_id

    def cut(part: str) -> np.ndarray:
        stream = list(processor.token_stream(part))
        ids = np.array(stream if first is None or stream[:1] == [first] else [first, *stream], np.int64)
        if len(ids) < context:
            raise InputError(f"{file.path} has {len(ids)} tokens, fewer than --context {context}. Give more text.")
        windows = ids[: len(ids) - len(ids) % context].reshape(-1, context)
        if first is not None:  # as llama-perplexity does: a model that was trained with it is lost without it
            windows[:, 0] = first
        return windows

    note, stretch = f"A sample is a window of {context} tokens.", context * _MOST_CHARACTERS_A_TOKEN
    count = sampling.earlier_count or sampling.count
    if count is None or len(text) <= max(_MOST_CHARACTERS_AT_ONCE, 2 * count * stretch):
        windows = cut(text)
        chosen = sampling.positions(len(windows), batch)
        return {at: {"input_ids": windows[at].tolist()} for at in chosen}, len(windows), note
    if sampling.in_order:
        windows = cut(text[: (count + (batch or 1)) * stretch])
        return {at: {"input_ids": windows[at].tolist()} for at in sampling.positions(len(windows), batch)}, None, note
    parts = {at: text[at * stretch : (at + 1) * stretch] for at in sampling.positions(len(text) // stretch, batch)}
    note += f" Sample N starts at character N x {stretch:,} of the text."
    return {at: {"input_ids": cut(part)[0].tolist()} for at, part in parts.items()}, len(text) // stretch, note


def _lines(
    file: TextFile, sampling: Sampling, batch: int | None, processor: Processor, longest: int | None
) -> tuple[dict[int, Tokens], int | None, str]:
    passages = file.passages
    chosen = sampling.positions(len(passages), batch, lambda: [one.text if one.pair else one.line for one in passages])
    results = {at: processor.tokenize(passages[at], longest) for at in chosen}
    if empty := [passages[at] for at, (tokens, _) in results.items() if not tokens["input_ids"]]:
        raise InputError(f"Line {empty[0].line} of {file.path} gives no tokens. Remove it, or check the tokenizer.")
    note = "A sample is a line of text."
    if cut := sum(is_cut for _, is_cut in results.values()):
        note += f" {cut} of {len(results)} were cut to {longest} tokens."
    if processor.text_model.is_causal:
        note += " For running text, give --context."
    return {at: tokens for at, (tokens, _) in results.items()}, len(passages), note


def _chats_with_images(
    file: TextFile, specs: Sequence[InputSpec], sampling: Sampling, processor: Processor, context: int | None
) -> Dataset:
    passages = file.passages
    if context is not None:
        raise InputError("--context cannot cut a chat that has images. Leave it out.")
    if plain := [one for one in passages if not one.chat]:
        raise InputError(
            f"Line {plain[0].line} of {file.path} is no chat, and others are chats with images. Remove it."
        )
    label, chosen = os.fspath(file.path), sampling.positions(len(passages))
    feeds = _held((processor.chat_with_images(passages[at], file.path.parent) for at in chosen), label)
    return _picked(label, Feeds(feeds, specs, label), chosen, len(passages), sampling, "A sample is a chat.")


def chat_prompts(file: Path, count: int, processor: Processor) -> list[tuple[str, Arrays]]:
    """The first chats, each up to its last question: that question, and the feed that asks for the answer."""
    found = []
    for passage in TextFile(file).chats[:count]:
        end = max((at for at, turn in enumerate(passage.chat, 1) if turn["role"] != "assistant"), default=1)
        asking = replace(passage, chat=passage.chat[:end], is_prompt=True)
        if asking.images:
            feed = processor.chat_with_images(asking, file.parent)
        else:
            feed = {"input_ids": np.array([processor.tokenize(asking, None)[0]["input_ids"]])}
        found.append((text_of(asking.chat[-1]), feed))
    return found


def load_audio(
    files: Sequence[Path], specs: Sequence[InputSpec], sampling: Sampling, processor: Processor, label: str
) -> Dataset:
    """Each clip runs by itself, since padding changes what many speech models make of it."""
    cut: list[bool] = []

    def features(file: Path) -> Arrays:
        feed, is_cut = processor.audio(file)
        cut.append(is_cut)
        return feed

    chosen = sampling.positions(len(files))
    store = Feeds(_held((features(files[at]) for at in chosen), label), specs, label)
    store.check(range(store.count))
    note = f"{sum(cut)} of {len(cut)} clips are longer than the model takes, and only their start is used."
    return _picked(label, store, chosen, len(files), sampling, *([note] if any(cut) else []))


def _held(feeds: Iterable[Arrays], label: str) -> list[dict[str, np.ndarray]]:
    found, size = list[dict[str, np.ndarray]](), 0
    for feed in feeds:
        if (size := size + sum(array.nbytes for array in feed.values())) > MAX_UNPACKED_BYTES:
            raise InputError(
                f"The samples in {label} pass the limit of {MAX_UNPACKED_BYTES >> 30} GiB once they are prepared. "
                f"Give --samples {len(found)} or fewer."
            )
        found.append(dict(feed))
    return found


def load_images(
    files: Sequence[Path], specs: Sequence[InputSpec], sampling: Sampling, prepare: Callable[[Path], Arrays], label: str
) -> Dataset:
    shape = specs[0].shape if specs else None
    chosen = sampling.positions(len(files), shape[0] if shape and len(shape) > 3 else None)
    feeds = _held((prepare(files[at]) for at in chosen), label)
    store: Stacked | Feeds
    if len({tuple(array.shape for array in feed.values()) for feed in feeds}) == 1:
        store = Stacked({name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}, specs, label)
    else:
        store = Feeds(feeds, specs, label)
    data = _picked(label, store, chosen, len(files), sampling)
    store.check(data.positions)
    return data
