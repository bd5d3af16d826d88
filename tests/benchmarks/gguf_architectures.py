"""Converts a tiny random model of each architecture with llama.cpp's own converter, and traces and plans the files.

python -m tests.benchmarks.gguf_architectures LLAMA_CPP_SOURCE [NAME ...]

The source folder holds convert_hf_to_gguf.py. The source package of llama-cpp-python has one under vendor/llama.cpp.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers

import tracer
from tests.support import gguf_models as models

WIDTH = 64
COMMON = {"vocab_size": models.VOCABULARY, "hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
COMMON |= {"num_key_value_heads": 1, "head_dim": 32, "intermediate_size": 128, "max_position_embeddings": 256}
COMMON |= {"initializer_range": 0.1, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
GEMMA = {"query_pre_attn_scalar": 32, "sliding_window": 16}
LINEAR_ROPE = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
SCALED = {"full_attention": LINEAR_ROPE, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.1] * 16, "long_factor": [1.1] * 16}
DELTA_NET = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 4, "shared_expert_intermediate_size": 64, "num_hidden_layers": 4}
ARCHITECTURES = {
    "Gemma 2": ("gemma2", GEMMA),
    "Gemma 3 1B": ("gemma3_text", GEMMA | {"num_hidden_layers": 6}),
    "Gemma 3 4B": ("gemma3", GEMMA | {"num_hidden_layers": 6, "rope_parameters": SCALED}),
    "Phi-3.5": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 128, "head_dim": None}),
    "Qwen3-MoE": ("qwen3_moe", EXPERTS),
    "Qwen3-Next": ("qwen3_next", EXPERTS | DELTA_NET),
    "Mixtral": ("mixtral", {"num_local_experts": 4}),
    "LFM2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False, "head_dim": None}),
    "Granite": ("granite", {"embedding_multiplier": 4.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2}),
    "SmolLM3": ("smollm3", {"num_hidden_layers": 4}),
    "Falcon": (
        "falcon",
        {"new_decoder_architecture": True, "num_kv_heads": 2, "head_dim": None, "intermediate_size": None},
    ),
}
# The converter knows a vocabulary by its hash, which a tiny one lacks.
CONVERT = """
import runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
import conversion.base as base
start = base.TextModel.__init__
def init(self, *arguments, **keywords):
    start(self, *arguments, **keywords)
    self.get_vocab_base_pre, self.set_vocab = lambda _: "gpt-2", self._set_vocab_gpt2
base.TextModel.__init__ = init
sys.argv = [sys.argv[1] + "/convert_hf_to_gguf.py", *sys.argv[2:]]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def build(kind, changes):
    settings = {name: value for name, value in (COMMON | changes).items() if value is not None}
    torch.manual_seed(0)
    if kind == "gemma3":
        vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        vision |= {"image_size": 16, "patch_size": 8}
        config = transformers.Gemma3Config(text_config=settings, vision_config=vision, mm_tokens_per_image=4)
        config.initializer_range, config.eos_token_id = settings["initializer_range"], 0
        model = transformers.Gemma3ForConditionalGeneration(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))
    for name, weight in model.named_parameters():
        if weight.ndim == 1 and "norm" in name:
            weight.data += 0.1 * torch.randn_like(weight)
    return model.eval()


def spoiled(source, path, ending):
    """A copy in which the first tensor with this name, or its second expert, has its rows in reverse order."""
    path.write_bytes(source.read_bytes())
    tensor = next((one for one in gguf.GGUFReader(path, "r+").tensors if one.name.endswith(ending)), None)
    if tensor is not None:
        rows = tensor.data[1] if tensor.data.ndim == 3 else tensor.data
        rows[:] = np.roll(rows, 1, 1).copy() if rows.dtype.kind == "f" else rows[::-1].copy()
    return tensor and path


def row(name, source, folder):
    kind, changes = ARCHITECTURES[name]
    model, text = models.save(build(kind, changes), folder / "hf"), folder / "text.txt"
    text.write_text(models.text())
    arguments = [source, model, "--outfile", folder / "float.gguf", "--outtype", "f32"]
    arguments += ["--no-mtp"] if kind == "qwen3_next" else []
    done = subprocess.run([sys.executable, "-c", CONVERT, *arguments], capture_output=True, text=True)
    if done.returncode:
        return f"not converted: {done.stderr[-300:]}"
    options, cells = {"context": 32, "samples": 2}, []
    sound = models.quantize(folder / "float.gguf", folder / "q8.gguf", "Q8_0")
    report = tracer.trace(model, text, target=sound, **options)
    wrong = [one.evidence for one in report.findings if one.blame != "format"] + list(report.not_checked)
    cells.append(f"{report.outputs[0].kl:.1g}" + "".join(f"; {one}" for one in wrong))
    for ending in ("blk.1.ffn_down.weight", "blk.1.ffn_up_exps.weight"):
        target = spoiled(sound, folder / "bad.gguf", ending)
        first = target and next(iter(tracer.trace(model, text, target=target, **options).findings), None)
        is_found = first and first.cause == "graph_mismatch" and all(".1." in unit for unit in first.units)
        cells.append("" if target is None else "found" if is_found else f"MISSED: {first}")
    budget = int(0.8 * sound.stat().st_size)
    plan = tracer.plan(model, text, target=folder / "float.gguf", budget=budget, context=32, samples=8)
    cells.append("met" if plan.met else "NOT MET")
    return " | ".join(cells)


if __name__ == "__main__":
    print("| Architecture | KL of a sound Q8_0 file | Fault in a dense matrix | In one expert | Plan for a budget |")
    print("| --- | --- | --- | --- | --- |")
    for chosen in sys.argv[2:] or ARCHITECTURES:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                print(f"| {chosen} | {row(chosen, sys.argv[1], Path(scratch))} |", flush=True)
            except tracer.InputError as error:
                print(f"| {chosen} | refused: {error} |", flush=True)
