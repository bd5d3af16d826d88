"""What every backend's reproducer of one unit has: the unit's worst sample, its arrays, and a README."""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

import numpy as np

from reports.records.provenance import Provenance
from reports.text import printable
from tracer.core.case import Case
from tracer.core.errors import CannotRun, InputError
from tracer.core.protocols import Arrays, Step, Unit
from tracer.metrics.comparing import compare_taps


@dataclass(frozen=True)
class UnitSample:
    index: int
    inputs: Arrays
    golden: Arrays
    expected: Arrays
    actual: Arrays

    @property
    def errors(self) -> tuple[float, float]:
        return compare_taps(self.expected, self.actual).size, compare_taps(self.golden, self.actual).size


def find_unit(units: Sequence[Unit], wanted: str) -> str:
    every = [unit.name for unit in units]
    exact = [unit.name for unit in units if wanted in (unit.name, *unit.nodes, *unit.tensors)]
    names = exact[:1] or [name for name in every if name.casefold().endswith(wanted.casefold())]
    if len(names) == 1:
        return names[0]
    near = names[:5] or get_close_matches(wanted, every, 3, 0.3)
    raise InputError(
        f"{wanted!r} names {len(names) or 'no'} units. Give a name as `tracer trace --all` lists it"
        + (f", such as {', '.join(near)}." if near else ".")
    )


def worst_sample(case: Case, name: str) -> UnitSample:
    """The one furthest from the emulation, or where the kernel is right throughout, from FP32."""
    target = case.setup.target
    assert target is not None
    leaders: dict[int, UnitSample] = {}
    for group in case.data.split(range(len(case.data)), 1):

        def look(step: Step, index: int = group[0]) -> Arrays:
            expected = step.emulate(case.setup.points.get(name, ()))
            sample = UnitSample(index, step.inputs, step.outputs, expected, target.run_unit(step))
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


def save_reproducer(
    case: Case,
    unit: Unit,
    sample: UnitSample,
    arrays: Mapping[str, Arrays],
    script: str,
    suffix: str,
    folder: Path,
    made: Provenance,
) -> None:
    """Writes all but the two models, whose files are target and float with this suffix."""
    assert case.setup.target is not None
    for name, values in {**arrays, "golden": sample.golden}.items():
        _save_arrays(folder / f"{name}.npz", values)
    is_emulated = unit.name in case.setup.points
    lines = [
        f"Unit     {unit.name} ({unit.op}), sample {case.data.position(sample.index)}",
        f"Kernels  {', '.join(case.setup.target.describe(unit).kernels)}",
        f"Runtime  {made.runtime}",
        f"CPU      {made.cpu}",
        f"Error    rel-L2 {sample.errors[0]:.3g} against expected.npz, {sample.errors[1]:.3g} against FP32",
        "",
        f"target{suffix} takes inputs.npz, and gave actual.npz.",
        "expected.npz is " + ("the same roundings with exact arithmetic." if is_emulated else "the FP32 result."),
        f"float{suffix} takes float_inputs.npz, and gives golden.npz.",
        f"`python reproduce.py` in this folder runs target{suffix}.",
    ]
    (folder / "README.txt").write_text("".join(f"{printable(line)}\n" for line in lines), "utf-8")
    (folder / "reproduce.py").write_text(script, "utf-8")


def _save_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """np.savez would take a tensor named "file" for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
