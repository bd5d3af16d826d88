"""What a plan asks of whoever makes and runs the changed model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from emulators.recipes import Recipe
from reports.records.plan import Footprint, ToolSettings
from reports.records.provenance import Provenance
from tracer.core.case import Case
from tracer.core.protocols import Runner, Shapes, Step
from tracer.execution.candidates import Candidate
from tracer.execution.timing import Timer
from tracer.planning.groups import Fix, Layer, Layout


@dataclass(frozen=True)
class Trial:
    runner: Runner
    size_bytes: int | None = None  # None where no model is written
    as_users_run_it: Runner | None = None  # where `runner` is stricter than the runtime


@dataclass(frozen=True)
class WrittenModel:
    """A plan as it was written, loaded again."""

    runner: Runner
    files: Sequence[Path]  # temporary: the model's file or folder, and then its side files under their final names
    recipe: Recipe | None = None
    settings: ToolSettings | None = None
    as_users_run_it: Runner | None = None  # where `runner` is stricter than the runtime
    timer: Timer | None = None  # where the time of one run means something
    footprint: Footprint = field(default_factory=lambda: Footprint(float_mac_share=0))  # its size and its kernels
    other_settings: tuple[ToolSettings, ...] = ()
    gaps: Callable[[], tuple[str, ...]] = tuple  # what did not run as asked, once it has run
    was_tried: bool = False  # the search ran this very file
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    judged_on: str = ""  # a sentence on what was measured, if `judged` is a word of the backend's own
    allocated_from: str | None = None  # where bits were allocated: "uniform", or the preset that it started from


class PlanBackend(Protocol):
    judged: str  # as in a PlanReport
    divisible: bool = False  # whether a unit's weights and activations can be changed apart
    layers: Sequence[Layer] = ()  # where it has some, a plan chooses among their widths, and has no other fixes
    recipe: Recipe | None = None  # that describes the model as it is; without one, no plan can be saved as a recipe

    def obstacle(self, unit: str) -> str | None:
        """Returns why a unit cannot be changed, if so."""
        return None

    def weight_shapes(self, step: Step) -> Shapes: ...

    def as_it_is(self) -> Trial: ...

    def footprint(self, float_mac_share: float) -> Footprint:
        """Returns the size and the kernels of the model as it is."""

    def trial(self, layout: Layout, fixes: Sequence[Fix]) -> Trial:
        """Raises CannotRun."""

    def write(self, layout: Layout, fixes: Sequence[Fix]) -> WrittenModel:
        """Writes the plan to a temporary file. Raises CannotRun."""


@dataclass(frozen=True, eq=False)
class EditableTarget:
    """A low-precision model that is ready to be changed."""

    candidate: Candidate
    backend: PlanBackend
    provenance: Provenance
    seen: Sequence[int] = ()  # the samples that it was made from, where they are some of the data

    @property
    def case(self) -> Case:
        return self.candidate.case
