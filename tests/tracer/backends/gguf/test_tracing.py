"""GGUF files as targets and as the model: sound ones, conversion faults, and a llama.cpp that is missing or crashes."""

import os
import re
import signal
import subprocess

import numpy as np
import pytest
import torch

import tracer
from tests.support import gguf_models as models
from tests.support.gguf_models import convert, needs_llama_cpp
from tracer.backends.gguf.llama_cpp import LlamaCpp


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "text.txt").write_text(models.text())
    models.tokenizer().save_pretrained(path.parent)
    return path


@pytest.fixture(scope="module")
def two_windows(text):
    tokenizer = models.tokenizer()
    (path := text.with_name("start.txt")).write_text(tokenizer.decode(tokenizer(models.text())["input_ids"][:70]))
    return path


@pytest.fixture(scope="module")
def llama():
    return models.model("llama", num_hidden_layers=1)


def trace(model, target, text):
    """A live module is quicker to open than a folder."""
    processor = text.parent if isinstance(model, torch.nn.Module) else None
    return tracer.trace(model, text, target=target, context=32, samples=2, processor=processor)


def faults(report):
    return [finding for finding in report.findings if finding.blame != "format"]


@needs_llama_cpp
@pytest.mark.parametrize(
    ("architecture", "preset"), [("llama", "Q4_0"), ("qwen2", "Q5_1"), ("qwen3", "BF16"), ("gpt2", "Q4_K_M")]
)
def test_a_sound_file_is_its_emulation_on_ggmls_kernels(architecture, preset, two_windows, tmp_path):
    module = models.model(architecture, num_hidden_layers=1)
    target = models.quantize(convert(module, tmp_path / "float.gguf"), tmp_path / "q.gguf", preset)
    model = tmp_path / "float.gguf" if architecture != "llama" else models.save(module, tmp_path / "hf")
    report = trace(model, target, two_windows)
    assert (faults(report), report.not_checked, report.outputs_from) == ([], (), "target")
    products = [unit for unit in report.units if unit.kernels]
    assert len(products) == (5 if architecture == "gpt2" else 8)
    assert all(unit.target_vs_emulated.rel_l2 < 0.02 * unit.emulated.rel_l2 for unit in products)
    assert 0 < report.outputs[0].kl < (1e-3 if preset == "BF16" else 0.05)


@needs_llama_cpp
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_slow_kernels_get_some_tokens_in_a_unit_and_all_of_them_end_to_end(architecture, text, tmp_path, monkeypatch):
    module = models.model(architecture, num_hidden_layers=1)
    target = models.quantize(convert(module, tmp_path / "float.gguf"), tmp_path / "q.gguf", "Q4_0")
    options = {"target": target, "context": 64, "samples": 2, "processor": text.parent}
    whole = tracer.trace(module, text, **options)
    monkeypatch.setattr(LlamaCpp, "is_slow_for", lambda *_: True)
    report = tracer.trace(module, text, **options)
    assert not faults(report) and report.outputs[0].kl == whole.outputs[0].kl
    assert all(unit.target_vs_emulated.rel_l2 < 0.02 * unit.emulated.rel_l2 for unit in report.units if unit.kernels)
    assert sum("16 tokens" in note for note in {*report.notes} - {*whole.notes}) == 1


@needs_llama_cpp
def test_the_kl_of_second_halves_is_llama_perplexitys(llama, text, tmp_path):
    model = convert(llama, tmp_path / "float.gguf")
    target = models.quantize(model, tmp_path / "q.gguf", "Q4_0")
    tool = ["llama-perplexity", "-c", "64", "-b", "64", "-t", "1", "--kl-divergence-base", tmp_path / "base"]
    subprocess.run([*tool, "-m", model, "-f", text, "--chunks", "4"], capture_output=True, check=True)
    # On a busy machine it can exit before its last lines are written, so it runs until they are.
    runs = (subprocess.run([*tool, "-m", target, "--kl-divergence"], capture_output=True, text=True) for _ in range(50))
    theirs = float(next(filter(None, (re.search(r"Mean +KLD: +(\S+) ", one.stdout + one.stderr) for one in runs)))[1])
    report = tracer.trace(model, text, target=target, context=64, samples=4)
    (note,) = (note for note in report.notes if "llama-perplexity" in note)
    assert float(note.split()[-1].rstrip(".")) == pytest.approx(theirs, rel=0.03)


def plus_one(name, values):
    return values + 1 if name == "blk.0.ffn_norm.weight" else values


