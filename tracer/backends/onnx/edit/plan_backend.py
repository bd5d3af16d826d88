"""Plans for an ONNX target: each is written as a real model, and judged on the runtime."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx

from emulators.affine import INT8
from emulators.floats import FloatRounder
from emulators.recipes import Recipe
from reports.records.plan import Footprint, Judged
from tracer.backends.onnx.align.target import OnnxTarget, cpu_saturates
from tracer.backends.onnx.edit import kernels
from tracer.backends.onnx.edit.editor import Pairing, edit
from tracer.backends.onnx.edit.exporting import exceptions, family_of, nearest_recipe, settings_for
from tracer.backends.onnx.edit.running import Run, as_users_do, forced, latencies
from tracer.backends.onnx.golden.model import OnnxModel
from tracer.backends.onnx.graph.noise import pin_noise
from tracer.backends.onnx.opening.file import OnnxSource, open_onnx
from tracer.backends.onnx.quantize import read_recipe
from tracer.backends.onnx.quantize.storing import save_lazy
from tracer.backends.onnx.runtimes.crashes import refuse_fp16_crash
from tracer.backends.onnx.runtimes.sessions import CPU, OnnxRuntime
from tracer.core.case import Case
from tracer.core.errors import CannotRun, InputError
from tracer.core.files import copy_model
from tracer.core.protocols import Batch, Step
from tracer.planning.backend import Delivery
from tracer.planning.costs import Shapes, loses_its_kernel
from tracer.planning.groups import Fix, Layout, Revision
from tracer.planning.recipes import as_recipe
from tracer.planning.trials import Runner

_FORCED = (
    "ONNX Runtime's CPU provider computes most fp16 nodes in FP32, and so hides faults that a GPU shows. The figures "
    "are those of the written file with every rounding forced; the goals were checked in a default session as well."
)
_MAY_SATURATE = (
    "The target has int8 weights, and this CPU's kernels do not saturate. Those of a CPU without VNNI can, so check "
    "the model on one if it is to run there."
)


def constant_shapes(model: OnnxModel, step: Step) -> Shapes:
    graph, nodes = model.graph, model.parts[model.positions[step.unit.name]].nodes
    names = dict.fromkeys(name for node in nodes for name in node.reads)
    return [graph.constants[name].shape for name in names if name in graph.constants and graph.is_float(name)]


class OnnxPlanBackend:
    divisible = True

    def __init__(
        self,
        case: Case,
        source: OnnxSource,
        runtime: OnnxRuntime,
        scratch: Path,
        output: Path | None,
        base: Recipe | None,
    ) -> None:
        """`source` is the case's target, and `base` the recipe that it was built from, if any."""
        assert isinstance(case.model, OnnxModel) and isinstance(case.setup.target, OnnxTarget)
        self._target, self._runtime, self._scratch, self._output = case.setup.target, runtime, scratch, output
        self.original = open_onnx(source, "target")
        self._pairing = Pairing(case.model, self._target, case.setup.points, self.original.random_nodes)
        self.obstacle = self._pairing.obstacle
        self.weight_shapes = partial(constant_shapes, case.model)
        self._base = base
        rounders = [point.rounder for points in case.setup.points.values() for point in points]
        self._has_narrow_floats = any(isinstance(rounder, FloatRounder) for rounder in rounders)
        hides = runtime.provider == CPU and self._has_narrow_floats
        self.judged: Judged = "forced_rounding" if hides and not self._target.lifted.opaque else "default_session"
        self._notes = [_FORCED] if self.judged == "forced_rounding" else []
        if hides and not self._notes:
            self._notes.append("This runtime can hide fp16 faults, and this graph's roundings cannot be forced.")
        is_signed = any(getattr(rounder, "format", None) == INT8 for rounder in rounders)
        if is_signed and family_of(self._pairing) != "weights" and runtime.provider == CPU and not cpu_saturates():
            self._notes.append(_MAY_SATURATE)

    def _write(self, revision: Revision, folder: str, name: str = "model.onnx") -> tuple[Path, list[Path]]:
        """The model's file and those of its weights, in place of what the folder held."""
        path = self._scratch / folder / name
        shutil.rmtree(path.parent, ignore_errors=True)  # and not overwritten, since a session may have it mapped
        path.parent.mkdir(exist_ok=True)
        model = self.original.editable()
        is_changed = revision.points or revision.in_float
        return path, save_lazy(
            edit(model, self._pairing, revision) if is_changed else model, path, bool(self.original.weight_files)
        )

    def _pinned(self, path: Path) -> Path:
        """The model itself, or a copy whose random nodes give the noise that golden had."""
        if not self.original.random_nodes:
            return path
        proto = onnx.load(path, "protobuf", load_external_data=False)
        pin_noise(proto)
        onnx.save(proto, copy := path.with_name(f"pinned-{path.name}"), "protobuf")
        return copy

    def _as_runner(self, run: Run) -> Runner:
        return partial(self._target.run_like_it, run)

    def runner(self, layout: Layout, fixes: Sequence[Fix]) -> Runner:
        is_forced = self.judged == "forced_rounding"
        if not fixes:
            return self._as_runner(forced(self._target.lifted.real)) if is_forced else self._target.run_untouched
        path, _ = self._write(layout.revise(fixes), "candidate")
        if is_forced:
            return self._as_runner(forced(open_onnx(path, "edited model").graph))
        return self._as_runner(self._runtime.load(self._pinned(path)).run)

    def deliver(self, layout: Layout, fixes: Sequence[Fix]) -> Delivery:
        revision = layout.revise(fixes)
        path, weights = self._write(revision, "fixed", "fixed.onnx" if self._output is None else self._output.name)
        if self._has_narrow_floats:
            refuse_fp16_crash(path, {node.op for node in self._target.lifted.real.nodes}, self._runtime)
        was = self._target.kernels
        now = {} if family_of(self._pairing) == "fp16" else self._runtime.load(path, inspect=True).kernels
        after = self._as_runner(as_users_do(self._pinned(path), self._runtime))
        size = sum(file.stat().st_size for file in (path, *weights))
        paid = revision.in_float | {
            unit
            for unit, points in revision.points.items()
            if loses_its_kernel(layout.units[unit], layout.points[unit], points)
        }
        is_forced = self.judged == "forced_rounding"
        return Delivery(
            runner=self._as_runner(forced(open_onnx(path, "written model").graph)) if is_forced else after,
            publish=partial(self._publish, path, weights),
            as_users_run_it=after if is_forced else None,
            recipe=self._recipe(layout, fixes),
            settings=settings_for(self._pairing, fixes, revision),
            weigh=partial(self._weigh, after, size, now),
            warnings=tuple(kernels.surprises(self._pairing, was, now, revision.in_float, paid)),
            notes=(*self._notes, *kernels.unfused(self._pairing, was)),
        )

    def _publish(self, path: Path, weights: Sequence[Path]) -> None:
        if self._output is not None:
            copy_model(path, weights, self._output.parent)

    def _weigh(
        self, after: Runner, size: int, kernels_after: Mapping[str, str], batch: Batch, *sides: Footprint
    ) -> tuple[Footprint, Footprint]:
        times: Sequence[float | None]
        try:
            unchanged, _ = self._write(Revision({}, frozenset()), "candidate")
            before = self._as_runner(as_users_do(unchanged, self._runtime))
            times = latencies([partial(before, batch), partial(after, batch)])
        except CannotRun:
            times = None, None
        counts = [kernels.count_integer(found) for found in (self._target.kernels, kernels_after)]
        first, second = (
            replace(side, size_bytes=size, latency_ms=time, integer_kernels=count if any(counts) else None)
            for side, size, time, count in zip(sides, (self.original.size_bytes, size), times, counts, strict=True)
        )
        return first, second

    def _recipe(self, layout: Layout, fixes: Sequence[Fix]) -> Recipe | None:
        base = self._base
        if base is None and (name := nearest_recipe(self._pairing)):
            try:
                base = read_recipe(name)
            except InputError:  # a mix of types that no builder makes
                base = read_recipe(name.partition(":")[0])
            base = replace(base, rules=(*exceptions(self._pairing, base), *base.rules))
        return None if base is None else as_recipe(base, layout, fixes)
