"""What the analysis asks of a framework and of a target. Nothing here knows ONNX or PyTorch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

from emulators.rounder import Role, Rounder, label_for
from reports.records.trace import Unaligned
from tracer.core.errors import CannotRun

Arrays = Mapping[str, np.ndarray]
Shapes = Sequence[tuple[int, ...]]


@dataclass(frozen=True)
class InputSpec:
    name: str
    dtype: np.dtype | None = None  # None: any
    shape: tuple[int | None, ...] | None = None  # None for a free axis, or for an unknown rank


@dataclass(frozen=True)
class Batch:
    samples: tuple[int, ...]  # positions in the data; a feed that cannot be cut is one sample
    feed: Arrays
    origins: tuple[int, ...] = ()  # where they stand in the user's source, which is how a message names them


Runner = Callable[[Batch], Arrays]  # a whole model, from a batch to its outputs; it raises CannotRun


class Data(Protocol):
    @property
    def label(self) -> str: ...

    def __len__(self) -> int: ...

    def position(self, sample: int) -> int:
        """Returns where the sample stands in the user's source, of which the data may be a part."""

    def split(self, samples: Sequence[int], batch_size: int) -> list[tuple[int, ...]]:
        """Groups `samples`, in order, into batches of about `batch_size` that the model accepts."""

    def load(self, samples: tuple[int, ...]) -> Batch:
        """One group of `split`. Safe to call from several threads."""


@dataclass(frozen=True)
class Origin:
    """The part of the target that does a rounding."""

    words: str  # a noun phrase
    remedies: Mapping[str, str] = field(default_factory=dict)  # by cause, "" for any: advice that names its settings
    is_whole_unit: bool = False  # it does all of the unit's roundings, so its remedy is tried on them all


@dataclass(frozen=True, eq=False)
class Point:
    """One place where a unit loses bits."""

    tensor: str
    role: Role | Literal["accumulator"]  # an accumulator's rounder is a Summing
    rounder: Rounder
    owned: bool = True  # False where another unit is the reason for it: it counts for error, not for impact
    channel_axis: int | None = None  # of a weight: the axis of its output channels
    stored: Callable[[], np.ndarray] | None = None  # the target's own rounded weight, where it has one
    origin: Origin | None = None
    is_keys: bool = False  # those of attention, as [batch, heads, tokens, channels]

    @property
    def is_constant(self) -> bool:
        return self.role in ("weight", "bias")

    @property
    def label(self) -> str:
        return label_for(self.rounder, self.role)


@dataclass(frozen=True)
class Unit:
    name: str  # unique in its model
    op: str
    nodes: tuple[str, ...]
    tensors: tuple[str, ...]  # all that it writes
    inputs: tuple[str, ...]  # taps of earlier units, and the model's inputs
    outputs: tuple[str, ...]  # its taps
    scope: tuple[str, ...] = ()  # the name prefixes or modules that hold it, outermost first
    channel_axis: int = -1
    joins: bool = False  # it lays its inputs side by side, as a concatenation does
    spare_roundings: int = 0  # how often a correct kernel may round inside it, where no point can be laid
    carried: tuple[str, ...] = ()  # those of its inputs and outputs that a loop hands to its next iteration


class Step(Protocol):
    """One unit about to run on given inputs. Its arrays are shared: never write to them."""

    @property
    def unit(self) -> Unit: ...

    @property
    def samples(self) -> tuple[int, ...]:
        """Those of the batch."""

    @property
    def inputs(self) -> Arrays: ...

    @property
    def outputs(self) -> Arrays:
        """What FP32 makes of these inputs."""

    def emulate(self, points: Sequence[Point]) -> Arrays:
        """The outputs with these points rounded and otherwise exact arithmetic."""

    def exact(self, point: Point) -> np.ndarray:
        """The values that reach a point when nothing is rounded."""

    def rounded(self, point: Point) -> np.ndarray:
        """What the point makes of those values."""


# Units by name, each with what to put in place of its outputs.
Change = Mapping[str, Callable[[Step], Arrays]]


