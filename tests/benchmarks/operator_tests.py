"""Traces the operator tests of the `onnx` package: each against itself, and under fp16 and bf16.

python tests/benchmarks/operator_tests.py [REGEX]

Prints each test that crashes, is refused or gets a finding against itself, and then the counts.
"""

import argparse
import re
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
import tracer

import onnxruntime  # isort: skip

MODES = ("itself", "fp16", "bf16")
FAULTS = ("crash", "refused", "finding")


def feed_of(test):
    values = [onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in test.data_sets[0][0]]
    values = [np.asarray(value) if isinstance(value, np.generic) else value for value in values]
    return {given.name: value for given, value in zip(test.model.graph.input, values, strict=False)}


def why_left_out(model, feed):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        outputs = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)
    except Exception:
        return "ONNX Runtime does not run it"
    if not feed or not all(isinstance(value, np.ndarray) and value.size for value in feed.values()):
        return "no input, or one that is empty or no tensor"
    if not all(np.isfinite(value).all() for value in feed.values() if value.dtype.kind == "f"):
        return "an input is not finite"
    if not any(isinstance(value, np.ndarray) and value.dtype.kind == "f" for value in outputs):
        return "no float output"
    return None


def outcome(model, feed, mode):
    """One of FAULTS or "traced", and the details. Under a recipe, a finding may well be true."""
    try:
        report = tracer.trace(model, feed, **({"target": model} if mode == "itself" else {"recipe": mode}))
    except tracer.InputError as error:
        return "refused", str(error)
    except Exception:
        return "crash", traceback.format_exc(-2)
    if mode == "itself" and report.findings:
        return "finding", f"{report.findings[0].cause}: {report.findings[0].evidence}"
    if mode == "itself" and report.verdict == "lost":
        return "finding", "the verdict is lost"
    return "traced", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the tests whose names match")
    pattern = parser.parse_args().pattern
    with warnings.catch_warnings(action="ignore"):
        tests = [test for test in collect_testcases(None) if re.search(pattern, test.name)]
    left_out, counts = Counter(), {mode: Counter() for mode in MODES}
    for test in tests:
        feed = feed_of(test)
        if reason := why_left_out(test.model, feed):
            left_out[reason] += 1
            continue
        for mode in MODES:
            kind, details = outcome(test.model, feed, mode)
            counts[mode][kind] += 1
            if kind in FAULTS:
                print(f"{test.name}, {mode}: {kind}: {details}", flush=True)
    print(f"{len(tests)} tests. Left out: {dict(left_out)}")
    for mode in MODES:
        print(f"{mode}: {dict(counts[mode])}")
    return int(any(counts[mode][kind] for mode in MODES for kind in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
