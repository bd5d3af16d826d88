"""What a backend offers a plan: the model to fix, others to start from, and the defaults that suit them."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from emulators.recipes import Recipe
from tracer.core.errors import InputError
from tracer.core.protocols import Model, Runner
from tracer.core.request import Request
from tracer.core.writer import Writer
from tracer.data import Dataset
from tracer.execution.backend import Backend
from tracer.execution.candidates import Candidate
from tracer.execution.judge import Judge
from tracer.execution.opener import FP32
from tracer.planning.arguments import PlanOptions
from tracer.planning.backend import EditableTarget
from tracer.planning.recipe_backend import RecipeBackend
from tracer.planning.starts import Start


@dataclass(frozen=True)
class PlanOffer:
    options: PlanOptions  # with the backend's defaults
    given: EditableTarget | None  # the user's target or recipe
    others: Callable[[Dataset], Sequence[Start]] | None = None  # more models to start from, calibrated on that data
    fp32: Callable[[], Candidate] | None = None  # to weigh and time the result against; by default the reference
    package: Callable[[Sequence[Path]], Sequence[Path]] = tuple  # turns the written files into what the user gets


class PlanningBackend(Backend):
    """A backend that writes models of its own. The plan for any other is a recipe."""

    @abstractmethod
    def offer_plan(self, judge: Judge, options: PlanOptions, writer: Writer) -> PlanOffer:
        """Refuses what cannot apply, and reserves the output with its side files, before it opens anything."""


def offer_recipe(
    judge: Judge,
    request: Request,
    options: PlanOptions,
    writer: Writer,
    make_real: Callable[[Model, Recipe], Runner] | None = None,
) -> PlanOffer:
    """`make_real` builds the model that a recipe describes, for a candidate that is not only emulated."""
    judge.check([request])
    if options.output is not None:
        if options.suffix != ".toml":
            raise InputError(
                f"There is no model to edit here, so the plan is a recipe. Give --output {options.output.stem}.toml."
            )
        writer.reserve(options.output, "--output")
    candidate = judge.maker(request).open_units(request)
    case = candidate.case = judge.case_to_plan(candidate)
    real = partial(make_real, case.model) if make_real and candidate.kind else None
    shapes = partial(judge.reference.weight_shapes, case.model)
    backend = RecipeBackend(case, candidate.recipe or FP32, judge.new_folder(), shapes, real)
    return PlanOffer(options, EditableTarget(candidate, backend, judge.provenance(candidate)))
