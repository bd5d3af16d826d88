"""Where a target's configuration makes it compute or generate something else than the model."""

import inspect
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tracer.backends.hf.sources import library

# These serve training or bookkeeping, or are compared by what they do: the weights by value, and the stop tokens.
_NO_EFFECT = re.compile(
    r"_.*|transformers_version|architectures|auto_map|(torch_)?dtype|use_cache|return_dict|output_.*|quantization_config"
    r"|.*(drop|initializer|init_std|_init|_loss|loss_|jitter|mask_(time|feature)|spec_augment).*|problem_type|label2id"
    r"|pretraining_tp|chunk_size_feed_forward|gradient_checkpointing|tie_word_embeddings|(bos|eos)_token_id"
    r"|max_window_layers|use_sliding_window|(begin_)?suppress_tokens|.*processor_(class|type)|feature_extractor_type"
)
_SAME = 1e-5  # a file may hold a number in float32
_LENGTHS = ("max_position_embeddings", "n_positions")
_FIXED_ROPE = ("default", "linear", "llama3")  # their frequencies do not depend on the longest context
_GREEDY = {
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "stop_strings", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "decoder_start_token_id", "language", "task")),
}
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": None, "typical_p": 1.0}


def config_differences(ours: Any, theirs: Any, generates: bool, where: str = "") -> Iterator[str]:
    """A clause for each, about the target. A key that the model's class does not have is read by nothing."""
    own, other = ours.to_dict(), theirs.to_dict()
    constructors = filter(None, (vars(kind).get("__init__") for kind in type(ours).__mro__))
    declared = {name for method in constructors for name in inspect.signature(method).parameters}
    for key in filter(declared.__contains__, own):
        mine, its = getattr(ours, key, own.get(key)), getattr(theirs, key, other.get(key))
        if isinstance(mine, library().PretrainedConfig) and isinstance(its, library().PretrainedConfig):
            yield from config_differences(mine, its, generates, f"{where}{key}.")
        elif _NO_EFFECT.fullmatch(key) or (key == "pad_token_id" and generates) or key not in other:
            continue
        elif key == "rope_parameters":
            yield from differences_in({key: _rope(mine)}, {key: _rope(its)}, "config", where)
        elif key not in _LENGTHS or _length_matters(own):
            yield from differences_in({key: mine}, {key: its}, "config", where)


def shorter_context(ours: Any, theirs: Any) -> str | None:
    """A sentence. A server refuses what is longer, and computes the same otherwise."""
    own, other = (getattr(one.get_text_config(), _LENGTHS[0], None) for one in (ours, theirs))
    is_shorter = own and other and other < own
    return f"The target takes at most {other:,} tokens, and the model {own:,}." if is_shorter else None


def generation_differences(ours: Any, theirs: Any) -> Iterator[str]:
    """Servers take their defaults from generation_config.json."""
    usual = _GREEDY | (_SAMPLING if ours.do_sample else {})
    own, other = (
        {key: value if getattr(side, key, None) in (None, []) else getattr(side, key) for key, value in usual.items()}
        for side in (ours, theirs)
    )
    return differences_in(own, other, "generation config")


def differences_in(own: Mapping[str, Any], other: Mapping[str, Any], file: str, where: str = "") -> Iterator[str]:
    for key, value in own.items():
        if (
            key in other
            and not _is_same(value, other[key])
            and (file != "preprocessor" or not _NO_EFFECT.fullmatch(key))
        ):
            yield f"its {file} has {where}{key} = {_short(other[key])}, and the model's has {_short(value)}"


def _length_matters(settings: Mapping[str, Any]) -> bool:
    rope = _rope(settings.get("rope_parameters") or {})
    parts = [one for one in rope.values() if isinstance(one, dict)] or [rope]
    return any(
        kind not in _FIXED_ROPE and (kind != "yarn" or "factor" not in part)
        for part in parts
        for kind in [part.get("rope_type", "default")]
    )


def _rope(given: Any) -> Any:
    """Without what is only another way to say the same."""
    if not isinstance(given, dict):
        return given
    kept = {key: _rope(value) for key, value in given.items() if value is not None and key != "type"}
    kept = {key: value for key, value in kept.items() if (key, value) != ("partial_rotary_factor", 1)}
    if kept.get("rope_type") == "default" or (kept.get("rope_type"), kept.get("factor")) == ("linear", 1):
        return {key: value for key, value in kept.items() if key in ("rope_theta", "partial_rotary_factor")}
    return kept


def _is_same(own: Any, other: Any) -> bool:
    if isinstance(own, dict) and isinstance(other, dict):
        return own.keys() == other.keys() and all(_is_same(own[key], other[key]) for key in own)
    if isinstance(own, list | tuple) and isinstance(other, list | tuple):
        return len(own) == len(other) and all(map(_is_same, own, other))
    if isinstance(own, int | float) and isinstance(other, int | float) and float in (type(own), type(other)):
        return math.isclose(own, other, rel_tol=_SAME)
    return bool(own == other)


def _short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 100 else f"{text[:99]}…"
