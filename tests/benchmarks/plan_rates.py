"""How often a plan under `--confidence 0.95` says GOAL MET, and how often such a plan misses on fresh data.

    python tests/benchmarks/plan_rates.py [--draws 20] [--samples 512...]

The population is the samples of the demo's trained model, five times over with noise that makes many of them hard.
Each draw takes some with replacement and plans on them from int4 weights, which lie at the goal. A plan's true
agreement is counted on the whole population, in a plain session.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

import tracer
from tracer import demo_model
from tracer.planning.planner import Planner

RECIPE = "int4-weights:group_size=128,min_weight_size=0"
GOAL = 0.97


def classes(model, data):
    return onnxruntime.InferenceSession(model).run(None, data)[0].argmax(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--samples", type=int, nargs="+", default=[512])
    given = parser.parse_args()
    Planner._latencies = lambda self, timers, seconds: [None] * (1 + len(timers))  # Time chooses nothing here.
    with tempfile.TemporaryDirectory() as scratch:
        files, output = demo_model.build(scratch), Path(scratch) / "planned.onnx"
        population = {name: np.tile(values, (5, 1)) for name, values in np.load(files.data).items()}
        population["ink"] *= np.random.default_rng(0).lognormal(0, 0.5, population["ink"].shape)
        golden = classes(files.model, population)
        alone = tracer.check(files.model, population, recipe=RECIPE, goal="agreement>=0", batch_size=64).results[0]
        print(f"The recipe alone agrees on {alone.agreement:.1%}, and the goal is {GOAL:.0%}.")
        for size in given.samples:
            met = []
            for draw in range(given.draws):
                rows = np.random.default_rng([size, draw]).integers(len(golden), size=size)
                data = {name: values[rows] for name, values in population.items()}
                asked = {
                    "goal": f"agreement>={GOAL}",
                    "confidence": 0.95,
                    "cost": "bytes",
                    "remedies": "float",
                    "batch_size": 32,
                }
                report = tracer.plan(files.model, data, recipe=RECIPE, output=output, **asked)
                if report.met:
                    met.append((np.mean(classes(output, population) == golden), report.float_mac_share))
                print(draw, report.met, report.plans_tried, *met[-1:] * report.met, file=sys.stderr, flush=True)
            agreements, shares = np.reshape(met, (-1, 2)).T
            print(
                f"{size} samples: {len(met)} of {given.draws} say GOAL MET, and {np.sum(agreements < GOAL)} of those "
                f"miss. The worst agrees on {agreements.min(initial=1):.1%}; "
                f"the median does {np.median(shares):.0%} of its multiply-accumulates in float.",
                flush=True,
            )


if __name__ == "__main__":
    main()