class Model(Protocol):
    """An FP32 model, cut into units."""

    @property
    def units(self) -> Sequence[Unit]:
        """In execution order."""

    @property
    def thread_safe(self) -> bool:
        """Whether several batches may run at once. Such a model keeps each run on one thread."""

    @property
    def can_rerun(self) -> bool:
        """Whether `resume` and `follow` work. Stored taps cannot be run again, so no impact is measured on them."""

    def golden(self, batch: Batch, visit: Callable[[Step], None]) -> Arrays:
        """Runs in FP32, shows `visit` each unit that runs, and returns the model's outputs."""

    def resume(self, batch: Batch, changes: Sequence[Change]) -> Iterator[Arrays | CannotRun]:
        """For each change in turn, the model's outputs with it alone made and all else in FP32.

        Changes come sorted by their first unit, so that the golden run before it can be shared.
        """

    def follow(self, batch: Batch, run_unit: Callable[[Step], Arrays]) -> "FreeRun":
        """A second run, in which `run_unit` computes every unit. Where it raises CannotRun, FP32 stands in."""


class Skipping(ABC):
    """A Model that need not run all of its units to show a few."""

    @abstractmethod
    def visit(self, batch: Batch, units: Collection[str], visit: Callable[[Step], None]) -> None:
        """As `golden` does, but it shows only these units and gives no outputs."""


def visit_units(model: Model, batch: Batch, units: Collection[str], visit: Callable[[Step], None]) -> None:
    """Shows `visit` these units as they run in FP32."""
    if isinstance(model, Skipping):
        model.visit(batch, units, visit)
    else:
        model.golden(batch, lambda step: visit(step) if step.unit.name in units else None)


Receiver = Callable[[str, np.ndarray], None]  # of a tap's name and its gradient


class Differentiable(ABC):
    """A Model that has a backward pass."""

    @abstractmethod
    def gradients(
        self,
        batch: Batch,
        units: Collection[str],
        watch: Callable[[Step], Receiver],
        at_outputs: Callable[[Arrays], Arrays],
    ) -> None:
        """Shows `watch` these units in FP32, and goes back from the gradients that `at_outputs` gives for the outputs.

        A unit's receiver gets the gradient of each of its taps, but for those that hold no floats, are written in
        place, or come from no weight. Raises CannotRun.
        """


class Lending(ABC):
    """A Model that has to copy each tap out of its runtime, and can lend it instead."""

    @abstractmethod
    def lend_taps(self, batch: Batch, look: Callable[[Unit, Arrays], None]) -> Arrays:
        """Runs as `golden` does, and shows `look` each unit's outputs. It must keep none of them."""


class FreeRun(Protocol):
    """The target on one batch, living with its own errors. It is asked for units in execution order."""

    def taps(self, step: Step) -> Arrays:
        """The target's values for this unit's outputs. Raises CannotRun."""

    def outputs(self) -> Arrays:
        """The model's outputs, after the last unit. Raises CannotRun."""


@dataclass(frozen=True)
class UnitFacts:
    kernels: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    other_kernels: str | None = None  # how the kernels that were measured differ from those of the whole target
    differences: tuple[str, ...] = ()  # how the target's graph differs from the model's, beyond rounding
    unread: str | None = None  # a sentence on the node of the target's that could not be read
    runtime_hint: str | None = None  # a known fault of these kernels, and the way round it
    risk: str | None = None  # a fault that other hardware would show here
    spare_roundings: int = 0  # beyond the unit's: how often these kernels may round where no point can be laid
    is_emulation: bool = False  # it runs the emulation's own nodes on the same kernels, so one run can serve as both


@dataclass(frozen=True)
class Jump:
    """A stretch of units whose result is far worse than the emulation makes it, and inside which nothing is seen."""

    units: tuple[str, ...]
    place: str  # the tensor at its end, as the user knows it
    error: float  # rel-L2 against FP32 on the same inputs
    emulated_error: float


@dataclass(frozen=True)
class StatedFault:
    """A difference from the model that shows by reading the target, so it counts however little it changes."""

    units: tuple[str, ...]  # empty where it lies in none, as a tokenizer does
    words: str  # a clause
    cause: str = "graph_mismatch"  # or "runtime", for a crash
    kind: str = ""  # it picks the remedy


