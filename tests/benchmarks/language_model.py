"""A trace of a language model against its torchao int4 form or a `--target`: its time in FP32 passes, and its memory.

    python tests/benchmarks/language_model.py FOLDER text.txt [--samples 16] [--context 128] [--dtype float32]

The trace is a process of its own, so its time and memory include imports, loading and torchao's quantizer.
"""

import argparse
import os
import resource
import subprocess
import sys
import time

import torch
import transformers


def int4():
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

    model = transformers.AutoModelForCausalLM.from_pretrained(os.environ["FOLDER"], dtype=os.environ["DTYPE"])
    config = IntxWeightOnlyConfig(torch.int4, PerGroup(32))
    quantize_(model, config, lambda part, path: isinstance(part, torch.nn.Linear) and path != "lm_head")
    return model


def one_pass(options):
    """Seconds of wall time and of CPU time, at a batch of 8."""
    model = transformers.AutoModelForCausalLM.from_pretrained(options.folder, dtype=torch.float32)
    ids = torch.randint(model.config.vocab_size, (options.samples, options.context))
    with torch.no_grad():
        model(ids[:1], use_cache=False)
        start = time.perf_counter(), time.process_time()
        for batch in ids.split(8):
            model(batch, use_cache=False)
    return time.perf_counter() - start[0], time.process_time() - start[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("text")
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--dtype", default="float32", help="of the module that torchao quantizes")
    parser.add_argument("--target", default=f"{__file__}:int4")
    options, others = parser.parse_known_args()
    command = [sys.executable, "-m", "tracer", "trace", options.folder, "--target", options.target]
    command += ["--data", options.text, "--samples", str(options.samples), "--context", str(options.context), *others]
    start = time.perf_counter()
    subprocess.run(command, env={**os.environ, "FOLDER": options.folder, "DTYPE": options.dtype})
    seconds, used = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    wall, cpu = sorted(one_pass(options) for _ in range(3))[1]
    passes = f"{seconds / wall:.1f} passes ({(used.ru_utime + used.ru_stime) / cpu:.1f} by CPU time)"
    print(f"{passes}, {used.ru_maxrss * 1024 / 1e9:.2f} GB   [one pass {wall:.2f} s, {cpu:.2f} s of CPU]")


if __name__ == "__main__":
    main()
