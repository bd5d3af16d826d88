"""What the benchmarks share: whole processes, timed against one FP32 pass in the same run."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
PASS_BATCH = 8
CHECKOUT = Path(__file__).parents[2]


@dataclass
class Cost:
    seconds: float
    cpu_seconds: float
    peak_gb: float = 0.0


def run_process(*command, **how):
    """Runs a command to its end. The peak is that process's own."""
    start = time.perf_counter()
    process = subprocess.Popen([str(part) for part in command], stdout=subprocess.DEVNULL, **how)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(map(str, command))}")
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9)


def run_trace(folder, *flags, checkout=CHECKOUT):
    """The cost and the report of a checkout's trace of a folder with float.onnx, target.onnx and inputs.npz."""
    folder = folder.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch) / "report.json"
        files = [folder / "float.onnx", "--target", folder / "target.onnx", "--data", folder / "inputs.npz"]
        # Python looks in the working directory first, so that must hold no other checkout.
        how = {"cwd": scratch, "env": os.environ | {"PYTHONPATH": str(checkout.resolve())}}
        cost = run_process(sys.executable, "-m", "tracer", "trace", *files, "--json", report, *flags, **how)
        return cost, json.loads(report.read_text("utf-8"))


def batches(folder, samples):
    data = {name: array[:samples] for name, array in np.load(folder / "inputs.npz").items()}
    count = len(next(iter(data.values())))
    return [{name: array[at : at + PASS_BATCH] for name, array in data.items()} for at in range(0, count, PASS_BATCH)]


def fp32_pass(folder, samples):
    """One pass of a default, warm session. It is taken in a process of its own, whose memory is not a child's."""
    output = subprocess.run([sys.executable, __file__, folder, str(samples)], capture_output=True, check=True).stdout
    return Cost(*json.loads(output))


def _time_passes(folder, samples):
    import onnxruntime

    session, feeds = onnxruntime.InferenceSession(folder / "float.onnx"), batches(folder, samples)
    session.run(None, feeds[0])
    times = []
    for _ in range(3):
        start = time.perf_counter(), time.process_time()
        for feed in feeds:
            session.run(None, feed)
        times.append((time.perf_counter() - start[0], time.process_time() - start[1]))
    return [statistics.median(column) for column in zip(*times, strict=True)]


if __name__ == "__main__":
    print(json.dumps(_time_passes(Path(sys.argv[1]), int(sys.argv[2]))))
