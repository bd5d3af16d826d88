"""What the search asks of whoever makes and runs the changed model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from emulators.recipes import Recipe
from reports.records.plan import Footprint, Judged, Settings
from tracer.core.protocols import Batch, Runner, Step
from tracer.planning.costs import Shapes
from tracer.planning.groups import Fix, Layout


@dataclass(frozen=True)
class Delivery:
    """A plan as it was written, loaded again."""

    runner: Runner
    publish: Callable[[], None]  # copies what was written to the user's output
    recipe: Recipe | None = None
    settings: Settings | None = None
    as_users_run_it: Runner | None = None  # where `runner` is stricter than the runtime
    # Adds what can be measured, on this batch, to the footprints before and after.
    weigh: Callable[[Batch, Footprint, Footprint], tuple[Footprint, Footprint]] = lambda _, *both: (both[0], both[1])
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


class PlanBackend(Protocol):
    @property
    def judged(self) -> Judged: ...

    @property
    def divisible(self) -> bool:
        """Whether a unit's weights and activations can be changed apart."""

    def obstacle(self, unit: str) -> str | None:
        """Why a unit cannot be changed."""

    def weight_shapes(self, step: Step) -> Shapes: ...

    def runner(self, layout: Layout, fixes: Sequence[Fix]) -> Runner:
        """Raises CannotRun."""

    def deliver(self, layout: Layout, fixes: Sequence[Fix]) -> Delivery:
        """Writes the plan to a temporary file. Raises CannotRun."""
