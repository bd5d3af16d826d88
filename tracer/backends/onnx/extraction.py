"""One unit as a pair of stand-alone models, with the sample that it gets most wrong."""

import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

import numpy as np
import onnx

from reports.records.provenance import Provenance
from reports.text import printable
from tracer.backends.onnx.align.target import OnnxTarget
from tracer.backends.onnx.golden.model import OnnxModel
from tracer.backends.onnx.graph.graph import Graph, Node, free_inputs
from tracer.backends.onnx.runtimes.sessions import make_model
from tracer.core.case import Case
from tracer.core.errors import CannotRun, InputError
from tracer.core.protocols import Arrays, Step
from tracer.metrics.comparing import compare_taps

_SCRIPT = """import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession("target.onnx")
results = session.run(None, dict(np.load("inputs.npz")))
expected = np.load("expected.npz")
for output, result in zip(session.get_outputs(), results):
    wanted = expected[output.name].astype(np.float64)
    print(output.name, "rel-L2", np.linalg.norm(result - wanted) / np.linalg.norm(wanted))
"""


@dataclass(frozen=True)
class _Sample:
    index: int
    inputs: Arrays
    golden: Arrays
    expected: Arrays
    actual: Arrays

    @property
    def errors(self) -> tuple[float, float]:
        return compare_taps(self.expected, self.actual).size, compare_taps(self.golden, self.actual).size


def extract_unit(case: Case, wanted: str, folder: Path, made: Provenance) -> None:
    model, target = case.model, case.setup.target
    if not isinstance(model, OnnxModel) or not isinstance(target, OnnxTarget):
        raise InputError("A unit can be extracted only from an ONNX model with an ONNX target. Give one with --target.")
    part = model.parts[model.positions[_unit_name(model, wanted)]]
    cutout = target.cutouts.get(part.unit.name)
    if cutout is None or any(node.is_merge for node in (*cutout.nodes, *part.nodes)):
        raise InputError(f"{part.unit.name} has no stand-alone part in the target. Choose a unit before or after it.")
    sample = _worst_sample(case, target, part.unit.name)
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
        "golden": sample.golden,
    }
    for name, values in arrays.items():
        _save_arrays(folder / f"{name}.npz", values)
    is_emulated = part.unit.name in case.setup.points
    lines = [
        f"Unit     {part.unit.name} ({part.unit.op}), sample {case.data.position(sample.index)}",
        f"Kernels  {', '.join(cutout.kernels)}",
        f"Runtime  {made.runtime}",
        f"CPU      {made.cpu}",
        f"Error    rel-L2 {sample.errors[0]:.3g} against expected.npz, {sample.errors[1]:.3g} against FP32",
        "",
        "target.onnx takes inputs.npz, and gave actual.npz.",
        "expected.npz is " + ("the same roundings with exact arithmetic." if is_emulated else "the FP32 result."),
        "float.onnx takes float_inputs.npz, and gives golden.npz.",
        "`python reproduce.py` in this folder runs target.onnx on ONNX Runtime.",
    ]
    (folder / "README.txt").write_text("".join(f"{printable(line)}\n" for line in lines), "utf-8")
    (folder / "reproduce.py").write_text(_SCRIPT, "utf-8")


def _unit_name(model: OnnxModel, wanted: str) -> str:
    exact = [unit.name for unit in model.units if wanted in (unit.name, *unit.nodes, *unit.tensors)]
    names = exact[:1] or [name for name in model.positions if name.casefold().endswith(wanted.casefold())]
    if len(names) == 1:
        return names[0]
    near = names[:5] or get_close_matches(wanted, model.positions, 3, 0.3)
    raise InputError(
        f"{wanted!r} names {len(names) or 'no'} units. Give a name as `tracer trace --all` lists it"
        + (f", such as {', '.join(near)}." if near else ".")
    )


def _worst_sample(case: Case, target: OnnxTarget, name: str) -> _Sample:
    """The one furthest from the emulation, or where the kernel is right throughout, from FP32."""
    leaders: dict[int, _Sample] = {}
    for group in case.data.split(range(len(case.data)), 1):

        def look(step: Step, index: int = group[0]) -> Arrays:
            expected = step.emulate(case.setup.points.get(name, ()))
            sample = _Sample(index, step.inputs, step.outputs, expected, target.run_unit(step))
            for kind, error in enumerate(sample.errors):
                if kind not in leaders or error > leaders[kind].errors[kind]:
                    leaders[kind] = sample
            raise CannotRun("the rest is not needed")

        (outcome,) = case.model.resume(case.data.load(group), [{name: look}])
    if not leaders:
        reason = outcome if isinstance(outcome, CannotRun) else "its branch is never taken"
        raise InputError(f"{name} does not run on this data: {reason}. Choose another unit, or other data.")
    kernel_mismatch, error = leaders[0].errors
    return leaders[0 if kernel_mismatch > error / 4 else 1]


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


def _save_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """np.savez would take a tensor named "file" for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
