"""Builds fp16 networks with and without faults inside their kernels, and holds the tracer's word against WebGPU.

python tests/benchmarks/fp16_kernels.py [--seeds 10] [--families global_pool long_product]

Traces and plans run on the CPU. The truth is a plain WebGPU session. Prints a line for each network, and the counts.
"""

import argparse
import itertools
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
import tracer
from tests.support.half_networks import FAMILIES, half_network
from tests.support.onnx_models import half, run
from tests.support.webgpu import error_on_webgpu, needless_casts

LIMIT = 0.01  # the output rel-L2 that the tracer allows fp16


@dataclass(frozen=True)
class Outcome:
    error: float  # of the stock converter's fp16 model, on WebGPU
    verdict: str
    plan_error: float | None = None  # of the plan's file, on WebGPU
    kept: tuple[str, ...] = ()

    @property
    def is_sound(self):
        return self.error <= LIMIT


def try_network(family, seed):
    model, data = half_network(family, seed)
    target, expected = half(model), run(model, data)
    options = {"target": target, "task": "tensor"}
    error, verdict = error_on_webgpu(target, data, expected), tracer.trace(model, data, **options).verdict
    if verdict == "ok":
        return Outcome(error, verdict)
    with tempfile.TemporaryDirectory() as folder:
        report = tracer.plan(model, data, **options, goal=f"rel_l2<={LIMIT}", output=Path(folder, "fixed.onnx"))
        fixed = onnx.load(Path(folder, "fixed.onnx"))
    onnx.checker.check_model(fixed, full_check=True)
    assert report.met and not needless_casts(fixed)
    return Outcome(error, verdict, error_on_webgpu(fixed, data, expected), report.kept)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--families", nargs="+", default=list(FAMILIES))
    options = parser.parse_args()
    outcomes = []
    for family, seed in itertools.product(options.families, range(options.seeds)):
        outcomes.append(outcome := try_network(family, seed))
        plan = "" if outcome.plan_error is None else f"plan {outcome.plan_error:.2g}, keeps {', '.join(outcome.kept)}"
        print(f"{family:20}{seed:3}  WebGPU {outcome.error:<9.2g}{outcome.verdict:12}{plan}", flush=True)
    for is_sound, words in ((False, "fail on WebGPU"), (True, "are sound there")):
        verdicts = Counter(one.verdict for one in outcomes if one.is_sound == is_sound)
        print(f"{verdicts.total()} {words}: {dict(verdicts)}")
    plans = np.array([one.plan_error for one in outcomes if one.plan_error is not None])
    print(f"{(plans <= LIMIT).sum()} of {len(plans)} plans hold there; the worst has {plans.max(initial=0):.2g}")
