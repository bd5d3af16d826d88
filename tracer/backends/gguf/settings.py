"""A file's metadata in transformers' words, and where it differs from a model's configuration."""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from gguf import Keys
from torch import nn

from tracer.backends.gguf.file import GgufFile
from tracer.backends.gguf.pairing import transformers_tables

ROPE_FACTORS = "rope_freqs.weight"
_LONG_ROPE = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}
_USUAL_ROPE_BASE = 10_000.0  # llama.cpp's, where a file names none
_SAME = 1e-5  # metadata is in float32
_EPSILONS = ("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps", "norm_eps")
# What changes a result and shows in no tensor's shape, with the names that configurations have for it.
_COMPARED = {
    Keys.LLM.BLOCK_COUNT: ("num_hidden_layers",),
    Keys.Attention.HEAD_COUNT: ("num_attention_heads",),
    Keys.Attention.LAYERNORM_EPS: _EPSILONS,
    Keys.Attention.LAYERNORM_RMS_EPS: _EPSILONS,
    Keys.Attention.SCALE: ("attention_multiplier",),
    Keys.Attention.SLIDING_WINDOW: ("sliding_window",),
    Keys.LLM.EXPERT_USED_COUNT: ("num_experts_per_tok",),
    Keys.LLM.ATTN_LOGIT_SOFTCAPPING: ("attn_logit_softcapping",),
    Keys.LLM.FINAL_LOGIT_SOFTCAPPING: ("final_logit_softcapping",),
    Keys.LLM.EMBEDDING_SCALE: ("embedding_multiplier",),
    Keys.LLM.RESIDUAL_SCALE: ("residual_multiplier",),
    Keys.LLM.LOGIT_SCALE: ("logits_scaling", "logit_scale"),
}
_COMPARABLE_ROPE = ("default", "linear", "yarn", "llama3", "longrope", "dynamic")


@dataclass(frozen=True)
class Difference:
    words: str  # a clause
    leaves: Mapping[str, nn.Module]  # by path: those that it changes, as the file has them. Empty if not known.


def names_in_config(file: GgufFile) -> dict[str, str]:
    """By the file's keys, as far as transformers knows its architecture."""
    table = transformers_tables().GGUF_CONFIG_MAPPING.get(file.architecture, {})
    more = {key.format(arch=file.architecture): names[0] for key, names in _COMPARED.items() if len(names) == 1}
    return more | {f"{file.architecture}.{key}": name for key, name in table.items() if isinstance(name, str)}


def rope_parameters(file: GgufFile, like: Mapping[str, Any]) -> dict[str, Any]:
    """In the form of `like`, which may have a set for each kind of layer."""
    if _by_layer(like):
        local = {"rope_type": "default", "rope_theta": file.setting(Keys.Rope.FREQ_BASE_SWA, _USUAL_ROPE_BASE)}
        return {kind: local if "sliding" in kind else rope_parameters(file, own) for kind, own in like.items()}
    factor = file.setting(Keys.Rope.SCALING_FACTOR, 1.0) or 1.0
    kind = file.setting(Keys.Rope.SCALING_TYPE, "linear")
    found = {"rope_type": "default", "rope_theta": file.setting(Keys.Rope.FREQ_BASE, _USUAL_ROPE_BASE)}
    if factor != 1 and kind in ("linear", "yarn"):
        found |= {"rope_type": kind, "factor": factor}
    if all(name in file.tensors for name in _LONG_ROPE.values()):
        found |= {"rope_type": "longrope"} | {
            key: file.tensors[one].values().tolist() for key, one in _LONG_ROPE.items()
        }
    if found["rope_type"] in ("yarn", "longrope"):
        trained = file.setting(Keys.Rope.SCALING_ORIG_CTX_LEN, file.setting(Keys.LLM.CONTEXT_LENGTH))
        found["original_max_position_embeddings"] = trained
    return found


def _by_layer(parameters: Mapping[str, Any]) -> bool:
    return any(isinstance(one, dict) for one in parameters.values())


