"""Opens one FP32 model with its data, and its candidates, each through the backend that claimed it."""

import pkgutil
import tempfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from emulators.recipes import KV_CACHE, ROLES, Recipe, Rule
from reports.records.provenance import Provenance
from reports.text import count
from tracer.core import environment
from tracer.core.case import Case
from tracer.core.errors import CannotRun, InputError
from tracer.core.files import scratch_folder
from tracer.core.options import Option
from tracer.core.progress import Progress, silent
from tracer.core.protocols import InputSpec, Model, Setup
from tracer.core.recipes import not_emulated
from tracer.core.request import Given, Request, SourceKind, listed
from tracer.data import Dataset, Sampling, load_data, parse_shapes, random_data
from tracer.data.images import PlainImages
from tracer.data.queries import holds_pairs
from tracer.data.raw import Processor
from tracer.data.sources import images_in, is_raw, is_text
from tracer.execution.backend import Backend, Reference
from tracer.execution.candidates import Candidate
from tracer.metrics.comparing import as_arrays

FP32 = Recipe("fp32", (Rule(dict.fromkeys(ROLES)),))
_FEWEST_TO_CALIBRATE, MOST_TO_CALIBRATE = 16, 128
JUDGED_ON_CALIBRATION = (
    "The data is too little to split, so the recipe is judged on the samples that calibrated it, which hides "
    "clipping. Give more samples, or --calibration-data."
)


def backend_class(kind: SourceKind) -> type[Backend]:
    try:
        return pkgutil.resolve_name(kind.backend) if isinstance(kind.backend, str) else kind.backend
    except ImportError as error:
        if (error.name or "").partition(".")[0] in ("tracer", "emulators", "reports"):
            raise
        raise InputError(
            f"This {kind.name} needs a package that cannot be imported ({error}). Run: pip install {kind.packages}"
        ) from None


def scores_pairs(reference: Reference) -> bool:
    """Whether the model gives one score for a pair of texts, as a reranker does."""
    if not holds_pairs(batch := reference.data.first_batch()):
        return False
    try:
        return any(one.size == len(batch.samples) for one in as_arrays(reference.golden()(batch)).values())
    except CannotRun:  # The command's own first run says why.
        return False


