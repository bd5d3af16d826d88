"""The one opener: from what a user gives, paths or live objects, to what the commands run.

Nothing else outside `backends` knows which backends exist, so what a command needs of one is passed on here
(`import x as x`).
"""

import inspect
import os
import sys
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from emulators.recipes import KV_CACHE, Recipe
from reports.records.plan import CostKind
from reports.records.provenance import Provenance, TargetKind
from tracer.analysis.trials import golden_outputs
from tracer.backends import tensor_files
from tracer.backends.device.capturing import write_capture as write_capture
from tracer.backends.device.devices import FP32, open_device
from tracer.backends.device.dumps import is_dump, is_free_running, samples_in, singly
from tracer.backends.device.manifest import read_manifest as read_manifest
from tracer.backends.device.stored import is_capture as is_capture
from tracer.backends.device.stored import open_capture as open_capture
from tracer.backends.gguf import is_gguf as is_gguf
from tracer.backends.gguf import require_packages
from tracer.backends.hf.processor import HubProcessor, folder_beside
from tracer.backends.hf.sources import Source
from tracer.backends.hf.sources import is_checkpoint as is_checkpoint
from tracer.backends.onnx.annotate import write_annotated as write_annotated
from tracer.backends.onnx.candidate import OnnxCandidate
from tracer.backends.onnx.extraction import extract_unit as extract_unit
from tracer.backends.onnx.opening.file import OnnxFile
from tracer.backends.onnx.opening.file import OnnxSource as OnnxSource
from tracer.backends.onnx.quantize import BUILDERS as BUILDERS
from tracer.backends.onnx.quantize import Builder, is_buildable, needs_calibration, read_recipe
from tracer.backends.onnx.quantize.builder import file_stem
from tracer.backends.onnx.quantize.defaults import default_recipes, fast_recipes, small_recipes
from tracer.backends.onnx.quantize.recipes import not_emulated
from tracer.backends.onnx.quantize.recipes import settings_of as settings_of
from tracer.backends.onnx.quantize.stock import quantize_with_defaults as quantize_with_defaults
from tracer.backends.onnx.quantize.storing import check_model_output as check_model_output
from tracer.backends.onnx.quantize.storing import weights_of as weights_of
from tracer.backends.onnx.reference import OnnxReference, Reference, open_model_file
from tracer.backends.onnx.runtimes.protocols import Runtime, RuntimeOptions
from tracer.backends.onnx.runtimes.registry import choose_runtime
from tracer.backends.onnx.runtimes.sessions import OnnxRuntime, use_custom_ops
from tracer.backends.onnx.state import roll_out
from tracer.core import environment
from tracer.core.case import Case
from tracer.core.errors import BrokenModel, CannotRun, CannotWrite, InputError
from tracer.core.files import StrPath, is_function_reference, load_function, scratch_folder
from tracer.core.progress import Progress, silent
from tracer.core.protocols import Batch, InputSpec, Model, Runner, Setup
from tracer.core.request import Request, labels_by_output, listed
from tracer.core.tasks import Tasks
from tracer.data import Dataset, labels_for, load_data
from tracer.data.raw import Processor
from tracer.data.readers import DECODERS
from tracer.data.sources import images_in, is_text
from tracer.execution.candidates import Candidate
from tracer.execution.evaluator import BATCH_SIZE, Evaluator
from tracer.execution.timing import timing_batches
from tracer.execution.workers import cores, thread_count
from tracer.metrics.inferring import infer_tasks, read_tasks
from tracer.metrics.outputs import Scorer
from tracer.metrics.user_metric import load_metric
from tracer.planning.arguments import Budget
from tracer.planning.backend import Opened, PlanBackend, Subject
from tracer.planning.recipe_backend import RecipeBackend
from tracer.planning.starts import Start

if TYPE_CHECKING:
    from tracer.backends.gguf.opening import GgufOpener

DECODERS.update({"torch": tensor_files.read_torch, "onnx": tensor_files.read_onnx_tensor})

