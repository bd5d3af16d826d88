"""Plants faults in generated networks, and counts how often the first finding has the right place and cause.

python tests/benchmarks/generated_faults.py [--seeds 0 1 2] [--families mlp cnn] [--exporters torchscript]

Prints each miss and false alarm, and then the counts.
"""

import argparse
import itertools
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
import tracer
from tests.support.generated_networks import EXPORTERS, FAMILIES, FAULTS, STOCK, network, plain_error, random_layer
from tests.support.onnx_models import scrambled

# By plain runs. A fault counts from the first output rel-L2 on, and a stock target is healthy up to the second.
HARMFUL, HEALTHY = 0.1, 0.05
MOST_UNITS = 3  # a finding that names more has not placed the fault


@dataclass(frozen=True)
class Outcome:
    kind: str
    marks: tuple[str, ...]
    complaint: str = ""


def _summary(report):
    first = [f"{one.cause} at {', '.join(one.units)}: {one.evidence}" for one in report.findings[:1]]
    return first[0] if first else f"no finding, and the verdict is {report.verdict}"


def controls(model, data, kinds=STOCK):
    """A stock target that loses accuracy may well have a finding, but only one that blames the format."""
    for kind in kinds:
        target = STOCK[kind](model, data)
        report, error = tracer.trace(model, data, target=target), plain_error(model, target, data)
        state = "healthy" if error <= HEALTHY else "lossy"
        if any(state == "healthy" or finding.blame != "format" for finding in report.findings):
            yield Outcome(kind, (state, "false alarm"), f"off by {error:.2g}; {_summary(report)}")
        else:
            yield Outcome(kind, (state,))


def faults(model, data, seed, kinds=FAULTS):
    """Half of the targets lose their names."""
    for kind in kinds:
        rng = np.random.default_rng([seed, list(FAULTS).index(kind), len(model.graph.node)])
        layer = random_layer(model, rng)
        planted = FAULTS[kind](model, data, layer, rng)
        error = plain_error(planted.model, planted.target, data)
        if error < HARMFUL and not planted.is_hidden:
            yield Outcome(kind, ("harmless",))
            continue
        report = tracer.trace(
            planted.model, data, target=scrambled(planted.target) if rng.random() < 0.5 else planted.target
        )
        marks = ["planted"]
        for first in report.findings[:1]:
            nodes = {node for unit in report.units if unit.name in first.units for node in unit.nodes}
            if nodes & {layer, planted.also_at} and len(first.units) <= MOST_UNITS:
                marks.append("right place")
            if first.cause in planted.causes:
                marks.append("right cause")
        yield Outcome(
            kind, tuple(marks), "" if len(marks) == 3 else f"at {layer}, off by {error:.2g}; {_summary(report)}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--exporters", nargs="+", choices=EXPORTERS, default=EXPORTERS)
    options = parser.parse_args()
    counts = defaultdict(Counter)
    for seed, family, exporter in itertools.product(options.seeds, options.families, options.exporters):
        model, data = network(family, exporter, seed)
        for outcome in itertools.chain(controls(model, data), faults(model, data, seed)):
            counts[outcome.kind].update(outcome.marks)
            if outcome.complaint:
                print(f"{family}, {exporter}, seed {seed}, {outcome.kind}: {outcome.complaint}", flush=True)
    for kind, marks in (*counts.items(), ("all", sum(counts.values(), Counter()))):
        print(f"{kind}: {dict(sorted(marks.items()))}")


if __name__ == "__main__":
    main()
