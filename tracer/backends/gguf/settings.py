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
_USUAL_ROPE_BASE = 10_000.0  # llama.cpp's, where a file names none
_SAME = 1e-5  # metadata is in float32
# They change no result, or are compared in another way.
_NOT_COMPARED = (Keys.LLM.CONTEXT_LENGTH, Keys.LLM.VOCAB_SIZE, Keys.Rope.FREQ_BASE)
_EPSILONS = (Keys.Attention.LAYERNORM_EPS, Keys.Attention.LAYERNORM_RMS_EPS)


@dataclass(frozen=True)
class Difference:
    words: str  # a clause
    leaves: Mapping[str, nn.Module]  # by path: those that it changes, as the file has them. Empty if not known.


def names_in_config(file: GgufFile) -> dict[str, str]:
    """By the file's keys."""
    table = transformers_tables().GGUF_CONFIG_MAPPING.get(file.architecture, {})
    return {f"{file.architecture}.{key}": name for key, name in table.items() if isinstance(name, str)}


def rope_parameters(file: GgufFile) -> dict[str, Any]:
    factor = file.setting(Keys.Rope.SCALING_FACTOR, 1.0) or 1.0
    kind = file.setting(Keys.Rope.SCALING_TYPE, "linear")
    found = {"rope_type": "default", "rope_theta": file.setting(Keys.Rope.FREQ_BASE, _USUAL_ROPE_BASE)}
    if factor != 1 and kind in ("linear", "yarn"):
        found |= {"rope_type": kind, "factor": factor}
    if found["rope_type"] == "yarn":
        trained = file.setting(Keys.Rope.SCALING_ORIG_CTX_LEN, file.setting(Keys.LLM.CONTEXT_LENGTH))
        found["original_max_position_embeddings"] = trained
    return found


def rotary_leaves(module: nn.Module) -> dict[str, nn.Module]:
    return {path: part for path, part in module.named_modules() if "inv_freq" in part._buffers}


def apply_rope_factors(file: GgufFile, leaf: nn.Module) -> None:
    """Llama 3's scaling is stored as a divisor for each frequency."""
    frequencies, factors = leaf.get_buffer("inv_freq"), file.tensors.get(ROPE_FACTORS)
    if factors is not None and factors.shape == frequencies.shape:
        frequencies /= torch.from_numpy(factors.values()).to(frequencies.device)


def can_compare_rope(config: Any) -> bool:
    """Not where it changes with the layer or with the length of the text."""
    given = config.to_dict().get("rope_parameters")
    return not given or given.get("rope_type") in ("default", "linear", "yarn", "llama3")


def differences(file: GgufFile, module: nn.Module, config: Any) -> Iterator[Difference]:
    skipped, epsilons = ({key.format(arch=file.architecture) for key in keys} for keys in (_NOT_COMPARED, _EPSILONS))
    for key, name in names_in_config(file).items():
        ours, theirs = getattr(config, name, None), file.metadata.get(key)
        if key in skipped or not isinstance(ours, int | float) or not isinstance(theirs, int | float):
            continue
        if not math.isclose(ours, theirs, rel_tol=_SAME):
            leaves = _with_epsilon(module, ours, theirs) if key in epsilons else {}
            yield Difference(f"{key} is {theirs:g}, and the model's {name} is {ours:g}", leaves)
    if can_compare_rope(config):
        yield from _rope_differences(file, module, config)


def _with_epsilon(module: nn.Module, ours: float, theirs: float) -> dict[str, nn.Module]:
    leaves = {}
    for path, part in module.named_modules():
        if names := [name for name, one in vars(part).items() if "eps" in name and type(one) is float and one == ours]:
            leaves[path] = copy.copy(part)
            vars(leaves[path]).update(dict.fromkeys(names, theirs))
    return leaves


def _rope_differences(file: GgufFile, module: nn.Module, config: Any) -> Iterator[Difference]:
    for path, leaf in rotary_leaves(module).items():
        changed, ours, theirs = copy.deepcopy(config), config.rope_parameters, rope_parameters(file)
        changed.rope_parameters = ours | theirs
        exact, twin = type(leaf)(config), type(leaf)(changed)
        apply_rope_factors(file, twin)
        if torch.allclose(twin.get_buffer("inv_freq"), exact.get_buffer("inv_freq"), rtol=10 * _SAME, atol=0):
            continue
        key = Keys.Rope.FREQ_BASE.format(arch=file.architecture)
        if not math.isclose(ours["rope_theta"], theirs["rope_theta"], rel_tol=_SAME):
            value = f"{theirs['rope_theta']:g}" if key in file.metadata else f"missing, so {_USUAL_ROPE_BASE:g}"
            words = f"{key} is {value}, and the model's RoPE base is {ours['rope_theta']:g}"
        else:
            scaling = f"that of {ROPE_FACTORS}" if ROPE_FACTORS in file.tensors else _scaling(theirs)
            words = f"its RoPE scaling is {scaling}, and the model's is {_scaling(ours)}"
        yield Difference(words, {path: twin.to(leaf.get_buffer("inv_freq").device)})


def _scaling(parameters: Mapping[str, Any]) -> str:
    kind = parameters["rope_type"]
    return "none" if kind == "default" else f"{kind} by {parameters['factor']:g}"
