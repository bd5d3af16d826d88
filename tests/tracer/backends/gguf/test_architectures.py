"""Layouts beyond Llama's: stacks of experts, norms that hold their gain less one, and rows that a converter moves."""

import gguf
import numpy as np
import pytest
import torch
import transformers

import tracer
from tests.support import gguf_models as models
from tests.support.gguf_models import convert, needs_llama_cpp
from tracer.backends.gguf.file import read_gguf
from tracer.backends.gguf.pairing import WeightPairing

FEED = {"input_ids": np.random.default_rng(0).integers(1, 300, (4, 24))}


def faults(report):
    return [finding for finding in report.findings if finding.blame != "format"]


@needs_llama_cpp
def test_experts_are_traced_and_planned(tmp_path):
    sizes = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
    module = models.model("qwen3_moe", num_hidden_layers=1, **sizes)

    def spoil(name, values):
        if name == "blk.0.ffn_up_exps.weight":
            values = values.copy()
            values[5] *= -1
        return values

    targets = [convert(module, tmp_path / f"{at}.gguf", "Q8_0", change) for at, change in enumerate((None, spoil))]
    sound, broken = (one.trace for one in tracer.trace(module, FEED, target=targets).configurations)
    assert (faults(sound), sound.not_checked) == ([], ()) and sound.outputs[0].kl < 0.01
    assert broken.findings[0].cause == "graph_mismatch" and "expert 5 of" in broken.findings[0].evidence
    budget = int(0.8 * targets[0].stat().st_size)
    plan = tracer.plan(module, FEED, target=convert(module, tmp_path / "f.gguf"), budget=budget)
    assert plan.met and "ffn_down_exps" in plan.settings.code


@needs_llama_cpp
def test_gemma_3_keeps_its_rope_scaling_for_each_kind_of_layer(tmp_path):
    rope = {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}}
    rope["sliding_attention"] = {"rope_type": "default", "rope_theta": 1e4}
    settings = {"num_hidden_layers": 6, "query_pre_attn_scalar": 32, "sliding_window": 8, "intermediate_size": 32}
    module = models.model("gemma3_text", rope_parameters=rope, **settings)
    window = {"sliding_window": 8}
    scaling = window | {"rope_scaling_type": gguf.RopeScalingType.LINEAR, "rope_scaling_factor": 8.0}
    right = convert(module, tmp_path / "right.gguf", metadata=scaling)
    for model in (module, right):
        (result,) = tracer.check(model, FEED, target=right, samples=1, goal="kl<=1e-4").results
        assert result.status == "PASS" and not result.not_checked
    wrong = convert(module, tmp_path / "wrong.gguf", metadata=window)
    (result,) = tracer.check(module, FEED, target=wrong, samples=1, goal="kl<=9", explain=False).results
    assert "its RoPE scaling is none, and the model's is linear by 8" in result.reasons


def test_rows_that_a_converter_regroups_are_paired_by_value(tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "num_kv_heads": 2}
    module = transformers.FalconForCausalLM(transformers.FalconConfig(**sizes, new_decoder_architecture=True))
    name = "transformer.h.0.self_attention.query_key_value.weight"
    weight = module.get_parameter(name).detach()
    by_kind = weight.view(2, 3, 32, 64).transpose(0, 1).reshape(-1, 64).numpy()
    writer, kind = gguf.GGUFWriter(tmp_path / "f.gguf", "falcon"), gguf.GGMLQuantizationType.Q4_0
    writer.add_tensor("token_embd.weight", np.zeros((64, 64), np.float32))
    writer.add_tensor("blk.0.attn_qkv.weight", gguf.quantize(by_kind, kind), raw_dtype=kind)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    pairing = WeightPairing(read_gguf(tmp_path / "f.gguf", "target"), module, module.config)
    assert torch.linalg.norm(pairing.values(name) - weight) < 0.12 * weight.norm()
    with pytest.raises(tracer.InputError, match="a limit of this tool"):
        pairing.require("transformer.ln_f.weight")