_MOST_LOGITS = 2**25
_CALIBRATED = (
    "The recipe was calibrated on all of the samples that judge it, which hides clipping. "
    "--calibration-data keeps the two apart."
)


def model_kind(model: Any) -> TargetKind:
    torch = sys.modules.get("torch")  # a module cannot exist before torch is imported
    is_module = is_function_reference(model) or (torch is not None and isinstance(model, torch.nn.Module))
    return "module" if is_module or is_checkpoint(model) or is_gguf(model) else "onnx"


def target_kind(target: Any) -> TargetKind | None:
    if target is None:
        return None
    if is_function_reference(target):
        return "module" if gives_module(target) else "callback"
    if is_gguf(target):
        return "gguf"
    if model_kind(target) == "module":
        return "module"
    return "callback" if callable(target) else "dump" if is_dump(target) else "onnx"


def gives_module(reference: Any) -> bool:
    """A callback takes a unit. A function that builds a module takes nothing."""
    function = load_function(reference)
    if model_kind(function) == "module":
        return True
    try:
        signature = inspect.signature(function)
        signature.bind()
    except (TypeError, ValueError):
        return False
    return not any(one.kind is one.VAR_POSITIONAL for one in signature.parameters.values())


def configurations(request: Request) -> list[Request]:
    """One for each target and recipe that it lists. Each callback or dump is held to each recipe."""
    targets, recipes = listed(request.target), listed(request.recipe)
    devices = [target_kind(target) in ("callback", "dump") for target in targets]
    pairs = [
        (target, recipe)
        for target, is_device in zip(targets, devices, strict=True)
        for recipe in (is_device and recipes) or [None]
    ]
    pairs += [] if any(devices) else [(None, recipe) for recipe in recipes]
    return [replace(request, target=target, recipe=recipe) for target, recipe in pairs or [(None, None)]]


def input_specs(model: Any) -> Sequence[InputSpec]:
    """Empty for a model that does not declare them."""
    return open_model_file(model, "model").inputs if model_kind(model) == "onnx" else ()


def open_case(request: Request) -> tuple[Case, Provenance]:
    """For a caller that cannot close an Opener. Its temporary files last as long as the model."""
    opener = Opener(request)
    candidate = opener.open_units(request)
    weakref.finalize(candidate.case.model, opener.close)
    return candidate.case, opener.provenance(candidate)