@pytest.mark.parametrize(
    ("fault", "places", "words"),
    [
        ({"permutes": False}, {"q_proj", "k_proj"}, "in another order"),
        ({"change": plus_one}, {"post_attention_layernorm"}, "is the model's plus 1"),
        ({"metadata": {"rope_freq_base": 500000.0}}, {"rotary_emb"}, "llama.rope.freq_base is 500000"),
        (
            {"metadata": {"layer_norm_rms_eps": 1e-5}},
            {"input_layernorm", "post_attention_layernorm", "norm"},
            "layer_norm_rms_epsilon is 1e-05, and the model's rms_norm_eps is 1e-06",
        ),
    ],
)
def test_a_conversion_fault_is_a_graph_mismatch_at_its_place(fault, places, words, llama, text, tmp_path):
    (finding,) = faults(trace(llama, convert(llama, tmp_path / "q.gguf", "Q8_0", **fault), text))
    assert finding.cause == "graph_mismatch" and words in finding.evidence
    assert {name.rpartition(".")[2] for name in finding.units} <= places and finding.units


@needs_llama_cpp
@pytest.mark.parametrize("fault", [{"tokenizer_pre": "smollm"}, {"add_bos_token": True}])
def test_a_tokenizer_that_gives_other_tokens_is_found(fault, llama, text, tmp_path):
    report = trace(llama, convert(llama, tmp_path / "q.gguf", "Q8_0", metadata=fault), text)
    (finding,) = report.findings
    assert (report.verdict, finding.cause) == ("lost", "graph_mismatch") and "its tokenizer" in finding.evidence


@needs_llama_cpp
def test_template_and_stop_tokens_are_compared_as_for_a_folder(llama, text, tmp_path):
    template, folder = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}", tmp_path / "hf"
    (models.save(llama, folder) / "chat_template.jinja").write_text(template)
    for metadata, words in [
        ({"chat_template": template.replace("m.content", "m['content']")}, None),
        ({"chat_template": template.replace("{{ eos_token }}", "")}, "chat template writes"),
        ({"chat_template": template.replace("{{ eos_token }}", models.END), "eos_token_id": 70}, "as a stop token"),
        ({"chat_template": template, "rope_scaling_factor": 2.0}, "RoPE scaling"),
    ]:
        target = convert(llama, tmp_path / "q.gguf", "Q8_0", metadata=metadata)
        (result,) = tracer.check(folder, text, target=target, samples=1, explain=False, goal="kl<=9").results
        assert result.status == "PASS" if words is None else words in " ".join(result.reasons)


@needs_llama_cpp
def test_a_quantized_cache_is_emulated_and_a_key_bias_is_named(text, tmp_path):
    module = models.model("qwen2", width=128)
    module.model.layers[1].self_attn.k_proj.bias.data[[31, 63]] = 150
    options = {"target": convert(module, tmp_path / "q.gguf", "F32"), "context": 32, "samples": 2}
    report = tracer.trace(module, text, **options, processor=text.parent, kv_cache="Q4_0, f16", generate=6)
    first = report.findings[0]
    assert (report.verdict, faults(report), first.cause) == ("lost", [], "outliers") and "bias" in first.evidence
    assert first.units == ("model.layers.1.self_attn.scaled_dot_product_attention",)
    assert first.impact == pytest.approx(report.outputs[0].kl, rel=0.1) and "--cache-type-k" in first.remedy
    plain = tracer.trace(module, text, **options, processor=text.parent, generate=3)
    assert not faults(plain) and plain.decoding.kl < 0.01 * report.decoding.kl and plain.generations[0].parts_at is None
    with pytest.raises(tracer.InputError, match="Give one of f32, f16"):
        tracer.trace(module, text, **options, kv_cache="q4_k")


def test_homebrews_backends_in_libexec_are_tried(tmp_path):
    from tracer.backends.gguf.worker import Library

    folders = []

    class Recording(Library):
        def call(self, name, result, *arguments):
            folders.extend(arguments if name == "ggml_backend_load_all_from_path" else ())

    with pytest.raises(RuntimeError, match="no CPU backend"):
        Recording(str(tmp_path / "lib" / "libllama.dylib"), 1, [])
    assert folders[1] == os.fsencode(tmp_path / "libexec") and folders[-1] is None


