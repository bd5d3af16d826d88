"""A low-precision form of a model, opened: what every command asks of it, whichever backend it belongs to."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from emulators.recipes import Recipe
from reports.records.provenance import TargetKind
from tracer.core.case import Case
from tracer.core.errors import CannotRun, Skipped
from tracer.core.protocols import Arrays, Batch, InputSpec, Runner, Step
from tracer.data import Dataset
from tracer.execution.profiles import Profile


@dataclass(kw_only=True, eq=False)
class Candidate:
    """As it stands, one that runs unit by unit. A backend that can run it whole says so in a subclass."""

    kind: TargetKind | None  # None: it is only emulated
    label: str | None
    runtime: str
    data: Dataset  # in the batches that it takes
    open_case: Callable[[], Case]
    recipe: Recipe | None = None  # that it was made from, or is held to
    notes: tuple[str, ...] = ()
    not_checked: tuple[str, ...] = ()  # as in a Setup, as far as it is known without aligning
    why_emulated: str | None = None  # where a target was tried
    files: tuple[Path, ...] = ()  # the model's own first
    is_built: bool = False  # its files are temporary
    size_bytes: int | None = None
    inputs: Sequence[InputSpec] = ()  # where it declares them
    hides_fp16: bool = False  # its runtime computes its fp16 nodes in FP32
    whole: Runner | None = None  # where the time of one run means something

    @cached_property
    def case(self) -> Case:
        """Cut into units and paired with the FP32 model. That is most of the cost of opening."""
        return self.open_case()

    @property
    def gaps(self) -> tuple[str, ...]:
        """What a run end to end does not round or run as asked."""
        return (*self.not_checked, *(() if self.whole or self.kind == "onnx" else self.case.setup.not_checked))

    def runner(self) -> Runner:
        """As its user runs it. Raises BrokenModel."""
        return self.whole or partial(run_end_to_end, self.case)

    def timed_runner(self) -> Runner | None:
        """The same, where the time of one run means something."""
        return self.runner() if self.whole or self.kind == "onnx" else None

    def strict_runner(self) -> Runner | None:
        """With every 16-bit rounding that its graph asks for, where its runtime leaves some out."""
        return None

    @contextmanager
    def timed(self) -> Iterator[Callable[[Batch], Callable[[], object]] | None]:
        """Gives, for a batch, the call whose time is its latency. None where it has none. Raises CannotRun."""
        whole = self.whole
        yield None if whole is None else lambda batch: partial(whole, batch)

    def profile(self, batch: Batch) -> Profile:
        return {}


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
