"""Plans a language model for a budget, and judges the result on other text without the tracer.

    python tests/benchmarks/language_plans.py FOLDER text.txt test.txt 122MB 130MB
    python tests/benchmarks/language_plans.py float.gguf text.txt test.txt IQ4_NL Q4_K_M

transformers loads a checkpoint, and its KL is on the first 8 windows of 128 tokens. A GGUF plan gets the size of a
preset, which is made with the plan's importance matrix. llama-perplexity takes their KL on 8 windows of 256 tokens.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import run_process


def plan(options, budget, output, *flags):
    command = ["plan", options.model, "--data", options.text, "--budget", budget, "--output", output, *flags]
    return f"planned in {run_process(sys.executable, '-m', 'tracer', *command).cpu_seconds:.0f} CPU seconds"


def checkpoints(options, scratch):
    import torch
    import transformers

    ids = transformers.AutoTokenizer.from_pretrained(options.model)(options.test.read_text("utf-8"))["input_ids"]

    def load(folder):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)

    def log_chances(model):
        return model(torch.tensor(ids[:1024]).view(8, 128)).logits.log_softmax(-1)

    def kl(model):
        return float((golden.exp() * (golden - log_chances(model))).sum(-1).mean())

    golden = log_chances(model := load(options.model))
    for layer in (one for one in model.base_model.modules() if isinstance(one, torch.nn.Linear)):
        groups = layer.weight.view(len(layer.weight), -1, 32)
        step = (groups.abs().amax(-1, keepdim=True) / 7.5).clamp(min=1e-12)
        groups.copy_((groups / step).round().clamp(-8, 7) * step)
    print(f"int4 in groups of 32, rounded to nearest: KL {(nearest := kl(model)):.3f}", flush=True)
    for budget in options.sizes:
        cost = plan(options, budget, folder := scratch / budget, "--recipe", "int4-weights", "--context", 128)
        size, found = sum(file.stat().st_size for file in folder.iterdir()), kl(load(folder))
        print(f"{size / 1e6:.1f} MB: KL {found:.3f}, {found / nearest:.2f} of that, {cost}", flush=True)


def gguf_files(options, scratch):
    def run(*command):
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
        return done.stdout + done.stderr

    settings = ["-f", options.test, "-c", 256, "-b", 256, "--chunks", 8, "--kl-divergence-base", scratch / "logits"]
    run("llama-perplexity", "-m", options.model, *settings)

    def kl(file):
        # The last row of its table is read, since the summary after it is sometimes cut off.
        rows = re.findall(r"^\s*8\s.*", run("llama-perplexity", "-m", file, *settings, "--kl-divergence"), re.M)
        return float(re.findall(r"(\S+) ±", rows[-1])[2])

    planned, preset = scratch / "plan.gguf", scratch / "preset.gguf"
    for name in options.sizes:
        run("llama-quantize", options.model, preset, name)
        cost = plan(
            options, f"{(size := preset.stat().st_size / 1e6):.2f}MB", planned, "--context", 256, "--samples", 12
        )
        run("llama-quantize", "--imatrix", planned.with_suffix(".imatrix"), options.model, preset, name)
        print(f"{name}, {size:.1f} MB: KL {kl(preset):.3f}, and the plan's {kl(planned):.3f}, {cost}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "text", "test"):
        parser.add_argument(name, type=Path)
    parser.add_argument("sizes", nargs="+", help="budgets, or presets for a GGUF file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (checkpoints if options.model.is_dir() else gguf_files)(options, Path(scratch))


if __name__ == "__main__":
    main()
