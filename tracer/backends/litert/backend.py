"""What the commands ask of .tflite files: as the model, as a target, and as the form in which a recipe is built."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from emulators.affine import Affine
from emulators.recipes import Recipe
from reports.records.plan import Remedy
from tracer.analysis.risks import some_of
from tracer.backends.hf.beside import ProcessorBeside
from tracer.backends.litert import KIND, NEEDS_FLOAT_FILE
from tracer.backends.litert.boundary import pair_ports
from tracer.backends.litert.candidate import LiteCandidate, LiteReference, float_graph
from tracer.backends.litert.extraction import extract_unit
from tracer.backends.litert.graph import LiteGraph
from tracer.backends.litert.plan_backend import LitePlanBackend, count_precisions, file_of
from tracer.backends.litert.quantizing import with_fused_activations
from tracer.backends.litert.reading import LiteFile, open_tflite
from tracer.backends.litert.recipes import BUILT, calibrate, scheme_of
from tracer.backends.litert.sessions import LiteSession, read_kernels, runtime_label
from tracer.backends.litert.sources import case_with_source
from tracer.backends.litert.target import align
from tracer.core.case import Case
from tracer.core.errors import BrokenModel, CannotRun, InputError
from tracer.core.files import file_stem
from tracer.core.recipes import read_recipe, settings_of
from tracer.core.request import Given, Request
from tracer.core.writer import Writer
from tracer.data import Dataset
from tracer.data.datasets import Adapted
from tracer.execution.backend import PlanAdvice
from tracer.execution.candidates import Candidate
from tracer.execution.judge import Judge
from tracer.execution.opener import JUDGED_ON_CALIBRATION, Opener
from tracer.planning.arguments import PlanOptions
from tracer.planning.backend import EditableTarget
from tracer.planning.offers import PlanningBackend, PlanOffer, offer_recipe
from tracer.planning.starts import Start

_STARTS = ("int8", "int8:percentile=99.999")
_IN_INT16 = "int8:activations=int16"
_INTEGER_REMEDIES: Sequence[Remedy] = ("range", "16bit", "per_channel")


class LiteRtBackend(ProcessorBeside, PlanningBackend):
    model_options = ("signature",)
    builds_from_file = True

    def __init__(self, opener: Opener) -> None:
        super().__init__(opener)
        self._signature = opener.request.backend_options.get("signature")
        self._grids: dict[tuple[str, float], dict[str, Affine]] = {}  # by the method of calibration

    def open_reference(self) -> LiteReference:
        file = open_tflite(self.opener.request.model.value, "model", self._signature)
        return LiteReference(file, *float_graph(file), self.opener.read_data(file.inputs))

    def default_recipes(self) -> Sequence[str]:
        return ("int8", _IN_INT16, "int8-dynamic:per=channel", "int8-weights", "fp16")

    @staticmethod
    def builds(request: Request) -> bool:
        recipe = request.recipe
        return (
            request.target is None
            and not request.emulate
            and recipe is not None
            and settings_of(recipe).family in BUILT
        )

    def check(self, request: Request, is_whole: bool) -> Collection[str]:
        read_kernels(request.backend_options.get("kernels"))
        if not self.builds(request):
            return () if request.target is None else ("kernels", "signature")
        assert request.recipe is not None
        return ["kernels", *(["calibration_data"] if settings_of(request.recipe).family == "int8" else [])]

    def fit(self, data: Dataset, target: Given) -> Dataset:
        """A source takes batches of any size, and the file only its own."""
        if self.opener.request.model.kind is KIND or data.store.fixed_batch:
            return data
        sizes = [spec.shape[0] for spec in open_tflite(target.value, "target", self._signature).inputs if spec.shape]
        return replace(data, store=Adapted(data.store, sizes[0] or 1)).subset(range(len(data))) if sizes else data

    def open(self, request: Request, stem: str | None = None) -> Candidate:
        if request.target is not None:
            return self._candidate(open_tflite(request.target.value, "target", self._signature), request)
        if request.recipe is None or not self.builds(request):
            return super().open(request)
        candidate = self._built(request.recipe, request)
        path = self.opener.new_folder() / f"{stem or file_stem(request.recipe.name)}.tflite"
        path.write_bytes(candidate.file.content)
        candidate.files = (path,)
        return candidate

    def kept_files(self, request: Request, stem: str) -> Sequence[str]:
        return [f"{stem}.tflite"] if self.builds(request) else ()

    def extract(self, request: Request, unit: str, folder: Path) -> None:
        candidate = self.open(request)
        extract_unit(candidate.case, unit, folder, self.opener.provenance(candidate))

    def advise_plan(self, request: Request, candidate: Candidate) -> PlanAdvice | None:
        if request.model.kind is not KIND:
            return None
        return PlanAdvice(request, "fixed.tflite" if isinstance(candidate, LiteCandidate) else "plan.toml")

    def _candidate(self, file: LiteFile, request: Request) -> LiteCandidate:
        reference, kernels = self.opener.reference, read_kernels(request.backend_options.get("kernels"))
        session, probe = LiteSession(file.graph, kernels, file), reference.data.first_batch()
        ports = pair_ports(file, session, reference.golden(), probe)
        whole = ports.runner(file, session)

        def open_case() -> Case:
            if not isinstance(reference, LiteReference):
                return case_with_source(self.opener, request, file, ports, kernels)
            model, setup = align(reference.by_operator, file.graph, ports, whole, probe, kernels, file.label)
            return Case(model, setup, reference.data)

        gaps = []
        if others := file.other_signatures:
            gaps.append(
                f"Only the signature {file.signature} ran, and not {', '.join(others)}. Name one with --signature."
            )
        paired = {link.partner for link in ports.outputs.values()}
        if isinstance(reference, LiteReference) and (
            lacking := [name for name in reference.graph.outputs if name not in paired]
        ):
            raise BrokenModel(f"The target ({file.label}) lacks the model's output {lacking[0]!r}. Convert it again.")
        return LiteCandidate(
            kind=KIND.name,
            label=file.label,
            runtime=runtime_label(kernels),
            data=reference.data,
            open_case=open_case,
            not_checked=tuple(gaps),
            size_bytes=len(file.content),
            whole=whole,
            file=file,
            kernels=kernels,
            ports=ports,
        )

    @property
    def _reference(self) -> LiteReference:
        reference = self.opener.reference
        assert isinstance(reference, LiteReference)
        return reference

    @cached_property
    def _fused(self) -> LiteGraph:
        return with_fused_activations(self._reference.graph)

    @cached_property
    def _calibration(self) -> Dataset:
        given, reference = self.opener.request.calibration_data, self._reference
        if given is not None and not isinstance(given, Dataset):
            return self.opener.read(given, reference.file.inputs)
        return given or self.opener.calibration or reference.data

    def _built(self, recipe: Recipe, request: Request, has_integer_ports: bool = False) -> LiteCandidate:
        reference, settings, grids = self._reference, settings_of(recipe), {}
        reference.require_units()
        if is_static := settings.family == "int8":
            if (method := (settings.method, settings.percentile)) not in self._grids:
                self._grids[method] = calibrate(self._fused, recipe, self._calibration, self.opener.progress)
            grids = self._grids[method]
        scheme, left = scheme_of(reference.by_operator, self._fused, recipe, grids)
        try:
            scheme = replace(scheme, integer_ports=has_integer_ports)
            file = file_of(self._fused, scheme, reference.file, f"built with the recipe {recipe.name}")
        except CannotRun as error:
            raise BrokenModel(f"The recipe {recipe.name} cannot be built: {error}.", "build") from None
        candidate = self._candidate(replace(file, other_signatures=reference.file.other_signatures), request)
        candidate.recipe, candidate.is_built = recipe, True
        if is_static and request.calibration_data is None and self.opener.calibration is None:
            candidate.not_checked += (JUDGED_ON_CALIBRATION,)
        if left:
            candidate.notes += (f"LiteRT has no such kernel for {some_of(left)}, which stayed in float.",)
        return candidate

    def offer_plan(self, judge: Judge, options: PlanOptions, writer: Writer) -> PlanOffer:
        request, all_integer = judge.request, bool(judge.request.backend_options.get("all_integer"))
        if request.model.kind is not KIND:
            raise InputError(NEEDS_FLOAT_FILE)
        if (
            request.recipe is not None
            and request.target is None
            and (options.suffix == ".toml" or not self.builds(request))
        ):
            return offer_recipe(judge, replace(request, emulate=True), options, writer)
        if options.output is not None and options.suffix != ".tflite":
            raise InputError("The plan for a .tflite model is a .tflite file. Give an --output that ends in .tflite.")
        if options.latency_goal or options.cost == "latency":
            raise InputError(
                "Time on this machine says little of a phone. Give --cost macs or bytes, and no goal on latency."
            )
        if options.saves_recipe:
            raise InputError("A plan for LiteRT is the file itself, and has no recipe. Leave --save-recipe out.")
        remedies = _INTEGER_REMEDIES if all_integer else ("float", *_INTEGER_REMEDIES)
        options = options.by_default(remedies=remedies)
        if unusable := [
            remedy for remedy in options.remedies if remedy not in remedies and len(options.remedies) <= len(remedies)
        ]:
            raise InputError(f"The remedy {unusable[0]} cannot be used here. Choose from: {', '.join(remedies)}.")
        if all_integer and options.keep:
            raise InputError("--keep puts units in float, which --all-integer forbids. Leave one of them out.")
        is_alone = request.target is None and request.recipe is None
        judge.check(
            [] if is_alone else [request],
            ["all_integer", "kernels", *(["calibration_data"] if request.recipe is None else [])],
        )
        seen = judge.rejoin()
        if options.output is not None:
            writer.reserve(options.output, "--output")
        edit, given = partial(self._editable, judge, all_integer), None
        options = replace(options, remedies=[one for one in options.remedies if one in remedies])
        if request.recipe is not None:
            return PlanOffer(options, replace(edit(self._built(request.recipe, request, all_integer)), seen=seen))
        has_integer_ports = all_integer
        if request.target is not None:
            candidate = self._candidate(open_tflite(request.target.value, "target", self._signature), request)
            given, has_integer_ports = edit(candidate), all_integer or candidate.file.has_integer_ports
            if count_precisions(candidate.file.graph).keys() <= {"float"}:
                return PlanOffer(options, given)
        # A static target is also tried against the float model with its RELUs fused and its ranges taken anew.
        # int16 costs hardly any bytes, so within a budget it may be the best that integers can do.
        names = (*_STARTS, *([_IN_INT16] if all_integer and options.budget else []))
        build = partial(self._built, request=request, has_integer_ports=has_integer_ports)
        return PlanOffer(options, given, partial(self._starts, names, build, edit))

    def _editable(self, judge: Judge, all_integer: bool, candidate: Candidate) -> EditableTarget:
        assert isinstance(candidate, LiteCandidate)
        if all_integer and (floats := count_precisions(candidate.file.graph)["float"]):
            raise InputError(
                f"The model cannot be all-integer: {floats} of the operators of the target ({candidate.label}) are in "
                f"float. {' '.join(candidate.notes[-1:])} Leave --all-integer out, or replace those operators."
            )
        candidate.case = judge.case(candidate)
        if candidate.case.setup.has_unread:
            raise InputError(
                f"The target ({candidate.label}) has formats that a plan cannot write again, which `tracer trace` "
                "names. Leave --target out, to start from the float file."
            )
        backend = LitePlanBackend(candidate, self._reference.file, judge.new_folder() / "plan.tflite", all_integer)
        return EditableTarget(candidate, backend, judge.provenance(candidate))

    def _starts(
        self,
        names: Sequence[str],
        build: Callable[[Recipe], Candidate],
        edit: partial[EditableTarget],
        calibration: Dataset,
    ) -> list[Start]:
        """`calibration` serves unless the user gave other data for that."""
        self.opener.calibration = replace(calibration, notes=())
        return [Start(name, partial(build, read_recipe(name)), edit) for name in names]