class Target(Protocol):
    """The real thing. It must run a unit; by subclassing, it may leave out the rest."""

    runs_whole: bool = False  # whether `run_end_to_end` works
    has_graph: bool = False  # whether `run_as_written` should work; where it then fails, no kernel is blamed
    compiles: bool = False  # each new shape of a unit's inputs costs a compilation
    approximates: bool = False  # an accelerator, whose sound kernels use tables and short sums
    skips_roundings: bool = False  # end to end, it computes in more bits than its graph asks for
    is_under_test: bool = False  # its kernels are the question, so a mismatch counts however small its impact
    is_recording: bool = False  # it holds the results of a run elsewhere, and cannot be given other inputs
    is_free_run_estimated: bool = False  # it never ran on its own results, so its outputs are the emulation's
    shares_quantizers: bool = False  # the model is quantized itself, and the two may round its ties differently
    half_window_tool: str = ""  # its runtime's own measure of KL, if that counts only the second half of a window
    remedies: Mapping[tuple[str, str], str] = {}  # by cause and kind: advice that names this runtime's settings

    def run_unit(self, step: Step) -> Arrays:
        """One unit on the step's inputs, on the kernels that really run. Raises CannotRun."""

    def run_as_written(self, step: Step) -> Arrays:
        """What the target's own graph says that the unit computes, in exact arithmetic between its roundings."""
        raise CannotRun("the target has no graph to read")

    def run_free(self, model: Model, batch: Batch) -> FreeRun:
        return model.follow(batch, self.run_unit)

    def run_end_to_end(self, batch: Batch) -> Arrays:
        """The model's outputs as a user gets them."""
        raise CannotRun("the target only runs single units")

    def strictly(self, runner: Runner) -> Runner:
        """Returns a runner of this target, or of a plan for it, with fp16 inside the kernels where that is hidden."""
        return runner

    def run_unoptimized(self, batch: Batch) -> Arrays:
        """The model's outputs with the runtime's graph optimizations off."""
        raise CannotRun("the target has no optimizer")

    def run_unfused(self, batch: Batch, units: Sequence[str]) -> Arrays:
        """The model's outputs with the optimizer on, but kept from merging these units with their readers."""
        raise CannotRun("the target has no optimizer")

    def run_without_own_casts(self, batch: Batch) -> Arrays:
        """The model's outputs in FP32 throughout, without the casts to 16 bits that its own code has."""
        raise CannotRun("the model's own casts cannot be left out")

    def fusion_fault(self, units: Sequence[str]) -> str | None:
        """A sentence on what goes wrong when these units are merged, if the graph shows it."""
        return None

    def describe(self, unit: Unit) -> UnitFacts:
        """What is known of a unit, once it has run."""
        return UnitFacts()

    def jumps(self) -> Sequence[Jump]:
        """In execution order: the faults between its tensors, if it shows only some."""
        return ()

    def stated_faults(self) -> Sequence[StatedFault]:
        return ()

    def closing_gaps(self) -> Sequence[str]:
        """What was not checked, and is only known once every sample has run."""
        return ()

    def closing_notes(self) -> Sequence[str]:
        """What a reader must know, and is only known once every sample has run."""
        return ()


@dataclass(frozen=True)
class Setup:
    """One low-precision configuration of a model."""

    points: Mapping[str, Sequence[Point]]  # by unit; a unit left out cannot be emulated
    target: Target | None
    recipe: str
    runtime: str
    unaligned: tuple[Unaligned, ...] = ()
    notes: tuple[str, ...] = ()
    not_checked: tuple[str, ...] = ()  # a sentence for each part that is not rounded, read or run as asked
    has_unread: bool = False  # the target rounds somewhere in a format that is not known

    @property
    def depends_on_batch(self) -> bool:
        """Whether the samples of a batch share scales that come from their values."""
        points = (point for points in self.points.values() for point in points)
        encodings = (point.rounder.encoding for point in points if not point.is_constant)
        return any(encoding.depends_on_batch for encoding in encodings)
