"""How often the default verdict is `ok` on a few samples, for targets whose true agreement with FP32 is known.

    python tests/benchmarks/verdict_rates.py [FOLDER...] [--draws 1000]

Each folder holds a trained classifier as float.onnx, with inputs.npz and perhaps test.npz. The demo's model is always
included. All of a model's samples are the population, from which each draw takes some with replacement. The targets
start from the errors of real int8 weights. Each draw goes through the task inference, scoring and verdict of a trace,
with no --task; only the search for causes is left out.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime.quantization import QuantType, quantize_dynamic

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from tests.support.scoring import judged  # noqa: E402

SIZES = (8, 32, 64, 128, 256)


def logits_of(model, data):
    session = onnxruntime.InferenceSession(model)
    feed = {one.name: data[one.name] for one in session.get_inputs()}
    starts = range(0, len(next(iter(feed.values()))), 8)
    return np.concatenate([session.run(None, {name: v[at : at + 8] for name, v in feed.items()})[0] for at in starts])


def population(folder):
    """Returns FP32's logits and the errors of int8."""
    parts = [np.load(path) for name in ("inputs.npz", "test.npz", "data.npz") if (path := folder / name).exists()]
    data = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    with tempfile.TemporaryDirectory() as scratch:
        target = Path(scratch) / "int8.onnx"
        quantize_dynamic(folder / "float.onnx", target, ["MatMul", "Gemm"], weight_type=QuantType.QUInt8)
        golden = logits_of(folder / "float.onnx", data)
        return golden, logits_of(target, data) - golden


def flipped(golden, got):
    return golden.argmax(1) != got.argmax(1)


def enlarged(golden, errors, flips):
    """The model's own errors, times the largest factor that flips no more samples."""
    low, high = 0.0, 1e4
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if flipped(golden, golden + middle * errors).sum() <= flips else (low, middle)
    return (golden + low * errors).astype(np.float32)


def ruined(golden, errors, flips):
    """Errors that flip nothing, and a few samples whose classes are mixed up."""
    got, chosen = enlarged(golden, errors, 0), np.random.default_rng(0).permutation(len(golden))[:flips]
    got = golden + np.clip(got - golden, -np.abs(errors), np.abs(errors))
    got[chosen] = np.roll(golden[chosen], 1, 1)
    return got


def at_small_margins(golden, errors, flips):
    """Errors that flip nothing, and the least that flips the samples nearest to a tie."""
    got, order = ruined(golden, errors, 0), np.argsort(golden, 1)
    rows = np.arange(len(golden))
    nearest = np.argsort(golden[rows, order[:, -1]] - golden[rows, order[:, -2]])[:flips]
    middle = (golden[nearest, order[nearest, -1]] + golden[nearest, order[nearest, -2]]) / 2
    got[nearest, order[nearest, -1]], got[nearest, order[nearest, -2]] = middle - 0.01, middle + 0.01
    return got


def rates(golden, got, draws):
    generator = np.random.default_rng(0)
    for size in SIZES:
        picks = generator.integers(len(golden), size=(min(draws, 32 * draws // size), size))
        yield np.mean([judged({"logits": golden[one]}, {"logits": got[one]}).verdict == "ok" for one in picks])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--draws", type=int, default=1000, help="for 32 samples, and fewer for more")
    options = parser.parse_args()
    print("| Model | Errors | True agreement |", " | ".join(map(str, SIZES)), "|")
    for folder in (ROOT / "tracer" / "demo_model", *options.folders):
        golden, errors = population(folder)
        for flips in (int(0.09 * len(golden)) + 1, int(0.01 * len(golden))):
            for kind in (enlarged, ruined, at_small_margins):
                got = kind(golden, errors, flips)
                cells = (f"{rate:.1%}" for rate in rates(golden, got, options.draws))
                truth = 1 - flipped(golden, got).mean()
                print(f"| {folder.name} | {kind.__name__} | {truth:.3f} |", " | ".join(cells), "|", flush=True)
