"""How time and memory grow with the number of nodes, and the memory of a model past 2 GB.

python tests/benchmarks/scaling.py [--nodes 300 3000] [--large]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import run_process, run_trace

ROOT = Path(__file__).resolve().parents[2]
LARGE_WIDTH, LARGE_LAYERS = 4096, 36


def build(folder, kind, layers):
    """A residual net of three nodes a layer, in int8. One layer in the middle has uneven weight columns."""
    sys.path.insert(0, str(ROOT))
    import numpy as np
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    from tests.support.onnx_models import Net

    width = LARGE_WIDTH if kind == "large" else 128
    net = Net()
    x = net.input("x", net.normal(32, 16, width))
    for layer in range(layers):
        weight = net.rng.standard_normal((width, width), np.float32) / np.float32(np.sqrt(width * layers))
        if layer == layers // 2:
            weight *= np.float32(np.sqrt(layers))
            weight[:, 0] *= 300
        product = net.op("MatMul", x, weight, name=f"/layer.{layer}/dense")
        x = net.op("Add", x, net.op("Tanh", product, name=f"/layer.{layer}/tanh"), name=f"/layer.{layer}/add")
    np.savez(folder / "inputs.npz", **net.data)
    if kind == "large":
        weights, net.initializers = net.initializers, []
        model = net.model(x)
        model.graph.initializer.extend(weights)
        onnx.save(model, folder / "float.onnx", save_as_external_data=True, location="float.bin")
        del model, weights
        quantize_dynamic(
            folder / "float.onnx", folder / "target.onnx", weight_type=QuantType.QUInt8, use_external_data_format=True
        )
    else:
        model = net.model(x)
        onnx.save(model, folder / "float.onnx")
        onnx.save(in_int8(model), folder / "target.onnx")


def in_int8(model):
    """Each MatMul between QDQ pairs. The stock quantizer would take time in the square of the nodes."""
    import numpy as np
    from onnx import helper, numpy_helper

    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    nodes, stored = [], {"zero": np.uint8(128)}

    def rounded(source, result, peak, codes=None):
        scale, coded = f"{result}.scale", f"{result}.codes"
        stored[scale] = np.float32(peak / 127)
        if codes is None:
            nodes.append(helper.make_node("QuantizeLinear", [source, scale, "zero"], [coded], f"{result}.q"))
        else:
            stored[coded] = codes
        nodes.append(helper.make_node("DequantizeLinear", [coded, scale, "zero"], [result], f"{result}.dq"))
        return result

    for node in model.graph.node:
        if node.op_type != "MatMul":
            nodes.append(node)
            continue
        (x, name), (y,) = node.input, node.output
        weight, peak = weights[name], np.abs(weights[name]).max()
        codes = (np.rint(weight / peak * 127) + 128).astype(np.uint8)
        operands = rounded(x, f"{y}.x", 8), rounded(name, f"{y}.weight", peak, codes)
        nodes.append(helper.make_node("MatMul", operands, [f"{y}.sums"], node.name))
        rounded(f"{y}.sums", y, 8 * np.linalg.norm(weight, axis=0).max())
    tensors = [numpy_helper.from_array(np.asarray(value), name) for name, value in stored.items()]
    graph = helper.make_graph(nodes, "int8", model.graph.input, model.graph.output, tensors)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def built(scratch, kind, layers):
    """In a process of its own, or its memory would count for the children of this one."""
    folder = Path(scratch) / f"{kind}{layers}"
    folder.mkdir()
    subprocess.run([sys.executable, __file__, "--build", folder, kind, str(layers)], check=True)
    return folder


def first_unit(report):
    return next(unit["name"] for unit in report["units"] if unit["rank"] == 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", nargs="*", type=int, default=[300, 3000])
    parser.add_argument("--large", action="store_true", help="also trace and plan a 2.4 GB model")
    parser.add_argument("--build", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.build:
        return build(Path(options.build[0]), options.build[1], int(options.build[2]))
    with tempfile.TemporaryDirectory() as scratch:
        first = None
        for nodes in options.nodes:
            cost, report = run_trace(built(scratch, "deep", nodes // 3))
            first = first or cost
            print(
                f"{nodes:6} nodes: {cost.seconds / first.seconds:4.1f} times the first's time "
                f"({cost.cpu_seconds / first.cpu_seconds:.1f} by CPU time), "
                f"{cost.peak_gb / first.peak_gb:.1f} times its memory"
                f"   [{cost.seconds:.1f} s, {cost.peak_gb:.2f} GB; first: {first_unit(report)}]",
                flush=True,
            )
        if options.large:
            folder = built(scratch, "large", LARGE_LAYERS)
            size = (folder / "float.bin").stat().st_size / 1e9
            cost, report = run_trace(folder, "--samples", 4)
            print(
                f"trace of {size:.1f} GB: peak {cost.peak_gb / size:.2f} times its size [{first_unit(report)}]",
                flush=True,
            )
            files = [folder / "float.onnx", "--target", folder / "target.onnx", "--data", folder / "inputs.npz"]
            goal = ["--goal", "rel_l2<=0.05", "--samples", 8, "--output", folder / "fixed.onnx"]
            cost = run_process(sys.executable, "-m", "tracer", "plan", *files, *goal)
            print(f"plan of {size:.1f} GB: peak {cost.peak_gb / size:.2f} times its size")


if __name__ == "__main__":
    main()
