"""What a plan asks of the FP32 model, and of whoever makes and runs the changed one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from emulators.recipes import Recipe
from reports.records.plan import Footprint, Judged, Settings
from reports.records.provenance import Provenance
from tracer.core.case import Case
from tracer.core.protocols import Batch, Runner, Step
from tracer.data import Dataset
from tracer.execution.candidates import Candidate
from tracer.execution.evaluator import BATCH_SIZE
from tracer.metrics.outputs import Scorer
from tracer.planning.costs import Shapes
from tracer.planning.groups import Fix, Layer, Layout


@dataclass(frozen=True, kw_only=True)
class Subject:
    """The FP32 model, with its data."""

    data: Dataset
    golden: Runner
    scorer: Scorer
    threads: int  # that may run batches side by side
    state: Mapping[str, str]
    fp32: Callable[[], Candidate]  # on the runtime of the result, to weigh and time that against
    timing_batch: Callable[[], Batch]
    count_weights: Callable[[], int]
    batch_size: int = BATCH_SIZE  # unless the user gives one


@dataclass(frozen=True)
class Trial:
    runner: Runner
    size_bytes: int | None = None  # None where no model is written
    as_users_run_it: Runner | None = None  # where `runner` is stricter than the runtime


@dataclass(frozen=True)
class Delivery:
    """A plan as it was written, loaded again."""

    runner: Runner
    publish: Callable[[], None]  # copies what was written to the user's output
    recipe: Recipe | None = None
    settings: Settings | None = None
    as_users_run_it: Runner | None = None  # where `runner` is stricter than the runtime
    timed: Runner | None = None  # where the time of one run means something
    footprint: Footprint = field(default_factory=lambda: Footprint(float_mac_share=0))  # its size and its kernels
    other_settings: tuple[Settings, ...] = ()
    gaps: Callable[[], tuple[str, ...]] = tuple  # what did not run as asked, once it has run
    was_tried: bool = False  # the search ran this very file
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


class PlanBackend(Protocol):
    @property
    def judged(self) -> Judged: ...

    @property
    def divisible(self) -> bool:
        """Whether a unit's weights and activations can be changed apart."""

    @property
    def layers(self) -> Sequence[Layer]:
        """Where it has some, a plan chooses among their widths, and its fixes are those alone."""
        return ()

    def obstacle(self, unit: str) -> str | None:
        """Why a unit cannot be changed."""

    def weight_shapes(self, step: Step) -> Shapes: ...

    def as_it_is(self) -> Trial: ...

    def footprint(self, float_mac_share: float) -> Footprint:
        """Of the model as it is."""

    def trial(self, layout: Layout, fixes: Sequence[Fix]) -> Trial:
        """Raises CannotRun."""

    def deliver(self, layout: Layout, fixes: Sequence[Fix]) -> Delivery:
        """Writes the plan to a temporary file. Raises CannotRun."""


@dataclass(frozen=True, eq=False)
class Opened:
    """A low-precision model that is ready to be changed."""

    candidate: Candidate
    case: Case
    backend: PlanBackend
    provenance: Provenance
    seen: Sequence[int] = ()  # the samples that it was made from, where they are some of the data
