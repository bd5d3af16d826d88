"""A PyTorch module as the FP32 side of a comparison."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import nn

from emulators.recipes import KV_CACHE, NAMED_RECIPES, Recipe
from tracer.analysis.blocks import scope_matches
from tracer.backends.hf.sources import Source
from tracer.backends.onnx.align.boundary import Boundary
from tracer.backends.onnx.candidate import OnnxCandidate
from tracer.backends.onnx.opening.file import OnnxFile
from tracer.backends.onnx.reference import ExportableReference, OnnxReference
from tracer.backends.onnx.runtimes.protocols import Runtime
from tracer.backends.onnx.runtimes.sessions import OnnxRuntime
from tracer.backends.torch.binding import bind, unused_arrays
from tracer.backends.torch.checkpoints.opening import METHOD
from tracer.backends.torch.decoding import decoder_of
from tracer.backends.torch.exports import export_boundary, fitted_to, with_export
from tracer.backends.torch.exports.checked import export_model
from tracer.backends.torch.forecast import forecast
from tracer.backends.torch.heads import structure_of
from tracer.backends.torch.inner import with_inner_points
from tracer.backends.torch.libraries.ao_layers import packed_bytes, uses_ao
from tracer.backends.torch.loading import LoadedModule, own_tensors
from tracer.backends.torch.long_windows import first_tokens
from tracer.backends.torch.model import TorchModel
from tracer.backends.torch.plan_backend import weight_shapes
from tracer.backends.torch.points import CastTypes, cache_slots, is_blanket, lay_points, unrounded_products
from tracer.backends.torch.pretrained import config_of, is_language_model, is_pretrained
from tracer.backends.torch.runner import Runner as ModuleRunner
from tracer.backends.torch.structure import tensors_in
from tracer.backends.torch.targets.ao_opening import ao_target
from tracer.backends.torch.targets.module_target import ModuleTarget
from tracer.backends.torch.targets.opening import cast_target, deployed_runner, module_target
from tracer.backends.torch.targets.pairing import inner_module
from tracer.backends.torch.targets.rewritten import Unfused, exported, is_rewritten, with_own_outputs
from tracer.backends.torch.widths.plan_backend import AllocationRequest, WidthsBackend
from tracer.core.case import Case
from tracer.core.decoding import Decoder
from tracer.core.errors import BrokenModel, CannotRun, InputError
from tracer.core.files import is_hub_name
from tracer.core.protocols import Arrays, Batch, Model, Point, Runner, Setup, Shapes, Step
from tracer.core.tasks import Structure
from tracer.data import Dataset
from tracer.execution.candidates import Candidate
from tracer.execution.forecast import Forecast, Job
from tracer.metrics.declared import read_declared
from tracer.planning.backend import PlanBackend

_NO_SERVER = (
    "No server ran. The {} checkpoint was read from its files, and its weights, activations, cache and transforms "
    "were emulated as a server computes them."
)
_AUTOCAST = "The module's own torch.autocast was switched off, so that golden is FP32 and only the recipe rounds."


@dataclass(kw_only=True, eq=False)
class _CastCandidate(Candidate):
    target: ModuleTarget | None

    def strict_runner(self, loses_precision: bool = False) -> Runner | None:
        if self.target is None or not self.hides_fp16:
            return None
        return self.target.strictly(self.target.run_end_to_end, loses_precision)

    def short_sums_runner(self) -> Runner | None:
        return self.strict_runner(loses_precision=True)


class TorchReference(ExportableReference):
    def __init__(
        self, source: LoadedModule, data: Dataset, batch_size: int | None, blocks: Collection[str] = ()
    ) -> None:
        self.label, self.data, self._source, self._batch_size = source.label, data, source, batch_size
        feed = data.first_batch().feed
        self._runner = ModuleRunner(
            source.module, bind(source.module, feed), source.device, blocks, widened=source.narrow
        )
        self.notes = (*source.notes, *unused_arrays(source.module, feed, self._runner.binding))
        self._export: tuple[OnnxFile, Dataset] | None = None

    @property
    def module(self) -> nn.Module:
        return self._source.module

    @property
    def device(self) -> torch.device:
        return self._source.device

    @cached_property
    def model(self) -> TorchModel:
        return TorchModel(self._source, self._runner, self.data, self._batch_size)

    def with_blocks(self, patterns: Sequence[str]) -> "TorchReference":
        # A list of modules is never called.
        modules = self._runner.layout.modules.items()
        paths = [path for path, part in modules if path and not isinstance(part, nn.ModuleList | nn.ModuleDict)]
        for pattern in patterns:
            if not any(scope_matches(path, pattern) for path in paths):
                raise InputError(
                    f"The callback asks for the blocks {pattern!r}, and no module matches. "
                    f"Name modules by their paths, such as: {', '.join(paths[:6])}."
                )
        blocks = {path for path in paths if any(scope_matches(path, pattern) for pattern in patterns)}
        (reference := TorchReference(self._source, self.data, self._batch_size, blocks)).keep_taps_whole()
        return reference

    def keep_taps_whole(self) -> None:
        self._runner.deferred_width = 0

    @property
    def _run_notes(self) -> tuple[str, ...]:
        return (_AUTOCAST,) if self._runner.has_autocast else ()

    def golden(self) -> Runner:
        if self._export is not None and self._export[0].has_noise:  # only the export's noise can be shared
            export = OnnxReference(*self._export)
            return export.with_onnx(export.file, OnnxRuntime()).runner()
        return self._runner.outputs

    def structure(self) -> Structure:
        found = structure_of(self._runner, first_tokens(self.module, self.data.first_batch()))
        if not is_pretrained(self.module):  # a wrapper may make anything of the outputs
            return found
        config = config_of(self.module)
        files = Source(self.label, config.name_or_path, is_hub_name(self.label)).file if config.name_or_path else None
        settings = config.to_dict() | {"architectures": [type(self.module).__name__]}
        return replace(found, declared=read_declared(files, config=settings))

    def decoder(self, emulating: Setup | None = None) -> Decoder | None:
        return decoder_of(self._runner, None if emulating is None else self.model.emulation(emulating.points))

    def names(self) -> list[tuple[str, str]]:
        """Each unit under every operation that a rule may know it by."""
        return [
            (entry.unit.name, op)
            for entry in self.model.catalog
            for op in (
                entry.unit.op,
                *(operation.op for operation in entry.operations),
                *("matmul" for operation in entry.operations if operation.inner),
                *(KV_CACHE for operation in entry.operations if cache_slots(operation)),
            )
        ]

    @cached_property
    def _own_types(self) -> CastTypes:
        """Where the module's code asks for FP32 shows only when it runs in another type."""
        try:
            return cast_target(self.model, NAMED_RECIPES["bf16"], self.data).types
        except (CannotRun, InputError):
            return CastTypes()

    def emulating(self, recipe: Recipe) -> tuple[TorchModel, Setup]:
        types = self._own_types if any(map(is_blanket, recipe.rules)) else CastTypes()
        points = lay_points(self.model.catalog, recipe, types)
        missed = unrounded_products(self.model.catalog, recipe)
        setup = Setup(points, None, recipe.name, "none: emulated only", notes=self._run_notes, not_checked=missed)
        return self.model, setup

    def with_inner_points(self, model: Model, setup: Setup) -> Setup:
        points = with_inner_points(self.model.catalog, setup.points)
        return setup if points == setup.points else replace(setup, points=points)

    @property
    def _runtime(self) -> str:
        device = self._source.device
        return f"torch {torch.__version__}, {torch.cuda.get_device_name(device) if device.type == 'cuda' else device}"

    @property
    def _narrow_bytes(self) -> int:
        """What its 16-bit weights would take besides, in FP32."""
        return sum(one.nbytes for one in self._source.module.parameters() if one.element_size() == 2)

    def with_module(self, module: nn.Module, label: str, scratch: Path) -> Candidate:
        inner, method = inner_module(self._runner.layout, module), vars(module).get(METHOD)
        runtime = self._runtime if method is None else f"a server's arithmetic, emulated in {self._runtime}"
        # An exported graph may be fixed to the batch size that it was made with.
        first = self.data.load(self.data.split(range(len(self.data)), self._batch_size or 2)[0])
        first = first if is_rewritten(module) else self.data.first_batch()
        try:
            runner = deployed_runner(module, self._runner, first, inner)
        except CannotRun as error:
            advice = "Check that it was made from this model, and takes the same inputs."
            raise BrokenModel(f"The target ({label}) does not run: {error}. {advice}", "run", error) from None
        names = list(self._runner.outputs(first_tokens(self.module, first)))

        def renamed(outputs: Arrays) -> Arrays:
            """A wrapper may return in a tuple what the model names."""
            return dict(zip(names, outputs.values(), strict=False)) if outputs.keys().isdisjoint(names) else outputs

        def whole(batch: Batch) -> Arrays:
            return renamed(runner.outputs(batch))

        def open_case() -> Case:
            if uses_ao(module) and (
                paired := ao_target(self._source, self._runner, lambda: self.model, module, whole, self.data)
            ):
                model, ao = paired
                setup = Setup(
                    ao.points, ao, _formats(ao.points), self._runtime, not_checked=ao.gaps(), has_unread=bool(ao.unread)
                )
                return Case(model, setup, self.data)
            if is_rewritten(module):
                export = self.with_onnx(exported(module, first.feed, scratch, label), Unfused())
                return with_own_outputs(export.case, whole, self._runtime)
            if inner is None:
                raise InputError(
                    f"The target ({label}) shares few module paths with the model ({self.label}), so their layers "
                    "cannot be paired. Give the model that it was made from. `tracer check` compares only the outputs."
                )
            target = module_target(self.model, runner, self.data, renamed)
            points = target.points()
            setup = Setup(
                points, target, _formats(points), runtime, not_checked=target.gaps(), has_unread=target.has_unread
            )
            return Case(self.model, setup, self.data)

        return Candidate(
            kind="module",
            label=label,
            runtime=runtime,
            data=self.data,
            open_case=open_case,
            notes=() if method is None else (_NO_SERVER.format(method),),
            size_bytes=_size(module) + packed_bytes(module),
            decoder=decoder_of(runner),
            whole=whole,
        )

    def forecast(self, job: Job, data: Dataset | None = None) -> Forecast | None:
        data = data or self.data
        if not is_language_model(self.module) or (ids := data.first_batch().feed.get("input_ids")) is None:
            return None
        return forecast(self.module, self.device, job, len(data), max(ids.shape[-1], 1))

    def count_weights(self) -> int:
        return sum(weight.numel() for weight in self._source.module.parameters())

    def weight_shapes(self, model: Model, step: Step) -> Shapes:
        return weight_shapes(step)

    def as_candidate(self) -> Candidate:
        return self.cast_to(None)

    def cast_to(self, recipe: Recipe | None) -> Candidate:
        """Raises CannotRun if the cast module does not run."""
        runtime = self._runtime
        target = None if recipe is None else cast_target(self.model, recipe, self.data)
        name = "fp32" if recipe is None else recipe.name

        def open_case() -> Case:
            points = {} if target is None else target.points()
            return Case(self.model, Setup(points, target, name, runtime, notes=self._run_notes), self.data)

        return _CastCandidate(
            kind="module",
            label=f"the module cast to {name}",
            target=target,
            hides_fp16=target is not None and target.skips_roundings,
            runtime=runtime,
            data=self.data,
            open_case=open_case,
            size_bytes=_size(self._source.module) + self._narrow_bytes if target is None else _size(target.module),
            whole=self._runner.outputs if target is None else target.run_end_to_end,
            decoder=decoder_of(self._runner if target is None else target.deployed),
        )

    def allocating(self, request: AllocationRequest, data: Dataset) -> tuple[Candidate, PlanBackend]:
        """Returns the model with every layer at its fewest bits, and the backend that gives some layers more."""
        backend = WidthsBackend(self.model, request)
        points = {unit: own for layer in backend.layers for unit, own in layer.widths[0].points.items()}
        case = Case(self.model, Setup(points, None, request.recipe.name, self._runtime), data)
        candidate = Candidate(
            kind=None,
            label=None,
            runtime=self._runtime,
            data=data,
            open_case=lambda: case,
            size_bytes=backend.footprint(1).size_bytes,
        )
        return candidate, backend

    def in_onnx(self, folder: Path) -> tuple[OnnxFile, Dataset]:
        if self._export is None:
            file, data, note = export_model(self._source.in_fp32(), self.data, folder)
            self._export, self.notes = (file, data), (note, *self.notes)
        return self._export

    def data_for(self, target: OnnxFile) -> Dataset:
        return fitted_to(self.data, target)

    def boundary(self, target: OnnxFile, runtime: Runtime, data: Dataset) -> Boundary:
        self.keep_taps_whole()
        return export_boundary(self._runner, target, data.first_batch(), runtime)

    def align(self, target: OnnxCandidate) -> tuple[Model, Setup]:
        self.keep_taps_whole()
        return with_export(self.model, target.file, target.boundary, target.data.first_batch(), target.runs_on)


def _size(module: nn.Module) -> int:
    """A tensor subclass, such as torchao's, is as large as the tensors that it holds."""
    inside = {tensor: tensors_in(vars(tensor), objects=False).values() for tensor in own_tensors(module)}
    return sum(
        sum(part.nbytes for part in parts) if parts and type(tensor.data) is not torch.Tensor else tensor.nbytes
        for tensor, parts in inside.items()
    )


def _formats(points: Mapping[str, Sequence[Point]]) -> str:
    """The commonest ones, those with the fewest bits first."""
    counts = Counter(
        (one.rounder.encoding.bits, one.label)
        for found in points.values()
        for one in found
        if one.role != "accumulator"
    )
    return ", ".join(label for _, label in sorted(dict(counts.most_common(4)))) or "fp32"
