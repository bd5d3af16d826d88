"""Plans for an ONNX target: each is written as a real model, and judged on the runtime."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from emulators.floats import FloatRounder
from emulators.recipes import Recipe
from reports.records.plan import Footprint
from tracer.backends.onnx.align.fallbacks import fallback_gaps
from tracer.backends.onnx.align.strict import strict_run
from tracer.backends.onnx.align.target import OnnxTarget, cpu_saturates
from tracer.backends.onnx.align.whole import load_whole
from tracer.backends.onnx.candidate import OnnxCandidate, session_timer
from tracer.backends.onnx.edit import kernels
from tracer.backends.onnx.edit.editor import NodePairing, edit
from tracer.backends.onnx.edit.exporting import exceptions, family_of, nearest_recipe, settings_for
from tracer.backends.onnx.edit.portable import store_unsigned
from tracer.backends.onnx.golden.model import OnnxModel
from tracer.backends.onnx.opening.file import OnnxFile, open_onnx
from tracer.backends.onnx.quantize.storing import save_lazy
from tracer.backends.onnx.reference import constant_shapes
from tracer.backends.onnx.runtimes.protocols import Session
from tracer.backends.onnx.runtimes.sessions import OnnxRuntime
from tracer.core.errors import BrokenModel, CannotRun, InputError
from tracer.core.protocols import Runner, Shapes, Step
from tracer.core.recipes import read_recipe
from tracer.planning.backend import PlanBackend, Trial, WrittenModel
from tracer.planning.costs import loses_its_kernel
from tracer.planning.groups import Fix, Layout, Revision
from tracer.planning.recipes import as_recipe

_FORCED = (
    "This runtime computes most fp16 nodes in FP32, and so hides faults that a GPU shows. The metrics are those of "
    "the written file in strict fp16, with every result rounded and an estimate of what fp16 accumulators cost. "
    "The goals were checked in a default session as well."
)
_MAY_SATURATE = (
    "The target has int8 weights, and this CPU's kernels do not saturate. Those of a CPU without VNNI can, so check "
    "the model on one if it is to run there."
)
_MADE_PORTABLE = (
    "Int8 weights past ±64 can saturate the kernels of a CPU without VNNI, so the written model stores those "
    "as uint8. --no-portable keeps them as int8, which is faster with VNNI and on Arm."
)


class OnnxPlanBackend(PlanBackend):
    divisible = True

    def __init__(self, candidate: OnnxCandidate, scratch: Path, output: Path | None, portable: bool = True) -> None:
        case, runtime = candidate.case, candidate.runs_on
        assert isinstance(case.model, OnnxModel) and isinstance(case.setup.target, OnnxTarget)
        self._target, self._runtime, self._scratch, self._output = case.setup.target, runtime, scratch, output
        self.original = candidate.file
        self._pairing = NodePairing(case.model, self._target, case.setup.points, self.original.random_nodes)
        self._model, self.recipe = case.model, candidate.recipe or self._nearest_recipe()
        rounders = [point.rounder for points in case.setup.points.values() for point in points]
        hides = runtime.widens_fp16 and any(isinstance(rounder, FloatRounder) for rounder in rounders)
        self.judged = "forced_rounding" if hides and not self._target.lifted.opaque else "default_session"
        self._notes = [_FORCED] if self.judged == "forced_rounding" else []
        if hides and not self._notes:
            self._notes.append("This runtime can hide fp16 faults, and this graph cannot be run in strict fp16.")
        # A CPU that saturates shows the fault in every run, and the plan deals with it like any other.
        needs_vnni = not cpu_saturates() and any(map(self._target.can_saturate, self._target.cutouts))
        self._stores_unsigned = needs_vnni and portable
        if needs_vnni:
            self._notes.append(_MADE_PORTABLE if portable else _MAY_SATURATE)

    def obstacle(self, unit: str) -> str | None:
        return self._pairing.obstacle(unit)

    def weight_shapes(self, step: Step) -> Shapes:
        return constant_shapes(self._model, step)

    def _write(self, revision: Revision, folder: str, name: str = "model.onnx") -> tuple[Path, list[Path]]:
        """The model's file and those of its weights, in place of what the folder held."""
        path = self._scratch / folder / name
        shutil.rmtree(path.parent, ignore_errors=True)  # and not overwritten, since a session may have it mapped
        path.parent.mkdir(exist_ok=True)
        model = self.original.editable()
        if revision.points or revision.in_float:
            model = edit(model, self._pairing, revision)
        if self._stores_unsigned:
            store_unsigned(model)
        return path, save_lazy(model, path, bool(self.original.weight_files))

    def _load(self, file: OnnxFile, **how: bool) -> Session:
        try:
            return load_whole(file, self._runtime, **how)
        except BrokenModel as error:
            raise CannotRun(error.reason) from None

    def _runner(self, file: OnnxFile, deployed: bool = False) -> Runner:
        return partial(self._target.boundary.run, self._load(file, deployed=deployed).run)

    def _strict_runner(self, file: OnnxFile) -> Runner:
        if (run := strict_run(file.graph, loses_precision=True)) is None:
            raise CannotRun("its roundings cannot be read")
        return partial(self._target.boundary.run, run)

    def as_it_is(self) -> Trial:
        return self._trial(self.original, self._target.run_end_to_end)

    def _trial(self, file: OnnxFile, runner: Runner) -> Trial:
        if self.judged == "forced_rounding":
            return Trial(self._strict_runner(file), file.size_bytes, runner)
        return Trial(runner, file.size_bytes)

    def footprint(self, float_mac_share: float) -> Footprint:
        return replace(self._footprint(self.original, self._kernels), float_mac_share=float_mac_share)

    @property
    def _kernels(self) -> Mapping[str, str]:
        """Other runtimes name theirs in their own ways."""
        return self._target.kernels if isinstance(self._runtime, OnnxRuntime) and not self._runtime.compiles else {}

    def _footprint(self, file: OnnxFile, found: Mapping[str, str]) -> Footprint:
        is_counted = bool(found) and family_of(self._pairing) != "fp16"
        # Below that level, the kernel dequantizes its weight and multiplies in float.
        widened = sum(node.op == "MatMulNBits" and node.attribute("accuracy_level") != 4 for node in file.graph.nodes)
        return Footprint(
            float_mac_share=0,
            size_bytes=file.size_bytes,
            integer_kernels=kernels.count_integer(found) - widened if is_counted else None,
            float_kernels=kernels.count_float(found) + widened if is_counted else None,
        )

    def trial(self, layout: Layout, fixes: Sequence[Fix]) -> Trial:
        file = open_onnx(self._write(layout.revise(fixes), "candidate")[0], "edited model")
        return self._trial(file, self._runner(file))

    def write(self, layout: Layout, fixes: Sequence[Fix]) -> WrittenModel:
        revision = layout.revise(fixes)
        path, weights = self._write(revision, "fixed", "fixed.onnx" if self._output is None else self._output.name)
        file = open_onnx(path, "written model")
        session = self._load(file, deployed=True)
        after = partial(self._target.boundary.run, session.run)
        was = self._kernels
        now = self._load(file, inspect=True).kernels if was and family_of(self._pairing) != "fp16" else {}
        paid = revision.in_float | {
            unit
            for unit, points in revision.points.items()
            if loses_its_kernel(layout.units[unit], layout.points[unit], points)
        }
        is_forced = self.judged == "forced_rounding"
        return WrittenModel(
            runner=self._strict_runner(file) if is_forced else after,
            files=[path, *weights],
            as_users_run_it=after if is_forced else None,
            recipe=self.recipe and as_recipe(self.recipe, layout, fixes),
            settings=settings_for(self._pairing, fixes, revision),
            timer=None if self._runtime.is_simulated else session_timer(session, self._target.boundary),
            gaps=lambda: fallback_gaps(session.placement, file.graph) if session.placement.on_cpu else (),
            footprint=self._footprint(file, now),
            warnings=tuple(kernels.surprises(self._pairing, was, now, revision.in_float, paid)),
            notes=(*self._notes, *(kernels.unfused(self._pairing, was) if was else ())),
        )

    def _nearest_recipe(self) -> Recipe | None:
        if (name := nearest_recipe(self._pairing)) is None:
            return None
        try:
            base = read_recipe(name)
        except InputError:  # No builder makes this mix of types.
            base = read_recipe(name.partition(":")[0])
        return replace(base, rules=(*exceptions(self._pairing, base), *base.rules))