class Opener(ExitStack):
    """Its candidates share golden outputs, calibration and emulations. Closing it removes their temporary files."""

    def __init__(self, request: Request, targets: Sequence[Given] = (), progress: Progress | None = None) -> None:
        """`targets` are all that will be opened, if there are more than the request's."""
        super().__init__()
        self.request, self.progress = request, progress or silent
        self.targets: Sequence[Given] = targets or listed(request.target)
        self.state: Mapping[str, str] = {}  # the input that each output feeds
        self.calibration: Dataset | None = None  # samples that nothing is judged on
        self._specs: Sequence[InputSpec] = ()
        self._backends: dict[type[Backend], Backend] = {}
        self._emulations: dict[tuple[str, ...], tuple[Recipe, Model, Setup]] = {}

    def backend(self, kind: SourceKind) -> Backend:
        if (found := backend_class(kind)) not in self._backends:
            self._backends[found] = self.enter_context(found(self))
        return self._backends[found]

    @property
    def model_backend(self) -> Backend:
        return self.backend(self.request.model.kind)

    def maker(self, request: Request) -> Backend:
        """Returns the backend that opens the request's target or recipe."""
        return self.model_backend.maker(request) if request.target is None else self.backend(request.target.kind)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))

    @cached_property
    def _scratch(self) -> Path:
        return self.enter_context(scratch_folder())

    @cached_property
    def reference(self) -> Reference:
        reference = self.model_backend.open_reference()
        # Only the model can tell whether its pairs are ranked. Any other task needs independent samples.
        if not self._is_ordered and len(reference.data) < (reference.data.total or 0) and scores_pairs(reference):
            reference.data = self.read_data(self._specs, by_query=True)
        return reference

    @cached_property
    def processor(self) -> Processor:
        return self.model_backend.processor()

    def read(self, source: object, specs: Sequence[InputSpec], samples: Sampling | None = None) -> Dataset:
        request = self.request

        def plain_images() -> PlainImages | None:
            is_plain = request.image_size is not None or request.normalize is not None
            if is_plain or (request.processor is None and not self.model_backend.has_processor):
                return PlainImages.of(specs, request.image_size, request.normalize)
            return None

        return load_data(
            source,
            specs,
            samples=samples,
            processor=lambda: self.processor,
            context=request.context,
            plain_images=plain_images,
        )

    def read_data(self, specs: Sequence[InputSpec], by_query: bool = False) -> Dataset:
        """Reads the request's data for a model with these inputs. `specs` is empty if it declares none."""
        request, self._specs = self.request, specs
        if request.random:
            shapes = parse_shapes(listed(request.shape))
            return self.fitted(random_data(specs, shapes, request.samples, request.seed or 0))
        if request.data is None:
            raise InputError("There is no data. Give real inputs with --data inputs.npz, or use --random.")
        sampling = Sampling(request.samples, in_order=self._is_ordered, by_query=by_query)
        return self.fitted(self.read(request.data, specs, sampling))

    @property
    def _is_ordered(self) -> bool:
        return bool(self.request.state) or any(target.kind.is_stored for target in self.targets)

    @cached_property
    def _parts(self) -> tuple[Dataset, Dataset, Dataset | None]:
        """All samples, those that judge a calibrated recipe, and those that calibrate it."""
        request, data = self.request, self.reference.data
        if request.random:
            spare = random_data(self._specs, parse_shapes(listed(request.shape)), len(data), (request.seed or 0) + 1)
            return data, data, spare
        wanted = min(max(len(data) // 4, _FEWEST_TO_CALIBRATE), MOST_TO_CALIBRATE)
        if not (self._is_ordered or isinstance(request.data, Dataset)) and (data.total or 0) >= len(data) + wanted:
            taken = frozenset(map(data.position, range(len(data))))
            others = Sampling(max(wanted, min(len(data), MOST_TO_CALIBRATE)), False, taken, request.samples)
            judged, spare = data, self.read(request.data, self._specs, others)
        elif len(data) > 1 and (
            parts := data.set_aside(min(wanted, len(data) // 2), self._is_ordered, scores_pairs(self.reference))
        ):
            judged, spare = parts
        else:
            return data, data, None
        note = (
            f"Static scales were calibrated on {count(len(spare), 'other sample')} than the {len(judged)} that are "
            "judged. --calibration-data names your own."
        )
        return data, replace(judged, notes=(*judged.notes, note)), spare

    def _set_aside(self, calibrates: bool) -> None:
        """Samples that calibrated a model cannot show that it clips, so they do not judge it."""
        if calibrates and self.request.calibration_data is None:
            _, self.reference.data, self.calibration = self._parts
        elif self.calibration is not None:
            self.reference.data = self._parts[0]

    def rejoin(self) -> list[int]:
        """Puts the samples that were set aside back into the data, and returns which they are, for a search."""
        if self.calibration is None:
            return []
        data, judged, _ = self._parts
        self.reference.data, unseen = data, set(judged.positions)
        return [sample for sample, row in enumerate(data.positions) if row not in unseen]

    def fitted(self, data: Dataset) -> Dataset:
        for target in self.targets:
            data = self.backend(target.kind).fit(data, target)
        return data

    def check(self, requests: Sequence[Request], used: Collection[str] = (), is_whole: bool = False) -> None:
        """Refuses a pair that means nothing, and any option that neither the pairs use nor the caller has `used`.

        It also sets samples aside, if one of the requests is to be calibrated.
        """
        used = {
            *used,
            *self.model_backend.model_options,
            *(["emulate"] if any(not one.target for one in requests) else []),
        }
        needed = set[str]()
        for request in requests:
            if request.target is None and request.recipe is None:
                raise InputError(
                    "There is nothing to compare the model with. Give a low-precision model with --target, "
                    "or a format to emulate with --recipe, such as --recipe fp16."
                )
            if request.target is not None and request.recipe is not None and not request.target.kind.is_device:
                raise InputError("This target carries its own formats. Give --target or --recipe, not both.")
            needed |= self.used(request, is_whole)
        for name, option in self.unused(self.request, used | needed).items():
            raise InputError(f"{option.flag_for(name)} {option.misuse}. Leave it out.")
        self._set_aside("calibration_data" in needed)

    def used(self, request: Request, is_whole: bool = False) -> set[str]:
        return {*self.model_backend.model_options, *self.maker(request).check(request, is_whole)}

    @staticmethod
    def unused(request: Request, used: Collection[str]) -> dict[str, Option]:
        """Returns the options that were given and would have no effect."""
        sources, is_read = (request.data, request.calibration_data), isinstance(request.data, Dataset)
        # These tests may walk a folder, so each is made only if its option was given.
        needs = {"context": is_text, "processor": is_raw, "image_size": images_in, "normalize": images_in}

        def is_used(name: str) -> bool:
            return name in used or (name in needs and (is_read or any(map(needs[name], sources))))

        given = {name: request.option(name) for name in request.settings}
        return {name: option for name, option in given.items() if option.misuse and not is_used(name)}

    def provenance(self, candidate: Candidate) -> Provenance:
        return environment.provenance(
            model=self.reference.label,
            data=self.reference.data.label,
            positions=candidate.data.taken,
            target=candidate.label,
            target_kind=candidate.kind,
            recipe=candidate.recipe.name if candidate.recipe else candidate.case.setup.recipe,
            runtime=candidate.runtime,
        )

    def emulating(self, recipe: Recipe, blocks: tuple[str, ...] = ()) -> tuple[Model, Setup]:
        """The same recipe gets the same points, so that its emulation can be shared."""
        known = self._emulations.get(key := (recipe.name, *blocks))
        if known is None or known[0] != recipe:
            reference = self.reference.with_blocks(blocks) if blocks else self.reference
            known = self._emulations[key] = recipe, *reference.emulating(recipe)
        return known[1:]

    def emulated(self, recipe: Recipe | None, why: str | None = None) -> Candidate:
        """`why` tells why no target runs, where one was tried."""
        model, setup = self.emulating(recipe or FP32)
        case, note = Case(model, self.reference.with_inner_points(model, setup), self.reference.data), why
        if why is None and recipe is not None and recipe.base.partition(":")[0] == "int8":
            note = f"{recipe.name} is only emulated, with scales from the values of each batch, not calibrated ones."
        candidate = Candidate(
            kind=None,
            label=None,
            runtime=case.setup.runtime,
            data=self.reference.data,
            open_case=lambda: case,
            notes=(note,) if note else (),
            not_checked=(*case.setup.not_checked, *not_emulated(recipe or FP32)),
            why_emulated=why,
        )
        return self.held_to(candidate, recipe)

    def held_to(self, candidate: Candidate, recipe: Recipe | None) -> Candidate:
        """Returns the candidate with its recipe, and with a note on each rule that has no effect."""
        if recipe is None:
            return candidate
        notes = [f"The recipe {recipe.name} was {recipe.notice}."] if recipe.notice else []
        for rule in recipe.unmatched(self.reference.names()):
            notes.append(f"The recipe's rule for {rule} matches no unit. Check its spelling.")
        gaps = candidate.not_checked
        if recipe.rounds_cache and all(op != KV_CACHE for _, op in self.reference.names()):
            gaps += ("No KV cache was rounded: that needs a module that calls scaled_dot_product_attention.",)
        return replace(candidate, recipe=recipe, notes=(*candidate.notes, *notes), not_checked=gaps)