class Opener(ExitStack):
    """One FP32 model with its data. Its candidates share golden outputs, calibration and emulations."""

    def __init__(
        self, request: Request, targets: Sequence[Any] = (), progress: Progress | None = None, singly: bool = False
    ) -> None:
        """`targets` are all that will be opened, if more than the request's. `singly` makes each run one sample."""
        super().__init__()
        self.request, self._progress = request, progress or silent
        self._dumps = [target for target in targets or [request.target] if target_kind(target) == "dump"]
        self._is_singly = singly or bool(self._dumps)
        # A device is handed a Loop or Scan whole.
        self._opens_loops = not self._is_singly and "callback" not in map(target_kind, targets or [request.target])
        self._emulations: dict[tuple[str, ...], tuple[Recipe, Model, Setup]] = {}
        self._evaluators: dict[Dataset, Evaluator] = {}
        self._tasks: Tasks | None = None
        self._config: Any = None  # of a transformers model
        self.state: Mapping[str, str] = {}  # the input that each output feeds
        read_tasks(request.task)
        use_custom_ops(request.custom_ops)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))

    @cached_property
    def _scratch(self) -> Path:
        return self.enter_context(scratch_folder())

    @cached_property
    def reference(self) -> Reference:
        request = self.request
        if request.data is None:
            raise InputError("There is no data. Give the model's inputs.")
        _check_raw_options(request)
        if model_kind(request.model) == "module":
            if request.state:
                raise InputError("--state is for ONNX models. For a PyTorch module, pass the cache among its inputs.")
            from tracer.backends.torch.loading import load_module
            from tracer.backends.torch.pretrained import config_of
            from tracer.backends.torch.reference import TorchReference

            data = None if _is_raw(request.data) else self._load_data(())  # a fault in it shows before a long load
            if is_gguf(request.model):
                source = self._gguf.load_model(request.device)
            else:
                source = load_module(request.model, request.device, request.trust_remote_code)
            self._config = config_of(source.module)
            reference = TorchReference(source, data or self._load_data(()), request.batch_size)
            return self._gguf.confirmed(reference) if is_gguf(request.model) else reference
        if request.device is not None:
            raise InputError("--device is for PyTorch models. For an ONNX target, choose a --provider.")
        if isinstance(request.model, str | os.PathLike) and Path(request.model).suffix.lower() in (
            ".py",
            ".pt",
            ".pth",
        ):
            raise InputError(
                f"{request.model} is no ONNX model. Give a PyTorch model as file.py:function, "
                "where the function builds the module and loads its weights."
            )
        file = open_model_file(request.model, "model")
        if not request.state:
            return OnnxReference(file, self._load_data(file.inputs), self._opens_loops)
        steps, self.state = roll_out(file, request.data, request.state, request.samples)
        return OnnxReference(file, steps, self._opens_loops)

    @cached_property
    def _gguf(self) -> "GgufOpener":
        require_packages()
        from tracer.backends.gguf.opening import GgufOpener

        return self.enter_context(GgufOpener(self.request))

    @cached_property
    def processor(self) -> Processor:
        """The one that was named, or else the one that lies with the model."""
        request, config = self.request, self._config
        given = request.processor or (request.model if is_checkpoint(request.model) else None)
        if given is None and is_gguf(request.model):
            return self._gguf.processor(config)
        if given is None and config is not None and config.name_or_path:
            # It was loaded by name, so its tokenizer may be in the cache. The user named no download.
            return HubProcessor(Source(config.name_or_path, config.name_or_path), config)
        if given is None and isinstance(request.model, str | os.PathLike):
            given = folder_beside(request.model)
        if given is None:
            raise InputError(
                "Text and images need the model's tokenizer or image processor, and none lies with the model. "
                "Name it with --processor FOLDER or --processor hf:NAME."
            )
        return HubProcessor(Source.of(given, request.trust_remote_code), config)

    def _read(self, source: Any, specs: Sequence[InputSpec], samples: int | None = None) -> Dataset:
        return load_data(source, specs, samples=samples, processor=lambda: self.processor, context=self.request.context)

    def _load_data(self, specs: Sequence[InputSpec]) -> Dataset:
        data = self._read(self.request.data, specs, self.request.samples)
        # A sample that a dump lacks would count as one without error.
        return (
            singly(data).first(min(filter(None, map(samples_in, self._dumps)), default=None))
            if self._is_singly
            else data
        )

    @property
    def notes(self) -> tuple[str, ...]:
        """On the model and the data."""
        padding = self._tasks and self._tasks.padding
        left_out = (
            [f"Positions that {padding.input} marks as padding are left out. --mask none counts them."]
            if padding
            else []
        )
        return (*self.reference.data.notes, *self.reference.notes, *left_out)

    def tasks(self, golden: Runner) -> Tasks:
        """Any way to run the FP32 model gives the same, so the first one to be offered serves."""
        if self._tasks is None:
            reference, asked = self.reference, read_tasks(self.request.task)
            self._tasks = infer_tasks(reference.data, golden, reference.structure(), asked, self.request.mask)
        return self._tasks

    def scorer(self, data: Dataset, tasks: Tasks) -> Scorer:
        given = self.request.labels
        is_by_output = isinstance(given, Mapping) and bool(given) and given.keys() <= tasks.outputs.keys()
        sources = given if is_by_output else labels_by_output(given)
        if unknown := [name for name in sources if name is not None and name not in tasks.outputs]:
            raise InputError(
                f"--labels names {unknown[0]!r}, which is no output. The model has: {', '.join(tasks.outputs)}."
            )
        labels = {name: labels_for(data, source) for name, source in sources.items()}
        return Scorer(tasks, labels, load_metric(self.request.metric), for_any_goal=True)

    def evaluator(self, data: Dataset) -> Evaluator:
        """A fault of the model or of its data shows here, so that it is never taken for a target's."""
        if data not in self._evaluators:
            golden = self.reference.golden()
            evaluator = Evaluator(data, golden, self.scorer(data, self.tasks(golden)), self._progress)
            evaluator.golden(data.load(evaluator.batches(self.request.batch_size)[0]))
            self._evaluators[data] = evaluator
        return self._evaluators[data]

    def case(self, candidate: Candidate) -> Case:
        """The candidate's, with its tasks and with every note."""
        case = candidate.case
        tasks = self.tasks(partial(golden_outputs, case))
        notes = dict.fromkeys((*candidate.data.notes, *self.notes, *case.setup.notes, *candidate.notes))
        gaps = dict.fromkeys((*case.setup.not_checked, *candidate.not_checked))
        return replace(
            case, setup=replace(case.setup, notes=tuple(notes), not_checked=tuple(gaps)), tasks=tasks, state=self.state
        )

    def provenance(self, candidate: Candidate, is_aligned: bool = True) -> Provenance:
        """Only an aligned target tells its own formats."""
        recipe = candidate.recipe.name if candidate.recipe else candidate.case.setup.recipe if is_aligned else ""
        return environment.provenance(
            model=self.reference.label,
            data=self.reference.data.label,
            target=candidate.label,
            target_kind=candidate.kind,
            recipe=recipe,
            runtime=candidate.runtime,
        )

    def check(self, requests: Sequence[Request], with_calibration: bool = True) -> None:
        """Refuses a pair that means nothing, and an option that none of them would use."""
        for request in requests:
            _check_pair(request)
        request, kinds = requests[0], {target_kind(request.target) for request in requests}
        if request.dump_mode is not None and "dump" not in kinds:
            raise InputError("--dump-mode describes a dump, and no --target is a folder. Leave it out.")
        if "dump" in kinds:
            is_free_running(request.dump_mode)
        built = [read_recipe(one.recipe) for one in requests if self.is_built(one)]
        if _runtime(request) != OnnxRuntime() and not built and "onnx" not in kinds:
            raise InputError("--runtime, --provider and --session-option are for an ONNX target, and none runs.")
        if with_calibration and request.calibration_data is not None and not any(map(needs_calibration, built)):
            raise InputError("--calibration-data is for building a target with --recipe int8. Leave it out.")

    def is_built(self, request: Request) -> bool:
        """Whether its recipe becomes an ONNX file."""
        if request.target is not None or request.emulate or not is_buildable(recipe := read_recipe(request.recipe)):
            return False
        if model_kind(request.model) == "onnx" or request.runtime is not None:
            return True
        # PyTorch runs a cast itself, and a module's units have other names than the nodes of its export.
        return not self.is_cast(recipe) and all(rule.name == "*" and not rule.units for rule in recipe.rules)

    def is_cast(self, recipe: Recipe) -> bool:
        return self.reference.is_cast(recipe)

    def default_recipes(self) -> tuple[str, ...]:
        return default_recipes(self._in_onnx[0].ops)

    def open(self, request: Request, stem: str | None = None) -> Candidate:
        """The request's target or recipe. `stem` names a file that is built. Raises BrokenModel."""
        recipe, reference = None if request.recipe is None else read_recipe(request.recipe), self.reference
        if target_kind(request.target) == "onnx":
            return reference.with_onnx(open_model_file(request.target, "target"), _runtime(request))
        if target_kind(request.target) == "module":
            return reference.with_module(request.target, self.new_folder(), request.trust_remote_code)
        if target_kind(request.target) == "gguf":
            return self._gguf.open_target(request.target, reference, lambda: self.processor)
        if request.target is not None:
            candidate = open_device(request.target, request.dump_mode, recipe, self._emulating, reference.data)
        elif recipe is not None and self.is_built(request):
            return self._built(recipe, _runtime(request), stem or file_stem(recipe.name))
        elif recipe is not None and self.is_cast(recipe) and not request.emulate:
            try:
                candidate = reference.natively(recipe)
            except CannotRun as error:
                why = f"The module does not run when it is cast, so {recipe.name} is only emulated: {error}."
                candidate = self._emulated(recipe, why)
        else:
            candidate = self._emulated(recipe or FP32)
        return candidate if recipe is None else self._held_to(candidate, recipe)

    def open_units(self, request: Request, to_edit: bool = False) -> Candidate:
        """The same, aligned, and with every note in its case. A target `to_edit` has each loop as one unit."""
        try:
            candidate = self.open(request)
            if isinstance(candidate, OnnxCandidate):
                candidate.opens_loops = not to_edit
            candidate.case = self.case(candidate)
        except BrokenModel as error:
            # A cast means the same without a runtime. A quantizer's calibrated scales do not.
            recipe = read_recipe(request.recipe) if self.is_built(request) else None
            if recipe is None or settings_of(recipe).family != "fp16" or _runtime(request) != OnnxRuntime():
                raise
            why = f"No target runs, so {recipe.name} is only emulated. {error}"
            candidate = self._held_to(self._emulated(recipe, why), recipe)
            candidate.case = self.case(candidate)
        return candidate

    def baseline(self, request: Request, in_onnx: bool) -> Candidate:
        """The FP32 model, to weigh and time the others against."""
        if self.reference.kind == "module" and not in_onnx:
            return self.reference.natively(None)
        file, data = self._in_onnx
        candidate = OnnxReference(file, data).with_onnx(file, _runtime(request))
        return replace(candidate, is_built=self.reference.kind != "onnx")

    def use_export(self) -> None:
        """From here on a module's ONNX export is the model, since only that can be edited."""
        if (module := self.reference).kind != "onnx":
            file, data = self._in_onnx
            self.reference = OnnxReference(replace(file, label=module.label), data)
            self.reference.notes = module.notes

    def subject(self, given: Candidate | None) -> Subject:
        """The FP32 model, as a plan needs it."""
        reference, request = self.reference, self.request
        data, golden = (given or reference).data, reference.golden()
        fp32 = cache(partial(self.baseline, request, in_onnx=given is None or given.kind == "onnx"))

        return Subject(
            data=data,
            golden=golden,
            scorer=self.scorer(data, self.tasks(golden)),
            threads=cores() if given is None else thread_count(given.case),
            state=self.state,
            fp32=fp32,
            timing_batch=lambda: self.timing_batch(data, fp32()),
            count_weights=reference.count_weights,
            batch_size=self._batch_size_for(data, golden),
        )

    def _batch_size_for(self, data: Dataset, golden: Runner) -> int:
        """A language model's logits for eight samples can be gigabytes."""
        if not any(task.kind == "tokens" for task in self.tasks(golden).outputs.values()):
            return BATCH_SIZE
        size = sum(np.size(value) for value in golden(data.first_batch()).values())
        return max(1, min(BATCH_SIZE, _MOST_LOGITS // max(size, 1)))

    def timing_batch(self, data: Dataset, fp32: Candidate) -> Batch:
        """Of the user's size, or else the one that the model takes."""
        batches, _ = timing_batches(data, fp32.inputs, [self.request.batch_size or BATCH_SIZE])
        return next(iter(batches.values()), None) or data.load(data.split([0], 1)[0])

    def starts(self, cost: CostKind, output: Path | None, portable: bool, calibration: Dataset) -> list[Start]:
        """The recipes that a plan chooses among. `calibration` serves unless the user gave other data for that."""
        if self.request.calibration_data is None:
            self._calibration = calibration
        is_cpu = self.request.provider is None or _runtime(self.request) == OnnxRuntime()
        names = small_recipes() if cost == "bytes" else fast_recipes(self._in_onnx[0].ops, portable, is_cpu)

        def build(name: str) -> Candidate:
            candidate = self._built(read_recipe(name), _runtime(self.request), "start")
            candidate.notes = tuple(note for note in candidate.notes if note != _CALIBRATED)  # no held-out sample
            return candidate

        return [Start(name, partial(build, name), partial(self.to_edit, output, portable)) for name in names]

    def to_edit(self, output: Path | None, portable: bool, candidate: Candidate) -> Opened:
        if isinstance(candidate, OnnxCandidate):
            candidate.opens_loops = False
        case = candidate.case = self.case(candidate)
        return Opened(candidate, case, self._plan_backend(candidate, output, portable), self.provenance(candidate))

    def allocating(
        self, recipe: Recipe, bits: Sequence[int] | None, budget: Budget | None, output: Path | None, is_folder: bool
    ) -> Opened:
        """A module's layers at their fewest bits, to be given more."""
        from tracer.backends.torch.reference import TorchReference
        from tracer.backends.torch.widths.plan_backend import Order

        reference = self.reference
        assert isinstance(reference, TorchReference)
        order = Order(
            recipe=recipe,
            bits=bits,
            most_bytes=budget.in_bytes(reference.count_weights) if budget else None,
            output=output,
            is_folder=is_folder,
            counts_whole_folder=is_folder and budget is not None and not budget.is_bits,
            scratch=self.new_folder(),
            trusts_code=self.request.trust_remote_code,
            save_tokenizer=self._save_tokenizer,
        )
        candidate, backend = reference.allocating(order)
        candidate = self._held_to(candidate, recipe)
        candidate.case = self.case(candidate)
        return Opened(candidate, candidate.case, backend, self.provenance(candidate))

    def choosing_types(self, budget: Budget | None, imatrix: StrPath | None, output: Path | None) -> Opened:
        """A GGUF model in the preset nearest to the budget, and the backend that gives its tensors other types."""
        self._gguf.require_quantizer()
        from tracer.backends.gguf.plan.backend import Order

        reference = self.reference
        order = Order(
            most_bytes=budget.in_bytes(reference.count_weights) if budget else None,
            imatrix=imatrix,
            output=output,
            inputs=[*self.request.paths, *listed(imatrix)],
            scratch=self.new_folder(),
            progress=self._progress,
        )
        candidate, backend = self._gguf.choosing_types(reference, self.tasks(reference.golden()), order)
        candidate.case = self.case(candidate)
        return Opened(candidate, candidate.case, backend, self.provenance(candidate), backend.samples)

    def _save_tokenizer(self, folder: Path) -> bool:
        try:
            return isinstance(self.processor, HubProcessor) and self.processor.save_tokenizer(folder)
        except InputError:
            return False

    def _plan_backend(self, candidate: Candidate, output: Path | None, portable: bool) -> PlanBackend:
        """An ONNX target is edited. All else gets a recipe."""
        from tracer.backends.onnx.edit.plan_backend import OnnxPlanBackend, constant_shapes

        case, folder = candidate.case, self.new_folder()
        if isinstance(candidate, OnnxCandidate):
            return OnnxPlanBackend(candidate, folder, output, portable)
        backend = partial(RecipeBackend, case, candidate.recipe or FP32, folder, output, read_recipe)
        if self.reference.kind == "onnx":
            return backend(partial(constant_shapes, case.model))
        from tracer.backends.torch.plan_backend import cast_runner, weight_shapes

        return backend(weight_shapes, partial(cast_runner, case.model) if candidate.kind == "module" else None)

    def _held_to(self, candidate: Candidate, recipe: Recipe) -> Candidate:
        notes = [f"The recipe {recipe.name} was {recipe.notice}."] if recipe.notice else []
        for rule in recipe.unmatched(self.reference.names()):
            notes.append(f"The recipe's rule for {rule} matches no unit. Check its spelling.")
        gaps = candidate.not_checked
        if recipe.rounds_cache and all(op != KV_CACHE for _, op in self.reference.names()):
            gaps += ("No KV cache was rounded: that needs a PyTorch model that calls scaled_dot_product_attention.",)
        return replace(candidate, recipe=recipe, notes=(*candidate.notes, *notes), not_checked=gaps)

    def _emulating(self, recipe: Recipe, blocks: tuple[str, ...] = ()) -> tuple[Model, Setup]:
        """The same recipe gets the same points, by which its emulation is shared."""
        known = self._emulations.get(key := (recipe.name, *blocks))
        if known is None or known[0] != recipe:
            reference = self.reference.with_blocks(blocks) if blocks else self.reference
            known = self._emulations[key] = recipe, *reference.emulating(recipe)
        return known[1:]

    def _emulated(self, recipe: Recipe, why: str | None = None) -> Candidate:
        case, note = Case(*self._emulating(recipe), self.reference.data), why
        if why is None and is_buildable(recipe) and settings_of(recipe).family == "int8":
            note = f"{recipe.name} is only emulated, with scales from the values of each batch, not calibrated ones."
        return Candidate(
            kind=None,
            label=None,
            runtime=case.setup.runtime,
            data=self.reference.data,
            open_case=lambda: case,
            notes=(note,) if note else (),
            not_checked=(*case.setup.not_checked, *not_emulated(recipe)),
            why_emulated=why,
        )

    @cached_property
    def _in_onnx(self) -> tuple[OnnxFile, Dataset]:
        return self.reference.in_onnx(self.new_folder())

    @cached_property
    def _calibration(self) -> Dataset:
        (file, data), given = self._in_onnx, self.request.calibration_data
        return data if given is None else self._read(given, file.inputs)

    @cached_property
    def _builder(self) -> Builder:
        return Builder(self._in_onnx[0], self._calibration, self.request.batch_size, self._progress)

    def _built(self, recipe: Recipe, runtime: Runtime, stem: str) -> Candidate:
        builder = self._builder
        self._progress(f"Building {recipe.name}", 0, 1)
        try:
            path = builder.build(recipe, self.new_folder() / f"{stem}.onnx")
        except (CannotWrite, BrokenModel):
            raise
        except InputError as error:
            raise BrokenModel(str(error), "build") from None
        file = replace(open_model_file(path, "target"), label=f"built with the recipe {recipe.name}")
        candidate = self.reference.with_onnx(file, runtime, self._in_onnx[0])
        candidate.recipe, candidate.is_built, candidate.not_checked = recipe, True, builder.omitted[path]
        if needs_calibration(recipe):
            candidate.notes = (_CALIBRATED,) if self.request.calibration_data is None else self._calibration.notes
        return candidate


def apply_recipe(module: Any, recipe: Recipe) -> Any:
    from tracer.backends.torch.plan_backend import apply_checked

    return apply_checked(module, recipe)


def _runtime(request: Request) -> Runtime:
    options = RuntimeOptions(
        request.provider, request.session_options, request.precision_hint, request.provider_options
    )
    return choose_runtime(request.runtime, options)


def _is_raw(data: Any) -> bool:
    return is_text(data) or bool(images_in(data))


def _check_raw_options(request: Request) -> None:
    sources = (request.data, request.calibration_data)
    if isinstance(request.data, Dataset):  # read already, by a caller that had the options
        return
    if request.context is not None and not any(map(is_text, sources)):
        raise InputError("--context cuts text, and the data is no .txt or .jsonl file. Leave it out.")
    if request.processor is not None and not any(map(_is_raw, sources)):
        raise InputError("--processor is for text or a folder of images, and the data is neither. Leave it out.")
    if request.state and _is_raw(request.data):
        raise InputError("--state takes one step a sample, as arrays. Leave it out with text or images.")


def _check_pair(request: Request) -> None:
    target, kind = request.target, target_kind(request.target)
    if kind is None and request.recipe is None:
        raise InputError(
            "There is nothing to compare the model with. Give a low-precision model with --target, "
            "or a format to emulate with --recipe, such as --recipe fp16."
        )
    if kind == "gguf" and request.recipe is not None:
        raise InputError("A GGUF file carries its own types. Give --target or --recipe, not both.")
    if kind == "module" and request.recipe is not None:
        raise InputError("A target module carries its own formats. Give --target or --recipe, not both.")
    if isinstance(target, str | os.PathLike) and os.fspath(target).lower().endswith(".py"):
        raise InputError(f"{target} is a Python file. Name the function that runs a unit: {target}:function.")
    if kind == "onnx" and request.recipe is not None:
        raise InputError("An ONNX target carries its own recipe. Give --target or --recipe, not both.")
