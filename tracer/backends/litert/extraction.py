"""One unit as a pair of stand-alone .tflite files, with the sample that it gets most wrong."""

from pathlib import Path

from reports.records.provenance import Provenance
from tracer.analysis.reproducers import find_unit, save_reproducer, worst_sample
from tracer.backends.litert.model import LiteModel
from tracer.backends.litert.sessions import RESOLVERS
from tracer.backends.litert.target import LiteTarget
from tracer.backends.litert.writing import serialize
from tracer.core.case import Case
from tracer.core.errors import InputError

_SCRIPT = """import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

interpreter = Interpreter("target.tflite", experimental_op_resolver_type=OpResolverType.{resolver})
results = interpreter.get_signature_runner()(**np.load("inputs.npz"))
for name, wanted in np.load("expected.npz").items():
    wanted = wanted.astype(np.float64)
    print(name, "rel-L2", np.linalg.norm(results[name] - wanted) / np.linalg.norm(wanted))
"""


def extract_unit(case: Case, wanted: str, folder: Path, made: Provenance) -> None:
    model, target = case.model, case.setup.target
    if not isinstance(model, LiteModel) or not isinstance(target, LiteTarget):
        raise InputError("A unit can be extracted only from a float .tflite model with a .tflite target. Give those.")
    part = model.parts[model.positions[name := find_unit(model.units, wanted)]]
    if name not in target.pieces:
        raise InputError(f"{name} has no stand-alone part in the target. Choose a unit before or after it.")
    sample, tensors = worst_sample(case, name), target.lifted.real.tensors
    for file, session in (("target", target.sessions[name]), ("float", part.session)):
        (folder / f"{file}.tflite").write_bytes(serialize(session.graph, "serving_default"))
    expected, actual = (
        {tensor: tensors[tensor].encoded(taps[tap]) for tensor, tap in target.pieces[name].outputs.items()}
        for taps in (sample.expected, sample.actual)
    )
    arrays = {
        "inputs": target.feed(part.unit, sample.inputs),
        "expected": expected,
        "actual": actual,
        "float_inputs": sample.inputs,
    }
    script = _SCRIPT.format(resolver=RESOLVERS[target.kernels].name)
    save_reproducer(case, part.unit, sample, arrays, script, ".tflite", folder, made)
