"""How many of a model's most harmful nodes each tool has in its top ten, and what that costs.

    python tests/benchmarks/other_tools.py FOLDER [--python VENV/bin/python] [--culprits PATTERN...]

The folder holds float.onnx, a QDQ target.onnx and inputs.npz. Every tool gets the first samples. `--python` is an
interpreter that has the other tools: `pip install onnxruntime polygraphy aimet-onnx`.

Without `--culprits`, they are found by an exact scan that uses none of the tools: the FP32 model runs once for each
node, with only that node's weights and result rounded as the target rounds them.
"""

import argparse
import fnmatch
import json
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import chain
from pathlib import Path

import numpy as np
from measuring import batches, fp32_pass, run_process, run_trace
from peer_rankings import TOOLS, node_of

TOP = 10


def roundings(target):
    """Returns the scale, the zero point and the attributes of each rounded tensor, by its name in the FP32 model."""
    from onnx import numpy_helper

    stored = {tensor.name: tensor for tensor in target.graph.initializer}
    found = {}
    for node in target.graph.node:
        is_weight = node.op_type == "DequantizeLinear" and node.input[0] in stored
        if is_weight or node.op_type == "QuantizeLinear":
            name = node.input[0].removesuffix("_quantized").removesuffix("_QuantizeLinear_Input")
            grid = [numpy_helper.to_array(stored[one]) for one in node.input[1:]]
            if len(grid) == 2 and grid[1].dtype != np.int32:  # An int32 bias loses next to nothing.
                found[name] = (*grid, node.attribute)
    return found


def with_rounded(model, tensors):
    """Returns a copy in which each of these tensors passes a QuantizeLinear and a DequantizeLinear."""
    from onnx import ModelProto, helper, numpy_helper

    (copy := ModelProto()).CopyFrom(model)
    graph = copy.graph
    for name, (scale, zero, attributes) in tensors.items():
        for node in graph.node:
            node.output[:] = [f"{name}.exact" if one == name else one for one in node.output]
        for weight in graph.initializer:
            weight.name = f"{name}.exact" if weight.name == name else weight.name
        grid = [f"{name}.scale", f"{name}.zero"]
        graph.initializer.extend(map(numpy_helper.from_array, (scale, zero), grid))
        for op, source, result in (
            ("Quantize", f"{name}.exact", f"{name}.codes"),
            ("Dequantize", f"{name}.codes", name),
        ):
            graph.node.append(helper.make_node(f"{op}Linear", [source, *grid], [result]))
            graph.node[-1].attribute.extend(attributes)
    return copy


def exact_scan(folder, samples):
    """Returns the rel-L2 of the first output when one node alone is rounded, by node."""
    import onnx
    import onnxruntime

    options, feeds = onnxruntime.SessionOptions(), batches(folder, samples)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL

    def outputs(model):
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        return np.concatenate([session.run(None, feed)[0] for feed in feeds]).astype(np.float64)

    model, nodes, by_node = onnx.load(folder / "float.onnx"), node_of(folder), {}
    inputs = {one.name for one in model.graph.input}
    for name, grid in roundings(onnx.load(folder / "target.onnx")).items():
        if name in nodes and name not in inputs:
            by_node.setdefault(nodes[name], {})[name] = grid
    golden = outputs(model)
    return {
        node: float(np.linalg.norm(outputs(with_rounded(model, tensors)) - golden) / np.linalg.norm(golden))
        for node, tensors in by_node.items()
    }


def culprits_of(folder, options):
    """The model is read in another process, or its memory would count for the children of this one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        if options.culprits:
            nodes = set(pool.submit(node_of, folder).result().values())
            return {node for pattern in options.culprits for node in fnmatch.filter(nodes, pattern)}
        errors = pool.submit(exact_scan, folder, options.samples).result()
    worst = sorted(errors, key=lambda node: -np.nan_to_num(errors[node], nan=np.inf))
    print(f"An exact scan of {len(errors)} nodes:", *(f"  {errors[node]:.3f} {node}" for node in worst[:TOP]), sep="\n")
    return set(worst[: options.worst])


def rankings_of(tool, folder, options):
    """Returns the cost, and for each of the tool's measures its ranking, with the nodes at each place."""
    if tool == "tracer":
        cost, report = run_trace(folder)
        return cost, {"impact": [unit["nodes"] for unit in sorted(report["units"], key=lambda unit: unit["rank"])]}
    saved, script = folder / "rankings.json", Path(__file__).with_name("peer_rankings.py")
    cost = run_process(options.python, script, tool, folder, options.samples, saved)
    return cost, {name: [[node] for node in nodes] for name, nodes in json.loads(saved.read_text("utf-8")).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--tools", nargs="+", choices=["tracer", *TOOLS], default=["tracer", *TOOLS])
    parser.add_argument("--culprits", nargs="+", metavar="PATTERN", help="names of nodes, in place of the scan")
    parser.add_argument("--worst", type=int, default=5, help="how many of the scan's nodes are the culprits")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name in ("float.onnx", "target.onnx"):
            (folder / name).symlink_to((options.folder / name).resolve())
        data = np.load(options.folder / "inputs.npz")
        np.savez(folder / "inputs.npz", **{name: values[: options.samples] for name, values in data.items()})
        culprits = culprits_of(folder, options)
        for tool in options.tools:
            before = fp32_pass(folder, options.samples)
            cost, rankings = rankings_of(tool, folder, options)
            after = fp32_pass(folder, options.samples)
            hits = {name: len(culprits.intersection(chain(*one[:TOP]))) for name, one in rankings.items()}
            print(
                f"{tool:15} of {len(culprits)} culprits, in its top {TOP}: {hits}; "
                f"{2 * cost.seconds / (before.seconds + after.seconds):.0f} passes "
                f"({2 * cost.cpu_seconds / (before.cpu_seconds + after.cpu_seconds):.0f} by CPU time), "
                f"peak {cost.peak_gb:.1f} GB",
                flush=True,
            )


if __name__ == "__main__":
    main()
