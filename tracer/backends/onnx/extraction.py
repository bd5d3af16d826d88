"""One unit as a pair of stand-alone models, with the sample that it gets most wrong."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx

from reports.records.provenance import Provenance
from tracer.analysis.reproducers import find_unit, save_reproducer, worst_sample
from tracer.backends.onnx.align.target import OnnxTarget
from tracer.backends.onnx.golden.model import OnnxModel
from tracer.backends.onnx.graph.graph import Graph, Node, free_inputs
from tracer.backends.onnx.runtimes.sessions import make_model
from tracer.core.case import Case
from tracer.core.errors import InputError
from tracer.core.protocols import Arrays

_SCRIPT = """import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession("target.onnx")
results = session.run(None, dict(np.load("inputs.npz")))
expected = np.load("expected.npz")
for output, result in zip(session.get_outputs(), results):
    wanted = expected[output.name].astype(np.float64)
    print(output.name, "rel-L2", np.linalg.norm(result - wanted) / np.linalg.norm(wanted))
"""


def extract_unit(case: Case, wanted: str, folder: Path, made: Provenance) -> None:
    model, target = case.model, case.setup.target
    if not isinstance(model, OnnxModel) or not isinstance(target, OnnxTarget):
        raise InputError("A unit can be extracted only from an ONNX model with an ONNX target. Give one with --target.")
    part = model.parts[model.positions[find_unit(model.units, wanted)]]
    cutout = target.cutouts.get(part.unit.name)
    if cutout is None or any(node.is_merge for node in (*cutout.nodes, *part.nodes)):
        raise InputError(f"{part.unit.name} has no stand-alone part in the target. Choose a unit before or after it.")
    sample = worst_sample(case, part.unit.name)
    feed, golden_feed = (
        cutout.feed(sample.inputs),
        {n: sample.inputs[n] for n in free_inputs(part.nodes, model.graph.constants)},
    )
    expected = cutout.as_exits(sample.expected)
    _save_model(folder / "target.onnx", target.lifted.real, cutout.nodes, feed, expected)
    _save_model(folder / "float.onnx", model.graph, part.nodes, golden_feed, sample.golden)
    arrays = {
        "inputs": feed,
        "expected": expected,
        "actual": cutout.as_exits(sample.actual),
        "float_inputs": golden_feed,
    }
    save_reproducer(case, part.unit, sample, arrays, _SCRIPT, ".onnx", folder, made)


def _save_model(path: Path, graph: Graph, nodes: Sequence[Node], inputs: Arrays, outputs: Arrays) -> None:
    if not all(isinstance(value, np.ndarray) for value in (*inputs.values(), *outputs.values())):
        raise InputError("This unit reads or writes a sequence, which an .npz cannot hold. Choose another.")
    model = make_model(nodes, graph.constants, inputs, (), graph.opsets)
    model.graph.ClearField("input")
    model.graph.input.extend(_typed(inputs))
    model.graph.output.extend(_typed(outputs))
    onnx.save(model, path)


def _typed(arrays: Arrays) -> Iterable[onnx.ValueInfoProto]:
    for name, array in arrays.items():
        yield onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
