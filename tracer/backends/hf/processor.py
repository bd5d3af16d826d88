"""A model's own tokenizer, image processor and feature extractor."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tracer.backends.hf.sources import Source, is_checkpoint, library, quietly
from tracer.backends.hf.texts import TextSettings, refused_chat, settings_of_tokenizer
from tracer.core.errors import InputError
from tracer.core.protocols import Arrays
from tracer.core.request import Request
from tracer.data.audio import read_audio
from tracer.data.images import read_image
from tracer.data.raw import TextModel, Tokens
from tracer.data.text import Passage, text_of

_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "preprocessor_config.json", "processor_config.json")
_NO_LIMIT = 10**9  # a tokenizer without a limit states a huge one


def files_beside(model: Any) -> list[Path]:
    """Exporters put the tokenizer beside the model, and the Hub's repositories one folder up."""
    for folder in Path(os.path.abspath(os.path.expanduser(model))).parents[:2]:
        if found := [folder / name for name in _FILES if os.path.isfile(folder / name)]:
            return [*found, folder / "config.json"]
    return []


def brings_processor(request: Request, config: Any = None) -> bool:
    model = request.model.value
    is_beside = isinstance(model, str | os.PathLike) and bool(files_beside(model))
    return is_checkpoint(model) or is_beside or bool(config is not None and config.name_or_path)


def processor_for(request: Request, config: Any = None) -> "HubProcessor":
    """Returns the processor that was named, or else the one that lies with the model. `config` is the model's."""
    model = request.model.value
    given = request.processor or (model if is_checkpoint(model) else None)
    if given is None and config is not None and config.name_or_path:
        # It was loaded by name, so its tokenizer may be in the cache. The user named no download.
        return HubProcessor(Source(config.name_or_path, config.name_or_path), config)
    if given is None and isinstance(model, str | os.PathLike):
        given = next((file.parent for file in files_beside(model)), None)
    if given is None:
        raise InputError(
            "Text and images need the model's tokenizer or image processor, and none lies with the model. "
            "Name it with --processor FOLDER or --processor hf:NAME."
        )
    return HubProcessor(Source.of(given, request.trust_remote_code), config)


