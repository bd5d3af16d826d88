"""A float GGUF file as the FP32 model: the transformers model of its architecture, with its weights."""

from typing import Any

import torch
from gguf import GGMLQuantizationType as Type
from gguf import Keys
from torch import nn

from tracer.backends.gguf.file import FLOAT_TYPES, GgufFile, GgufTensor
from tracer.backends.gguf.pairing import EMBEDDING, OUTPUT, WeightPairing, cannot_pair, transformers_tables
from tracer.backends.gguf.settings import (
    apply_rope_factors,
    names_in_config,
    rope_parameters,
    rotary_leaves,
)
from tracer.backends.hf.sources import library, quietly
from tracer.backends.torch.runner import reason
from tracer.backends.torch.spooling import mapped
from tracer.core.errors import InputError

_DTYPES = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}


def module_of(file: GgufFile) -> nn.Module:
    """Its weights keep the file's types, and stay in the file unless the converter laid them out in another way."""
    if quantized := [tensor for tensor in file.tensors.values() if tensor.type not in FLOAT_TYPES]:
        raise InputError(
            f"The model ({file.label}) is quantized to {quantized[0].type.name}. Give the F32, F16 or BF16 file or "
            "the Hugging Face model, and this one as --target."
        )
    if file.architecture not in transformers_tables().GGUF_CONFIG_MAPPING:
        raise cannot_pair(file, f"the layout of the architecture {file.architecture!r} is not known")
    from accelerate import init_empty_weights

    try:
        with quietly(), init_empty_weights(include_buffers=False):
            config = _config(file)
            module = library().AutoModelForCausalLM.from_config(config)
    except Exception as error:
        raise cannot_pair(file, f"its metadata makes no model ({reason(error)})") from None
    config.architectures = [type(module).__name__]
    pairing, loaded = WeightPairing(file, module, config), dict[str, nn.Parameter]()
    if pairing.unpaired:
        raise cannot_pair(file, f"transformers has no place for {pairing.unpaired[0]}")
    for name, weight in pairing.weights.items():
        pairing.require(name)
        path, _, own = name.rpartition(".")
        if (tensor := next(pairing.tensors(name), None)) is None:
            parameter = nn.Parameter(torch.zeros(weight.shape))
        elif (parameter := loaded.get(tensor.name)) is None:  # type: ignore[assignment]
            if pairing.is_as_stored(name):
                values = _in_file(tensor, weight)
            else:
                values = mapped(pairing.values(name).to(_DTYPES[tensor.type], copy=True))
            parameter = loaded[tensor.name] = nn.Parameter(values)
        setattr(module.get_submodule(path), own, parameter)
    for leaf in rotary_leaves(module).values():
        apply_rope_factors(file, leaf)
    return module.eval()


def _in_file(tensor: GgufTensor, like: torch.Tensor) -> torch.Tensor:
    file = torch.UntypedStorage.from_file(str(tensor.path), False, tensor.offset + tensor.nbytes)
    return torch.empty(0, dtype=_DTYPES[tensor.type]).set_(file[tensor.offset :]).view(like.shape).detach()


def _config(file: GgufFile) -> Any:
    transformers, names = library(), file.tensors.keys()
    kind = transformers.CONFIG_MAPPING[file.architecture]
    kind = kind.sub_configs.get("text_config", kind)
    usual = kind().to_dict()
    settings = {name: file.metadata[key] for key, name in names_in_config(file).items() if key in file.metadata}
    settings.pop("rope_theta", None)
    settings = {name: value for name, value in settings.items() if name in usual or name in kind.attribute_map}
    # What transformers' table leaves out, for the configurations that have it.
    more = {
        "head_dim": file.setting(Keys.Attention.KEY_LENGTH),
        "n_positions": file.setting(Keys.LLM.CONTEXT_LENGTH),
        "n_inner": file.setting(Keys.LLM.FEED_FORWARD_LENGTH),
        "attention_bias": any(name.endswith("attn_q.bias") for name in names),
        "mlp_bias": any(name.endswith("ffn_up.bias") for name in names),
        "rope_parameters": usual.get("rope_parameters") and rope_parameters(file, usual["rope_parameters"]),
        "query_pre_attn_scalar": file.setting(Keys.Attention.KEY_LENGTH),
    }
    settings |= {name: value for name, value in more.items() if name in usual and value is not None}
    settings |= {"vocab_size": file.tensors[EMBEDDING].shape[0], "tie_word_embeddings": OUTPUT not in names}
    return kind(**settings, use_cache=False)
