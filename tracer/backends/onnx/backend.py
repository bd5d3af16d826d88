"""What the commands ask of ONNX files: as the model, as a target, and as the form in which a recipe is built."""

import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from emulators.floats import FloatRounder
from emulators.recipes import Recipe
from reports.records.plan import Remedy
from reports.records.trace import TraceReport
from tracer.backends.hf.beside import ProcessorBeside
from tracer.backends.hf.processor import files_beside
from tracer.backends.onnx import KIND, RUNTIME_OPTIONS
from tracer.backends.onnx.annotate import annotated
from tracer.backends.onnx.candidate import OnnxCandidate
from tracer.backends.onnx.extraction import extract_unit
from tracer.backends.onnx.opening.file import OnnxFile, open_onnx
from tracer.backends.onnx.quantize import Builder, is_buildable, needs_calibration
from tracer.backends.onnx.quantize.defaults import default_recipes, fast_recipes, small_recipes
from tracer.backends.onnx.quantize.storing import weights_file
from tracer.backends.onnx.reference import ExportableReference, OnnxReference, open_model_file
from tracer.backends.onnx.runtimes.protocols import Runtime, RuntimeOptions
from tracer.backends.onnx.runtimes.registry import choose_runtime
from tracer.backends.onnx.runtimes.sessions import OnnxRuntime, use_custom_ops
from tracer.backends.onnx.state import roll_out
from tracer.core.errors import BrokenModel, InputError, MachineFault
from tracer.core.files import file_stem
from tracer.core.recipes import read_recipe, settings_of
from tracer.core.request import Given, Request
from tracer.core.writer import Writer
from tracer.data import Dataset
from tracer.data.datasets import Adapted
from tracer.data.sources import is_raw
from tracer.execution.backend import PlanAdvice
from tracer.execution.candidates import Candidate
from tracer.execution.judge import Judge
from tracer.execution.opener import JUDGED_ON_CALIBRATION, Opener
from tracer.planning.arguments import PlanOptions, read_remedies
from tracer.planning.backend import EditableTarget
from tracer.planning.offers import PlanningBackend, PlanOffer, offer_recipe
from tracer.planning.starts import Start

# 16 bits have no integer kernel, and the recipes have a scale for each channel already.
_FAST_REMEDIES: Sequence[Remedy] = ("float", "range", "int8")


def runtime_of(request: Request) -> Runtime:
    given = request.backend_options.get
    options = RuntimeOptions(*map(given, ("provider", "session_options", "precision_hint", "provider_options")))
    return choose_runtime(given("runtime"), options)


