"""The memory of language-model jobs on random Llamas in bf16: how it grows with depth, and what a long window takes.

    python tests/benchmarks/language_memory.py SCRATCH growth | window | large [--layers 32]

The figure is the peak of the memory that no file backs, in the command and its children, read every 10 ms (Linux only).
A command that passes --cap is ended. SCRATCH keeps the models, and must be on a disk.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

LAYER_BITS = 5.5  # that a plan may give a layer's weight on average; the embedding and the head keep 16


def random_llama(folder, layers, width, inner, vocabulary, **settings):
    """Writes a shard for each layer, so that the model is never whole in memory. Returns the number of parameters."""
    config = transformers.LlamaConfig(
        **{"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "vocab_size": vocabulary},
        **{"num_attention_heads": max(width // 128, 1), "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"},
        **settings,
    )
    with torch.device("meta"):
        shapes = {name: one.shape for name, one in transformers.LlamaForCausalLM(config).named_parameters()}
    if not (index := folder / "model.safetensors.index.json").exists():
        config.save_pretrained(folder)
        torch.manual_seed(0)
        places = {name: f"model-{name.split('.')[2] if '.layers.' in name else 'rest'}.safetensors" for name in shapes}
        for file in dict.fromkeys(places.values()):
            own = {name: shape for name, shape in shapes.items() if places[name] == file}
            values = {n: torch.randn(s) * s[1] ** -0.5 if len(s) > 1 else torch.ones(s) for n, s in own.items()}
            save_file({name: one.bfloat16() for name, one in values.items()}, folder / file, {"format": "pt"})
        index.write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return sum(shape.numel() for shape in shapes.values())


def windows(path, count, length, vocabulary):
    np.savez(path, input_ids=np.random.default_rng(0).integers(vocabulary, size=(count, length)))
    return path


def held_bytes(pid):
    """Of a process and its descendants: what no file backs, and all that is resident."""
    held = np.zeros(2)
    with suppress(OSError, KeyError):
        status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        anonymous, shared, resident = (1024 * int(status[k].split()[0]) for k in ("RssAnon", "RssShmem", "VmRSS"))
        held += anonymous + shared, resident
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            held += sum(map(held_bytes, children.read_text().split()))
    return held


def measure(label, cap, *arguments):
    """Runs tracer, prints its figures, and returns the peak that no file backs."""
    start, peaks = time.perf_counter(), np.zeros(2)
    process = subprocess.Popen([sys.executable, "-m", "tracer", *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        if (peaks := np.maximum(peaks, held_bytes(process.pid)))[0] > cap * 1e9:
            process.kill()
            sys.exit(f"{label} passed the cap of {cap} GB.")
        time.sleep(0.01)
    if process.returncode not in (0, 1):  # 1 is a verdict
        sys.exit(f"{label} exited with {process.returncode}.")
    seconds = time.perf_counter() - start
    print(f"{label}: {peaks[0] / 1e9:.3f} GB ({peaks[1] / 1e9:.2f} with mapped files), {seconds:.0f} s", flush=True)
    return peaks[0]


def plan_and_trace(options, model, data):
    written, label = model.with_name(f"{model.name}-planned"), model.name
    config = transformers.AutoConfig.from_pretrained(model)
    tables = 2 * config.vocab_size * config.hidden_size * (1 if config.tie_word_embeddings else 2)
    layers = sum(file.stat().st_size for file in model.glob("*.safetensors")) - tables
    budget = f"{(tables + layers * LAYER_BITS / 16) / 1e6 + 0.1:.1f}MB"
    if "plan" in options.jobs:
        shutil.rmtree(written, ignore_errors=True)
    jobs = {
        "plan": ["--recipe", "int4-weights", "--budget", budget, "--output", written],
        "trace": ["--target", written, "--json", model.with_suffix(".json")],
        "check": ["--target", written, "--goal", "kl<=10"],
        "sweep": ["--target", written],
    }
    return {
        job: measure(f"{job} of {label}", options.cap, job, model, "--data", data, *jobs[job]) for job in options.jobs
    }


def growth(options):
    data, sizes, peaks = windows(options.scratch / "windows.npz", 8, options.context, 1000), [], []
    for layers in (4, 20):
        model = options.scratch / f"llama-{layers}-{options.vocabulary}"
        sizes.append(random_llama(model, layers, 1024, 2816, options.vocabulary))
        peaks.append(plan_and_trace(options, model, data))
    for job in options.jobs:
        print(f"{job} grows by {(peaks[1][job] - peaks[0][job]) / (sizes[1] - sizes[0]):.2f} bytes a parameter")


def window(options):
    """The model has 10 million parameters, and Qwen's vocabulary."""
    random_llama(model := options.scratch / "llama-wide", 2, 64, 256, 151_936, tie_word_embeddings=True)
    plan_and_trace(options, model, windows(options.scratch / "long.npz", 2, 2048, 151_936))


def large(options):
    """With 32 layers, it has the shape of Mistral 7B."""
    model = options.scratch / f"llama-large-{options.layers}"
    size = random_llama(model, options.layers, 4096, 14_336, 32_000, num_key_value_heads=8)
    print(f"{size / 1e9:.2f} billion parameters", flush=True)
    plan_and_trace(options, model, windows(options.scratch / "few.npz", 8, 32, 32_000))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("kind", choices=["growth", "window", "large"])
    parser.add_argument("--jobs", nargs="+", default=["plan", "trace"], choices=["plan", "trace", "check", "sweep"])
    parser.add_argument("--layers", type=int, default=32, help="of the large model")
    parser.add_argument("--context", type=int, default=128, help="of the growth's windows")
    parser.add_argument("--vocabulary", type=int, default=1000, help="of the growth's; large logits would hide it")
    parser.add_argument("--cap", type=float, default=12, help="in GB")
    options = parser.parse_args()
    options.scratch.mkdir(parents=True, exist_ok=True)
    globals()[options.kind](options)


if __name__ == "__main__":
    main()