def _sets(parameters: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return list(parameters.values()) if _by_layer(parameters) else [parameters]


def _frequencies(leaf: nn.Module) -> dict[str, torch.Tensor]:
    return {name: one for name, one in leaf.named_buffers() if name.endswith("inv_freq") and "original" not in name}


def rotary_leaves(module: nn.Module) -> dict[str, nn.Module]:
    parts = module.named_modules()
    return {path: part for path, part in parts if any(name.endswith("inv_freq") for name in part._buffers)}


def apply_rope_factors(file: GgufFile, leaf: nn.Module) -> None:
    """Llama 3's scaling is stored as a divisor for each frequency."""
    for frequencies in _frequencies(leaf).values():
        if (factors := file.tensors.get(ROPE_FACTORS)) is not None and factors.shape == frequencies.shape:
            frequencies /= torch.from_numpy(factors.values()).to(frequencies.device)


def can_compare_rope(config: Any) -> bool:
    given = config.to_dict().get("rope_parameters")
    return not given or all(one and one.get("rope_type") in _COMPARABLE_ROPE for one in _sets(given))


def differences(file: GgufFile, module: nn.Module, config: Any) -> Iterator[Difference]:
    for key, names in _COMPARED.items():
        name = next((name for name in names if getattr(config, name, None) is not None), names[0])
        ours, theirs = getattr(config, name, None), file.setting(key)
        if key == Keys.LLM.BLOCK_COUNT and isinstance(theirs, int):  # It counts draft layers too.
            theirs -= file.setting(Keys.LLM.NEXTN_PREDICT_LAYERS, 0)
        if isinstance(ours, int | float) and isinstance(theirs, int | float):
            words = f"{key.format(arch=file.architecture)} is {theirs:g}, and the model's {name} is {ours:g}"
            if not math.isclose(ours, theirs, rel_tol=_SAME):
                yield Difference(words, _with_epsilon(module, ours, theirs) if names is _EPSILONS else {})
    if can_compare_rope(config) and config.to_dict().get("rope_parameters"):
        yield from _rope_differences(file, module, config)


def _with_epsilon(module: nn.Module, ours: float, theirs: float) -> dict[str, nn.Module]:
    leaves = {}
    for path, part in module.named_modules():
        if names := [name for name, one in vars(part).items() if "eps" in name and type(one) is float and one == ours]:
            leaves[path] = copy.copy(part)
            vars(leaves[path]).update(dict.fromkeys(names, theirs))
    return leaves


def _rope_differences(file: GgufFile, module: nn.Module, config: Any) -> Iterator[Difference]:
    changed, ours = copy.deepcopy(config), config.rope_parameters
    theirs = rope_parameters(file, ours)
    changed.rope_parameters = {kind: ours[kind] | theirs[kind] for kind in ours} if _by_layer(ours) else ours | theirs
    for path, leaf in rotary_leaves(module).items():
        if type(getattr(leaf, "config", None)) is not type(config):  # such as a vision tower's
            continue
        exact, twin = type(leaf)(config), type(leaf)(changed)
        apply_rope_factors(file, twin)
        pairs = [(one, twin.get_buffer(name)) for name, one in _frequencies(exact).items()]
        pairs += [tuple(torch.tensor(side.get("long_factor", 1.0)) for side in (ours, theirs))]  # type: ignore[list-item]
        if not all(one.shape == other.shape and torch.allclose(one, other, 10 * _SAME, 0) for one, other in pairs):
            yield Difference(_rope_words(file, ours, theirs), {path: twin.to(next(leaf.buffers()).device)})


def _rope_words(file: GgufFile, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str:
    for own, other, kind in zip(_sets(ours), _sets(theirs), ours, strict=False):
        if not math.isclose(own["rope_theta"], other["rope_theta"], rel_tol=_SAME):
            key = (Keys.Rope.FREQ_BASE_SWA if "sliding" in kind else Keys.Rope.FREQ_BASE).format(arch=file.architecture)
            value = f"{other['rope_theta']:g}" if key in file.metadata else f"missing, so {_USUAL_ROPE_BASE:g}"
            return f"{key} is {value}, and the model's RoPE base is {own['rope_theta']:g}"
    scaling = f"that of {ROPE_FACTORS}" if ROPE_FACTORS in file.tensors else _scaling(theirs)
    own_scaling = "another" if scaling == _scaling(ours) else _scaling(ours)
    return f"its RoPE scaling is {scaling}, and the model's is {own_scaling}"


def _scaling(parameters: Mapping[str, Any]) -> str:
    scaled = (one for one in _sets(parameters) if one["rope_type"] != "default")
    words = (one["rope_type"] + (f" by {one['factor']:g}" if one.get("factor") else "") for one in scaled)
    return next(words, "none")