class OnnxBackend(ProcessorBeside, PlanningBackend):
    model_options = ("state", "custom_ops")
    builds_from_file = True

    def __init__(self, opener: Opener) -> None:
        super().__init__(opener)
        use_custom_ops(opener.request.backend_options.get("custom_ops", ()))

    @staticmethod
    def parts_of(file: Path) -> Iterable[Path]:
        yield from files_beside(file)
        with suppress(InputError):  # Whoever reads it later says what is wrong.
            yield from open_onnx(file, "model").weight_files

    @staticmethod
    def annotated(model: Given, report: TraceReport) -> bytes:
        return annotated(model.value, report)

    def open_reference(self) -> OnnxReference:
        opener, request = self.opener, self.opener.request
        source = request.model.value
        if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in (".py", ".pt", ".pth"):
            raise InputError(
                f"{source} is no ONNX model. Give a PyTorch model as file.py:function, "
                "where the function builds the module and loads its weights."
            )
        file = open_model_file(source, "model")
        opens_loops = not any(target.kind.is_device for target in opener.targets)
        if not request.state:
            return OnnxReference(file, opener.read_data(file.inputs), opens_loops)
        if is_raw(request.data):
            raise InputError("--state takes one step a sample, as arrays. Leave it out with text or images.")
        data = opener.read_data(file.inputs) if request.data is None else request.data
        steps, opener.state = roll_out(file, data, request.state, request.samples)
        return OnnxReference(file, steps, opens_loops)

    def default_recipes(self) -> Sequence[str]:
        return default_recipes(self._in_onnx[0].ops)

    @staticmethod
    def builds(request: Request) -> bool:
        """Whether the request's recipe becomes a file."""
        recipe = request.recipe
        return request.target is None and not request.emulate and recipe is not None and is_buildable(recipe)

    def check(self, request: Request, is_whole: bool) -> Collection[str]:
        runtime_of(request)
        if request.target is None:
            calibrates = request.recipe is not None and needs_calibration(request.recipe)
            return [*RUNTIME_OPTIONS, *(["calibration_data"] if calibrates else [])] if self.builds(request) else ()
        if isinstance(path := request.target.value, str | os.PathLike) and os.fspath(path).lower().endswith(".py"):
            raise InputError(f"{path} is a Python file. Name the function that runs a unit: {path}:function.")
        return RUNTIME_OPTIONS

    def open(self, request: Request, stem: str | None = None) -> Candidate:
        if request.target is not None:
            return self._reference.with_onnx(open_model_file(request.target.value, "target"), runtime_of(request))
        if request.recipe is not None and self.builds(request):
            return self._built(request.recipe, runtime_of(request), stem or file_stem(request.recipe.name))
        return super().open(request)

    def open_units(self, request: Request, opens_loops: bool = True) -> Candidate:
        try:
            candidate = self.open(request)
            if isinstance(candidate, OnnxCandidate):
                candidate.opens_loops = opens_loops
            _ = candidate.case
        except BrokenModel as error:
            # A cast means the same without a runtime. A quantizer's calibrated scales do not.
            recipe = request.recipe if self.builds(request) else None
            if recipe is None or settings_of(recipe).family != "fp16" or runtime_of(request) != OnnxRuntime():
                raise
            return self.opener.emulated(recipe, f"No target runs, so {recipe.name} is only emulated. {error}")
        return candidate

    def baseline(self, request: Request) -> Candidate | None:
        if request.target is None and request.recipe is not None and not self.builds(request):
            return None
        if not isinstance(reference := self.opener.reference, OnnxReference):
            reference = OnnxReference(*self._in_onnx)
        candidate = reference.with_onnx(reference.file, runtime_of(request))
        return replace(candidate, is_built=request.model.kind is not KIND)

    def kept_files(self, request: Request, stem: str) -> Sequence[str]:
        if not self.builds(request):
            return ()
        file, model = self._in_onnx[0], Path(f"{stem}.onnx")
        return [model.name, *([weights_file(model).name] if file.weight_files else [])]

    def extract(self, request: Request, unit: str, folder: Path) -> None:
        candidate = self.open_units(request, opens_loops=False)
        extract_unit(candidate.case, unit, folder, self.opener.provenance(candidate))

    def advise_plan(self, request: Request, candidate: Candidate) -> PlanAdvice | None:
        return PlanAdvice(request, "fixed.onnx" if isinstance(candidate, OnnxCandidate) else "plan.toml")

    def offer_plan(self, judge: Judge, options: PlanOptions, writer: Writer) -> PlanOffer:
        request, saved = judge.request, judge.request.recipe if judge.request.target else None
        if options.suffix == ".toml" and (request.target is not None or request.recipe is None):
            raise InputError(
                "The result here is an ONNX model. Give --output fixed.onnx, and --save-recipe for a recipe."
            )
        if saved is not None and not saved.own_rules:
            raise InputError(
                "An ONNX target carries its own formats. With --target, --recipe takes only a saved plan to start from."
            )
        if request.target is None and request.recipe and (options.suffix == ".toml" or not self.builds(request)):
            return offer_recipe(judge, replace(request, emulate=True), options, writer)
        request, is_alone = replace(request, recipe=None) if saved else request, not (request.target or request.recipe)
        # Only a user who asks for speed gets another kind of model, since we do not know where it will run.
        chooses = is_alone or (request.recipe is None and options.cost == "latency" and "cost" in options.asked)
        used = ["portable", *((*RUNTIME_OPTIONS, "calibration_data") if chooses else ())]
        judge.check([] if is_alone else [request], used)
        if is_alone and options.cost == "macs" and "cost" in options.asked:
            raise InputError("--cost macs does not tell recipes apart. Give --cost latency or bytes, or a --recipe.")
        seen = judge.rejoin()
        self._reserve(request, options.output, writer)
        if not isinstance(module := judge.reference, OnnxReference):  # Only its export can be edited.
            file = self._in_onnx[0]
            data, judge.calibration = (
                self._for_export(module.data),
                judge.calibration and self._for_export(judge.calibration),
            )
            judge.reference = OnnxReference(replace(file, label=module.label), data)
            judge.reference.notes, judge.reference.declared = module.notes, module.structure().declared
        edit = partial(self._editable, judge, options.output)
        given = None if is_alone else replace(edit(self.open_units(request, opens_loops=False)), seen=seen)
        points = (point for own in given.case.setup.points.values() for point in own) if given else ()
        if is_alone or not all(isinstance(point.rounder, FloatRounder) for point in points):
            options = options.by_default(cost="latency", remedies=read_remedies("all"))
        if chooses and options.cost == "latency":
            dynamic: Sequence[Remedy] = () if runtime_of(request).compiles else ("dynamic",)
            options = options.by_default(remedies=(*(_FAST_REMEDIES if is_alone else read_remedies("all")), *dynamic))
        others = partial(self._starts, options, edit) if chooses else None
        return PlanOffer(replace(options, saved=saved), given, others, partial(judge.baseline, [request]))

    def _reserve(self, request: Request, output: Path | None, writer: Writer) -> None:
        if output is not None:
            writer.reserve(output, "--output")
            file = self._in_onnx[0] if request.target is None else open_model_file(request.target.value, "target")
            if file.weight_files:
                writer.reserve(output, "--output", [weights_file(output)])

    def _editable(self, judge: Judge, output: Path | None, candidate: Candidate) -> EditableTarget:
        from tracer.backends.onnx.edit.plan_backend import OnnxPlanBackend  # onnx-ir is slow to import

        if not isinstance(candidate, OnnxCandidate):
            raise InputError(f"{candidate.why_emulated} The plan can then be a recipe. Give --output plan.toml.")
        candidate.opens_loops = False
        candidate.case, portable = judge.case_to_plan(candidate), judge.request.backend_options.get("portable", True)
        backend = OnnxPlanBackend(candidate, judge.new_folder(), output, portable)
        return EditableTarget(candidate, backend, judge.provenance(candidate))

    def _starts(self, options: PlanOptions, edit: partial[EditableTarget], calibration: Dataset) -> list[Start]:
        """Returns the recipes to choose among. `calibration` serves unless the user gave other data for that."""
        request, runtime = self.opener.request, runtime_of(self.opener.request)
        self.opener.calibration = replace(calibration, notes=())
        is_cpu = "provider" not in request.backend_options or runtime == OnnxRuntime()
        portable = request.backend_options.get("portable", True)
        names = small_recipes() if options.cost == "bytes" else fast_recipes(self._in_onnx[0].ops, portable, is_cpu)

        return [Start(name, partial(self._built, read_recipe(name), runtime, "start"), edit) for name in names]

    @property
    def _reference(self) -> ExportableReference:
        if not isinstance(reference := self.opener.reference, ExportableReference):
            raise InputError(f"An ONNX target cannot be compared with {reference.label}. Give the model that it is of.")
        return reference

    @cached_property
    def _in_onnx(self) -> tuple[OnnxFile, Dataset]:
        return self._reference.in_onnx(self.opener.new_folder())

    @cached_property
    def _calibration(self) -> Dataset:
        opener, file = self.opener, self._in_onnx[0]
        given = opener.request.calibration_data
        if given is not None and not isinstance(given, Dataset):
            return opener.read(given, file.inputs)
        return self._for_export(given or opener.calibration or self._reference.data)

    def _for_export(self, data: Dataset) -> Dataset:
        """Returns the samples with the names, types and batch size that the model has in ONNX."""
        own = self._in_onnx[1].store
        if not isinstance(own, Adapted) or isinstance(data.store, Adapted):
            return data
        return replace(data, store=replace(own, store=data.store)).subset(range(len(data)))

    @cached_property
    def _builder(self) -> Builder:
        return Builder(self._in_onnx[0], self._calibration, self.opener.request.batch_size, self.opener.progress)

    def _built(self, recipe: Recipe, runtime: Runtime, stem: str) -> Candidate:
        builder = self._builder
        self.opener.progress(f"Building {recipe.name}", 0, 1)
        try:
            path = builder.build(recipe, self.opener.new_folder() / f"{stem}.onnx")
        except (MachineFault, BrokenModel):
            raise
        except InputError as error:
            raise BrokenModel(str(error), "build") from None
        file = replace(open_model_file(path, "target"), label=f"built with the recipe {recipe.name}")
        candidate = self._reference.with_onnx(file, runtime, self._in_onnx[0])
        candidate.recipe, candidate.is_built, candidate.not_checked = recipe, True, builder.omitted[path]
        if needs_calibration(recipe):
            candidate.notes = () if self.opener.request.calibration_data is None else self._calibration.notes
            if self.opener.request.calibration_data is None and self.opener.calibration is None:
                candidate.not_checked += (JUDGED_ON_CALIBRATION,)
        return candidate
