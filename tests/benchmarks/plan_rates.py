"""How often a plan under `--confidence 0.95` says GOAL MET, and how often such a plan misses on fresh data.

    python tests/benchmarks/plan_rates.py [--draws 20]

The population is the samples of the demo's trained model. Each draw takes some with replacement and plans on them from
int4 weights, which miss the goal. A plan's true agreement is counted on the whole population, in a plain session.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

import tracer
from tracer import demo_model

GOAL, SIZES = 0.97, (256, 512)


def classes(model, data):
    return onnxruntime.InferenceSession(model).run(None, data)[0].argmax(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--recipe", default="int4-weights:group_size=128,min_weight_size=0")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        files, output = demo_model.build(scratch), Path(scratch) / "planned.onnx"
        population = dict(np.load(files.data))
        golden = classes(files.model, population)
        start = tracer.check(files.model, population, recipe=given.recipe, goal="agreement>=0").results[0].agreement
        print(f"The recipe alone agrees on {start:.1%}, and the goal is {GOAL:.0%}.")
        for size in SIZES:
            met = []
            for draw in range(given.draws):
                rows = np.random.default_rng([size, draw]).integers(len(golden), size=size)
                data = {name: values[rows] for name, values in population.items()}
                asked = {"goal": f"agreement>={GOAL}", "confidence": 0.95, "cost": "bytes", "batch_size": 64}
                report = tracer.plan(files.model, data, recipe=given.recipe, output=output, **asked)
                if report.met:
                    met.append((np.mean(classes(output, population) == golden), report.float_mac_share))
            agreements, shares = np.reshape(met, (-1, 2)).T
            print(
                f"{size} samples: {len(met)} of {given.draws} say GOAL MET, and {np.sum(agreements < GOAL)} of those "
                f"miss. The worst agrees on {agreements.min(initial=1):.1%}; "
                f"the median does {np.median(shares):.0%} of its multiply-accumulates in float.",
                flush=True,
            )


if __name__ == "__main__":
    main()
