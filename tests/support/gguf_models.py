"""Small language models as GGUF files. This converter shares no code with the tracer's reading of them."""

import functools
import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama.cpp is not on the PATH")
VOCABULARY = 320
END = "<|endoftext|>"


def text(lines=60, seed=0):
    words = ["".join(np.random.default_rng(word).choice(list("aeioustnrl"), 2 + word % 5)) for word in range(200)]
    random = np.random.default_rng(seed)
    return "".join(" ".join(random.choice(words, random.integers(4, 14))) + " 1234.\n" for _ in range(lines))


@functools.cache
def tokenizer():
    core = ByteLevelBPETokenizer()
    core.train_from_iterator([text()], VOCABULARY, 1, False, [END])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, eos_token=END, bos_token=END)


def model(architecture, width=64, **changes):
    settings = {"vocab_size": VOCABULARY, "hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 2}
    settings |= {"max_position_embeddings": 256, "initializer_range": 0.8 / width**0.5, "use_cache": False}
    settings |= {"bos_token_id": 0, "eos_token_id": 0, "tie_word_embeddings": architecture != "qwen2"}
    if architecture != "gpt2":
        settings |= {"intermediate_size": 256, "num_key_value_heads": 1, "head_dim": width // 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **settings | changes)
    module = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, weight in module.named_parameters():
            if weight.ndim == 1:
                weight.uniform_(*((-0.1, 0.1) if name.endswith("bias") else (0.7, 1.3)))
    return module


def save(module, folder):
    module.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def convert(module, path, kind="F32", change=None, permutes=True, metadata=None, extra=None, parts=0):
    """`change(name, values)` alters a tensor or drops it. `metadata` is by the names of the writer's `add_` methods."""
    config, architecture = module.config, module.config.model_type.replace("_text", "").replace("_", "")
    merges = json.loads(tokenizer().backend_tokenizer.to_str())["model"]["merges"]
    known = tokenizer().convert_ids_to_tokens(range(len(tokenizer())))
    tokens = known + [f"[PAD{at}]" for at in range(len(known), config.vocab_size)]
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "head_count": config.num_attention_heads,
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "gpt-2",
        "token_list": tokens,
        "token_types": [gguf.TokenType.CONTROL if token == END else gguf.TokenType.NORMAL for token in tokens],
        "token_merges": [" ".join(pair) for pair in merges],
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    if architecture == "gpt2":
        settings |= {"feed_forward_length": 4 * config.n_embd, "layer_norm_eps": config.layer_norm_epsilon}
    else:
        settings |= {"feed_forward_length": config.intermediate_size, "layer_norm_rms_eps": config.rms_norm_eps}
        settings |= {"head_count_kv": config.num_key_value_heads}
        settings |= {"key_length": config.head_dim, "value_length": config.head_dim}
        rope = config.rope_parameters.get("full_attention", config.rope_parameters)
        settings |= {"rope_freq_base": rope["rope_theta"]}
    if architecture == "qwen3moe":
        settings |= {"expert_count": config.num_experts, "expert_used_count": config.num_experts_per_tok}
        settings |= {"expert_feed_forward_length": config.moe_intermediate_size}
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=parts)
    for key, value in (settings | (metadata or {})).items():
        getattr(writer, f"add_{key}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    weights = dict(module.named_parameters())
    for own in [own for own in weights if own.endswith("experts.down_proj")]:
        stem = own.removesuffix("down_proj")
        weights[f"{own}.weight"], both = weights.pop(own), weights.pop(f"{stem}gate_up_proj")
        weights[f"{stem}gate_proj.weight"], weights[f"{stem}up_proj.weight"] = both.chunk(2, 1)
    for own, weight in weights.items():
        name = names.get_name(own.removeprefix("transformer."), (".weight", ".bias"))
        weight = weight + 1 if architecture == "gemma3" and "norm" in own else weight
        values = weight.detach().float().numpy()
        if architecture == "gpt2" and name.startswith("blk") and values.ndim == 2:
            values = values.T
        if architecture == "llama" and permutes and name.split(".")[-2] in ("attn_q", "attn_k"):
            values = values.reshape(-1, 2, config.head_dim // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        if (values := change(name, values) if change else values) is not None:
            is_matrix = values.ndim > 1 and name != "position_embd.weight" and "gate_inp" not in name
            stored = gguf.GGMLQuantizationType[kind if is_matrix else "F32"]
            writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), stored), raw_dtype=stored)
    for name, values in (extra or {}).items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def quantize(source, path, *arguments):
    *options, preset = arguments
    subprocess.run(["llama-quantize", *options, source, path, preset, "1"], check=True, capture_output=True)
    return path
