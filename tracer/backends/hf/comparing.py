"""Compares all that shapes an answer besides the weights, for folders and GGUF files alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tracer.backends.hf.config_differences import (
    config_differences,
    differences_in,
    generation_differences,
    shorter_context,
)
from tracer.backends.hf.processor import HubProcessor
from tracer.backends.hf.text_differences import stop_differences, text_differences
from tracer.backends.hf.texts import TextSettings, ids_in
from tracer.core.errors import CannotRun, InputError
from tracer.data.sources import is_text
from tracer.data.text import TextFile

_MOST_CHATS = 32


@dataclass(frozen=True)
class ServingSettings:
    """Of the model or of a target. What is None is not there."""

    config: Any = None
    generation: Any = None
    text: TextSettings | None = None
    preprocessing: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(model: Any, processor: Callable[[], Any]) -> "ServingSettings":
        """`model` is one of transformers, and `processor` raises InputError if there is none."""
        generation, text, preprocessing = model.generation_config if model.can_generate() else None, None, {}
        try:
            found = processor()
            preprocessing = found.preprocessing() if isinstance(found, HubProcessor) else {}
            text = found.text_settings
        except InputError:
            pass
        if text is not None and generation is not None and not text.is_converted:
            text = replace(text, stop_ids=ids_in(generation.eos_token_id))
        return ServingSettings(model.config, generation, text, preprocessing)


@dataclass(frozen=True)
class Differences:
    faults: Sequence[str] = ()  # clauses
    notes: Sequence[str] = ()
    gaps: Sequence[str] = ()


def compare_settings(ours: ServingSettings, theirs: ServingSettings, data: object) -> Differences:
    """The user's `data` is tried too, if it is text."""
    faults, notes, gaps, generates = list[str](), list[str](), list[str](), ours.generation is not None
    if theirs.config is not None:
        faults += config_differences(ours.config, theirs.config, generates)
        notes += filter(None, [shorter_context(ours.config, theirs.config)])
    if generates and theirs.generation is not None:
        faults += generation_differences(ours.generation, theirs.generation)
    faults += differences_in(ours.preprocessing, theirs.preprocessing, "preprocessor")
    if ours.text is not None and theirs.text is not None:
        file = TextFile(Path(str(data)).expanduser()) if is_text(data) else None
        chats = [] if file is None else [one.chat for one in file.chats[:_MOST_CHATS] if not one.images]
        try:
            text = "" if file is None else file.running_text(lambda _: "")
            faults += text_differences(ours.text, theirs.text, text, chats, generates)
        except CannotRun as error:
            gaps.append(f"The target's tokenizer does not run: {error}.")
        return Differences(faults, notes, gaps)
    if generates and theirs.generation is not None:
        stops = (ids_in(side.generation.eos_token_id) for side in (ours, theirs))
        faults += stop_differences(*(TextSettings(None, str, {}, stop_ids=ids) for ids in stops))
    if ours.text is not theirs.text:
        side = "model" if ours.text is None else "target"
        notes.append(f"The {side} comes without a tokenizer, so tokenizer and chat template were not compared.")
    return Differences(faults, notes)
