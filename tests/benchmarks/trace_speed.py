"""The time of a whole `tracer trace` in FP32 passes over the same samples, and its peak memory.

    python tests/benchmarks/trace_speed.py FOLDER... [--samples 32 ...] [--exact]

Each folder holds float.onnx, target.onnx and inputs.npz.
"""

import argparse
from pathlib import Path

from measuring import fp32_pass, run_trace


def top_units(report, count):
    return [unit["name"] for unit in sorted(report["units"], key=lambda unit: unit["rank"])[:count]]


def print_row(label, cost, passes):
    seconds, cpu_seconds = (
        sum(values) / 2 for values in zip(*((p.seconds, p.cpu_seconds) for p in passes), strict=True)
    )
    print(
        f"{label:40} {cost.seconds / seconds:6.1f} passes ({cost.cpu_seconds / cpu_seconds:.1f} by CPU time)"
        f"  peak {cost.peak_gb:.2f} GB   [{cost.seconds:.1f} s; one pass {seconds:.2f} s]",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--samples", nargs="+", type=int, default=[32])
    parser.add_argument("--exact", action="store_true", help="compare the raced ranking with an exact scan")
    options = parser.parse_args()
    for folder in options.folders:
        for samples in options.samples:
            before = fp32_pass(folder, samples)
            cost, raced = run_trace(folder, "--samples", samples)
            passes = before, fp32_pass(folder, samples)
            print_row(f"{folder.name}, {raced['samples']} samples", cost, passes)
            ranks = {unit["name"]: unit["rank"] for unit in raced["units"]}
            for finding in raced["findings"][:3]:
                print(
                    f"  {finding['cause']} at {finding['units'][0]}, ranks {[ranks[name] for name in finding['units']]}"
                )
            if options.exact:
                cost, exact = run_trace(folder, "--samples", samples, "--exact")
                print_row("  --exact", cost, passes)
                for count in (1, 5, 10):
                    shared = set(top_units(raced, count)) & set(top_units(exact, count))
                    print(f"  the race has {len(shared)} of the exact top {count}")


if __name__ == "__main__":
    main()
