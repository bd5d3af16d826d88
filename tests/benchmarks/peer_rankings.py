"""Ranks a workload's nodes with another tool, worst first, and saves the rankings. other_tools.py runs this.

    python tests/benchmarks/peer_rankings.py TOOL FOLDER SAMPLES OUTPUT.json

It needs only that tool, and not the tracer. A tool that has several measures gives a ranking for each.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import batches


def node_of(folder):
    """Returns the node that each tensor belongs to: the one that writes it, or for a weight the one that reads it."""
    import onnx

    graph = onnx.load(folder / "float.onnx").graph
    readers = {name: node.name for node in graph.node for name in node.input}
    return readers | {name: node.name for node in graph.node for name in node.output}


def ranked(scores, nodes=None):
    """The lowest score is the worst, as for an SQNR, and NaN is worse still."""
    names = sorted(scores, key=lambda name: np.nan_to_num(scores[name], nan=-np.inf))
    return names if nodes is None else list(dict.fromkeys(nodes[name] for name in names if name in nodes))


def qdq_loss_debug(folder, feeds):
    from onnxruntime.quantization import qdq_loss_debug as debug

    nodes, activations = node_of(folder), {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("float", "target"):
            tapped = Path(scratch) / f"{name}.onnx"
            debug.modify_model_output_intermediate_tensors(folder / f"{name}.onnx", tapped)
            activations[name] = debug.collect_activations(str(tapped), iter(feeds))
    errors = debug.compute_activation_error(
        debug.create_activation_matching(activations["target"], activations["float"])
    )
    return {
        measure: ranked({name: found[measure] for name, found in errors.items() if measure in found}, nodes)
        for measure in ("qdq_err", "xmodel_err")
    }


def polygraphy(folder, feeds):
    """Its comparison says only whether a tensor is within a tolerance, so the errors are taken from its arrays."""
    from polygraphy import constants
    from polygraphy.backend.onnx import BytesFromOnnx, ModifyOutputs, OnnxFromPath
    from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
    from polygraphy.comparator import Comparator

    def runner(name):
        tapped = ModifyOutputs(OnnxFromPath(str(folder / f"{name}.onnx")), outputs=constants.MARK_ALL)
        return OnnxrtRunner(SessionFromOnnx(BytesFromOnnx(tapped)), name=name)

    nodes, sums = node_of(folder), {}
    results = Comparator.run([runner("float"), runner("target")], data_loader=feeds)
    for golden, got in zip(results["float"], results["target"], strict=True):
        for name in golden.keys() & got.keys():
            ours, theirs = np.asarray(golden[name]), np.asarray(got[name])
            if ours.dtype.kind == "f" and ours.shape == theirs.shape:
                ours = ours.astype(np.float64)
                sums[name] = sums.get(name, 0) + np.array([np.sum((theirs - ours) ** 2), np.sum(ours**2)])
    return {"rel-L2": ranked({name: -error / power for name, (error, power) in sums.items() if power}, nodes)}


def aimet(folder, feeds):
    """It cannot read the target, so it quantizes the model itself, to int8 with its defaults."""
    import aimet_onnx
    import onnx
    import onnxruntime
    from aimet_onnx.utils import make_psnr_eval_fn

    psnr = make_psnr_eval_fn(onnxruntime.InferenceSession(folder / "float.onnx"), feeds)
    simulation = aimet_onnx.QuantizationSimModel(onnx.load(folder / "float.onnx"), dummy_input=feeds[0])
    simulation.compute_encodings(feeds)
    return {"PSNR": ranked(aimet_onnx.analyze_per_layer_sensitivity(simulation, psnr))}


TOOLS = {tool.__name__: tool for tool in (qdq_loss_debug, polygraphy, aimet)}

if __name__ == "__main__":
    tool, folder, samples, output = sys.argv[1:]
    rankings = TOOLS[tool](Path(folder), batches(Path(folder), int(samples)))
    Path(output).write_text(json.dumps(rankings), "utf-8")
