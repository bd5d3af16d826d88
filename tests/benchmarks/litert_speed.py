"""The time of `tracer trace` on a .tflite pair, in FP32 passes of XNNPACK over the same samples, on one core.

    python tests/benchmarks/litert_speed.py FOLDER [--samples 32] [--runs 5] [--exact] [--peer PYTHON]

The folder holds float.tflite, target.tflite and inputs.npy. Each run is a new process. It imports the modules that an
untimed first run needed, which is its start-up, and then times a pass, the tool, and a pass again. `--peer` names a
Python that has ai-edge-quantizer, whose `validate()` then runs in turns with the trace.
"""

import argparse
import contextlib
import importlib
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PASSES = 5  # on each side of a run


def timed(work):
    """Returns the seconds that it takes, by CPU time and by the clock."""
    start = time.process_time(), time.perf_counter()
    work()
    return time.process_time() - start[0], time.perf_counter() - start[1]


def fp32_pass(model, samples):
    """Returns one pass of a stock interpreter, which is warm."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(model), num_threads=1)
    interpreter.allocate_tensors()
    index, outputs = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()

    def run():
        for sample in samples:
            interpreter.set_tensor(index, sample[None])
            interpreter.invoke()
            for output in outputs:
                interpreter.get_tensor(output["index"])

    run()
    return run


def trace(model, target, data, *flags):
    """Runs the whole command, from its arguments to the printed report."""
    from tracer.cli import main

    try:
        with contextlib.redirect_stdout(io.StringIO()):
            main(["trace", str(model), "--target", str(target), "--data", str(data), *map(str, flags)])
    except SystemExit as stop:
        if stop.code:
            raise


def validate(model, target, samples):
    from ai_edge_litert.interpreter import Interpreter
    from ai_edge_quantizer import Quantizer

    ((key, signature),) = Interpreter(str(model)).get_signature_list().items()
    feeds = [{signature["inputs"][0]: sample[None]} for sample in samples]
    Quantizer(str(model), previous_quantized_model=str(target)).validate({key: feeds}, num_threads=1)


def import_all(modules):
    for name in modules:
        with contextlib.suppress(ImportError):  # Some are made by another module, and cannot be imported by name.
            importlib.import_module(name)


def measure(tool, model, target, data):
    """Runs in a process of its own, and prints the costs of the start-up, the tool and a pass, and its modules."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    start_up = timed(lambda: import_all(json.load(sys.stdin)))
    import numpy as np

    samples = np.load(data)
    one_pass = fp32_pass(model, samples)
    passes = [timed(one_pass) for _ in range(PASSES)]
    cost = timed(lambda: trace(model, target, data) if tool == "trace" else validate(model, target, samples))
    passes += [timed(one_pass) for _ in range(PASSES)]
    typical = [statistics.median(column) for column in zip(*passes, strict=True)]
    print(json.dumps([[start_up, cost, typical], list(sys.modules)]))


def run_measure(python, tool, files, modules):
    command = [python, __file__, "--measure", tool, *files]
    done = subprocess.run(command, input=json.dumps(modules), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def print_row(label, runs):
    def passes(clock):
        ratios = sorted(cost[clock] / one_pass[clock] for _, cost, one_pass in runs)
        return f"{statistics.median(ratios):.1f} ({ratios[0]:.1f} to {ratios[-1]:.1f})"

    start_up, cost, one_pass = (statistics.median(run[part][0] for run in runs) for part in range(3))
    print(
        f"{label:14} {passes(0)} passes by CPU time, {passes(1)} by the clock"
        f"   [CPU seconds: {cost:.2f}; start-up {start_up:.2f}; one pass {one_pass:.3f}]"
    )


def print_ranking(files, scratch):
    reports = []
    for flags in ([], ["--exact"]):
        trace(*files, "--json", report := scratch / f"report{len(flags)}.json", *flags)
        reports.append(json.loads(report.read_text("utf-8")))
    screened, exact = ([unit["name"] for unit in sorted(one["units"], key=lambda u: u["rank"])] for one in reports)
    print(f"Its first ten hold {len({*screened[:10]} & {*exact[:5]})} of the exact first five: {', '.join(exact[:5])}")
    print(f"Verdict {reports[0]['verdict']}; causes {', '.join(one['cause'] for one in reports[0]['findings'])}")


def main():
    import numpy as np

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--target", type=Path, help="in place of the folder's target.tflite")
    parser.add_argument("--samples", type=int, default=32, help="the first so many")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--exact", action="store_true", help="compare the screened ranking with an exact scan")
    parser.add_argument("--peer", metavar="PYTHON")
    options = parser.parse_args()
    tools = {"trace": sys.executable} | ({"validate": options.peer} if options.peer else {})
    with tempfile.TemporaryDirectory() as scratch:
        np.save(data := Path(scratch) / "inputs.npy", np.load(options.folder / "inputs.npy")[: options.samples])
        files = options.folder / "float.tflite", options.target or options.folder / "target.tflite", data
        modules = {tool: run_measure(python, tool, files, [])[1] for tool, python in tools.items()}
        runs = {tool: [] for tool in tools}
        for _ in range(options.runs):
            for tool, python in tools.items():
                runs[tool].append(run_measure(python, tool, files, modules[tool])[0])
        for tool, found in runs.items():
            print_row("tracer trace" if tool == "trace" else "validate()", found)
        if options.exact:
            print_ranking(files, Path(scratch))


if __name__ == "__main__":
    measure(*sys.argv[2:]) if sys.argv[1:2] == ["--measure"] else main()
