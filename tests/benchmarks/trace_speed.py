"""The time of a whole `tracer trace` in FP32 passes over the same samples, and its peak memory.

    python tests/benchmarks/trace_speed.py FOLDER... [--samples 32 ...] [--exact] [--against CHECKOUT]

Each folder holds float.onnx, target.onnx and inputs.npz.
"""

import argparse
import statistics
import sys
from pathlib import Path

from measuring import CHECKOUT, fp32_pass, run_trace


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


def print_against(other, folder, samples, turns):
    """Each turn runs both checkouts, and they go first by turns."""
    if not (other / "tracer" / "__main__.py").is_file():
        sys.exit(f"{other} is no checkout of this project.")
    pairs = []
    for turn in range(turns):
        order = (other, CHECKOUT) if turn % 2 else (CHECKOUT, other)
        costs = [run_trace(folder, "--samples", samples, checkout=checkout)[0] for checkout in order]
        pairs.append(costs[::-1] if turn % 2 else costs)
    for label, cost in (("by the clock", "seconds"), ("by CPU time", "cpu_seconds"), ("of its memory", "peak_gb")):
        ratios = sorted(getattr(ours, cost) / getattr(theirs, cost) for ours, theirs in pairs)
        print(f"  against {other}: {statistics.median(ratios):.2f} {label} ({ratios[0]:.2f} to {ratios[-1]:.2f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--samples", nargs="+", type=int, default=[32])
    parser.add_argument("--exact", action="store_true", help="compare the raced ranking with an exact scan")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="time the same command there, in turns")
    parser.add_argument("--turns", type=int, default=3)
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
            if options.against:
                print_against(options.against, folder, samples, options.turns)
            if options.exact:
                cost, exact = run_trace(folder, "--samples", samples, "--exact")
                print_row("  --exact", cost, passes)
                for count in (1, 5, 10):
                    shared = set(top_units(raced, count)) & set(top_units(exact, count))
                    print(f"  the race has {len(shared)} of the exact top {count}")


if __name__ == "__main__":
    main()
