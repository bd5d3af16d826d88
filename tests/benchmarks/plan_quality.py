"""What a whole `tracer plan` costs, and how its model does on samples that it was never given.

    python tests/benchmarks/plan_quality.py FOLDER... [--goal "agreement>=0.97"] [--plans alone target float all]

Each folder holds float.onnx, inputs.npz and test.npz, and may hold target.onnx and test_labels.npy. The plans `alone`
and `target` are for latency; `float` and `all` fix the target with those remedies. Each result is run in a default
session, and timed in turns with FP32 and with what ONNX Runtime's own quantizer gives an expert.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measuring import PASS_BATCH, fp32_pass, run_process
from trace_speed import print_row

PLANS = {
    "alone": ["--cost", "latency"],
    "target": ["--cost", "latency", "--target"],
    "float": ["--remedies", "float", "--target"],
    "all": ["--remedies", "all", "--target"],
}
ROUNDS = 15


def batches(path):
    data = dict(np.load(path))
    count = len(next(iter(data.values())))
    return [{name: array[at : at + PASS_BATCH] for name, array in data.items()} for at in range(0, count, PASS_BATCH)]


def by_hand(folder, path):
    """Per-channel weights with uint8 activations for a CNN, and dynamic int8 for the rest."""
    import onnx
    from onnxruntime import quantization

    ops = [node.op_type for node in onnx.load(folder / "float.onnx").graph.node]
    if ops.count("Conv") <= ops.count("MatMul"):
        quantization.quantize_dynamic(folder / "float.onnx", path, op_types_to_quantize=["MatMul", "Gather"])
        return
    feeds = iter(batches(folder / "inputs.npz")[:4])
    reader = type("Reader", (), {"get_next": lambda _: next(feeds, None)})()
    quantization.quantize_static(
        folder / "float.onnx", path, reader, per_channel=True, activation_type=quantization.QuantType.QUInt8
    )


def compare(paths, folder):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or one session slows the next
    sessions = {name: onnxruntime.InferenceSession(path, options) for name, path in paths.items()}
    feeds, seconds = batches(folder / "test.npz"), {name: [] for name in paths}
    classes = {name: np.concatenate([s.run(None, f)[0].argmax(-1) for f in feeds]) for name, s in sessions.items()}
    for _ in range(ROUNDS):
        for name, session in sessions.items():
            start = time.perf_counter()
            session.run(None, feeds[0])
            seconds[name].append(time.perf_counter() - start)
    labels = np.load(path) if (path := folder / "test_labels.npy").exists() else None
    for name, path in paths.items():
        accuracy = "" if labels is None else f"accuracy {np.mean(classes[name] == labels):.1%}, "
        ratio = np.median(seconds[name]) / np.median(seconds["FP32"])
        print(
            f"  {name}: {accuracy}agreement {np.mean(classes[name] == classes['FP32']):.1%}, "
            f"{path.stat().st_size / 1e6:.1f} MB, {ratio:.3f} of the time"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--goal", default="agreement>=0.97")
    parser.add_argument("--plans", nargs="+", choices=PLANS, default=list(PLANS))
    options = parser.parse_args()
    for folder in options.folders:
        passes = [fp32_pass(folder, sys.maxsize)] * 2
        with tempfile.TemporaryDirectory() as scratch:
            paths, saved = {"FP32": folder / "float.onnx"}, Path(scratch, "plan.json")
            for name in options.plans:
                paths[name] = Path(scratch, f"{name}.onnx")
                flags = [*PLANS[name], *([] if name == "alone" else [folder / "target.onnx"])]
                flags += ["--goal", options.goal, "--output", paths[name], "--json", saved]
                cost = run_process(
                    sys.executable, "-m", "tracer", "plan", paths["FP32"], "--data", folder / "inputs.npz", *flags
                )
                report = json.loads(saved.read_text("utf-8"))
                print_row(f"{folder.name}, {name}", cost, passes)
                print(
                    f"  met: {report['met']}; from {report['start'] or 'the target'}; {len(report['kept'])} units "
                    f"changed, {report['float_mac_share']:.1%} of multiply-accumulates in float",
                    flush=True,
                )
            if {"alone", "target"}.intersection(options.plans):
                by_hand(folder, paths.setdefault("by hand", Path(scratch, "hand.onnx")))
            compare(paths, folder)


if __name__ == "__main__":
    main()
