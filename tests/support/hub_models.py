"""Small Hugging Face models with random weights, and a tokenizer for them."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = [f"w{number}" for number in range(300)]
VOCABULARY = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS])}
SIZES = {"vocab_size": len(VOCABULARY), "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def tokenizer(template=None):
    core = Tokenizer(models.WordLevel(VOCABULARY, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if template:
        specials = [("[CLS]", 2), ("[SEP]", 3)]
        core.post_processor = processors.TemplateProcessing(template, f"{template} $B:1 [SEP]:1", specials)
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="[PAD]", unk_token="[UNK]", bos_token="[CLS]", model_input_names=names
    )


def text(lines=24, seed=0):
    random = np.random.default_rng(seed)
    return "".join(" ".join(random.choice(WORDS, random.integers(4, 20))) + "\n" for _ in range(lines))


def token_ids(samples=8, tokens=16, seed=0):
    return {"input_ids": np.random.default_rng(seed).integers(4, len(VOCABULARY), (samples, tokens))}


def _seeded(kind, config):
    torch.manual_seed(0)
    model = kind(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 and name.endswith("weight"):
                parameter.uniform_(0.7, 1.3)
            elif parameter.ndim == 1:
                parameter.normal_(0, 0.05)
    return model


def llama(**changes):
    settings = {"intermediate_size": 128, "num_key_value_heads": 2, "initializer_range": 0.1, "use_cache": False}
    return _seeded(transformers.LlamaForCausalLM, transformers.LlamaConfig(**SIZES | settings | changes))


def gpt2():
    settings = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 64, "bos_token_id": 2, "eos_token_id": 3}
    config = transformers.GPT2Config(vocab_size=len(VOCABULARY), initializer_range=0.1, use_cache=False, **settings)
    return _seeded(transformers.GPT2LMHeadModel, config)


def mixture():
    settings = {"intermediate_size": 64, "num_key_value_heads": 2, "num_local_experts": 4, "initializer_range": 0.1}
    return _seeded(transformers.MixtralForCausalLM, transformers.MixtralConfig(**SIZES, **settings, use_cache=False))


def llava():
    """Its image token is the last word."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**sizes, image_size=16, patch_size=8),
        text_config=llama(num_hidden_layers=1, vocab_size=len(VOCABULARY) + 1).config,
        image_token_index=len(VOCABULARY),
        vision_feature_layer=-1,
    )
    return _seeded(transformers.LlavaForConditionalGeneration, config)


def bert():
    config = transformers.BertConfig(**SIZES, intermediate_size=64, max_position_embeddings=16)
    return _seeded(transformers.BertModel, config)


def save(model, folder, template=None):
    model.save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return folder


def whisper(folder):
    """It is saved there, with a feature extractor for one second."""
    sizes = {f"{side}_{size}": 1 for side in ("encoder", "decoder") for size in ("layers", "attention_heads")}
    sizes |= {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "max_source_positions": 50, "max_target_positions": 16}
    tokens = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "decoder_start_token_id": 2}
    config = transformers.WhisperConfig(
        vocab_size=len(VOCABULARY), d_model=64, init_std=0.3, begin_suppress_tokens=None, **sizes, **tokens
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    save(model, folder)
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)
    return model