class HubProcessor:
    """The `Processor` of tracer.data.raw."""

    def __init__(self, source: Source, config: Any = None) -> None:
        """`config` is the model's, where that is loaded."""
        self._source, self._given_config = source, config

    @cached_property
    def _config(self) -> Any:
        try:
            return self._given_config or self._source.load("configuration", library().AutoConfig.from_pretrained)
        except InputError:
            return None

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self._source.load("tokenizer", library().AutoTokenizer.from_pretrained)
        # From a config.json alone, transformers makes a tokenizer that knows no words.
        if len(tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)) < 2:
            raise InputError(f"{self._source.label} holds no tokenizer. Name one with --processor FOLDER or hf:NAME.")
        return tokenizer

    def save_tokenizer(self, folder: Path) -> bool:
        saved = self.tokenizer.save_pretrained(folder)
        if self.preprocessing():
            with quietly(), suppress(InputError):
                self._whole_processor.save_pretrained(folder)
        # Indentation is over half of this file, and a size budget has better uses for megabytes.
        if (file := folder / "tokenizer.json").exists():
            compact = json.dumps(json.loads(file.read_bytes()), ensure_ascii=False, separators=(",", ":"))
            file.write_text(compact, "utf-8")
        return bool(saved)

    @cached_property
    def text_model(self) -> TextModel:
        tokenizer, config = self.tokenizer, self._config
        settings = {} if config is None else config.get_text_config().to_dict()
        limits = [tokenizer.model_max_length, settings.get("max_position_embeddings"), settings.get("n_positions")]
        start = settings.get("decoder_start_token_id") if settings.get("is_encoder_decoder") else None
        names = [name for name in tokenizer.model_input_names if name != "token_type_ids" or self._has_types(settings)]
        pad_ids = (
            settings.get("pad_token_id"),
            tokenizer.pad_token_id,
        )  # A classifier finds its last token by the first.
        return TextModel(
            input_names=(*names, *(() if start is None else ("decoder_input_ids",))),
            pad_id=next((one for one in pad_ids if isinstance(one, int) and one >= 0), 0),
            longest=min((limit for limit in limits if limit and 0 < limit < _NO_LIMIT), default=None),
            is_causal=None if config is None or not config.architectures else _is_causal(config.architectures),
            first_id=tokenizer.bos_token_id if tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id] else None,
            decoder_first_id=start,
        )

    @staticmethod
    def _has_types(settings: dict[str, Any]) -> bool:
        return not settings or bool(settings.get("type_vocab_size"))

    def tokenize(self, passage: Passage, longest: int | None) -> tuple[Tokens, bool]:
        tokenizer, text = self.tokenizer, passage.text
        if passage.chat:
            text = self.chat_text(passage) if tokenizer.chat_template else self.chat_text(passage).rstrip("\n")
        options = {"add_special_tokens": not (passage.chat and tokenizer.chat_template), "return_token_type_ids": True}
        tokens = tokenizer(text, passage.pair, verbose=False, **options)
        if longest is None or len(tokens["input_ids"]) <= longest:
            return dict(tokens), False
        if longest <= tokenizer.num_special_tokens_to_add(passage.pair is not None):
            raise InputError(f"{longest} tokens leave no room beside the special ones. Give a larger --context.")
        with quietly():
            return dict(tokenizer(text, passage.pair, truncation=True, max_length=longest, **options)), True

    @cached_property
    def text_settings(self) -> TextSettings:
        """Without its stop tokens, which are the model's."""
        return settings_of_tokenizer(self.tokenizer)

    def chat_text(self, passage: Passage) -> str:
        return self.text_settings.chat_text(passage)

    def preprocessing(self) -> dict[str, Any]:
        """The settings of its image processor or feature extractor, if it has one."""
        from transformers import FeatureExtractionMixin, ImageProcessingMixin

        found: dict[str, Any] = {}
        for read in (ImageProcessingMixin.get_image_processor_dict, FeatureExtractionMixin.get_feature_extractor_dict):
            with suppress(InputError):
                found |= self._source.load("processor", read)[0]
        return found

    def token_stream(self, text: str) -> Sequence[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def spell(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    @cached_property
    def _image_processor(self) -> Any:
        # The name at the top of transformers demands torchvision, which the class itself can do without.
        library()
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        return self._source.load("image processor", AutoImageProcessor.from_pretrained)

    def image(self, file: Path) -> Arrays:
        processor = self._image_processor
        is_grey = self._config is not None and self._config.to_dict().get("num_channels") == 1
        with quietly():
            arrays = processor(images=[read_image(file, is_grey)], return_tensors="np")
        return {name: np.asarray(arrays[name]) for name in processor.model_input_names if name in arrays}

    @cached_property
    def _whole_processor(self) -> Any:
        return self._source.load("processor", library().AutoProcessor.from_pretrained)

    def chat_with_images(self, passage: Passage, folder: Path) -> Arrays:
        processor = self._whole_processor
        if not hasattr(processor, "image_processor") or not processor.chat_template:
            raise InputError(f"{self._source.label} takes no chats with images. Give chats of text alone.")
        if remote := [name for name in passage.images if not name or "://" in name or name.startswith("data:")]:
            raise InputError(
                f"Line {passage.line} of the data names the image {remote[0][:60]!r}. Give the path of a file."
            )
        images = [read_image(folder / os.path.expanduser(name), False) for name in passage.images]
        try:
            with quietly():
                chat = [turn | {"content": _parts_of(turn)} for turn in passage.chat]
                text = processor.apply_chat_template(chat, add_generation_prompt=passage.is_prompt, tokenize=False)
                has_start = text.startswith(processor.tokenizer.bos_token or "\0")
                arrays = processor(
                    text=[text],
                    images=[images] if images else None,
                    add_special_tokens=not has_start,
                    return_tensors="pt",
                )
        except Exception as error:  # a template is a program, and may fail in any way
            raise refused_chat(passage.line, error) from None
        return {name: np.asarray(value) for name, value in arrays.items()}

    @cached_property
    def _feature_extractor(self) -> Any:
        return self._source.load("feature extractor", library().AutoFeatureExtractor.from_pretrained)

    def audio(self, file: Path) -> tuple[Arrays, bool]:
        extractor = self._feature_extractor
        values = read_audio(file, extractor.sampling_rate)
        with quietly():
            arrays = extractor(values, sampling_rate=extractor.sampling_rate, return_tensors="np")
        feed = {name: np.asarray(arrays[name]) for name in extractor.model_input_names if name in arrays}
        return feed, len(values) > getattr(extractor, "n_samples", len(values))


def _parts_of(turn: dict[str, Any]) -> list[dict[str, Any]]:
    if not isinstance(turn.get("content"), list):
        return [{"type": "text", "text": text_of(turn)}]
    return [part if part["type"] == "text" else {"type": "image"} for part in turn["content"]]


def _is_causal(architectures: Sequence[str]) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    known = set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    return any(name in known or name.endswith("ForCausalLM") for name in architectures)
