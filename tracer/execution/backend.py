"""What the commands ask of a backend. A backend only answers; the judge decides."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from emulators.recipes import Recipe
from reports.records.provenance import Provenance
from reports.records.trace import TraceReport
from tracer.core.case import Case
from tracer.core.decoding import Decoder
from tracer.core.errors import InputError
from tracer.core.protocols import Model, Runner, Setup, Shapes, Step
from tracer.core.request import Given, Request
from tracer.core.tasks import Spell, Structure
from tracer.data import Dataset
from tracer.data.raw import Processor
from tracer.execution.candidates import Candidate
from tracer.execution.forecast import Forecast, Job

if TYPE_CHECKING:
    from tracer.execution.opener import Opener


class Reference(ABC):
    """An FP32 model with its data. The members that are not abstract may be left out."""

    label: str
    data: Dataset
    notes: tuple[str, ...] = ()
    spell_answer: Spell | None = None  # of an encoder-decoder whose data holds FP32's own text, which is then judged

    @abstractmethod
    def golden(self) -> Runner:
        """Returns a runner of the whole model. Raises BrokenModel."""

    @abstractmethod
    def emulating(self, recipe: Recipe) -> tuple[Model, Setup]:
        """Returns the model cut into units, and the recipe's rounding points."""

    def with_inner_points(self, model: Model, setup: Setup) -> Setup:
        """Returns an emulation's setup with a point inside each fp16 kernel that some runtime is known to have."""
        return setup

    def keep_taps_whole(self) -> None:
        """From now on every tap is a plain array, however large, as it must be to leave the process or be paired."""
        return None

    def structure(self) -> Structure:
        return Structure()

    def decoder(self, emulating: Setup | None = None) -> Decoder | None:
        """Returns a language model's decoder: in FP32, or with these roundings."""
        return None

    def forecast(self, job: Job, data: Dataset | None = None) -> Forecast | None:
        """Returns what the job will take on this data, or on all, where that can be told and may be much."""
        return None

    def count_weights(self) -> int:
        raise InputError("The weights of this model cannot be counted. Give the --budget in bytes.")

    def weight_shapes(self, model: Model, step: Step) -> Shapes:
        return ()

    def names(self) -> list[tuple[str, str]]:
        """Returns the names and operations that a recipe's rules can match."""
        return [(unit.name, unit.op) for unit in self.emulating(Recipe("", ()))[0].units]

    def with_blocks(self, patterns: Sequence[str]) -> "Reference":
        """Returns the same model, with each block that matches as one unit."""
        raise InputError("This kind of model offers a callback no whole blocks. Leave tracer_blocks out.")

    def as_candidate(self) -> Candidate:
        """Returns the model as it is, to weigh and time the others against."""
        return Candidate(kind="fp32", label=self.label, runtime="", data=self.data, whole=self.golden())


@dataclass(frozen=True)
class PlanAdvice:
    """The `tracer plan` command that would fix a candidate."""

    request: Request
    output: str
    options: dict[str, Any] = field(default_factory=dict)  # they replace the command's usual ones
    mends: bool = True  # False where the plan makes a new target, which cures only a fault of the format


class Backend(ExitStack):
    """One instance serves one model, and is closed with it. It may leave out what it cannot do."""

    def __init__(self, opener: "Opener") -> None:
        super().__init__()
        self.opener = opener

    @staticmethod
    def parts_of(file: Path) -> Iterable[Path]:
        """Returns the other files that belong to a model's file. No output may replace them."""
        return ()

    # As the backend of the model.

    model_options: Collection[str] = ()  # of the options that can be misused, those that any such model uses
    builds_from_file = False  # its default recipes become files to deploy, and need no export first

    def open_reference(self) -> Reference:
        raise NotImplementedError

    def processor(self) -> Processor:
        raise InputError("This kind of model has no tokenizer or image processor. Give its inputs as arrays.")

    @property
    def has_processor(self) -> bool:
        """Whether one lies with the model."""
        return False

    def maker(self, request: Request) -> "Backend":
        """Returns the backend that turns the request's recipe into a candidate."""
        return self

    def default_recipes(self) -> Sequence[str]:
        """Returns the recipes that a sweep tries if none is named."""
        return ("fp16", "bf16")

    def as_file(self, request: Request) -> Request:
        """Returns a request that builds the recipe as a file to deploy, if the recipe has such a form."""
        return request

    def apply_recipe(self, model: Any, recipe: Recipe) -> Any:
        raise InputError(f"A plan is applied to a module in memory, not to a {type(model).__name__}.")

    @staticmethod
    def annotated(model: Given, report: TraceReport) -> bytes:
        """Returns a copy of the model's file with each node's metrics."""
        raise InputError(f"--netron cannot write metrics into {model.value}. Leave it out.")

    # As the maker of a candidate: the backend of the target, or the one that `maker` names.

    def check(self, request: Request, is_whole: bool) -> Collection[str]:
        """Refuses a request that means nothing, and returns the options that it uses.

        With `is_whole`, the command needs a run of the whole model.
        """
        return ()

    def fit(self, data: Dataset, target: Given) -> Dataset:
        """Returns the data as this target needs it."""
        return data

    def open(self, request: Request, stem: str | None = None) -> Candidate:
        """Opens the request's target or recipe. `stem` names a file that is built. Raises BrokenModel."""
        return self.opener.emulated(request.recipe)

    def open_units(self, request: Request) -> Candidate:
        """Opens it for a trace."""
        return self.open(request)

    def baseline(self, request: Request) -> Candidate | None:
        """Returns the FP32 model on this request's runtime, if that is not the reference's own."""
        return None

    def kept_files(self, request: Request, stem: str) -> Sequence[str]:
        """Returns the names of the files that `open` builds, with the model's first."""
        return ()

    def advise_plan(self, request: Request, candidate: Candidate) -> PlanAdvice | None:
        return PlanAdvice(request, "plan.toml")

    def extract(self, request: Request, unit: str, folder: Path) -> None:
        raise InputError("A unit cannot be extracted from this kind of target. Give a model's file with --target.")

    def save(self, case: Case, provenance: Provenance, is_emulated: bool, folder: Path) -> None:
        """Writes a model's golden run as a source of this backend's kind."""
        raise NotImplementedError
