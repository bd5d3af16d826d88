"""The time of a trace of a PyTorch module, in FP32 passes over the same samples.

    python tests/benchmarks/torch_speed.py model.py:build inputs.npz [--samples 32] [--recipe bf16]

The module is loaded first, so neither side pays for that. A trace runs the cast module twice, once unit by unit
and once whole, so one pass of it is shown too: on a CPU without 16-bit kernels it is most of the time.
"""

import argparse
import time

import numpy as np
import torch
from measuring import PASS_BATCH

import tracer
from tracer.backends.torch.casting import apply_recipe
from tracer.core.files import load_function
from tracer.core.recipes import read_recipe


def timed(work):
    start = np.array([time.perf_counter(), time.process_time()])
    work()
    return np.array([time.perf_counter(), time.process_time()]) - start


def run_pass(module, data, count):
    with torch.no_grad():
        for at in range(0, count, PASS_BATCH):
            module(**{name: torch.tensor(array[at : at + PASS_BATCH]) for name, array in data.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--recipe", default="bf16")
    options = parser.parse_args()
    module = load_function(options.model)().eval()
    data = {name: array[: options.samples] for name, array in np.load(options.data).items()}
    count = len(next(iter(data.values())))
    first = min(count, PASS_BATCH)
    cast = apply_recipe(module, read_recipe(options.recipe))
    rows = {
        "one pass of the cast module": (lambda: run_pass(cast, data, first), count / first),
        "trace, cast module as target": (lambda: tracer.trace(module, data, recipe=options.recipe), 1),
        "trace, --emulate": (lambda: tracer.trace(module, data, recipe=options.recipe, emulate=True), 1),
    }
    run_pass(module, data, first)
    before = timed(lambda: run_pass(module, data, count))
    for label, (work, factor) in rows.items():
        cost = timed(work) * factor
        after = timed(lambda: run_pass(module, data, count))
        wall, cpu = cost / ((before + after) / 2)
        print(f"{label:32} {wall:6.1f} passes ({cpu:.1f} by CPU time)   [one pass {after[0]:.2f} s]", flush=True)
        before = after


if __name__ == "__main__":
    main()
