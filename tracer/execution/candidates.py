"""A low-precision form of a model, opened: what every command asks of it, whichever backend it belongs to."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from emulators.recipes import Recipe
from tracer.core.case import Case
from tracer.core.decoding import Decoder
from tracer.core.errors import CannotRun, InputError, Skipped, unusable_data
from tracer.core.protocols import Arrays, Batch, InputSpec, Runner, Step
from tracer.data import Dataset
from tracer.execution.profiles import Profile
from tracer.execution.short_sums import hides_short_sums, with_short_sums
from tracer.execution.timing import Timer, timer_of


@dataclass(kw_only=True, eq=False)
class Candidate:
    """Without `whole` it runs unit by unit. A subclass may load a whole model only when one is needed."""

    kind: str | None  # the name of its SourceKind; None if it is only emulated
    label: str | None
    runtime: str
    data: Dataset  # in the batches that it takes
    open_case: Callable[[], Case] | None = None  # None if it cannot be cut into units
    recipe: Recipe | None = None  # that it was made from, or is held to
    notes: tuple[str, ...] = ()
    not_checked: tuple[str, ...] = ()  # as in a Setup, as far as it is known without aligning
    faults: tuple[str, ...] = ()  # clauses on what makes it lost, whatever its outputs are
    why_emulated: str | None = None  # where a target was tried
    files: tuple[Path, ...] = ()  # the model's own first
    is_built: bool = False  # its files are temporary
    size_bytes: int | None = None
    inputs: Sequence[InputSpec] = ()  # where it declares them
    hides_fp16: bool = False  # its runtime computes its fp16 nodes in FP32
    whole: Runner | None = None  # where the time of one run means something
    decoder: Decoder | None = None  # of a language model that runs on a cache of its own
    is_timed_singly: bool = False  # its runtime takes one sample at a time

    @cached_property
    def case(self) -> Case:
        """The candidate cut into units and paired with the FP32 model, which is most of the cost of opening."""
        if self.open_case is None:
            raise InputError(f"{self.label} cannot be cut into units. `tracer check` compares only its outputs.")
        return self.open_case()

    @property
    def runs_whole(self) -> bool:
        return self.whole is not None

    @property
    def gaps(self) -> tuple[str, ...]:
        """What a run end to end does not round or run as asked."""
        return (*self.not_checked, *(() if self.runs_whole else self.case.setup.not_checked))

    @property
    def significant_bits(self) -> float | None:
        """Those of its coarsest format. They are infinite if nothing is rounded, and None if they are not known."""
        if self.is_built and self.recipe is not None:  # The recipe tells them without the cost of pairing.
            rounders = [one for rule in self.recipe.rules for one in rule.rounders.values() if one is not None]
        else:
            setup = self.case.setup
            if setup.has_unread or not setup.points or (setup.target is not None and setup.target.shares_quantizers):
                return None
            rounders = [point.rounder for points in setup.points.values() for point in points]
        return min((rounder.significant_bits for rounder in rounders), default=math.inf)

    def runner(self) -> Runner:
        """Returns a runner that does what its user does. Raises BrokenModel."""
        return self.whole or partial(run_end_to_end, self.case)

    def strict_runner(self) -> Runner | None:
        """Returns a runner with every 16-bit rounding that its graph asks for, if its runtime leaves some out."""
        return None

    def short_sums_runner(self) -> Runner | None:
        """Returns a runner that also estimates what fp16 accumulators cost, if its runtime has none."""
        if self.runs_whole or not hides_short_sums(self.case.setup):
            return None
        return partial(run_end_to_end, replace(self.case, setup=with_short_sums(self.case.setup)))

    def timer(self) -> Timer | None:
        """Returns None where its time means nothing. Raises CannotRun."""
        return self.whole and timer_of(self.whole)

    def release_memory(self) -> None:
        """Gives back what its timer has left in a shared pool."""

    def profile(self, batch: Batch) -> Profile:
        return {}


def timer_if_any(candidate: Candidate | None) -> Timer | None:
    try:
        return candidate.timer() if candidate else None
    except CannotRun:  # An integer-only device does not load FP32, and a simulator is never timed.
        return None


def golden_outputs(case: Case, batch: Batch) -> Arrays:
    outputs = next(case.model.resume(batch, [{}])) if case.model.can_rerun else case.model.golden(batch, lambda _: None)
    if isinstance(outputs, CannotRun):
        raise unusable_data(batch.origins or batch.samples, outputs)
    return outputs


def run_end_to_end(case: Case, batch: Batch, in_float: Collection[str] = ()) -> Arrays:
    """The outputs of the target, or else of the emulation, with the units `in_float` left in FP32. Raises CannotRun."""
    target, points = case.setup.target, case.setup.points
    if target is not None and not in_float:
        if target.runs_whole:
            return target.run_end_to_end(batch)
        if target.is_recording:
            return target.run_free(case.model, batch).outputs()
    crashes: list[CannotRun] = []

    def run_unit(step: Step) -> Arrays:
        if step.unit.name in in_float:
            return step.outputs
        if target is None:
            return step.emulate(points.get(step.unit.name, ()))
        try:
            return target.run_unit(step)
        except CannotRun as error:
            # FP32 stands in for the unit, and no goal may be met on that.
            if not isinstance(error, Skipped):
                crashes.append(CannotRun(str(error), step.unit.name))
            raise

    outputs = case.model.follow(batch, run_unit).outputs()
    if crashes:
        raise crashes[0]
    return outputs