def test_llama_3s_rope_scaling_is_compared_with_its_tensor(text, tmp_path):
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    rope = {"rope_type": "llama3", "rope_theta": 10000.0, **scaling}
    module = models.model("llama", num_hidden_layers=1, rope_parameters=rope)
    factors = 10000.0 ** -(np.arange(0, 32, 2) / 32) / module.model.rotary_emb.inv_freq.numpy()
    right = convert(module, tmp_path / "a.gguf", "Q8_0", extra={"rope_freqs.weight": factors.astype(np.float32)})
    both = trace(module, [right, convert(module, tmp_path / "b.gguf", "Q8_0")], text)
    sound, (finding,) = (faults(one.trace) for one in both.configurations)
    assert sound == [] and "RoPE scaling is none, and the model's is llama3 by 8" in finding.evidence


@needs_llama_cpp
def test_the_fp16_block_sum_breaks_q4_1_and_not_q4_0(text, tmp_path):
    module = models.model("llama", num_hidden_layers=1, intermediate_size=288)
    with torch.no_grad():  # a block of large activations of one sign
        mlp = module.model.layers[0].mlp
        mlp.gate_proj.weight[:32] = mlp.up_proj.weight[:32] = 60 * mlp.gate_proj.weight[0]
        mlp.down_proj.weight[:, :32] *= 1e-4
    both = trace(module, [convert(module, tmp_path / f"{kind}.gguf", kind) for kind in ("Q4_0", "Q4_1")], text)
    fallen = trace(module, models.quantize(convert(module, tmp_path / "f.gguf"), tmp_path / "k.gguf", "Q5_K_S"), text)
    assert "fell back to from Q5_K, since its rows of 288" in fallen.findings[0].evidence
    sound, broken = (one.trace for one in both.configurations)
    assert sound.outputs[0].kl < 0.1 and all(finding.cause != "overflow" for finding in sound.findings)
    first = broken.findings[0]
    assert broken.verdict == "lost" and broken.outputs[0].kl is None
    assert (first.cause, first.units) == ("overflow", ("model.layers.0.mlp.down_proj",))
    assert "Q8_1 stores that sum" in first.evidence and "Q8_0" in first.remedy


def test_without_llama_cpp_a_file_in_parts_is_emulated_and_the_report_says_so(llama, text, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    model = convert(llama, tmp_path / "float.gguf")
    report = trace(model, convert(llama, tmp_path / "q.gguf", "Q8_0", parts=4), text)
    assert (report.verdict, report.outputs_from) == ("incomplete", "emulated") and 0 < report.outputs[0].kl < 1e-3
    assert "not on the PATH" in report.not_checked[0] and "conda install" in report.not_checked[0]


@needs_llama_cpp
def test_a_crash_in_llama_cpp_leaves_the_report(llama, text, tmp_path, monkeypatch):
    multiply = LlamaCpp.multiply

    def crashing(self, x, weight):
        if weight.name == "blk.0.ffn_down.weight" and self._process is not None:
            os.kill(self._process.pid, signal.SIGKILL)
        return multiply(self, x, weight)

    monkeypatch.setattr(LlamaCpp, "multiply", crashing)
    report = trace(llama, convert(llama, tmp_path / "q.gguf", "Q8_0"), text)
    assert report.verdict == "incomplete" and "llama.cpp crashed with SIGKILL" in report.not_checked[0]
    assert (report.findings[0].cause, report.findings[0].title) == ("runtime", "The runtime crashes")
    assert report.outputs_from == "target" and report.outputs[0].kl < 1e-3


@needs_llama_cpp
def test_sweep_and_check_take_a_shelf_of_files(llama, text, tmp_path):
    shelf = [convert(llama, tmp_path / f"{kind}.gguf", kind, parts=parts) for kind, parts in [("Q8_0", 0), ("Q4_0", 5)]]
    shelf.append(convert(llama, tmp_path / "old.gguf", "Q8_0", metadata={"tokenizer_pre": "none-such"}))
    model = convert(llama, tmp_path / "float.gguf")
    report = tracer.sweep(model, text, target=shelf, samples=4, goal="kl<=0.001")
    _, fine, coarse, broken = report.rows
    assert fine.kl < 0.001 < coarse.kl and coarse.size_bytes < fine.size_bytes == shelf[0].stat().st_size
    assert report.recommended == fine.name and fine.latency_ratio[1] > 0
    assert "unknown pre-tokenizer" in broken.error
    for target, passes in [(shelf[0], True), (shelf[1], False)]:
        assert tracer.check(model, text, target=target, samples=4, explain=False, goal="kl<=0.001").passed == passes
